"""What a module keeps outside of its parameters and buffers, and what its `train` changes."""

import collections

import pytest
import torch

import pullback as pb
from pullback import nn
from tests.peers.from_torch.comparing import Applying, assert_alike, floats
from tests.peers.from_torch.test_architectures import small, text


def counting_calls(self, x):
    self.state += 1
    return x * self.state


def remembering(self, x):
    self.state = x if self.state is None else self.state + x
    return self.state


def warming_up(self, x):
    self.state += 1
    self.last = x
    return x if self.state < 100 else -x


def every_tenth_call(self, x):
    self.state += 1
    return x if self.state % 10 else -x


def at_one_call(self, x):
    self.state["calls"] += 1
    return -x if self.state["calls"] == 777 else x


def after_many_samples(self, x):
    self.state += x.shape[0]
    return x if self.state < 5000 else -x


def beside_a_cache(self, x):
    self.state, self.table = self.state + 1, torch.ones(2)
    return x * self.table * self.state


def cooling(self, x):
    self.state = self.state * 0.9
    return x * self.state


def drawing_once(self, x):
    self.state = torch.randn(2) if self.state is None else self.state
    return x * self.state


def queueing(self, x):
    self.state.append(x)
    return sum(self.state)


def filling_a_bank(self, x):
    self.state.append(x)
    return x if len(self.state) < 50 else sum(self.state)


def filling_a_tensor(self, x):
    self.state = x if self.state is None else torch.cat([self.state, x])
    return x if self.state.shape[0] < 50 else x + self.state.mean()


def delaying(self, x):
    old, self.state, self.last = self.state, getattr(self, "last", None), x
    return x if old is None else old


def shifting(self, x):
    old, *self.state = *self.state, x
    return x if old is None else old


def counting_in_a_dict(self, x):
    self.state["calls"] += 1
    return x * self.state["calls"]


@pytest.mark.parametrize(
    ("forward", "state"),
    [
        *[(each, 0) for each in (counting_calls, warming_up, every_tenth_call)],
        *[(after_many_samples, 0), (beside_a_cache, 0), (at_one_call, {"calls": 0})],
        *[(remembering, None), (remembering, floats(2)), (cooling, floats(2))],
        *[(drawing_once, None), (queueing, []), (counting_in_a_dict, {"calls": 0})],
        *[(filling_a_bank, []), (filling_a_bank, collections.deque(maxlen=50))],
        *[(filling_a_tensor, None), (delaying, None), (shifting, [None] * 3)],
    ],
)
def test_state_outside_of_buffers_is_refused(forward, state):
    with pytest.raises(RuntimeError, match=r"keeps state between calls in .*state, and"):
        pb.from_torch(Applying(forward, state=state), (floats(2),))


def test_a_cache_a_count_and_a_kept_output_are_not_state():
    def forward(self, x):
        if self.length != len(x):
            self.length, self.table = len(x), torch.arange(len(x)).type_as(x)
        self.inner.calls += 1
        self.inner.scale = self.inner.scale.to(x.device).float()
        self.inner.last = x * self.table * self.inner.scale
        self.inner.log.append(x.sum())
        return self.inner.last

    inner = Applying(None, calls=0, scale=floats(1), log=[])
    module = Applying(forward, length=0, table=None, inner=inner)
    assert_alike(module, (floats(5),), pb.from_torch(module, (floats(3),)))


@pytest.mark.usefixtures("eagerly")
def test_hooks_that_a_first_call_sets_up_are_not_state():
    assert_alike(small("DistilBertModel").eval(), text() | {"output_hidden_states": True})


class FrozenNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.live, self.gain = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4), 2

    def train(self, mode=True):
        super().train(mode).frozen.eval()
        self.gain = 2 if mode else 3
        return self

    def forward(self, x):
        return (self.frozen(x) + self.live(x)) * self.gain


@pytest.mark.usefixtures("eagerly")
def test_a_train_method_of_the_module_sets_the_same_modes():
    module = torch.nn.Sequential(FrozenNorm()).eval()
    model = pb.from_torch(module, (floats(3, 4),))
    nn.Sequential(model).train()
    assert_alike(module.train(), (floats(3, 4),), model)
    assert (model[0].frozen.training, model[0].live.training) == (False, True)
    assert model[0].frozen.train().training
    assert_alike(module.eval(), (floats(3, 4),), model.eval())


def test_a_train_method_that_changes_weights_is_refused():
    class Merging(torch.nn.Linear):
        def train(self, mode=True):
            self.weight.data += 1 if mode else -1

    with pytest.raises(NotImplementedError, match="train method of Merging changes a tensor"):
        pb.from_torch(Merging(2, 2), (floats(3, 2),))
