"""Compiling never changes the answer.

Each scenario takes a decorator, and yields what it observes. It is played once with `pb.compile`
and once eagerly with a decorator that does nothing, for long enough to trace, follow and replay.
"""

import argparse
import collections
import copy
import dataclasses
import functools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback._tensor import generator

CALLS = 7
SCENARIOS = []

scale = 1.0
total = None


def scenario(function):
    SCENARIOS.append(function)
    return function


def batches(shape=(3,)):
    values = np.random.default_rng(0).normal(size=(CALLS, *shape)).astype(np.float32)
    return [pb.asarray(each) for each in values]


def play(function, decorator):
    pb.random.seed(1)
    random.seed(1)
    np.random.seed(1)
    observed = []
    for seen in function(decorator):
        tensors = pb.leaves(seen)
        observed.append({path: np.asarray(x) for path, x in tensors.items()} or {"": seen})
    pb.set_default_float(pb.float32)
    return observed


@scenario
def changed_global(compiled):
    global scale
    function = compiled(lambda x: x * scale)
    for scale in (1.0, 2.0, 1.0):  # noqa: B007
        yield from map(function, batches())


def _scaled(x):
    return x * scale


@scenario
def changed_global_of_a_helper(compiled):
    global scale
    function = compiled(lambda x: [_scaled(row) for row in x])
    for scale in (1.0, 2.0):  # noqa: B007
        yield from map(function, batches())


@scenario
def changed_attribute_of_a_python_module(compiled):
    this = sys.modules[__name__]
    function = compiled(lambda x: x * this.scale)
    for this.scale in (1.0, 2.0):
        yield from map(function, batches())


@scenario
def changed_closure(compiled):
    factor = None
    function = compiled(lambda x: 1 / (x * factor))
    for factor in (0.0, -0.0, 1, pb.asarray(3.0), pb.asarray(4.0), pb.ones(3)):  # noqa: B007
        yield from map(function, batches())


@scenario
def number_of_another_kind(compiled):
    function = compiled(lambda x, n: x * n)
    for number in (1, 1.0, True, np.float32(2)):
        for _ in range(CALLS):
            yield function(pb.asarray([1, 2]), number)


@scenario
def changed_default_float(compiled):
    function = compiled(lambda: pb.ones(2) / 3)
    for dtype in (pb.float32, pb.float64):
        pb.set_default_float(dtype)
        yield from (function() for _ in range(CALLS))


class Plain:
    factor = 1.0

    @property
    def doubled(self):
        return 2 * self.factor


class Slotted:
    __slots__ = ("factor",)


@dataclasses.dataclass
class Record:
    factor: float = 1.0


@scenario
def changed_attribute(compiled):
    for settings in (Plain(), Slotted(), Record(), argparse.Namespace(), nn.Module()):
        function = compiled(lambda settings, x: x * settings.factor)
        for settings.factor in (1.0, 2.0):
            yield from (function(settings, x) for x in batches())


@scenario
def changed_class_attribute_behind_a_property(compiled):
    class Settings(Plain):
        pass

    settings = Settings()
    function = compiled(lambda x: x * settings.doubled)
    for Settings.factor in (1.0, 2.0):
        yield from map(function, batches())


@scenario
def changed_attribute_with_a_computed_name(compiled):
    settings = Plain()
    function = compiled(lambda x: x * getattr(settings, f"weight_{len(x)}"))
    other = compiled(lambda x: x * sum(vars(settings).values()))
    for settings.weight_3 in (1.0, 2.0):
        yield from ((function(x), other(x)) for x in batches())


@scenario
def changed_numpy_array(compiled):
    weights = np.ones(3, np.float32)
    function = compiled(lambda x: x * weights)
    for weights[1] in (1, 5):
        yield from map(function, batches())


@scenario
def numpy_arguments(compiled):
    function = compiled(lambda batch, names: pb.tanh(batch["x"]) * len(names[0]))
    for x in batches():
        yield function({"x": np.asarray(x)}, np.array(["ab", "c"]))


@scenario
def numpy_argument_changed_in_place(compiled):
    @compiled
    def function(array, same):
        array += 1
        return pb.sum(same)

    array = np.zeros(3)
    for _ in range(CALLS):
        yield function(array, array)
        yield array.copy()


@scenario
def changed_container_that_holds_a_numpy_array(compiled):
    @compiled
    def function(state):
        state["sum"] = state["sum"] + state["step"]

    state = {"sum": pb.zeros(2), "step": np.ones(2, np.float32)}
    for _ in range(CALLS):
        function(state)
        yield state["sum"]
        yield isinstance(state["step"], np.ndarray)


@scenario
def captured_tensor_changed_in_place(compiled):
    offset = pb.zeros(3)
    function = compiled(lambda x: x + offset)
    for x in batches():
        offset += x
        yield function(x)


@scenario
def changed_function_and_defaults(compiled):
    activation = None
    function = compiled(lambda x: activation(x))
    options = [pb.tanh, nn.relu, lambda x, n=2: x * n, functools.partial(pb.add, 3.0)]
    for activation in [*options, *(lambda x, n=n: x * n for n in (3, 4))]:  # noqa: B007
        yield from map(function, batches())


@scenario
def changed_function_within_a_sequential(compiled):
    model = nn.Sequential(nn.Linear(3, 3), nn.relu)
    function = compiled(model)
    for model[1] in (nn.relu, pb.tanh, nn.gelu, lambda x: 2 * x, lambda x: 3 * x):
        yield from map(function, batches())


@scenario
def copy_and_description_of_a_model_with_an_unread_attribute(compiled):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    halved = compiled(lambda: pb.map_leaves(lambda x: x / 2, model))
    described = compiled(lambda: repr(model))
    for model.note, model[1].p in [("first", 0.5), ("second", 0.25)]:
        yield from ((halved().note, described()) for _ in range(CALLS))


@scenario
def tensor_that_is_reset_to_a_constant(compiled):
    total = pb.zeros(3)

    @compiled
    def take(x):
        taken = total + x
        total[...] = pb.asarray([1.0, 2.0, 3.0])
        return taken

    for x in batches():
        total += x
        yield take(x), total


@scenario
def key_of_another_kind(compiled):
    function = compiled(lambda table: str([*table]))
    for key in (1, True, 1.0):
        yield from (function({key: None}) for _ in range(CALLS))


@scenario
def results_of_the_users_own_classes(compiled):
    class Output(collections.OrderedDict):
        pass

    class Tagged(pb.Tensor):
        pass

    @compiled
    def both(x):
        output = Output()
        output["logits"] = output.logits = 2 * x
        return output

    tagged = compiled(lambda x: Tagged(2 * x))
    for x in batches():
        yield both(x).logits, tagged(x)
        yield type(tagged(x)) is Tagged


@scenario
def methods_with_names_that_we_use(compiled):
    class Graph(nn.Module):
        def _nodes(self, x):
            return 2 * x

        _guarded = _nodes

        def __call__(self, x):
            return self._nodes(self._guarded(x))

    yield from map(compiled(Graph()), batches())


@scenario
def rule_that_is_added_later(compiled):
    tanh = pb.custom_derivative(pb.tanh)
    function = compiled(lambda x: pb.gradient(lambda x: tanh(x).sum(), x))
    yield from map(function, batches())
    pb.derivative_of(tanh)(lambda x: (tanh(x), lambda seed: 7 * seed))
    yield from map(function, batches())


@scenario
def schedule_that_reads_what_the_step_changes(compiled):
    weight, rate, settings = pb.zeros(3), pb.asarray(1.0), argparse.Namespace(lr=1.0)
    by_tensor, by_attribute = optim.SGD(lambda _: float(rate)), optim.SGD(lambda _: settings.lr)
    by_group = optim.SGD(groups={"w": {"lr": 1.0}})

    def halved(x):
        rate[...] = rate / 2
        by_tensor.update(weight, x)

    def toggled(x):
        settings.lr = 0.1
        by_attribute.update(weight, x)
        settings.lr = 1.0

    def grouped(x):
        by_group.groups["w"].update(lr=0.1)
        by_group.update({"w": weight}, {"w": x})
        by_group.groups["w"].update(lr=1.0)

    for function in map(compiled, (halved, toggled, grouped)):
        yield from ((function(x), weight)[1] for x in batches())


@scenario
def branch_on_a_device(compiled):
    function = compiled(lambda x: x * (2 if x.device == "cpu" else 3))
    yield from map(function, batches())
    yield from (function(x.to_device("xla-cpu")) for x in batches())
    yield from map(function, batches())


@scenario
def dict_with_tensors_for_keys(compiled):
    function = compiled(lambda table, x: x * table[x])
    for factor, x in enumerate(batches()):
        yield from (function({x: factor}, x) for _ in range(3))


@scenario
def branch_on_a_value(compiled):
    yield from map(compiled(lambda x: x * 2 if x.sum() > 0 else -x), batches() * 2)


@scenario
def boolean_mask(compiled):
    yield from map(compiled(lambda x: x[x > 0].sum()), batches())


@scenario
def aliased_arguments(compiled):
    @compiled
    def function(first, second):
        first += 1
        return first * second

    for aliased in (False, True, False):
        for x in batches():
            y = x if aliased else +x
            yield [function(x, y), +x, +y]


@scenario
def argument_that_is_also_captured(compiled):
    captured = pb.ones(3)

    @compiled
    def function(x):
        x *= 2
        return x + captured

    for x in [*batches(), *[captured] * CALLS, *batches()]:
        yield [function(x), +captured]


@scenario
def returned_arguments_are_the_same_objects(compiled):
    function = compiled(lambda x, items: (x, items, +x))
    for x in batches():
        items = [x * 2]
        same, same_items, other = function(x, items)
        yield (same is x, same_items is items, other is x)


@scenario
def results_are_new_objects(compiled):
    function = compiled(lambda: {"zeros": pb.asarray([0.0]), "names": ["a"]})
    for _ in range(CALLS):
        result = function()
        yield +result["zeros"]
        yield len(result["names"])
        result["zeros"] += 1
        result["names"].append("b")


@scenario
def output_held_across_calls(compiled):
    state = pb.zeros(3)

    @compiled
    def function(x):
        nonlocal state
        state += x
        return +state, x * 2

    yield [function(x) for x in batches()]


@scenario
def python_counter(compiled):
    count = 0

    @compiled
    def function(x):
        nonlocal count
        count += 1
        return x * count

    yield from map(function, batches())
    yield count


@scenario
def counter_on_a_function(compiled):
    def function(x):
        function.calls += 1
        return x * 2

    function.calls = 0
    yield from map(compiled(function), batches())
    yield function.calls


@scenario
def growing_list(compiled):
    seen = []
    function = compiled(lambda x: seen.append(x * 2))
    for x in batches() * 2:
        function(x)
    yield seen


@scenario
def iterator(compiled):
    numbers = iter(range(CALLS))
    yield from map(compiled(lambda x: x * next(numbers)), batches())


@scenario
def python_random_numbers(compiled):
    yield from map(compiled(lambda x: x * random.random()), batches())


@scenario
def numpy_random_numbers(compiled):
    yield from map(compiled(lambda x: x * np.random.rand()), batches())


@scenario
def numpy_generator(compiled):
    source = np.random.default_rng(0)
    yield from map(compiled(lambda x: x * source.random()), batches())


@scenario
def our_random_numbers(compiled):
    function = compiled(lambda x: x + pb.random.normal(3) * pb.random.uniform(3))
    for _ in range(2):
        yield from ([function(x), pb.random.uniform()] for x in batches())
        pb.random.seed(7)


@scenario
def generator_of_its_own_for_each_call(compiled):
    function = compiled(lambda: pb.random.uniform(3))
    for key in range(CALLS):
        with generator.keyed(key):
            drawn = function()
        yield drawn


@scenario
def seeding_inside(compiled):
    @compiled
    def function():
        pb.random.seed(3)
        return pb.random.uniform(2)

    yield from ([function(), pb.random.uniform()] for _ in range(CALLS))


@scenario
def exception_halfway(compiled):
    state = pb.zeros(3)

    @compiled
    def function(x, fails):
        state[0] += 1
        if fails:
            raise KeyError("halfway")
        state[1:] += x[1:]

    for x in batches():
        function(x, False)
        with pytest.raises(KeyError, match="halfway"):
            function(x, True)
        yield state


@scenario
def two_threads_with_state_of_their_own(compiled):
    def add(total, x):
        total += x
        return total * x

    def work(start):
        total = pb.full((3,), start)
        return [np.asarray(function(total, x)).tolist() for x in inputs], total

    function, inputs = compiled(add), batches()
    with ThreadPoolExecutor(2) as pool:
        for products, total in pool.map(work, (1.0, 100.0)):
            yield pb.asarray(products), total


@scenario
def nested(compiled):
    count = pb.zeros(())

    @compiled
    def inner(x):
        count[...] += 1
        return x * count

    outer = compiled(lambda x: inner(inner(x)) + 1)
    yield from ([inner(x), outer(x), count] for x in batches())


@scenario
def recursion(compiled):
    @compiled
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    yield from (power(x, 3) for x in batches())


@scenario
def gradient_inside(compiled):
    function = compiled(lambda x: pb.value_with_gradient(lambda a: pb.tanh(a * x).sum(), x))
    yield from map(function, batches())


@scenario
def gradient_outside_to_second_order(compiled):
    function = compiled(lambda a, b: (pb.sin(a) * pb.without_derivative(a) * b, a.argmax(), b * b))

    def slope(x):
        return pb.gradient(lambda a: (function(a, x)[0] ** 2).sum(), x).sum()

    yield from (pb.value_with_gradient(slope, x) for x in batches())


@scenario
def gradient_outside_a_branch(compiled):
    function = compiled(lambda x: (x * x if x.sum() > 0 else -x).sum())
    yield from (pb.gradient(function, x) for x in batches())


@scenario
def gradient_through_a_change_in_place(compiled):
    @compiled
    def square(x):
        x *= x

    def function(x):
        y = x + 1
        square(y)
        return y.sum()

    yield from (pb.gradient(function, x) for x in batches())


@scenario
def pullback_made_outside(compiled):
    for point in batches()[:2]:
        _, pullback = pb.value_with_pullback(pb.sin, point)
        yield from map(compiled(pullback), batches())


@scenario
def rebound_global(compiled):
    global total
    total = pb.zeros(3)

    @compiled
    def function(x):
        global total
        total = total + x

    for x in batches():
        earlier = total
        function(x)
        yield [earlier, total]


@scenario
def rebound_closure_attribute_and_entries(compiled):
    class Owner:
        shared = pb.zeros(3)

    cell, owner, table = pb.zeros(3), Owner(), {"pair": (pb.zeros(3), [pb.ones(3)])}
    owner.value, items = pb.ones(3), [pb.zeros(3), pb.ones(3)]

    @compiled
    def function(x):
        nonlocal cell
        cell, owner.value = owner.value + x, cell
        Owner.shared = Owner.shared - x
        table["pair"] = (table["pair"][1][0] + x, [table["pair"][0] * 2])
        items.reverse()

    for x in batches():
        function(x)
        yield [cell, owner.value, Owner.shared, table, items]


@scenario
def sliding_deque(compiled):
    recent = collections.deque([pb.zeros(3), pb.ones(3)], maxlen=2)
    function = compiled(lambda x: recent.append(x + recent[0]))
    for x in batches():
        function(x)
        yield list(recent)


class Tracking(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(nn.Linear(None, 4), nn.relu, nn.Dropout(0.3), nn.Linear(4, 2))
        self.seen = nn.Buffer(pb.zeros(()))

    def __call__(self, x):
        if self.training:
            self.seen = self.seen + x.shape[0]
        return self.layers(x)


def _loss(model, x):
    return nn.cross_entropy(model(x), pb.asarray([0, 1, 1, 0]))


@scenario
def buffers_dropout_and_modes(compiled):
    model = Tracking()
    function = compiled(model)
    for mode, p in [(True, 0.3), (False, 0.3), (True, 0.6)]:
        model.train(mode).layers[2].p = p
        yield from ([function(x), model] for x in batches((4, 3)))


@scenario
def lazy_models_one_after_another(compiled):
    function = compiled(_loss)
    for model in (Tracking(), Tracking(), Tracking()):
        yield from (pb.gradient(function, model, x) for x in batches((4, 3)))


@scenario
def compiled_layer_within_a_model(compiled):
    model = nn.Sequential(compiled(Tracking()), nn.Linear(2, 2))
    optimizer = optim.SGD(0.1)
    for x in batches((4, 3)):
        optimizer.update(model, pb.gradient(_loss, model, x)[0])
        yield list(pb.leaves(model).values())
    yield from map(model.eval(), batches((4, 3)))


def _training(compiled):
    @compiled
    def step(model, optimizer, x):
        loss, grads = pb.value_with_gradient(lambda model: _loss(model, x), model)
        optimizer.update(model, grads)
        return loss

    return step


@scenario
def optimizer_with_a_schedule(compiled):
    model, optimizer = Tracking(), optim.Adam(lr=lambda updates: 0.1 / (1 + updates))
    step = _training(compiled)
    yield from ([step(model, optimizer, x), model] for x in batches((4, 3)) * 3)
    yield optimizer.updates


@scenario
def edits_between_training_steps(compiled):
    model, optimizer, step = Tracking(), optim.SGD(0.1), _training(compiled)
    edits = [
        lambda: None,
        lambda: setattr(optimizer, "lr", 0.3),
        lambda: setattr(optimizer, "momentum", 0.9),
        model.layers[0].freeze,
        model.unfreeze,
    ]
    for edit in edits:
        edit()
        yield from ([step(model, optimizer, x), model] for x in batches((4, 3)))
    yield sorted(vars(optimizer))


@scenario
def copies_of_a_model_and_its_optimizer(compiled):
    pair, step = (Tracking(), optim.Adam(lambda updates: 0.1 * 0.5**updates)), _training(compiled)
    yield from (step(*pair, x) for x in batches((4, 3)))
    twin = copy.deepcopy(pair)
    yield from ([step(*twin, x), twin[0], pair[0]] for x in batches((4, 3)))
    yield pair[1].updates, twin[1].updates


@scenario
def optimizer_setting_changed_and_changed_back(compiled):
    weight, optimizer = pb.zeros(3), optim.SGD(1.0)

    @compiled
    def function(x):
        optimizer.lr = 0.1
        optimizer.update(weight, x)
        optimizer.lr = 1.0

    for x in batches():
        function(x)
        yield weight


@scenario
def optimizer_made_inside(compiled):
    @compiled
    def function(x):
        weight = pb.zeros(3)
        optim.SGD(lambda updates: 1 + updates).update(weight, x)
        return weight

    yield from map(function, batches())


@scenario
def compiled_method(compiled):
    class Scale(nn.Module):
        def __init__(self, factor):
            self.factor = pb.asarray(factor)

        @compiled
        def __call__(self, x, *, power=1):
            return (x * self.factor) ** power

    first, second = Scale(2.0), Scale(3.0)
    yield from ([first(x), second(x), first(x, power=2)] for x in batches())


@pytest.mark.parametrize("function", SCENARIOS)
def test_compiling_does_not_change_the_answer(function):
    with pb.eager():
        expected = play(function, lambda function: function)
    actual = play(function, pb.compile)

    assert expected
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for path, wanted in theirs.items():
            if isinstance(wanted, np.ndarray):
                np.testing.assert_allclose(ours[path], wanted, rtol=1e-4, atol=1e-6, strict=True)
            else:
                assert ours[path] == wanted
