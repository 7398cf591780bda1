"""Real checkpoints against transformers, and the jobs that use them: `make test-pretrained`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_image

from pullback import models
from tests.test_docs import code_of

ROOT = Path(__file__).parents[2]
TEXTS = ["The two sisters walked down to the harbour, and it was a lovely day.", "Not for me."]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pair(name):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    return models.from_pretrained(name), kind.from_pretrained(name, dtype="float32")


def require_close(name, ours, theirs):
    error = abs(np.asarray(ours) - theirs.detach().numpy()).max()
    print(f"{name} differs by at most {error:.1e}")
    assert error < 1e-3


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "distilbert/distilgpt2",
        CHAT,
    ],
)
def test_a_text_model_and_its_tokenizer(name):
    (ours, theirs), batch = pair(name), models.Tokenizer(name)(TEXTS)
    rows = [row[mask == 1].tolist() for row, mask in zip(*batch.values(), strict=True)]
    assert rows == transformers.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]
    expected = theirs(**{key: torch.tensor(x) for key, x in batch.items()})[0]
    require_close(name, ours(**batch), expected)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_an_image_model(name):
    ours, theirs = pair(name)
    images = load_sample_image("china.jpg")[None, 100:324, 100:324].astype(np.float32) / 127.5 - 1
    require_close(name, ours(images), theirs(torch.tensor(images).movedim(-1, 1)).logits)
    assert ours.classes == [theirs.config.id2label[n] for n in range(1000)]


def test_a_chat_model_answers_unequal_prompts_and_stops():
    (ours, theirs), tokenizer = pair(CHAT), models.Tokenizer(CHAT)
    form = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    questions = "What is the capital of France?", f"Count the sisters. {TEXTS[0] * 3}"
    prompts = [tokenizer.encode(form.format(each)) for each in questions]
    expected = [theirs.generate(torch.tensor([x]), max_new_tokens=20)[0].tolist() for x in prompts]
    assert models.generate(ours, prompts, 20) == expected
    assert "Paris" in tokenizer.decode(expected[0])


def test_the_distilbert_example_saves_a_model_for_a_pipeline(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(ROOT / "configs/reviews.csv"), str(tmp_path)])
    learner = runpy.run_path(ROOT / "examples/distilbert.py")["learner"]
    assert learner.history[-1]["valid/accuracy"] > 0.9
    results = transformers.pipeline("text-classification", str(tmp_path))(
        ["A wonderful story.", "A dreadful story."]
    )
    assert [each["label"] for each in results] == ["positive", "negative"]


def test_the_shipped_config_learns(tmp_path):
    command = [sys.executable, "-m", "pullback", "train", ROOT / "configs/texts.toml"]
    subprocess.run(command, cwd=tmp_path, check=True)
    rows = (tmp_path / "runs/texts/log.jsonl").read_text().splitlines()
    assert json.loads(rows[-1])["valid/accuracy"] > 0.9


def test_the_code_on_the_page_runs_and_its_claims_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(
        compile(code_of(ROOT / "docs/pretrained.md"), "pretrained.md", "exec"), {"__name__": "page"}
    )
