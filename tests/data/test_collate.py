import numpy as np
import pytest

import pullback as pb
from pullback import data


def only_batch(source, **options):
    (batch,) = data.Loader(source, 100, **options)
    return batch


def test_fields_nest_and_text_stays_text():
    batch = only_batch([{"name": name, "pair": (x, [x, 0.5])} for x, name in enumerate("ab")])
    assert batch["name"] == ["a", "b"]
    assert [np.asarray(x).tolist() for x in batch["pair"]] == [[0, 1], [[0, 0.5], [1, 0.5]]]


@pytest.mark.usefixtures("start_method")
def test_padding_gives_few_sizes_even_where_a_batch_is_not_ragged():
    source = [([1] * length, length) for length in (3, 32, 33, 0, 5, 5)]
    batches = list(data.Loader(source, 2, collate=data.pad(multiple=32), workers=1))
    assert [tokens.shape for tokens, _ in batches] == [(2, 32), (2, 64), (2, 32)]
    for tokens, lengths in batches:
        assert tokens.dtype == pb.int64
        expected = np.arange(tokens.shape[1]) < np.asarray(lengths)[:, None]
        np.testing.assert_array_equal(tokens, expected)


def test_each_field_may_have_its_own_filling_or_none():
    source = {"x": [[1], [2, 3]], "y": [[4], [5, 6]], "fixed": np.eye(2)}
    batch = only_batch(source, collate=data.pad(3, value={"y": -100, "fixed": None}))
    assert {name: np.asarray(x).tolist() for name, x in batch.items()} == {
        "x": [[1, 0, 0], [2, 3, 0]],
        "y": [[4, -100, -100], [5, 6, -100]],
        "fixed": [[1, 0], [0, 1]],
    }


@pytest.mark.usefixtures("start_method")
def test_a_collate_function_may_return_tensors_from_a_worker():
    batch = only_batch(np.arange(3.0), collate=lambda x: {"sum": pb.sum(pb.asarray(x))}, workers=1)
    assert float(batch["sum"]) == 3


@pytest.mark.parametrize(
    ("samples", "collate", "message"),
    [
        ([(1, [1]), (1, [1, 2])], None, r"field \[1\] has shape \(1,\) in one, and \(2,\)"),
        ([np.eye(2), np.eye(3)], data.pad(), r"shape \(2, 2\) in one, and \(3, 3\)"),
        ([(1, 2), (1, 2, 3)], None, "a tuple of 2 in one, and a tuple of 3"),
        ([{"a": 1}, {"b": 1}], None, r"\['a'\] in one, and a dict of \['b'\]"),
        ([{"a": 1.0}, {"a": None}], None, r"field \['a'\] is one value in one, and None"),
        ([None], None, "holds None"),
        ([[np.eye(2), 1]], None, "Return a tuple"),
        ([np.ones(1, np.uint8)], data.pad(value=-100), "uint8, with -100"),
        ([{"a": [1]}], data.pad(value={"b": 0}), "pad has the values"),
    ],
)
def test_samples_that_do_not_fit_together_say_how(samples, collate, message):
    with pytest.raises(pb.PullbackError, match=message):
        only_batch(samples, collate=collate)
