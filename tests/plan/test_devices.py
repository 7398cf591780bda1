import numpy as np

import pullback as pb
from pullback import nn, optim, plan
from pullback._backends.xla import memory
from pullback.graph import trace
from pullback.plan import Plan, Step, Workspace
from tests.helpers import assert_close


def test_a_value_is_copied_to_a_device_once_for_all_graphs_and_turns(tmp_path, monkeypatch):
    table = pb.asarray(np.arange(7, dtype=np.float32))
    total = trace(lambda: {"total": table.to_device("xla-cpu:1").sum()})
    peak = trace(lambda total: {"share": table.to_device("xla-cpu:1").max() / total}, 0.0)
    Plan(Step([total, peak], repeat=3)).save(tmp_path / "job")
    shapes, copied = [], memory.copied

    def noting(values, device):
        shapes.extend(value.type.shape for value in values)
        return copied(values, device)

    monkeypatch.setattr(memory, "copied", noting)
    share = plan.load(tmp_path / "job").run()["share"]
    assert (share.device, shapes) == ("xla-cpu:1", [(7,)])
    assert_close(share, 6 / 21)


def test_a_plan_and_its_branches_run_on_the_device_of_the_caller(tmp_path):
    model, optimizer = nn.Linear(1, 1, bias=False), optim.SGD(0.25)
    model.weight[...] = 1

    def update(x):
        optimizer.update(model, pb.gradient(lambda m: (m(x) ** 2).sum(), model))

    Plan(Step(trace(update, pb.ones((1, 1))), repeat=2, copies=2)).save(tmp_path / "job")
    with pb.device("xla-cpu:1"):
        workspace = plan.load(tmp_path / "job").run(Workspace(x=[[1.0]]))
    for child in workspace.children:
        assert (child["model.weight"].device, child["model.weight"].item()) == ("xla-cpu:1", 0.25)


def test_a_graph_that_was_traced_on_a_device_loads_on_the_host(tmp_path):
    with pb.device("xla-cpu:1"):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm(2))
        trace(model, x := pb.eye(2)).save(tmp_path / "graph")
    y = pb.graph.load(tmp_path / "graph")(np.eye(2))
    assert y.device == "cpu"
    assert_close(y, np.asarray(model(x)), 1e-3)
