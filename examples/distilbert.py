"""Fine-tune DistilBERT on a CSV with the columns text and label: distilbert.py FILE [FOLDER]."""

import sys

import pullback as pb
from pullback import data, models, nn, optim, train

NAME, EPOCHS = "distilbert/distilbert-base-uncased", 3
file, folder, *_ = [*sys.argv[1:], "tuned"] if sys.argv[1:] else sys.exit(__doc__)

pb.random.seed(0)
table, tokenizer = data.Table(file), models.Tokenizer(NAME, max_length=128)
model = models.from_pretrained(NAME, classes=table.categories("label"))
training, held_out = data.split((table.text("text"), table.encode("label")["label"]), [0.8, 0.2])
batches = data.Loader(training, 16, shuffle=True, collate=tokenizer.collate)
learner = train.Learner(
    model,
    optim.AdamW(optim.one_cycle(5e-5, EPOCHS * len(batches))),
    loss=nn.cross_entropy,
    train=batches,
    valid=data.Loader(held_out, 16, collate=tokenizer.collate),
    metrics=[train.accuracy],
)
learner.fit(epochs=EPOCHS)
models.save_pretrained(model, folder)
tokenizer.save(folder)
