import collections
import types

import numpy as np
import pytest

import pullback as pb
from pullback import nn

HOLDERS = [set, collections.deque, np.array, lambda layers: types.SimpleNamespace(first=layers[0])]


class Holds(nn.Module):
    def __init__(self, holder, given=None, also_in_a_list=False):
        layers = [given or nn.Linear(None, 2)]
        self.held, self.layers = holder(layers), layers * also_in_a_list


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_layer_that_nothing_would_train_is_refused(holder):
    with pytest.raises(pb.PullbackError, match=r"Holds\.held holds layers"):
        Holds(holder)
    assert Holds(holder, also_in_a_list=True).layers
    assert not pb.leaves(Holds(holder, given=nn.Linear(1, 1)))
