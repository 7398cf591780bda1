from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from tests.helpers import assert_close, counting

BRANCHES = [pb.sin, lambda x: 2, lambda x: x * x, lambda x: 0.1, pb.exp]


def test_switch_runs_and_differentiates_the_chosen_branch(mode):
    x = pb.asarray(0.5, dtype=pb.float64)
    both = pb.compile(
        lambda i, x: pb.value_with_gradient(lambda x: x + pb.switch(i, BRANCHES, x), x)
    )
    expected = [(np.sin(0.5), np.cos(0.5)), (2, 0), (0.25, 1), (0.1, 0), (np.exp(0.5),) * 2]
    for index in (0, 1, 2, 3, 4, -3):
        assert_close(both(pb.asarray(index), x), np.add(expected[index], (0.5, 1)), 1e-12)
    assert pb.switch(2, BRANCHES, x) == 0.25 and pb.switch(pb.asarray(0), [pb.negative], x) == -0.5


def test_only_the_chosen_branch_has_effects(mode):
    counts = [pb.zeros(()) for _ in range(3)]
    branches = [lambda x=x: x.__iadd__(1) * 0 for x in counts]
    pb.scan(lambda _, i: (None, pb.switch(i, branches)), None, pb.asarray([2, 0, 2]))
    assert [x.item() for x in counts] == [1, 0, 2]


@pytest.mark.parametrize(
    ("index", "branches", "message"),
    [
        (2, [pb.sin, pb.cos], "Index 2 is out of range"),
        (np.asarray(-3), [pb.sin, pb.cos], "Index -3 is out of range"),
        (0.5, [pb.sin, pb.cos], "An index"),
        ([0, 1], [pb.sin, pb.cos], "one value"),
        (0, [], "a list of functions"),
        (np.asarray(0), [pb.sin, pb.cos, pb.sum], "branches of switch disagree"),
    ],
)
def test_mistakes_in_a_switch_are_explained(index, branches, message):
    with pytest.raises(pb.PullbackError, match=message):
        pb.switch(index, branches, pb.ones(2)).tolist()


def counted(x):
    def step(total, row):
        pb.print("row", row, {"total": total})
        pb.cond(row > 1, lambda: pb.print("large", end="!\n"), lambda: None)
        return total + row * row, None

    return pb.scan(step, pb.zeros(()), x)[0]


LINES = "row 1.0 {'total': 0.0}\nrow 2.0 {'total': 1.0}\nlarge!\n"


def test_print_happens_at_each_turn_even_if_nothing_is_read(mode, capsys):
    counted(pb.asarray([1.0, 2.0]))
    assert capsys.readouterr().out == LINES


@pytest.mark.parametrize("function", [counted, pb.checkpoint(counted)])
def test_a_compiled_gradient_prints_once_at_every_call(function, capsys):
    gradient, x = pb.compile(lambda x: pb.gradient(function, x)), pb.asarray([1.0, 2.0])
    for _ in range(4):
        assert gradient(x).tolist() == [2, 4]
        assert capsys.readouterr().out == LINES
    assert pb.gradient(function, x).tolist() == [2, 4]
    assert capsys.readouterr().out == LINES


def test_members_print_only_their_own_turns(mode, capsys):
    def count(n):
        pb.print("start")
        pb.while_loop(lambda i: i < n, lambda i: pb.print(n, i, sep=":") or i + 1, 0)

    pb.vmap(count)(pb.asarray([1, 0, 2]))
    assert sorted(capsys.readouterr().out.split()) == ["1:0", "2:0", "2:1", *["start"] * 3]


def test_a_number_that_changes_compiles_nothing(capsys):
    step = pb.compile(lambda n, x: pb.print(n, n / 2, x + 1))
    for n in range(4):  # As for any integer argument, the first few lead to a program for all.
        step(n, pb.ones(2))
    with counting() as counts:
        for n in range(4, 20):
            step(n, pb.ones(2))
    lines = "".join(f"{n} {n / 2} [2. 2.]\n" for n in range(20))
    assert (capsys.readouterr().out, counts.compilations) == (lines, 0)


def test_a_saved_graph_prints_in_turn_and_has_no_weight_for_it(tmp_path, capsys):
    x = pb.asarray([1.0, 2.0])
    pb.graph.trace(counted, x).save(tmp_path / "counted")
    graph = pb.graph.load(tmp_path / "counted")
    assert not graph.weights and not capsys.readouterr().out

    def between(x):
        pb.print("first", sep=None, end=None)
        graph(x), graph(x)
        pb.print("last")

    for function in (between, *[pb.compile(between)] * 3):
        function(x)
        assert capsys.readouterr().out == f"first\n{LINES}{LINES}last\n"
    graph(x)
    assert capsys.readouterr().out == LINES
    pb.vmap(graph)(x[None])
    assert capsys.readouterr().out == LINES


def tapped(effect):
    tap = pb.custom_derivative(lambda x: +x)
    pb.derivative_of(tap)(lambda x: (x, lambda seed: (effect(seed), seed)[1]))
    return lambda x: tap(x) ** 2


@pytest.mark.parametrize(
    "total",
    [
        lambda f, x: f(x[0]) + f(x[1]),
        lambda f, x: pb.scan(lambda total, row: (total + f(row), None), 0.0, x)[0],
        lambda f, x: pb.vmap(f)(x).sum(),
    ],
)
def test_a_rule_prints_its_seed_in_every_backward_pass(total, capsys):
    square, x = tapped(pb.print), pb.asarray([1.0, 2.0])
    gradient = pb.compile(lambda x: pb.gradient(lambda x: total(square, x), x))
    for _ in range(3):
        assert gradient(x).tolist() == [2, 4]
        assert sorted(capsys.readouterr().out.split()) == ["2.0", "4.0"]
    assert total(square, x) == 5 and not capsys.readouterr().out


def test_compiling_keeps_what_a_rule_does_to_a_tensor():
    seen = pb.zeros(())
    square = tapped(seen.__iadd__)
    gradient = pb.compile(lambda x: pb.gradient(square, x))
    assert [gradient(pb.asarray(3.0)).item() for _ in range(4)] == [6] * 4 and seen == 24


def test_sizes_that_vary_print_as_numbers(capsys):
    def show(x):
        pb.print(x.shape, x.shape[0] / 4)
        return x + 1

    graph = pb.graph.trace(show, pb.graph.free(pb.ones((2, 3)), batch=0))
    for function in (pb.compile(show), graph):
        for rows in (2, 2, 3, 3, 4, 5, 6):
            function(pb.ones((rows, 3)))
            assert capsys.readouterr().out == f"({rows}, 3) {rows / 4}\n"


def test_tracing_a_print_does_not_disturb_another_threads_loop(capsys):
    x = pb.asarray([1.0, 2.0])

    def total():
        return pb.scan(lambda total, row: (total + row, None), 0.0, pb.arange(3.0))[0].item()

    def step(_, row):
        pb.print(row)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(total).result() == 3
        return None, None

    pb.scan(step, None, x)
    assert capsys.readouterr().out == "1.0\n2.0\n"
