"""Twenty steps of each optimizer against PyTorch's, and the schedules against its schedulers."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import pullback as pb
from pullback import optim
from tests.helpers import assert_close

_generator = np.random.default_rng(0)
X, Y = _generator.normal(size=(20, 8, 5)), _generator.normal(size=(20, 8, 7))
START = {"weight": _generator.normal(size=(5, 7)), "bias": _generator.normal(size=7)}

UNUSUAL = {"lr": 0.05, "betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1}
CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    *[(name, {}) for name in ("Adam", "AdamW", "Adamax", "RAdam")],
    *[(name, UNUSUAL) for name in ("Adam", "AdamW", "Adamax", "RAdam")],
    *[(name, UNUSUAL | {"amsgrad": True}) for name in ("Adam", "AdamW")],
    ("RAdam", UNUSUAL | {"betas": (0.8, 0.9)}),
    *[(name, {}) for name in ("RMSprop", "Adagrad", "Adadelta")],
    ("RMSprop", {"alpha": 0.9, "eps": 0.01, "weight_decay": 0.1, "momentum": 0.5}),
    ("RMSprop", {"centered": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
    ("Adadelta", {"lr": 0.5, "rho": 0.5, "eps": 0.01, "weight_decay": 0.1}),
]


def ours(optimizer, dtype):
    model = {name: pb.asarray(x, dtype=dtype) for name, x in START.items()}
    for x, y in zip(X.astype(dtype), Y.astype(dtype), strict=True):
        loss = lambda m, x=x, y=y: ((x @ m["weight"] + m["bias"] - y) ** 2).mean()  # noqa: E731
        optimizer.update(model, pb.gradient(loss, model))
    return model


def theirs(make_optimizers):
    weight, bias = (torch.tensor(x.T.copy(), requires_grad=True) for x in START.values())
    optimizers = make_optimizers(weight, bias)
    for x, y in zip(torch.tensor(X), torch.tensor(Y), strict=True):
        (x @ weight.T + bias - y).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return {"weight": weight.detach().numpy().T, "bias": bias.detach().numpy()}


def assert_same_path(actual, expected, tolerance):
    """Compare how far each weight has moved, since it may have moved little."""
    for name, start in START.items():
        moved = expected[name] - start
        error = abs(np.asarray(actual[name]) - expected[name]).max()
        assert error < tolerance * abs(moved).max()


@pytest.mark.parametrize(("dtype", "tolerance"), [(pb.float64, 1e-10), (pb.float32, 2e-3)], ids=str)
@pytest.mark.parametrize(("name", "options"), CASES, ids=[name for name, _ in CASES])
def test_twenty_steps_equal_pytorchs(name, options, dtype, tolerance):
    expected = theirs(lambda *x: [getattr(torch.optim, name)(x, **options)])
    assert_same_path(ours(getattr(optim, name)(**options), dtype), expected, tolerance)


def test_groups_equal_pytorchs():
    special = {"lr": 0.1, "weight_decay": 0, "betas": (0.5, 0.6)}
    expected = theirs(lambda w, b: [torch.optim.AdamW([{"params": w}, {"params": b, **special}])])
    assert_same_path(ours(optim.AdamW(groups={"b*": special}), pb.float64), expected, 1e-10)


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}]
)
@pytest.mark.parametrize(("in_bfloat16", "tolerance"), [(True, 0.03), (False, 1e-10)])
def test_muon_equals_pytorchs_with_adamw_for_the_bias(monkeypatch, options, in_bfloat16, tolerance):
    if not in_bfloat16:  # Which is where PyTorch orthogonalises.
        monkeypatch.setattr(torch.Tensor, "bfloat16", lambda x: x.clone())
    expected = theirs(
        lambda weight, bias: [
            torch.optim.Muon([weight], lr=0.02, **options),
            torch.optim.AdamW([bias], lr=0.02, weight_decay=0.1),
        ]
    )
    assert_same_path(ours(optim.Muon(0.02, **options), pb.float64), expected, tolerance)


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (optim.one_cycle(2, 47), lambda o: lr_scheduler.OneCycleLR(o, 2, 47)),
        (optim.cosine(1, 47, last=0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 47, 0.1)),
        (optim.step_decay(1, 7), lambda o: lr_scheduler.StepLR(o, 7)),
        (optim.exponential(1, 0.9), lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        (
            optim.chain(optim.linear(0.1, 1, 5), optim.cosine(1, 42)),
            lambda o: lr_scheduler.SequentialLR(
                o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.CosineAnnealingLR(o, 42)], [5]
            ),
        ),
    ],
)
def test_schedule_equals_pytorchs(schedule, scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = scheduler(optimizer)
    for updates in range(47):
        assert_close(schedule(updates), scheduler.get_last_lr()[0], 1e-10)
        optimizer.step(), scheduler.step()


@pytest.mark.parametrize(("name", "options"), CASES, ids=[name for name, _ in CASES])
def test_a_parameter_that_some_steps_do_not_reach_equals_pytorchs(name, options):
    def loss(weight, bias, step):
        return (weight**2).sum() + ((bias**4).sum() if step % 3 == 1 else 0)

    model = {name: pb.asarray(x, dtype=pb.float64) for name, x in START.items()}
    peers = {name: torch.tensor(x, requires_grad=True) for name, x in START.items()}
    optimizer = getattr(optim, name)(**options)
    peer = getattr(torch.optim, name)(peers.values(), **options)
    for step in range(6):
        optimizer.update(model, pb.gradient(lambda m, step=step: loss(**m, step=step), model))
        peer.zero_grad()
        loss(**peers, step=step).backward()
        peer.step()
    assert_same_path(model, {name: x.detach().numpy() for name, x in peers.items()}, 1e-10)
