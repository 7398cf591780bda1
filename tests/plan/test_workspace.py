import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback.plan import Workspace
from tests.helpers import values_of


def test_numbers_lists_and_trees_become_named_tensors():
    workspace = Workspace({"a.b": 1}, lr=0.5, sizes=[[1], [2]], model=nn.Linear(2, 1))
    assert list(workspace) == ["a.b", "lr", "sizes", "model.weight", "model.bias"]
    assert (workspace["lr"].dtype, workspace["sizes"].shape) == (pb.float32, (2, 1))
    assert repr(workspace).startswith("Workspace(a.b=1, lr=0.5, sizes=int64 (2, 1), ")


def test_a_workspace_holds_values_and_not_the_callers_objects():
    workspace = Workspace(tensor=(tensor := pb.zeros(1)), array=(array := np.zeros(1)))
    tensor += 1
    array += 1
    assert values_of(dict(workspace)) == {"tensor": [0], "array": [0]}


def test_a_child_sees_its_parent_but_never_changes_it():
    parent = Workspace(a=1, b=2)
    child, sibling = parent.child(), parent.child(c=5)
    child["a"] += 10
    parent["b"] = 3
    assert values_of(dict(child)) == {"a": 11, "b": 3}
    assert values_of(dict(sibling)) == {"a": 1, "b": 3, "c": 5}
    del child["a"]
    assert int(child["a"]) == 1
    with pytest.raises(KeyError, match="no 'a' of its own"):
        del child["a"]


def test_a_workspace_is_saved_and_loaded(tmp_path):
    Workspace(a=[1.5, 2], done=True).child(b=3).save(tmp_path / "file")
    assert values_of(dict(Workspace.load(tmp_path / "file"))) == {"a": [1.5, 2], "b": 3, "done": 1}


def test_saved_weights_load_as_a_workspace(tmp_path):
    nn.save_weights({"model": (model := nn.Linear(2, 1))}, tmp_path / "file")
    expected = {"model.bias": model.bias.tolist(), "model.weight": model.weight.tolist()}
    assert values_of(dict(Workspace.load(tmp_path / "file"))) == expected


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_goes_its_own_way(duplicate):
    original = Workspace(a=1).child(b=2)
    other = duplicate(original)
    other["a"] += 10
    other["b"] += 10
    assert values_of(dict(original)) == {"a": 1, "b": 2}
    assert values_of(dict(other)) == {"a": 11, "b": 12}


@pytest.mark.parametrize("value", ["text", None, print])
def test_what_is_no_tensor_is_refused(value):
    with pytest.raises(TypeError):
        Workspace(a=value)


def test_a_file_of_version_1_still_loads():
    workspace = Workspace.load(Path(__file__).with_name("version-1.workspace"))
    assert {name: x.tolist() for name, x in workspace.items()} == {"rate": 0.5, "counts": [0, 1, 2]}
