"""Weights from shards and from workspaces, and files whose headers are wrong."""

import json

import numpy as np
import pytest
import safetensors.numpy

import pullback as pb
from pullback import nn, plan
from pullback._storage import mapping
from pullback._storage.folder import Folder
from pullback.nn import _weights
from tests.helpers import values_of


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


def sharded(model, url, **changes):
    shards = {path: f"part-{path[0]}.safetensors" for path in pb.leaves(model)}
    for name in set(shards.values()):
        arrays = {
            k: np.asarray(x).T.copy() for k, x in pb.leaves(model).items() if shards[k] == name
        }
        Folder(url).write(name, safetensors.numpy.save(arrays))
    Folder(url).write("index.json", json.dumps({"weight_map": shards | changes}).encode())
    return f"{url}/index.json"


def test_shards_load_through_their_index_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_PIECE", 8)
    for url in (tmp_path, "memory://shards"):
        saved, loaded = network(), network()
        nn.load_weights(loaded, sharded(saved, url), layout="torch")
        assert values_of(loaded) == values_of(saved)


@pytest.mark.parametrize(
    ("shard", "text"),
    [
        ("gone.safetensors", "no file .*gone"),
        ("part-0.safetensors", "lacks 1.bias"),
        ("../part-1.safetensors", "beside it"),
        (5, "is no index"),
    ],
)
def test_a_bad_index_changes_nothing(tmp_path, shard, text):
    before = values_of(model := network())
    with pytest.raises(pb.PullbackError, match=text):
        nn.load_weights(model, sharded(network(), tmp_path, **{"1.bias": shard}), layout="torch")
    assert values_of(model) == before


def test_a_model_is_found_in_a_workspace(tmp_path):
    first, second, model, path = network(), network(), network(), tmp_path / "job.workspace"
    plan.Workspace(net=first, lr=0.1, state={"0": {"weight": {"mean": 1.0}}}).save(path)
    assert nn.load_weights(model, path) == ([], [])
    assert values_of(model) == values_of(first)
    with pytest.raises(pb.PullbackError, match=r"(?s)Unexpected.*1\.bias"):
        nn.load_weights(model[:1], path)

    plan.Workspace(net=first, average=second, lr=0.1).save(path)
    with pytest.raises(pb.PullbackError, match="Choose one"):
        nn.load_weights(model, path)
    nn.load_weights(model, path, rename={"average": ""})
    assert values_of(model) == values_of(second)
    plan.Workspace(pb.leaves(first), lr=0.1).save(path)
    nn.load_weights(model, path)
    assert values_of(model) == values_of(first)


def test_a_plan_trains_a_model_that_it_closes_over(tmp_path):
    model = nn.Linear(1, 1)
    expected = float(model.weight) + 3

    def step():
        model.weight += 1
        return {"sum": model.weight + model.bias}

    plan.Plan([plan.Step([pb.graph.trace(step)], repeat=3)]).run().save(tmp_path / "workspace")
    nn.load_weights(model, tmp_path / "workspace")
    assert float(model.weight) == pytest.approx(expected)


def test_an_interrupted_load_leaves_no_mixture_of_old_and_new(tmp_path, monkeypatch):
    calls = []

    def copy_into(target, source):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        mapping.copy_into(target, source)

    nn.save_weights(saved := network(), tmp_path / "weights")
    monkeypatch.setattr(_weights, "copy_into", copy_into)
    with pytest.raises(KeyboardInterrupt):
        nn.load_weights(model := network(), tmp_path / "weights")
    assert values_of(model) == values_of(saved)


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [3], "data_offsets": [0, 8]},
        {"shape": [3], "data_offsets": [0, 12]},
        {"shape": [1], "data_offsets": [4, 8]},
        {"shape": [1], "data_offsets": [0, 4]},
        {"shape": [-1, -2], "data_offsets": [0, 8]},
        {"shape": [2.0], "data_offsets": [0, 8]},
        {"shape": [2]},
    ],
)
def test_a_header_that_does_not_fit_the_file_is_an_error(tmp_path, entry):
    header = json.dumps({"x": {"dtype": "F32", **entry}}).encode()
    (tmp_path / "bad").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(pb.PullbackError, match="bad is damaged"):
        nn.load_weights({"x": pb.zeros(2)}, tmp_path / "bad")
