import numpy as np
import pytest
import tokenizers

import pullback as pb
from pullback import data, models

WORDS = ["?", "_", "[", "a", "b"]


@pytest.fixture
def folder(tmp_path):
    """Its tokenizer starts each text with "[", and asks for padding and cutting of its own."""
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "?")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "[ $A", special_tokens=[("[", 2)]
    )
    inner.add_special_tokens(["["])
    inner.enable_padding(length=7)
    inner.enable_truncation(7)
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"pad_token_id": 1, "max_position_embeddings": 100}')
    return tmp_path


def test_a_batch_has_one_of_a_few_lengths_up_to_the_models_limit(folder):
    tokenizer = models.Tokenizer(folder)
    assert tokenizer.encode("a b " * 100) == [2] + [3, 4] * 100
    assert tokenizer.decode(pb.asarray([2, 4, 3])) == "b a"
    batch = tokenizer(["b", "a c"])
    assert batch["input_ids"].tolist() == [[2, 4] + [1] * 14, [2, 3, 0] + [1] * 13]
    assert batch["attention_mask"].sum(1).tolist() == [2, 3]
    lengths = {tokenizer("a " * n)["input_ids"].shape[1] for n in range(120)}
    assert lengths == {16, 32, 48, 64, 96, 100}
    assert models.Tokenizer(folder, 3)("a b a")["input_ids"].tolist() == [[2, 3, 4]]


def test_it_collates_in_workers_and_saves(folder):
    models.Tokenizer(folder).save(folder / "copy")
    collate = models.Tokenizer(folder / "copy").collate
    ((tokens, mask, labels),) = data.Loader(
        (np.array(["a", "b b"]), [5, 6]), 2, workers=1, collate=collate
    )
    assert (tokens[:, 1].tolist(), mask.sum(1).tolist(), labels.tolist()) == (
        [3, 4],
        [2, 3],
        [5, 6],
    )
    with pytest.raises(pb.PullbackError, match="takes text"):
        collate([(None, 1)])
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(pb.PullbackError, match="cannot be read"):
        models.Tokenizer(folder)
