import collections
import copy
import dataclasses
import functools
import math
import types

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close, place, values_of


def overwritten(x):
    y = x * 1
    y[0] = 5 * y[1]
    return y.sum()


def accumulated(x):
    y = x * 1
    y *= x
    y[y > 2] = 0
    return y.sum()


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (lambda x: pb.where(x > 1, pb.sqrt(x), 0).sum(), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: pb.where(x != 0, 1 / x * pb.log(x), 0).sum(), [0, 1], [0, 1]),
        (lambda x: (x ** pb.asarray([3.0, 2, 0])).sum(), [-2, 0, 0], [12, 0, 0]),
        (lambda y: (pb.asarray([0.0, 2]) ** y).sum(), [2, 3], [0, 8 * math.log(2)]),
        (lambda x: nn.log_softmax(x)[1], [1000, 0], [-1, 1]),
        (lambda x: abs(x).max(), [4, -4, 1], [0.5, -0.5, 0]),
        (lambda x: x.min(), [1, 1, 1, 2], [1 / 3, 1 / 3, 1 / 3, 0]),
        (lambda x: pb.maximum(x, 1).sum(), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: pb.clip(x, 0, 1).sum(), [-1, 0, 0.5, 1, 2], [0, 1, 1, 1, 0]),
        (lambda x: (nn.relu(x) + abs(x)).sum(), [-1, 0, 1], [-1, 0, 2]),
        (lambda x: nn.MaxPool2d(2)(x.reshape(1, 2, 2, 1)).sum(), [0, 3, 3, 3], [0, 1, 0, 0]),
        (lambda x: (x * pb.without_derivative(x)).sum(), [2, 3], [2, 3]),
        (lambda x: x[pb.asarray([0, 0, -1])].sum(), [1, 2, 3], [2, 0, 1]),
        (lambda x: (x.astype(pb.float64) * x.astype(pb.int32)).sum(), [1.5, 2.5], [1, 2]),
        (lambda x: x.var(), [1, 3], [-1, 1]),
        (overwritten, [1, 2], [0, 6]),
        (accumulated, [1, 2], [2, 0]),
    ],
)
def test_gradient_at_kinks_ties_and_writes(gradient, function, point, expected):
    result = gradient(function, pb.asarray(point, dtype=pb.float32))
    assert result.dtype == pb.float32
    assert_close(result, expected)


def test_untaken_side_of_a_where_spoils_no_second_derivative(gradient):
    def slope(x):
        return pb.gradient(lambda x: (pb.where(x > 1, pb.sqrt(x), 0) ** 3).sum(), x).sum()

    assert_close(gradient(slope, pb.asarray([-1.0, 0, 4])), [0, 0, 0.375])


def test_second_derivative_passes_through_a_seed_of_zero(gradient):
    def slope(x):
        return pb.gradient(lambda x: pb.sin(x) ** 2, x)

    assert_close(gradient(slope, pb.asarray(0.0)), 2)


def test_gradients_nest_to_any_order(gradient):
    third = functools.reduce(lambda f, _: functools.partial(pb.gradient, f), range(3), pb.sin)
    assert_close(gradient(third, pb.asarray(0.5)), math.sin(0.5))


def test_nested_gradients_do_not_confuse_their_inputs(gradient):
    assert float(gradient(lambda x: x * pb.gradient(lambda y: x + y, x), pb.asarray(1.0))) == 1
    assert float(gradient(lambda x: x * pb.gradient(lambda y: x * y, x), pb.asarray(3.0))) == 6


def test_captured_tensor_is_a_constant(gradient):
    x = pb.asarray(3.0)
    assert float(gradient(lambda a: a * x, x)) == 3


def test_tensor_passed_twice_gets_each_partial_derivative(gradient):
    x = pb.asarray(3.0)
    assert [float(each) for each in gradient(lambda a, b: a * b * b, x, x)] == [9, 18]


def test_tensor_tied_within_a_tree_has_one_gradient(gradient):
    weight = pb.asarray(3.0)
    result = gradient(lambda pair: pair[0] * pair[1], [weight, weight])
    assert result[0] is result[1]
    assert float(result[0]) == 6


def test_gradient_has_the_structure_of_its_argument():
    @dataclasses.dataclass
    class Spring:
        stiffness: float
        name: str

    def function(tree, count, array):
        return tree["spring"].stiffness * tree["pair"][0] * count * array.sum()

    tree = {"spring": Spring(2.0, "a"), "pair": (3.0, pb.arange(2)), "unused": pb.ones(2)}
    result, count, array = pb.gradient(function, tree, 5, np.ones(1))
    assert values_of(result) == {"spring.stiffness": 15, "pair.0": 10, "unused": [0, 0]}
    assert (result["pair"][1], result["spring"].name, count) == (None, None, None)
    assert (array.dtype, array.tolist()) == (pb.float64, [30])


def test_printing_and_barriers_change_no_gradient(capsys):
    def function(x):
        y = pb.exp(x)
        print(y)
        pb.barrier()
        return y * y if y > 1 else y

    assert_close(pb.gradient(function, 1.0), 2 * math.e**2)
    assert "2.718" in capsys.readouterr().out


def test_seeds_of_outputs_add_up_and_a_missing_one_is_zero():
    def function(x):
        y = x * x
        return y, {"later": 3 * y, "again": y}

    _, pullback = pb.value_with_pullback(function, 2.0)
    assert float(pullback((1.0, {"later": 10.0, "again": 100.0}))) == 4 * 131
    assert float(pullback((1.0, None))) == 4


def test_pullback_survives_changes_of_the_input_and_the_value():
    x = pb.asarray([0.0, 1])
    value, pullback = pb.value_with_pullback(pb.exp, x)
    x += 1
    value *= 0
    pb.barrier()
    for scale in (1, 2):
        assert_close(pullback([scale, scale]), [scale, scale * math.e])


def test_has_aux_passes_anything_through():
    (value, extra), result = pb.value_with_gradient(
        lambda x: (x * x, ("a", x + 1)), 3.0, has_aux=True
    )
    assert (float(value), extra[0], float(extra[1]), float(result)) == (9, "a", 4, 6)


@pytest.mark.parametrize(
    "function", [lambda x: pb.ones(()), lambda x: pb.without_derivative(x).sum(), lambda x: 1.0]
)
def test_value_that_does_not_depend_on_the_input_gives_zeros_and_a_warning(function):
    with pytest.warns(pb.PullbackWarning, match=f"(?s)does not depend.*{place(1)}"):
        result = pb.gradient(function, pb.ones(2))
    assert result.tolist() == [0, 0]


@pytest.mark.parametrize(
    "holding", [lambda x: types.SimpleNamespace(parts=[x]), lambda x: collections.deque([x])]
)
def test_argument_that_holds_parameters_but_is_no_tree_gives_a_warning(holding):
    with pytest.warns(pb.PullbackWarning, match=f"(?s)not a tree.*{place(1)}"):
        assert pb.gradient(lambda holder, x: 2 * x, holding(pb.ones(2)), 1.0) == (None, 2)
    assert pb.gradient(lambda holder, x: 2 * x, holding(pb.arange(2)), 1.0) == (None, 2)


def test_discarded_without_derivative_warns_and_changes_nothing():
    def function(x):
        pb.without_derivative(x)
        return x * x

    with pytest.warns(pb.PullbackWarning, match=f"(?s)thrown away.*{place(-3)}"):
        assert float(pb.gradient(function, 3.0)) == 6


def test_without_derivative_that_is_kept_does_not_warn():
    kept = []
    kept.append(pb.without_derivative(pb.ones(())))
    kept.extend(map(pb.without_derivative, [pb.zeros(())]))
    assert values_of(kept) == {"0": 1, "1": 0}


def test_pythons_branches_loops_and_recursion_differentiate_as_written(gradient):
    def power(x, n):
        return x * power(x, n - 1) if n else 1

    def function(x):
        total = 0
        for n in range(9):
            if n == 1:
                continue
            try:
                total += power(x, n) * {0: 1, 2: 1, 3: 2}[n]
            except KeyError:
                break
        return total

    assert float(gradient(function, pb.asarray(3.0))) == 2 * 3 + 6 * 9


def test_loop_that_ends_on_a_value_differentiates_as_written():
    def root(x):
        y = x
        while abs(y * y - x) > 1e-6:
            y = (y + x / y) / 2
        return y

    assert_close(pb.gradient(root, 4.0), 0.25)
    assert_close(pb.gradient(lambda x: pb.gradient(root, x), 4.0), -1 / 32, 1e-3)


@pytest.mark.parametrize(
    "walk",
    [
        pb.leaves,
        pb.without_derivative,
        lambda tree: pb.map_leaves(pb.add, tree, tree),
        lambda tree: pb.move(tree, tree),
        lambda tree: pb.gradient(lambda _, x: x, tree, 1.0),
        lambda tree: pb.value_with_pullback(lambda x: [x, tree], 1.0)[1]([1.0, tree]),
    ],
)
@pytest.mark.parametrize("link", [lambda x: [x], lambda x: (x,), lambda x: {"next": x}])
def test_tree_may_be_deep_up_to_a_stated_limit(walk, link):
    def chain(depth):
        return functools.reduce(lambda tree, _: link(tree), range(depth), pb.ones(()))

    walk(chain(250))
    with pytest.raises(pb.PullbackError, match="more than 256 deep"):
        walk(chain(3000))


def test_chain_of_100_000_ops_needs_no_recursion():
    def function(x):
        for _ in range(100_000):
            x = -x
        return x * x

    assert float(pb.gradient(function, 3.0)) == 6


def test_changes_of_arguments_reach_the_caller():
    def function(x, state):
        x *= 2
        state["log"].append(x.sum())
        state["calls"] += 1
        del state["old"]
        return (x * x).sum()

    x, state = pb.ones(1), {"log": [], "calls": 0, "old": 1}
    assert pb.gradient(function, x, state)[0].tolist() == [8]
    assert (values_of([x, state]), state["calls"]) == ({"0": [2], "1.log.0": 2}, 1)
    assert "old" not in state


def test_floats_in_a_changed_container_go_back_as_they_came_unless_changed():
    def function(numbers):
        numbers[1] += numbers[0]
        return numbers[1]

    numbers = [1.0, 2.0]
    assert values_of(pb.gradient(function, numbers)) == {"0": 1, "1": 1}
    assert (type(numbers[0]), float(numbers[1])) == (float, 3)


def test_gradient_is_for_the_arguments_as_they_were_passed(gradient):
    def function(items, table):
        table["x"] = table["x"].sum()
        return items.pop(0) * 2 + table["x"] * 3

    result = gradient(function, [pb.ones(()), pb.ones(())], {"x": pb.ones(1)})
    assert values_of(result) == {"0.0": 2, "0.1": 0, "1.x": [3]}


def test_parameter_that_its_module_replaces_keeps_its_gradient(gradient):
    def function(model):
        model.weight = model.weight * 2
        model.remembered = model.weight * 3
        return model.remembered

    model = nn.Module()
    model.weight, model.remembered = pb.ones(()), pb.zeros(())
    assert values_of(gradient(function, model)) == {"weight": 6}
    assert values_of(model) == {"weight": 2, "remembered": 6}


def test_exception_leaves_no_tape_behind():
    x = pb.asarray(2.0)
    with pytest.raises(ZeroDivisionError):
        pb.gradient(lambda x: x * x + 1 / 0, x)
    assert float(pb.gradient(lambda x: x * x, x)) == 4


def test_lazy_layer_gets_a_gradient_at_its_first_use(gradient):
    layer = nn.Linear(None, 1)
    result = gradient(lambda layer: layer(pb.asarray([2.0, 3])).sum(), layer)
    assert values_of(result) == {"weight": [[2], [3]], "bias": [1]}
    assert layer.weight.shape == (2, 1)


def test_buffers_and_frozen_parameters_get_no_gradient(gradient):
    def function(model):
        model.count = model.count + 1
        return model(pb.ones(1)).sum() * model.count

    model = nn.Sequential(nn.Linear(1, 1).freeze(), nn.Linear(1, 1))
    model.count = nn.Buffer(pb.ones(()))
    result = gradient(function, model)
    assert (result.count, result[0].weight, float(result[1].bias)) == (None, None, 2)
    assert (type(model.count), float(model.count)) == (nn.Buffer, 2)


def test_copy_of_the_model_is_a_constant_even_when_sliced(gradient):
    student = nn.Sequential(nn.Linear(1, 1), nn.relu)
    teacher = copy.deepcopy(student)
    result = gradient(
        lambda model: (model[0](pb.ones(1)) + 5 * teacher[:1](pb.ones(1))).sum(), student
    )
    assert values_of(result) == {"0.weight": [[1]], "0.bias": [1]}


def _through_a_helper(model):
    def helper(x, depth):
        return helper(x, depth - 1) if depth else x * model.weight

    return lambda x: helper(x, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda model: lambda x: x * model.weight,
        lambda model: lambda x, weight=model.weight: x * weight,
        lambda model: lambda x, *, owner=model: x * owner.weight,
        lambda model: (lambda weights: lambda x: x * weights[0])([model.weight]),
        lambda model: model.scaled,
        lambda model: functools.partial(pb.multiply, model.weight),
        lambda model: pb.compile(model.scaled),
        _through_a_helper,
    ],
    ids=["closure", "default", "keyword", "list", "method", "partial", "compiled", "helper"],
)
@pytest.mark.parametrize("container", [list, tuple])
def test_modules_own_functions_reach_its_parameters(make, container):
    class Scale(nn.Module):
        def __init__(self):
            self.weight = pb.asarray(2.0)
            self.steps = container([make(self)])

        def scaled(self, x):
            return x * self.weight

    model = Scale()
    steps = list(model.steps)
    assert float(pb.gradient(lambda model: model.steps[0](3.0) + model.weight, model).weight) == 4
    assert list(model.steps) == steps


def test_gradients_of_modules_do_arithmetic():
    result = pb.gradient(lambda layer: layer(pb.asarray([2.0])).sum(), nn.Linear(1, 1))
    combined = -(np.float32(3) * result + result) / 2 - result * pb.asarray(1.0)
    assert values_of(combined) == {"weight": [[-6]], "bias": [-3]}
