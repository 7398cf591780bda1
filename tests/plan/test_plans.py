import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, plan
from pullback._base.errors import FormatError
from pullback._storage.container import Format
from pullback.graph import PythonOp, trace
from pullback.plan import Plan, Queue, Step, Workspace
from tests.graph import python_ops
from tests.graph.files import mutated
from tests.helpers import assert_close, counting, place, values_of

start = trace(lambda: {"count": 0, "total": 0, "done": False})
count = trace(lambda count: {"count": count + 1, "done": count + 1 == 5}, 0)
add = trace(lambda total, item: {"total": total + item}, 0, 0)
add_count = add.rename({"item": "count"})


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not any(x.name.startswith("pullback-plan") for x in threading.enumerate())


@pytest.fixture(params=["made", "loaded"])
def run(request, tmp_path):
    def run(steps, **values):
        job = Plan(steps)
        if request.param == "loaded":
            job.save(tmp_path / "job")
            job = plan.load(tmp_path / "job", allow=[python_ops.__name__])
        return job.run(Workspace(**values))

    return run


def numbers(workspace, *names):
    return [workspace[name].item() for name in names]


def test_steps_nest_and_repeat(run):
    workspace = run([Step(start), Step([Step(count, repeat=2), add_count], repeat=3)])
    assert numbers(workspace, "count", "total") == [6, 2 + 4 + 6]


@pytest.mark.parametrize(
    ("repeat", "expected"), [(None, [5, 10]), (1000, [5, 10]), (3, [3, 6]), (0, [0, 0])]
)
def test_a_step_stops_as_soon_as_its_value_is_true(run, repeat, expected):
    workspace = run([start, Step([count, add_count], repeat=repeat, until="done")])
    assert numbers(workspace, "count", "total") == expected


def test_copies_run_side_by_side_each_in_a_child_workspace(run):
    workspace = run([start, Step(add.rename({"item": "copy"}), repeat=2, copies=4)])
    assert [int(child["total"]) for child in workspace.children] == [0, 2, 4, 6]
    assert (int(workspace["total"]), "copy" in workspace) == (0, False)


def test_branches_really_overlap():
    meeting = threading.Barrier(3, timeout=60)
    meet = PythonOp(lambda x: meeting.wait())
    workspace = Plan(Step(trace(lambda copy: {"place": meet(copy)}, 0), copies=3)).run()
    assert sorted(int(child["place"]) for child in workspace.children) == [0, 1, 2]


def test_each_copy_draws_its_own_numbers_and_a_seed_repeats_them(run):
    draw, results = trace(lambda: {"x": pb.random.uniform()}), []
    for _ in range(2):
        pb.random.seed(3)
        results.append([float(child["x"]) for child in run(Step(draw, copies=3)).children])
    assert results[0] == results[1] and len(set(results[0])) == 3


def test_a_reader_feeds_a_consumer_in_order_through_a_queue(run):
    queue, rows = Queue(2), python_ops.rows_of([1.0, 2.0, 3.0, 4.0, 5.0])

    def read(count):
        value, is_last = rows(count)
        return {"value": value, "done": is_last, "count": count + 1}

    digits = trace(lambda number, digit: {"number": 10 * number + digit}, 0.0, 0.0)
    turn = Step([trace(read, 0), queue.put("value")])
    reader = Step([Step(turn, until="done"), queue.close()])
    consumer = Step([queue.get("digit"), digits], until=queue)
    workspace = run([start, Step([reader, consumer], parallel=True)], number=0.0)
    assert float(workspace["number"]) == 12345


def test_many_readers_and_many_consumers_lose_no_item(run):
    queue = Queue(1)
    readers = Step([Step([count, queue.put("count")], repeat=20, copies=3), queue.close()])
    consumers = Step([queue.get("item"), add], until=queue, copies=2)
    workspace = run([start, Step([readers, consumers], parallel=True)])
    assert sum(int(child["total"]) for child in workspace.children) == 3 * sum(range(21))


def test_a_consumer_ends_an_endless_reader_by_closing_the_queue(run):
    queue = Queue(3)
    reader = Step([count, queue.put("count")], until=queue)
    consumer = Step([Step([queue.get("item"), add], repeat=4), queue.close()])
    workspace = run([start, Step([reader, consumer], parallel=True)])
    assert int(workspace["total"]) == 10
    assert 4 <= int(workspace["count"]) <= 4 + 3 + 1


def test_a_wait_that_can_never_end_is_an_error(run):
    queue = Queue(2)
    with pytest.raises(RuntimeError, match=f"queue is full.*\n  at .*{place(1)}"):
        run([start, Step(queue.put("count"), repeat=3)])
    with pytest.raises(RuntimeError, match="queue is empty"):
        run([start, Step([queue.put("count"), Step(queue.get("x"), until=queue)], parallel=True)])
    with pytest.raises(RuntimeError, match="queue is closed"):
        run([queue.close(), queue.get("x")])


def test_a_failure_stops_every_other_step_and_names_its_lines(run):
    queue, table, op_line = Queue(1), pb.arange(3), place(1)
    lookup = trace(lambda count: {"count": count + 1, "row": table[count]}, 0)
    failing, step_line = Step(lookup, repeat=10), place()
    endless = Step(trace(lambda: {"never": False}), until="never")
    with pytest.raises(IndexError, match=f"Index 3 .*\n  at .*{op_line}") as caught:
        run([start, Step([endless, queue.get("x"), failing], parallel=True)])
    assert caught.value.__notes__[0].endswith(step_line)


def test_ctrl_c_stops_every_branch():
    def interrupt(count):
        if count == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return count + 1

    endless = trace(lambda count: {"count": PythonOp(interrupt)(count), "never": False}, 0)
    with pytest.raises(KeyboardInterrupt):
        Plan([start, Step([Queue(1).get("x"), Step(endless, until="never")], parallel=True)]).run()


def test_a_graph_that_fails_has_written_nothing():
    table, workspace = pb.arange(3), Workspace(count=0)
    lookup = trace(lambda count: {"count": count + 1, "row": table[count]}, 0)
    with pytest.raises(IndexError):
        Plan(Step(lookup, repeat=10)).run(workspace)
    assert numbers(workspace, "count", "row") == [3, 2]


def test_graphs_share_a_model_through_the_workspace(run):
    model, optimizer = nn.Linear(1, 1), optim.SGD(lr=1.0)
    x = np.array([[0], [1]], np.float32)

    def update(lr):
        optimizer.lr = lr
        optimizer.update(model, pb.gradient(lambda m: nn.mse_loss(m(x), 3 * x + 1), model))

    before = values_of(model)
    steps = [Step(trace(update, 0.0), repeat=100), trace(lambda: {"y": model(2 * x)})]
    assert_close(run(steps, lr=0.5)["y"], [[1], [7]], 1e-3)
    assert values_of(model) == before


def test_each_graph_compiles_once_and_a_plan_can_be_run_again():
    job = Plan([start, Step([count, add_count], repeat=50)])
    job.run()
    with counting() as counted:
        assert int(job.run()["total"]) == 1275
    assert (counted.compilations, counted.compiled_runs) == (0, 101)


def test_one_model_under_two_names_gets_a_warning():
    model = nn.Linear(1, 1)

    def decay():
        model.bias *= 0.5

    with pytest.warns(pb.PullbackWarning, match="changes 'model.bias'.* as 'bias'"):
        Plan([trace(decay), trace(model, pb.ones((1, 1)))])


def test_show_prints_values(run, capsys):
    run([start, Step([count, plan.show("count", "done")], repeat=2)])
    assert capsys.readouterr().out == "count=1 done=False\ncount=2 done=False\n"


def nested(depth):
    return Step(nested(depth - 1)) if depth else start


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Step(print), "pb.graph.trace"),
        (lambda: Step(start, repeat=-1), "repeat must be at least 0"),
        (lambda: Step(start, until=True), "`until` is"),
        (lambda: Step(Step(start, copies=20), copies=20), "256 parts"),
        (lambda: nested(33), "nest 32 deep"),
        (lambda: Queue(0), "at least 1"),
        (lambda: Plan([(q := Queue(1)).put("a"), q.get("a", "b")]), "has 2 values"),
        (lambda: Plan(Step(start, until=Queue(1))), "neither puts to nor gets from"),
        (lambda: Plan([start, Step(count, until="dnoe")]).run(), "reads 'dnoe'"),
        (lambda: Plan([count, start]).run(), "holds no 'count'"),
        (lambda: Plan(count).run(Workspace(count=[1, 2])), r"'count' of shape \(\)"),
        (lambda: Plan(Step(start, until="x")).run(Workspace(x=[1, 2])), "needs one value"),
        (lambda: Plan(count).run({"count": 1}), "runs on a Workspace"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(pb.PullbackError, match=message):
        make()


VERSION_1 = Path(__file__).with_name("version-1.plan")


def test_a_file_of_version_1_still_runs_and_saves_to_its_own_bytes(tmp_path):
    job = plan.load(VERSION_1)
    # Two copies each put 1, 2 and 3 in a queue. Their sum is multiplied by `scale`.
    assert float(job.run(Workspace(scale=0.5))["total"]) == 6
    job.save(tmp_path / "job")
    assert (tmp_path / "job").read_bytes() == VERSION_1.read_bytes()


def test_a_file_of_version_2_still_runs_at_any_size():
    # Three times, it appends to `x` the sum of its last two elements.
    job = plan.load(Path(__file__).with_name("version-2.plan"))
    assert job.run(Workspace(x=[1, 1, 2]))["x"].tolist() == [1, 1, 2, 3, 5, 8]


def test_an_edited_plan_is_refused_or_is_a_plan(tmp_path):
    content, arrays = Format("plan", 1).load(VERSION_1)
    generator, refused = random.Random(0), 0
    for _ in range(300):
        steps = mutated({key: content[key] for key in ("step", "queues")}, generator)
        Format("plan", 1).write(tmp_path / "job", content | steps, arrays)
        try:
            assert repr(plan.load(tmp_path / "job")).startswith("Plan([")
        except FormatError:
            refused += 1
    assert 100 < refused < 300
