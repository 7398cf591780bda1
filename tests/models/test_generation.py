import numpy as np
import pytest

import pullback as pb
from pullback import models, nn
from tests.helpers import counting
from tests.models.tiny import checkpoint

PROMPTS = [np.random.default_rng(n).integers(12, size=n).tolist() for n in (1, 40)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pb.random.seed(0)
    folder = checkpoint(tmp_path_factory.mktemp("llama"), "llama", attention_dropout=0.9)
    return models.from_pretrained(folder)


def greedy(model, prompt, count):
    """Without a cache, a batch or padding."""
    with pb.eager():
        for _ in range(count):
            prompt = [*prompt, int(model([prompt])[0, -1].argmax())]
    return prompt


def test_unequal_prompts_are_continued_as_each_is_alone_in_any_mode(model):
    expected = [greedy(model, prompt, 8) for prompt in PROMPTS]
    assert len(set(expected[1][-8:])) > 2
    assert models.generate(model.train(), PROMPTS, 8) == expected
    assert model.model.layers[0].self_attn.training
    model.eval()
    assert models.generate(lambda tokens: model(tokens), PROMPTS, 8) == expected
    assert models.generate(model, PROMPTS, 8, top_k=1) == expected


def test_other_lengths_neither_compile_nor_run_the_models_python(model, followed_calls):
    for _ in range(2):
        models.generate(model, [1, 2, 3], 3)
    followed_calls.clear()
    with counting() as counted:
        for length, count in [(1, 5), (2, 1), (33, 9), (34, 20), (150, 2)]:
            assert len(models.generate(model, [1] * length, count)) == length + count
    assert (counted.compilations, counted.interpreted_runs, followed_calls) == (0, 0, [])


def test_a_text_ends_with_its_stop_token_and_a_stream_is_lazy(model):
    first, second = (greedy(model, prompt, 8)[len(prompt) :] for prompt in PROMPTS)
    stop = next(token for token in second[1:] if token not in first)
    kept = second[: second.index(stop) + 1]
    assert models.generate(model, PROMPTS, 8, stop=stop) == [PROMPTS[0] + first, PROMPTS[1] + kept]
    steps = list(models.stream(model, PROMPTS, 8, stop=[stop]))
    assert steps == list(map(list, zip(first, kept + [None] * (8 - len(kept)), strict=True)))
    assert list(models.stream(model, PROMPTS[1], 8, stop=stop)) == kept
    with counting() as counted:
        next(models.stream(model, PROMPTS[0], 200))
    assert counted.compiled_runs == 1


def test_arrays_give_tensors_and_padding_may_be_on_either_side(model):
    tokens, mask = np.array([[4, 5, 0], [0, 4, 5]]), np.array([[1, 1, 0], [0, 1, 1]])
    new = greedy(model, [4, 5], 3)[2:]
    written = models.generate(model, pb.asarray(tokens), 3, attention_mask=mask)
    assert written.tolist() == [[4, 5, 0, *new], [0, 4, 5, *new]]
    assert models.generate(model, tokens[0], 3, attention_mask=mask[0]).tolist() == [4, 5, 0, *new]
    assert models.generate(model, tokens, 0).tolist() == tokens.tolist()


CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, CHANCES),
        ({"temperature": 0.5, "top_k": 99}, CHANCES**2),
        ({"top_k": 2}, CHANCES * [0, 1, 0, 1, 0]),
        ({"top_p": 0.7}, CHANCES * [0, 1, 0, 1, 1]),
        ({"top_k": 3, "top_p": 0.7}, CHANCES * [0, 1, 0, 1, 0]),
        ({"temperature": 1e-60}, CHANCES * [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances_and_repeat_with_the_seed(options, weights):
    table = nn.Embedding(5, 5)
    table.weight = np.log(np.tile(CHANCES, (5, 1)))

    def draws():
        pb.random.seed(1)
        return np.asarray(models.generate(table, np.zeros((500, 1), int), 8, **options))[:, 1:]

    shares = np.bincount((drawn := draws()).ravel(), minlength=5) / drawn.size
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.025)
    assert not shares[weights == 0].any() and (draws() == drawn).all()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"tokens": []}, "at least one token"),
        ({"tokens": [[1], []]}, "at least one token"),
        ({"tokens": "Hello"}, "Tokenizer"),
        ({"tokens": [12]}, "12"),
        ({"tokens": [1], "temperature": -1}, "temperature"),
        ({"tokens": [1], "top_p": 0}, "top_p"),
        ({"tokens": [1], "top_k": 0}, "top_k"),
        ({"tokens": [1], "stop": "."}, "stop token"),
        ({"tokens": [[1, 2]], "attention_mask": [[1]]}, "attention_mask"),
    ],
)
def test_a_bad_argument_is_named(model, arguments, text):
    with pytest.raises(pb.PullbackError, match=text):
        models.generate(model, **arguments)


def test_a_model_must_be_causal_and_have_positions_for_the_whole_text(tmp_path):
    with pytest.raises(pb.PullbackError, match="no causal language model"):
        models.generate(models.from_pretrained(checkpoint(tmp_path, "bert")), [1])
    short = models.from_pretrained(checkpoint(tmp_path, "gpt2", n_positions=6))
    assert models.generate(short, [1, 2], 4) == greedy(short, [1, 2], 4)
    with pytest.raises(pb.PullbackError, match="6 positions"):
        models.generate(short, [1, 2], 5)
