"""Another library's spelling gets an error that shows ours."""

import functools
import inspect
import re

import numpy as np
import pytest

import pullback as pb
from pullback import data, linalg, nn, optim, train
from pullback._base.habits import HABITS, advice_for

x, model = pb.ones((2, 3)), nn.Linear(3, 1)
OWNERS = {"Tensor": x, "Module": model, "Optimizer": optim.SGD(), "pullback": pb}
NAMES = {"pb": pb, "nn": nn, "optim": optim, "data": data, "train": train, "linalg": linalg}
NAMES |= {"x": x, "model": model, "optimizer": optim.SGD(), "np": np}


@pytest.mark.parametrize("owner", HABITS)
def test_no_habit_is_an_alias_and_all_advice_names_things_that_exist(owner):
    subject = OWNERS[owner] if owner in OWNERS else getattr(pb, owner.partition(".")[2])
    for name, advice in advice_for(owner).items():
        with pytest.raises(AttributeError, match=re.escape(f"{name!r}. Use {advice}.")):
            getattr(subject, name)
        assert name not in dir(subject)
        for root, path in re.findall(rf"\b({'|'.join(NAMES)})\.([\w.]*\w)", advice):
            functools.reduce(getattr, path.split("."), NAMES[root])


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("x.detach()", "pb.without_derivative(x)"),
        ("x.view(-1)", "x.reshape"),
        ("x.size(0)", "x.shape[0]"),
        ("x.size()", "x.shape"),
        ("x.requires_grad = True", "pb.gradient"),
        ("x.sum(dim=1, keepdim=True)", "Use axis= and keepdims=."),
        ("x.std(unbiased=False)", "Use correction=."),
        ("pb.compile(lambda x: nn.softmax(x, dim=1))(x)", "Use axis=."),
        ("pb.jit", "pb.compile"),
        ("pb.cumsum", "pb.cumulative_sum"),
        ("pb.topk", "pb.top_k"),
        ("nn.CTCLoss", "nn.ctc_loss"),
        ("optim.adamw", "optim.AdamW"),
        ("optim.AdamW(pb.leaves(model).values(), lr=1e-3)", "takes no parameters"),
        ("optim.SGD(params=[x], lr=0.1)", "takes no parameters"),
        ("optim.Muon(model)", "takes no parameters"),
    ],
)
def test_the_error_shows_our_spelling(line, ours):
    with pytest.raises((AttributeError, TypeError), match=re.escape(ours)):
        exec(line, dict(NAMES))


def test_size_is_a_plain_integer_and_a_call_of_it_is_seen_in_hot_code():
    def size(x, is_called):
        return x.size(0) if is_called else max(x.size, 1)

    for _ in range(100):
        assert type(size(x, False)) is int
        with pytest.raises(TypeError, match=r"x\.shape\[0\]"):
            size(x, True)


@pytest.mark.parametrize(("theirs", "ours"), [("dim", "axis"), ("keepdim", "keepdims")])
def test_every_function_that_takes_our_keyword_shows_it(theirs, ours):
    functions = [getattr(each, n) for each in (pb, nn, linalg, pb.fft) for n in each.__all__]
    for function in filter(inspect.isfunction, [*functions, *vars(pb.Tensor).values()]):
        if ours in inspect.signature(function).parameters:
            with pytest.raises(TypeError, match=f"Use {ours}="):
                function(x, **{theirs: 1})
