"""Save the digits demo as a plan: the data, the model and its training, in one file.

python examples/digits_plan.py digits.plan
pullback run digits.plan --seed 0 --output trained.safetensors
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import pullback as pb
from pullback import data, nn, optim, plan, train

EPOCHS, BATCH_SIZE = 25, 32


def make_plan() -> plan.Plan:
    digits = load_digits()
    pixels = (digits.images[..., None] / 16).astype(np.float32)
    training, (test_images, test_labels) = data.split((pixels, digits.target), [0.8, 0.2])
    images, labels = map(pb.asarray, training)

    pb.random.seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding="same"), nn.relu,
        nn.Conv2d(32, 32, 3, padding="same"), nn.relu, nn.MaxPool2d(2),
        nn.Flatten(), nn.Dropout(0.5), nn.Linear(None, 10),
    )  # fmt: skip
    optimizer = optim.Adam(lr=3e-3)

    # Each function reads its parameters from the workspace, and writes the dict that it returns.
    def shuffle():
        return {"order": pb.random.permutation(len(images)), "start": 0}

    def read(order, start):
        rows = order[start + pb.arange(BATCH_SIZE)]
        return {"next_x": images[rows], "next_y": labels[rows], "start": start + BATCH_SIZE}

    def update(x, y):
        loss, grads = pb.value_with_gradient(lambda m: nn.cross_entropy(m(x), y), model)
        optimizer.update(model, grads)
        return {"loss": loss}

    def evaluate():
        return {"accuracy": train.accuracy(model(test_images), test_labels)}

    trace, batches = pb.graph.trace, plan.Queue(capacity=8)
    one_batch = [trace(read, pb.arange(len(images)), 0), batches.put("next_x", "next_y")]
    epoch = [trace(shuffle), plan.Step(one_batch, repeat=len(images) // BATCH_SIZE)]
    reader = plan.Step([plan.Step(epoch, repeat=EPOCHS), batches.close()])
    one_update = [batches.get("x", "y"), trace(update, images[:BATCH_SIZE], labels[:BATCH_SIZE])]
    trainer = plan.Step(one_update, until=batches)
    model.eval()
    return plan.Plan([plan.Step([reader, trainer], parallel=True), trace(evaluate)])


if __name__ == "__main__":
    make_plan().save(sys.argv[1] if len(sys.argv) > 1 else "digits.plan")
