"""A real sentence encoder, downloaded as ONNX."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import pullback as pb
from pullback import data, nn, optim, train
from tests.onnx.runtime import run

NAME = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sleeps.",
    "A kitten is napping on the sofa.",
    "Shares fell sharply on Monday.",
    "The stock market dropped.",
]


@pytest.fixture(scope="module")
def path():
    return hf_hub_download(NAME, "onnx/model.onnx")


def encoded(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = [(x.ids, x.attention_mask, x.type_ids) for x in tokenizer.encode_batch(sentences)]
    return tuple(np.array(column) for column in zip(*rows, strict=True))


def test_it_matches_onnxruntime(path):
    model = pb.compile(pb.onnx.load(path))
    for inputs in (encoded(SENTENCES), encoded(SENTENCES[:1])):
        np.testing.assert_allclose(model(*inputs), run(path, *inputs)[0], rtol=0, atol=1e-4)


def test_it_fine_tunes_and_exports_again(path, tmp_path):
    class Classifier(nn.Module):
        """It has no weights of its own, so only the encoder can learn."""

        def __init__(self):
            self.encoder = pb.onnx.load(path)

        def __call__(self, ids, mask, types):
            return 4 * self.encoder(ids, mask, types)[:, 0, :2]

    inputs, labels = encoded(SENTENCES), np.array([0, 1, 0, 1])  # Against their meanings.
    loader = data.Loader((*inputs, labels), batch_size=4)
    learner = train.Learner(
        Classifier(), optim.Adam(lr=1e-4), loss=nn.cross_entropy, train=loader, progress=False
    )
    learner.fit(epochs=8)
    assert learner.history[-1]["train/loss"] < 0.2 * learner.history[0]["train/loss"]

    pb.onnx.export(learner.model, inputs, tmp_path / "tuned.onnx")
    [logits] = run(tmp_path / "tuned.onnx", *[x[:3] for x in inputs])
    np.testing.assert_allclose(logits, learner.predict(loader)[:3], rtol=0, atol=1e-4)
    assert logits.argmax(-1).tolist() == [0, 1, 0]
