"""However a value is held, read and changed, a compiled function sees what the plain one sees.

A case is the text of a module, put together from the parts below, so that each has code of its own.
"""

import logging
import queue
import random
import sys
import types

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import counting

PRELUDE = """
import argparse, array, collections, contextvars, dataclasses, enum, functools, io, operator
import os, sys, threading, types, typing, weakref
import numpy as np
import pullback as pb
from pullback import nn

kept = []

class Plain:
    def __init__(self, v): self.v = v
    def get(self): return self.v
    @property
    def shown(self): return self.v
class Slotted:
    __slots__ = ("v",)
    def __init__(self, v): self.v = v
@dataclasses.dataclass
class Record:
    v: typing.Any
class Layer(nn.Module):
    def __init__(self, v): self.v = v
class Forwarding:
    def __init__(self, v): self.inner = {"v": v}
    def __getattr__(self, name): return self.inner[name]
class Indexed:
    def __init__(self, v): self.v = v
    def __getitem__(self, key): return getattr(self, key)
class Copying:
    def __init__(self, source): self.copy = source.v
class AttributeDict(dict): pass
class Pair(typing.NamedTuple):
    v: typing.Any

def having(owner, v):
    owner.v = staticmethod(v) if isinstance(owner, type) and callable(v) else v
    return owner
def keep(owner):
    kept.append(owner)
    return owner
def in_closure(v):
    return (lambda: v), None
def with_default(v):
    return lambda v=v: v
def variable(v):
    found = contextvars.ContextVar("v")
    found.set(v)
    return found
def in_environment(v):
    os.environ["PULLBACK_TEST_VALUE"] = repr(v)
def in_module(v):
    sys.modules["held_for_a_test"] = having(types.ModuleType("held_for_a_test"), v)
def imported():
    import held_for_a_test
    return held_for_a_test.v
def from_keywords(v): return v
def given(v, other): return v
def matched(owner):
    match owner:
        case Plain(v=v): return v
def yielded(owner):
    yield owner.v
def written(v):
    file = io.StringIO()
    file.write(repr(v))
    return file
"""

ATTRIBUTE = [
    "{h}.v",
    "getattr({h}, 'v')",
    "operator.attrgetter('v')({h})",
    "Copying({h}).copy",
    "next(yielded({h}))",
    "(lambda owner: owner.v)({h})",
]
NAMESPACE = [*ATTRIBUTE, "vars({h})['v']", "{h}.__dict__['v']", "from_keywords(**vars({h}))"]
ITEM = ["{h}['v']", "{h}.get('v')", "[*{h}.values()][0]", "from_keywords(**{h})", "dict({h})['v']"]
FIRST = ["{h}[0]", "{h}[-1]", "[x for x in {h}][0]", "next(iter({h}))", "[*{h}].pop()"]
SET = ["{h}.v = {v}", "setattr({h}, 'v', {v})"]
UPDATE = ["{h}['v'] = {v}", "{h}.update(v={v})"]

# How each holder is made from a value, the ways to read that, and the ways to change it.
HOLDERS = {
    "Plain({v})": ([*NAMESPACE, "{h}.get()", "{h}.shown", "matched({h})"], SET),
    "Slotted({v})": (ATTRIBUTE, SET),
    "Record({v})": (NAMESPACE, [*SET, "vars({h}).update(v={v})"]),
    "Layer({v})": (ATTRIBUTE, SET),
    "argparse.Namespace(v={v})": (NAMESPACE, SET),
    "types.SimpleNamespace(v={v})": (NAMESPACE, SET),
    "having(threading.local(), {v})": (ATTRIBUTE, SET),
    "having(types.ModuleType('m'), {v})": (ATTRIBUTE, SET),
    "having(lambda: None, {v})": (NAMESPACE, SET),
    "having(AttributeDict(), {v})": (ATTRIBUTE, SET),
    "having(type('Kind', (), {{}}), {v})": (ATTRIBUTE, ["having({h}, {v})"]),
    "having(type('Kind', (), {{}}), {v})()": (ATTRIBUTE, [*SET, "having(type({h}), {v})"]),
    "type('Sub', (having(type('Base', (), {{}}), {v}),), {{}})()": (
        ATTRIBUTE,
        ["having(type({h}).__base__, {v})", "having(type({h}), {v})"],
    ),
    "having(functools.partial(max), {v})": (ATTRIBUTE, SET),
    "having(pb.compile(max), {v})": (ATTRIBUTE, SET),
    "having(enum.Enum('Kind', 'A'), {v})": (ATTRIBUTE, ["having({h}, {v})"]),
    "having(enum.Enum('Kind', 'A').A, {v})": (ATTRIBUTE, SET),
    "having(type('Sub', (pb.Tensor,), {{}})(1.0), {v})": (ATTRIBUTE, SET),
    "nn.Sequential(functools.partial(given, {v}))": (
        ["{h}(None)", "{h}[0](None)"],
        ["{h}[0] = functools.partial(given, {v})"],
    ),
    "Forwarding({v})": (ATTRIBUTE, ["{h}.inner['v'] = {v}", *SET]),
    "Indexed({v})": (["{h}['v']"], SET),
    "weakref.ref(keep(Plain({v})))": (["{h}().v"], ["{h}().v = {v}"]),
    "weakref.proxy(keep(Plain({v})))": (ATTRIBUTE, SET),
    "{{'v': {v}}}": (ITEM, UPDATE),
    "collections.OrderedDict(v={v})": (ITEM, UPDATE),
    "collections.defaultdict(list, v={v})": (ITEM, UPDATE),
    "collections.UserDict(v={v})": (ITEM, UPDATE),
    "collections.ChainMap({{}}, {{'v': {v}}})": (ITEM, UPDATE),
    "AttributeDict(v={v})": (ITEM, UPDATE),
    "(own := {{'v': {v}}}, types.MappingProxyType(own))": (["{h}[1]['v']"], ["{h}[0]['v'] = {v}"]),
    "(own := {{'v': {v}}}, own.values())": (["[*{h}[1]][0]"], ["{h}[0]['v'] = {v}"]),
    "(own := {{'v': {v}}}, own.get)": (["{h}[1]('v')"], ["{h}[0]['v'] = {v}"]),
    "[{v}]": (FIRST, ["{h}[0] = {v}", "{h}[:] = [{v}]"]),
    "collections.deque([{v}], maxlen=1)": (FIRST, ["{h}.append({v})"]),
    "[Pair({v})]": (["{h}[0].v", "{h}[0][0]"], ["{h}[0] = Pair({v})"]),
    "[0.0] * 100 + [{v}]": (["{h}[-1]"], ["{h}[100] = {v}"]),
    "in_closure({v})": (["{h}[0]()"], ["{h}[0].__closure__[0].cell_contents = {v}"]),
    "with_default({v})": (["{h}()"], ["{h}.__defaults__ = ({v},)"]),
    "functools.partial(from_keywords, v={v})": (["{h}()"], ["{h}.keywords['v'] = {v}"]),
    "Plain({v}).get": (["{h}()"], ["{h}.__self__.v = {v}"]),
    "variable({v})": (["{h}.get()"], ["{h}.set({v})"]),
}
# These hold only numbers.
INNERMOST = {
    "np.array([{v}])": (["float({h}[0])", "{h}.item()"], ["{h}[0] = {v}", "{h}.fill({v})"]),
    "array.array('d', [{v}])": (FIRST, ["{h}[0] = {v}"]),
    "{{{v}}}": (["max({h})", "next(iter({h}))"], ["{h}.clear(); {h}.add({v})"]),
    "[collections.deque(maxlen=int({v}))]": (
        ["{h}[0].maxlen"],
        ["{h}[0] = collections.deque(maxlen=int({v}))"],
    ),
    "bytearray([int({v})])": (FIRST, ["{h}[0] = int({v})"]),
    "written({v})": (["float({h}.getvalue())"], ["{h}.seek(0); {h}.write(repr({v}))"]),
    "pb.asarray([{v}])": (["{h}[0]", "{h}.sum()", "{h}.item()"], ["{h}[0] = {v}"]),
    "in_environment({v})": (
        ["float(os.environ['PULLBACK_TEST_VALUE'])", "float(os.getenv('PULLBACK_TEST_VALUE'))"],
        ["in_environment({v})"],
    ),
    "in_module({v})": (
        ["imported()"],
        ["in_module({v})", "sys.modules['held_for_a_test'].v = {v}"],
    ),
    "[{v}]": (
        ["sum({h})", "float('{{0[0]}}'.format({h}))", 'float(f"{{{h}[0]}}")'],
        ["{h}[0] = {v}"],
    ),
}
# How the function gets to the outermost holder: the name it has there, and the rest of the text.
ROUTES = [
    ("root", "function = compiled(lambda x: x * {read})"),
    ("root", "def helper(): return {read}\nfunction = compiled(lambda x: x * helper())"),
    ("root", "function = compiled(lambda x: pb.gradient(lambda x: x * x * {read} / 2, x))"),
    ("own", "inner = compiled(lambda x, own: x * {read})\nfunction = lambda x: inner(x, root)"),
    (
        "own",
        "inner = compiled(lambda x, own: x * {read})\n"
        "function = compiled(lambda x: inner(x, own=root))",
    ),
    (
        "self.own",
        "class Model(nn.Module):\n    def __call__(self, x): return x * {read}\n"
        "model = Model()\ninner = compiled(model)\n"
        "def function(x):\n    model.own = root\n    return inner(x)",
    ),
]


def text_of(layers, route, choose, changed):
    """`layers` go from the outside in. The one numbered `changed` gets a new content."""

    def made(layers):
        text = "value"
        for holder, _ in reversed(layers):
            text = holder.format(v=text)
        return text

    name, rest = route
    read, reached, change = name, "root", f"root = {made(layers)}"
    for number, (_, (reads, changes)) in enumerate(layers):
        if number == changed:
            change = choose(changes).format(h=reached, v=made(layers[number + 1 :]))
        read, reached = choose(reads).format(h=read), reads[0].format(h=reached)
    return (
        f"def make(value): return {made(layers)}\nroot = make(2.0)\n"
        f"def change(value):\n    global root\n    {change}\n{rest.format(read=read)}\n"
    )


def check(text, changes_at=(5, 11)):
    module = types.ModuleType("case")
    module.compiled = pb.compile
    exec(compile(PRELUDE + text, "case.py", "exec"), vars(module))
    seen, expected, value, x = [], [], 2.0, pb.asarray(1.0)
    for call in range(max(changes_at) + 4):
        if call in changes_at:
            module.change(value := value + 1)
        seen.append(float(module.function(x)))
        expected.append(value)
    assert seen == expected, text


@pytest.fixture(autouse=True)
def shared_holders(monkeypatch):
    monkeypatch.setenv("PULLBACK_TEST_VALUE", "")
    monkeypatch.setitem(sys.modules, "held_for_a_test", None)
    monkeypatch.setitem(sys.modules, "case", types.ModuleType("case"))  # For its dataclass.


@pytest.mark.parametrize("holder", [*HOLDERS.items(), *INNERMOST.items()], ids=lambda x: x[0])
def test_each_way_to_read_a_holder_sees_each_change(holder):
    text, (reads, changes) = holder
    for number, read in enumerate(reads):
        layer = text, ([read], [changes[number % len(changes)]])
        check(text_of([layer], ROUTES[0], min, changed=0), changes_at=[5])


@pytest.mark.parametrize("seed", range(10))
def test_random_chains_of_holders_are_never_stale(seed):
    draw = random.Random(seed)
    for _ in range(20):
        layers = draw.choices([*HOLDERS.items()], k=draw.randint(1, 3))
        layers += draw.sample([*INNERMOST.items()], k=draw.random() < 0.25)
        text = text_of(layers, draw.choice(ROUTES), draw.choice, draw.randint(-1, len(layers) - 1))
        check(text, changes_at=draw.sample(range(1, 12), k=3))


@pytest.mark.parametrize("owner", [pb.Tensor, nn.Module])
def test_what_is_put_on_a_class_of_ours_is_seen(owner, monkeypatch):
    monkeypatch.setattr(owner, "table", {}, raising=False)
    instance, seen = pb.ones(1) if owner is pb.Tensor else nn.Linear(1, 1), []
    function = pb.compile(lambda x: x * instance.table["scale"])
    for owner.table["scale"] in [2.0] * 5 + [3.0]:
        seen.append(float(function(pb.asarray(1.0))))
    assert seen == [2] * 5 + [3]


def test_where_a_package_is_installed_does_not_matter(tmp_path, monkeypatch):
    for folder in ("source", "lib/python3/site-packages"):
        (package := tmp_path / folder / "their_package").mkdir(parents=True)
        (package / "config.py").write_text("SCALE = 2.0")
        (package / "__init__.py").write_text(
            "from their_package import config\ndef model(x): return x * config.SCALE"
        )
        monkeypatch.syspath_prepend(package.parent)
        module = __import__("their_package")
        function, seen = pb.compile(module.model), []
        for module.config.SCALE in [2.0] * 20 + [3.0] * 2:
            seen.append(float(function(pb.asarray(1.0))))
        del sys.modules["their_package"], sys.modules["their_package.config"]
        assert seen == [2] * 20 + [3] * 2


def test_effects_happen_at_every_call_with_one_program(capsys, caplog):
    items, x = queue.Queue(), pb.asarray(np.arange(7, dtype=np.float32))
    effects = [lambda: print("hi"), lambda: logging.warning("hi"), lambda: items.put(1)]
    with counting() as counted:
        for effect in effects:
            function = pb.compile(lambda x, effect=effect: (effect(), pb.tanh(x) * x)[1])
            for _ in range(100):
                function(x)
    assert (capsys.readouterr().out.count("hi"), len(caplog.records), items.qsize()) == (100,) * 3
    assert counted.compiled_runs == 300 and counted.compilations <= 1


def test_a_fresh_generator_draws_at_every_call():
    function = pb.compile(lambda x: x * (np.random.default_rng().random() < 0.2))
    hits = sum(float(function(pb.asarray(1.0))) for _ in range(500))
    assert 45 < hits < 155  # Six standard deviations.


def test_what_a_model_does_not_read_does_not_stop_its_replay(followed_calls):
    model = nn.Sequential(nn.Linear(2, 2), nn.relu)
    model.words = {f"word {n}": n for n in range(50_000)}
    function, x = pb.compile(model), pb.asarray(np.ones((1, 2), np.float32))
    for model.calls in range(20):
        model.words[f"new {model.calls}"] = 0
        function(x)
    assert len(followed_calls) == 2


def test_assume_pure_runs_the_python_only_for_a_new_shape_or_a_named_change(capsys):
    settings = types.SimpleNamespace(scale=2.0)

    def function(x):
        print(end="ran")
        return x * settings.scale

    compiled = pb.compile(function, assume_pure=True)
    for settings.scale, size, runs in [(2.0, 3, 1), (2.0, 4, 1), (2.0, 3, 0), (5.0, 3, 1)]:
        for number in range(5):
            assert (
                compiled(pb.full(size, 1.0 * number)).tolist() == [number * settings.scale] * size
            )
        assert capsys.readouterr().out == "ran" * runs


def test_assume_pure_replays_a_step_that_first_sizes_its_model():
    def weights(decorator):
        pb.random.seed(0)
        model, optimizer = nn.Linear(None, 2), pb.optim.Adam(0.1)
        step = decorator(
            lambda x: optimizer.update(model, pb.gradient(lambda m: m(x).sum(), model))
        )
        for number in range(8):
            step(pb.full((1, 3), 1.0 + number))
        return np.asarray(model.weight)

    np.testing.assert_allclose(
        weights(lambda f: pb.compile(f, assume_pure=True)), weights(lambda f: f), rtol=1e-5
    )
