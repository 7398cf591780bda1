"""Something that a function reads changes between its calls."""

import argparse
import collections
import dataclasses
import functools
import sys

import numpy as np

import pullback as pb
from pullback import nn, optim
from tests.capture.scenarios.common import CALLS, batches, scenario

scale = 1.0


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
