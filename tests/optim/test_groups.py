import copy
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, train
from tests.helpers import assert_close, counting, values_of
from tests.train.callbacks import toy


def parameters():
    return {part: {"weight": pb.ones(()), "bias": pb.ones(())} for part in ("body", "head")}


def step(optimizer, model):
    optimizer.update(model, pb.map_leaves(pb.ones_like, model))


def test_for_each_setting_the_first_match_wins():
    groups = {"body.*": {"lr": 0.25}, "*.bias": {"weight_decay": 0, "lr": 0.125}}
    step(optim.SGD(1.0, weight_decay=1, groups=groups), model := parameters())
    expected = {"body.weight": 0.5, "body.bias": 0.75, "head.weight": -1, "head.bias": 0.875}
    assert values_of(model) == expected


def test_a_group_may_have_a_schedule_a_tensor_or_a_switch_of_its_own():
    rate = pb.asarray(0.5)
    groups = {
        "body.weight": {"lr": lambda updates: updates},
        "body.bias": {"lr": rate},
        "head.weight": {"momentum": 0.5, "nesterov": True},
    }
    optimizer, model = optim.SGD(1.0, groups=groups), parameters()
    step(optimizer, model)
    rate *= 4
    step(optimizer, model)
    expected = {"body.weight": 0, "body.bias": -1.5, "head.weight": -2.25, "head.bias": -1}
    assert values_of(model) == expected
    assert [path for path, state in optimizer.state.items() if state] == ["head.weight"]


def test_changing_a_groups_rate_costs_no_trace():
    optimizer, model = optim.SGD(0.0, groups={"head.*": {"lr": 0}}), parameters()
    compiled = pb.compile(step)
    compiled(optimizer, model), compiled(optimizer, model)
    with counting() as counted:
        for rate in (1, 2, 4):
            optimizer.groups["head.*"]["lr"] = rate
            compiled(optimizer, model)
    assert (counted.traces, counted.compilations) == (0, 0)
    optimizer.groups["body.bias"] = {"lr": 3}
    compiled(optimizer, model)
    assert list(values_of(model).values()) == [1, -2, -10, -10]


def test_a_group_that_is_changed_inside_a_compiled_function_takes_effect():
    optimizer, model = optim.SGD(groups={"*": {"lr": 2}}), [pb.zeros(())]

    @pb.compile
    def twice():
        for rate in (1, 2):
            optimizer.groups["*"]["lr"] = rate
            step(optimizer, model)

    for _ in range(4):
        twice()
    assert float(model[0]) == -12


def test_a_pattern_that_matches_nothing_is_an_error_and_changes_nothing():
    optimizer, model = optim.SGD(groups={"body": {"lr": 1}}), parameters()
    with pytest.raises(ValueError, match=r"(?s)'body' matches no parameter.*body\.weight"):
        step(optimizer, model)
    assert (optimizer.updates, values_of(model)) == (0, values_of(parameters()))


def test_a_pattern_may_match_only_frozen_parameters():
    model = nn.Sequential(nn.Linear(1, 1).freeze(), nn.Linear(1, 1))
    before = values_of(model[0])
    step(optim.AdamW(groups={"0.*": {"lr": 1, "betas": (0.5, 0.5)}}), model)
    assert values_of(model[0]) == before


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"*": {"learning_rate": 1}}, "sets 'learning_rate', which this optimizer does not have"),
        ({"*": {"lr": -1}}, "lr must be finite and not negative"),
        ({"*": {"betas": (0.9, 1)}}, "betas must be two numbers below 1"),
        ({"*": 0.1}, "groups maps patterns"),
        ([{"params": [], "lr": 1}], "groups maps patterns"),
    ],
)
def test_bad_groups_are_refused_at_once(groups, message):
    with pytest.raises(pb.PullbackError, match=message):
        optim.Adam(groups=groups)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_groups_of_its_own(duplicate):
    original = optim.SGD(optim.cosine(1, 10), groups={"*": {"lr": 1}})
    twin = duplicate(original)
    twin.groups["*"]["lr"] = 3
    step(twin, model := [pb.zeros(())])
    assert (float(model[0]), original.groups, twin.lr) == (-3, {"*": {"lr": 1}}, original.lr)


def learner_with(*callbacks, groups, **options):
    learner = toy.learner_with(*callbacks, **options)
    learner.optimizer.groups = groups
    return learner


def test_a_plateau_lowers_every_groups_rate_and_a_restart_keeps_them(tmp_path):
    def script(epochs):
        plateau = train.ReduceOnPlateau(patience=1, min_delta=100, factor=0.5, min_lr=0.004)
        groups = {"w*": {"lr": 0.01}, "*": {"weight_decay": 0}}
        learner = learner_with(plateau, groups=groups, lr=0.08, run_dir=tmp_path)
        learner.fit(epochs=epochs)
        return learner.optimizer.lr, learner.optimizer.groups["w*"]["lr"]

    assert [script(2), script(3)] == [(0.04, 0.005), (0.02, 0.004)]


def test_a_plateau_refuses_a_groups_schedule():
    learner = learner_with(train.ReduceOnPlateau(), groups={"*": {"lr": optim.cosine(1, 5)}})
    with pytest.raises(pb.PullbackError, match="follows a schedule"):
        learner.fit(epochs=1)


def test_the_rate_finder_keeps_the_ratios_of_the_groups():
    learner = learner_with(groups={"weight": {"lr": 0.01}}, lr=0.1)
    grouped = train.find_learning_rate(learner, start=0.01, end=1, steps=8)
    plain = train.find_learning_rate(toy.learner_with(), start=0.001, end=0.1, steps=8)
    assert_close(grouped.losses, plain.losses)
    assert_close(grouped.rates, 10 * np.array(plain.rates))
    assert learner.optimizer.groups == {"weight": {"lr": 0.01}}


@pytest.mark.parametrize("first", [{}, {"w*": {"lr": 0.05}}])
def test_groups_that_are_edited_before_a_restart_apply(tmp_path, first):
    learner_with(groups=first, run_dir=tmp_path).fit(epochs=1)
    learner = learner_with(groups={"weight": {"lr": 0}}, run_dir=tmp_path)
    with pytest.warns(pb.PullbackWarning, match=r"optimizer\.groups"):
        learner.fit(epochs=2)
    assert_close(learner.model.weight, toy.descent(4)[-1])


def test_a_setting_that_the_optimizer_lacks_gives_a_warning():
    optimizer = optim.Adam()
    optimizer.lr, optimizer.betas = 0.1, (0.5, 0.5)
    with pytest.warns(UserWarning, match="no use of `momentum`. Its settings are lr, beta1"):
        optimizer.momentum = 0.9


def test_pytorchs_step_points_to_update():
    with pytest.raises(AttributeError, match=r"update\(model, grads\)"):
        optim.SGD().step()


def test_a_group_may_name_a_layer_that_has_no_size_yet():
    model, x = [nn.Linear(None, 1), nn.Linear(None, 1, bias_init=pb.zeros)], pb.ones(2)
    optimizer = optim.SGD(1.0, groups={"1.*": {"lr": 0.25}})
    for used in (0, 1):
        optimizer.update(model, pb.gradient(lambda model, n=used: model[n](x).sum(), model))
    assert model[1].bias.tolist() == [-0.25]


def test_a_new_layer_of_another_shape_starts_afresh_once_the_state_is_cleared():
    optimizer = optim.Adam(0.5, eps=0)
    optimizer.update(pb.zeros(2), pb.ones(2))
    with pytest.raises(ValueError, match=r"state\.clear"):
        optimizer.update(weight := pb.zeros(3), pb.ones(3))
    optimizer.state.clear()
    optimizer.update(weight, -pb.ones(3))
    assert weight.tolist() == pytest.approx([0.5] * 3, rel=1e-4)
