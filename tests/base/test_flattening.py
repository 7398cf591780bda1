import types

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._base import trees


def test_values_are_listed_depth_first_with_their_owners_and_repeats():
    x = pb.asarray(1)
    tree = {"a": [x, (2, x)]}
    tree["self"] = tree
    flat = trees.flatten(tree)
    assert flat.owners == [-1, 0, 1, 1, 3, 3, 0]
    assert [flat.path(n) for n in range(7)] == ["", "a", "a.0", "a.1", "a.1.0", "a.1.1", "self"]
    assert flat.repeats == {5: 2, 6: 0}
    other = flat.unflatten({2: "x"})
    assert other["a"] == ["x", (2, "x")]
    assert other["self"] is other is not tree


def test_ties_may_be_limited_to_modules():
    x, layer = pb.asarray(1.0), nn.Module()
    layer.a = layer.b = x
    state = [x, x, layer]
    state.append(state)
    flat = trees.flatten(state, ties_in=nn.Module)
    assert {flat.path(n): flat.path(first) for n, first in flat.repeats.items()} == {
        "2.b": "2.a",
        "3": "",
    }


def test_diff_finds_changes_in_whatever_the_readers_enter():
    readers = trees.Readers(
        lambda kind: (
            (lambda x: dict(vars(x))) if kind is types.SimpleNamespace else trees.readers[kind]
        )
    )
    state = types.SimpleNamespace(beta=0.5, gone=1, seen=[1], name="a" * 9)
    flat = trees.flatten(state, readers)
    state.beta, state.name = 0.25, "".join(["a"] * 9)
    state.seen.append(2)
    del state.gone
    assert flat.diff() == [
        (0, "beta", 0.5, 0.25),
        (0, "gone", 1, trees.MISSING),
        (3, 1, trees.MISSING, 2),
    ]
    for position, now in flat.changed().items():
        trees.update(flat.values[position], now, flat.contents[position])
    assert vars(state) == {"beta": 0.5, "gone": 1, "seen": [1], "name": "a" * 9}


@pytest.mark.parametrize(
    "make",
    [
        lambda words: words,
        lambda words: {word: n for n, word in enumerate(words)},
        lambda words: [[word, word] for word in words],
    ],
    ids=["list", "dict", "pairs"],
)
def test_a_vocabulary_is_not_walked_until_it_holds_a_tensor(make):
    model = nn.Module()
    model.words = make([str(n) for n in range(500)])
    assert len(trees.flatten(model).values) == 2
    assert pb.map_leaves(pb.abs, model).words is not model.words
    model.words[498] = np.ones(2)
    assert pb.leaves(model) == {}
    model.words[499] = pb.asarray(1)
    assert list(pb.leaves(model)) == ["words.499"]


def test_a_tied_part_takes_the_first_counterpart_that_exists():
    shared = [pb.asarray(1)]
    total = pb.map_leaves(pb.add, [shared, shared], [None, [pb.asarray(2)]])
    assert [int(part[0]) for part in total] == [3, 3]


def test_a_module_prints_a_list_of_layers_that_contains_itself():
    model = nn.Module()
    model.layers = [nn.Dropout(0.5)]
    model.layers.append(model.layers)
    assert repr(model).count("layers.0: Dropout") == 1
