"""What a module reads and changes in globals, closures, classes and objects that are no modules."""

import dataclasses
import datetime
import functools
import io
import itertools
import os
import random
import time
import types
from time import monotonic

import numpy as np
import pytest
import torch

import pullback as pb
from tests.peers.from_torch.comparing import Applying, assert_near, floats
from tests.peers.from_torch.test_architectures import small, text

GAIN, CALLS, TOTAL, IS_READY = 1.0, 0, torch.zeros(2), False
TABLES, FEATURES, TENSOR = {}, {}, torch.ones(2)


@dataclasses.dataclass
class Schedule:
    rate: float = 1.0
    owner: object = None
    seen: int = 0

    def value(self):
        return self.rate

    def after(self, samples):
        self.seen += samples
        return self.rate

    def advanced(self):
        self.rate *= 0.5
        return self.rate


class Scaling(torch.nn.Module):
    """It reads a number in each kind of place."""

    factor = 1.0

    def __init__(self, schedule, settings, function):
        super().__init__()
        self.schedule, self.settings, self.function = schedule, settings, function
        self.helper = Schedule(owner=self)

    def forward(self, x):
        numbers = self.schedule.value() * self.helper.value() * self.settings["inner"].rate
        return self.function(x) * numbers * self.factor * GAIN * TENSOR


def test_a_change_by_the_user_reaches_a_replayed_call(monkeypatch, followed_calls):
    captured, schedule, inner = 1.0, Schedule(), types.SimpleNamespace(rate=1.0, unread=0)
    module, x = Scaling(schedule, {"inner": inner}, lambda x: x * captured), floats(2)
    model, ours = pb.compile(pb.from_torch(module, (x,))), pb.asarray(x.numpy())

    def check(calls=1):
        for _ in range(calls):
            followed_calls.clear()
            assert_near(model(ours), module(x))

    check(4)
    inner.unread = 1
    check()
    assert not followed_calls
    schedule.rate = 2.0
    check(4)
    captured = 3.0
    check()
    monkeypatch.setattr(Scaling, "factor", 5.0)
    check()
    monkeypatch.setitem(globals(), "GAIN", 7.0)
    with pytest.warns(pb.PullbackWarning, match="again at each change of GAIN"):
        check()
    inner.rate = 11.0
    check()
    module.helper.rate = 13.0
    check()
    TENSOR.data.mul_(-1)
    check()


@pytest.mark.usefixtures("eagerly")
def test_the_config_of_a_transformer_may_change():
    module, example = small("DistilBertModel").eval(), text()
    model = pb.from_torch(module, example)
    module.config.return_dict = False
    assert type(model(**example)) is type(module(**example)) is tuple


def test_an_environment_variable_may_change(monkeypatch):
    module = Applying(lambda _, x: x * float(os.environ.get("A_GAIN", "1")))
    model = pb.from_torch(module, (x := floats(2),))
    monkeypatch.setenv("A_GAIN", "3")
    assert_near(model(x), 3 * x)


def test_an_attribute_of_a_part_cannot_be_set():
    model = pb.from_torch(torch.nn.Sequential(torch.nn.Dropout(0.5)), (floats(2),))
    with pytest.raises(ValueError, match="attribute p of this Dropout was fixed"):
        model[0].p = 0.1


def counting(_, x):
    global CALLS
    CALLS += 1
    return x if CALLS != 1000 else -x


def summing(_, x):
    global TOTAL
    TOTAL = TOTAL + x
    return TOTAL


def keeping(_, x):
    FEATURES["last"] = x
    return x


def in_a_class(self, x):
    Scaling.factor *= 0.9
    return x


def in_a_closure():
    flip = False

    def forward(_, x):
        nonlocal flip
        flip = not flip
        return x

    return forward


@pytest.mark.parametrize(
    ("forward", "state", "message"),
    [
        (counting, None, "state between calls in CALLS,"),
        (summing, None, "state between calls in TOTAL,"),
        (keeping, None, "state between calls in FEATURES.last,"),
        (lambda _, x: TOTAL.add_(x), None, "state between calls in TOTAL,"),
        (lambda self, x: x * self.state.after(x.shape[0]), Schedule(), "calls in state.seen,"),
        (in_a_class, None, "state between calls in Scaling.factor,"),
        (in_a_closure(), None, "state between calls in flip,"),
        (lambda self, x: x * self.state.advanced(), Schedule(), "calls in state.rate,"),
        (lambda self, x: x * next(self.state), itertools.cycle([1, 1, 2]), "calls in state,"),
        (lambda _, x: -x if random.random() < 1e-9 else x, None, "numbers from Python's random"),
        (lambda _, x: -x if np.random.rand() < 1e-9 else x, None, "numbers from numpy.random"),
        (lambda _, x: x * random.randint(1, 2), None, "numbers from Python's random"),
        (lambda _, x: x * torch.tensor(random.random()), None, "numbers from Python's random"),
        (lambda self, x: x * self.state.random(), np.random.default_rng(0), "numbers from state"),
        (lambda self, x: x * self.state.random(), random.Random(0), "numbers from state"),
    ],
)
def test_state_and_draws_are_errors_that_name_them(forward, state, message):
    with pytest.raises(pb.PullbackError, match=message):
        pb.from_torch(Applying(forward, state=state), (floats(2),))
    assert (CALLS, Scaling.factor, FEATURES, TOTAL.tolist()) == (0, 1.0, {}, [0, 0])


def caching(_, x):
    if "table" not in TABLES:
        TABLES["table"] = torch.arange(2.0)
    return x * TABLES["table"]


def setting_up(_, x):
    global IS_READY
    IS_READY = True
    return 2 * x


@pytest.mark.parametrize(("forward", "factor"), [(caching, [0, 1]), (setting_up, [2, 2])])
def test_a_cache_and_a_flag_are_not_state_and_are_left_as_they_were(forward, factor):
    model = pb.from_torch(Applying(forward), (x := floats(2),))
    assert_near(model(x), x * torch.tensor(factor))
    assert not (TABLES or IS_READY)


def test_a_draw_that_is_seeded_or_cannot_matter_is_allowed():
    def forward(_, x):
        np.random.seed(3)
        return -x if random.uniform(0, 1) < 0.0 else x * np.random.rand()

    model = pb.from_torch(Applying(forward), (x := floats(2),))
    assert_near(model(x), forward(None, x))


def test_one_element_of_a_large_array_may_change():
    table = np.ones(50_000, np.float32)
    model = pb.from_torch(Applying(lambda _, x: x * float(table[7])), (x := floats(2),))
    table[7] = 3
    assert_near(model(x), 3 * x)


@pytest.mark.parametrize("maxsize", [None, 8])
def test_an_lru_cache_keeps_no_tensor_of_the_trace(maxsize):
    table = functools.lru_cache(maxsize)(lambda n: torch.arange(n) + 1.0)
    module = Applying(lambda _, x: x * table(2))
    model, expected = pb.from_torch(module, (x := floats(2),)), x * torch.tensor([1, 2])
    assert module(x).tolist() == expected.tolist()
    assert_near(model.eval()(x), expected)


def test_a_draw_that_an_lru_cache_would_keep_is_state():
    projection = functools.cache(lambda: torch.randn(2))
    with pytest.raises(pb.PullbackError, match="state between calls in projection,"):
        pb.from_torch(Applying(lambda _, x: x * projection()), (floats(2),))


def test_settings_behind_a_cached_getter_may_change():
    settings = functools.cache(lambda: Schedule())
    settings().rate = 2.0
    model = pb.from_torch(Applying(lambda _, x: x * settings().rate), (x := floats(2),))
    settings().rate = 3.0
    assert_near(model(x), 3 * x)


def test_a_hook_may_pass_features_on_through_another_object():
    def forward(self, x):
        return self.body(x) + self.saved.features + by_name["inner"]

    def save(_, inputs, y):
        saved.features = by_name["inner"] = y

    saved, by_name = types.SimpleNamespace(features=None), {}
    body = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    body[0].register_forward_hook(save)
    model = pb.from_torch(module := Applying(forward, body=body, saved=saved), (floats(3, 2),))
    assert (saved.features, by_name) == (None, {})
    assert_near(model(x := floats(4, 2)), module(x))


@pytest.mark.parametrize("first", [None, torch.zeros(2)])
def test_a_tensor_that_the_next_call_reads_is_state(first):
    def forward(self, x):
        previous, self.memory.last = self.memory.last, x
        return x if previous is None else x - previous

    memory = types.SimpleNamespace(last=first)
    with pytest.raises(pb.PullbackError, match=r"state between calls in memory\.last,"):
        pb.from_torch(Applying(forward, memory=memory), (floats(2),))
    assert memory.last is first


def test_a_delay_line_in_another_object_is_state():
    def forward(_, x):
        old, line.second, line.first = line.second, line.first, x
        return x if old is None else old

    line = types.SimpleNamespace(first=None, second=None)
    with pytest.raises(pb.PullbackError, match=r"calls in line\.first, line\.second,"):
        pb.from_torch(Applying(forward), (floats(2),))


STARTED = monotonic()


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x * (time.time() % 60),
        lambda _, x: x if monotonic() < STARTED + 86_400 else -x,
        lambda _, x: x * datetime.datetime.now().year,
        lambda _, x: x * time.localtime().tm_year,
        lambda _, x: x * int(time.strftime("%Y")),
    ],
)
def test_a_result_that_depends_on_a_clock_is_an_error(forward):
    with pytest.raises(pb.PullbackError, match="depends on a clock"):
        pb.from_torch(Applying(forward), (floats(2),))
    assert type(time.time) is type(monotonic) is type(len)


def test_a_module_may_time_itself_and_write_a_log():
    def forward(self, x):
        start = time.perf_counter()
        y = x.to(next(self.parameters()).dtype) * 2
        print(f"{time.perf_counter() - start:.3f} s", file=log)
        return y

    log = io.StringIO()
    model = pb.from_torch(Applying(forward, layer=torch.nn.Linear(1, 1)), (x := floats(2),))
    assert_near(model(x), 2 * x)
