import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import pullback as pb
from pullback import data, nn, optim, plan, train
from tests.graph import python_ops


@pytest.fixture
def inspect(command):
    def inspect(*arguments):
        code, printed = command("inspect", *arguments)
        assert code == 0, printed
        return re.sub(" +", " ", printed).splitlines()

    return inspect


@pytest.mark.parametrize("run_dir", ["run", "memory://inspected/run"])
def test_a_run_folder_and_its_snapshots(inspect, run_dir):
    model = nn.Linear(1, 1, bias=False, weight_init=pb.zeros)
    loader = data.Loader((np.ones((1, 1)), np.full((1, 1), 8.0)), 1)
    callbacks = [train.Snapshots(only=["model"])]
    train.Learner(
        model, optim.SGD(0.25), nn.mse_loss, loader, callbacks=callbacks, run_dir=run_dir
    ).fit(epochs=2)
    lines = inspect(run_dir)
    assert lines[-3:] == ["epoch step train/loss", "1 1 64.0000", "2 2 16.0000"]
    assert "fit ended (goal: epoch 2)" in lines
    newest = next(line.removeprefix("newest ") for line in lines if line.startswith("newest "))
    assert {"step 2", "objects model, optimizer", "model.weight float32 (1, 1)"} < {
        *inspect(newest)
    }
    assert "objects model" in inspect(f"{run_dir}/snapshots/model-000001-step-1.safetensors")


def test_a_graph_and_a_plan(inspect):
    graph = pb.graph.trace(nn.Linear(4, 2), pb.zeros((3, 4)))
    graph.save("graph")
    assert {"inputs x: float32 (3, 4)", "tensors 2, with 10 numbers in 40 B"} < {*inspect("graph")}
    assert "graph(x: float32 (3, 4)):" in inspect("graph", "--full")
    plan.Plan(plan.Step(graph, repeat=5)).save("plan")
    assert {"kind plan", "reads x", " ], repeat=5),"} < {*inspect("plan")}


def test_free_axes_and_their_conditions(inspect):
    pb.graph.trace(nn.Conv1d(1, 2, 3), pb.graph.free(pb.ones((1, 5, 1)), time=1)).save("graph")
    printed = str(inspect("graph"))
    assert "float32 (1, time - 2, 2)" in printed and "time >= 3" in printed


def test_python_ops_are_loaded_only_with_permission(command, inspect):
    pb.graph.trace(python_ops.scaled_sine(2), 0.0).save("graph")
    code, printed = command("inspect", "graph")
    assert code == 1 and "--allow" in printed
    assert "kind graph" in inspect("graph", "--allow", python_ops.__name__)


def test_weights_workspaces_and_files_from_elsewhere(inspect):
    nn.save_weights(nn.Linear(4, 2), "weights", layout="torch")
    assert {"kind file of weights", "layout torch", "weight float32 (2, 4)"} < {*inspect("weights")}
    plan.Workspace(lr=0.1).save("space")
    assert "kind workspace" in inspect("space")
    safetensors.numpy.save_file({f"\x1b{n:02}": np.zeros(2) for n in range(30)}, "plain")
    assert "\\x1b15 float64 (2,)" in {*inspect("plain", "--full")} - {*inspect("plain")}


def test_what_cannot_be_summarised_gets_a_message(command):
    nn.save_weights(nn.Linear(4, 2), "flipped")
    content = Path("flipped").read_bytes()
    Path("flipped").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    Path("notes.txt").write_text("Some notes")
    Path("run").mkdir()
    Path("run/log.jsonl").write_text("[1]")
    for path, said in {
        "flipped": "checksum",
        "notes.txt": "is no safetensors file",
        ".": "no run folder",
        "run": "log.jsonl is damaged",
        "absent/": "There is no",
    }.items():
        code, printed = command("inspect", path)
        assert code == 1 and said in printed
