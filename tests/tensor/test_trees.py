import copy
import dataclasses
import pickle
from typing import NamedTuple

import pytest

import pullback as pb
from pullback import nn
from tests.helpers import values_of


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object
    name: str = "box"


def tree():
    tied = pb.asarray(1)
    return {"a": [tied, (None, pb.asarray(2))], 7: Pair(Box(pb.asarray(3)), tied), "n": 1.5}


def test_leaves_lists_each_tensor_once_by_its_first_path():
    assert values_of(tree()) == {"a.0": 1, "a.1.1": 2, "7.first.content": 3}


@pytest.mark.parametrize(
    "duplicate",
    [lambda x: pb.map_leaves(pb.abs, x), copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["map_leaves", "deepcopy", "pickle"],
)
def test_copies_keep_structure_and_ties(duplicate):
    original = tree()
    other = duplicate(original)
    assert values_of(other) == values_of(original)
    assert other["a"][0] is other[7].second is not original["a"][0]
    assert (type(other[7]), other[7].first.name, other["n"]) == (Pair, "box", 1.5)


def test_map_leaves_matches_trees_by_path():
    first, second = {"x": pb.asarray(5), "y": pb.asarray(7)}, {"y": pb.asarray(1), "x": None}
    assert values_of(pb.map_leaves(pb.subtract, first, second)) == {"x": 5, "y": 6}


def test_map_leaves_keeps_buffers_and_frozen_parameters():
    model = nn.Sequential(nn.Linear(1, 1).freeze(), nn.Linear(1, 1))
    model.count = nn.Buffer(pb.zeros(()))
    mapped = pb.map_leaves(pb.negative, model)
    assert list(pb.leaves(pb.gradient(lambda m: m(pb.ones(1))[0], mapped))) == [
        "1.weight",
        "1.bias",
    ]


def test_tree_may_contain_itself():
    cycle = [pb.asarray(1)]
    cycle.append(cycle)
    mapped = pb.map_leaves(pb.negative, cycle)
    assert mapped[1] is mapped
    assert values_of(mapped) == {"0": -1}
    assert int(pb.compile(lambda tree: tree[1][1][0] + 1)(cycle)) == 2


@pytest.mark.parametrize("order", [1, -1])
def test_trees_that_differ_are_refused(order):
    trees = [{"a": pb.ones(1)}, {"a": pb.ones(1), "b": [pb.ones(1)]}][::order]
    with pytest.raises(ValueError, match=r"differ.*'b'"):
        pb.map_leaves(pb.add, *trees)
