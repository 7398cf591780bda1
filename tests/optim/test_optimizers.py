import gc
import math
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from tests.helpers import assert_close, counting, values_of

START, *GRADS = np.random.default_rng(0).normal(size=(7, 5))


def trained(optimizer, dtype):
    weight = pb.asarray(START, dtype=dtype)
    for grad in GRADS:
        optimizer.update({"weight": weight}, {"weight": grad})
    assert (weight.dtype, optimizer.updates) == (dtype, len(GRADS))
    return weight


@pytest.fixture(params=[(pb.float32, 1e-4), (pb.float64, 1e-12)], ids=["float32", "float64"])
def precision(request):
    return request.param


@pytest.mark.parametrize(
    ("momentum", "decay", "nesterov"), [(0, 0, False), (0.9, 0, False), (0.8, 0.1, True)]
)
def test_sgd_equals_its_formula(precision, momentum, decay, nesterov):
    weight, velocity = START, 0
    for grad in GRADS:
        grad = grad + decay * weight
        velocity = momentum * velocity + grad
        weight = weight - 0.1 * (grad + momentum * velocity if nesterov else velocity)
    optimizer = optim.SGD(0.1, momentum, weight_decay=decay, nesterov=nesterov)
    assert_close(trained(optimizer, precision[0]), weight, precision[1])


@pytest.mark.parametrize("options", [{}, {"betas": (0, 0.5), "eps": 0.1, "weight_decay": 0.2}])
def test_adam_equals_its_formula(precision, options):
    (first, second), eps = options.get("betas", (0.9, 0.999)), options.get("eps", 1e-8)
    weight, mean, square = START, 0, 0
    for step, grad in enumerate(GRADS, 1):
        grad = grad + options.get("weight_decay", 0) * weight
        mean, square = first * mean + (1 - first) * grad, second * square + (1 - second) * grad**2
        weight = weight - 0.1 * mean / (1 - first**step) / (
            np.sqrt(square / (1 - second**step)) + eps
        )
    assert_close(trained(optim.Adam(0.1, **options), precision[0]), weight, precision[1])


def test_schedule_is_a_function_of_the_updates_already_made():
    expected = START - sum(0.5**updates * grad for updates, grad in enumerate(GRADS))
    assert_close(trained(optim.SGD(lambda updates: 0.5**updates), pb.float64), expected, 1e-12)


def test_rate_may_be_a_tensor():
    assert_close(trained(optim.SGD(pb.asarray(0.5)), pb.float32), START - 0.5 * sum(GRADS))


def test_tied_weight_is_updated_once():
    model = [pb.asarray(3.0)] * 2
    optim.SGD(0.1).update(model, pb.gradient(lambda model: model[0] * model[1], model))
    assert_close(model[0], 2.4)
    assert model[0] is model[1]


def test_frozen_parameter_has_no_decay_and_starts_afresh_when_unfrozen():
    model = nn.Sequential(nn.Linear(1, 1, bias=False).freeze(), nn.Linear(1, 1))
    optimizer, start = optim.Adam(0.1, weight_decay=0.01), float(model[0].weight)

    def step():
        optimizer.update(model, pb.map_leaves(pb.ones_like, model))

    step(), step()
    assert float(model[0].weight) == start
    model.unfreeze()
    step()
    assert_close(float(model[0].weight), start - 0.1)


@pytest.mark.parametrize("make", [optim.SGD, optim.Adam])
def test_infinite_parameter_without_a_gradient_stays_infinite(make):
    mask = pb.asarray([0, -math.inf])
    make().update(mask, pb.zeros(2))
    assert mask.tolist() == [0, -math.inf]


def test_pickled_optimizer_goes_on_as_the_original():
    original = [pb.asarray(START)], optim.Adam(0.1)
    original[1].update(original[0], [GRADS[0]])
    twin = pickle.loads(pickle.dumps(original))
    for weights, optimizer in (original, twin):
        optimizer.update(weights, [GRADS[1]])
    assert values_of(twin[0]) == values_of(original[0])


@pytest.mark.parametrize("prepare", [lambda function: function, pb.compile])
def test_step_leaves_no_tensor_to_the_garbage_collector(prepare):
    """One that lingered would be an extra output, and so cause compilations at random times."""
    model, optimizer = nn.Sequential(nn.Linear(2, 2), nn.relu), optim.Adam()

    @prepare
    def step(x):
        optimizer.update(model, 0.5 * pb.gradient(lambda model: model(x).sum(), model))

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for _ in range(4):
            step(np.ones(2, np.float32))
        gc.collect()
        assert sum(isinstance(each, pb.Tensor) for each in gc.garbage) == 0
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_hand_written_loop_learns_with_one_program_for_each_step():
    x = np.random.default_rng(1).normal(size=(32, 3)).astype(np.float32)
    y, model, optimizer = x @ np.float32([[1], [-2], [3]]), nn.Linear(None, 1), optim.SGD(0.2, 0.5)

    def train(steps):
        for _ in range(steps):
            optimizer.update(model, pb.gradient(lambda model: nn.mse_loss(model(x), y), model))

    train(2)
    with counting() as counted:
        train(50)
    assert (counted.compilations, counted.compiled_runs, counted.interpreted_runs) == (0, 50, 0)
    assert_close(model.weight, [[1], [-2], [3]], 1e-3)


EVERY = [
    *(optim.SGD, optim.LARS, optim.Adam, optim.AdamW, optim.Adamax, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Muon),
]


def test_lars_equals_algorithm_1_of_its_paper(precision):
    weight, velocity, norm = START, 0, np.linalg.norm
    for grad in [*GRADS] * 4:
        local_rate = 0.02 * norm(weight) / (norm(grad) + 0.1 * norm(weight))
        velocity = 0.9 * velocity + 0.5 * local_rate * (grad + 0.1 * weight)
        weight = weight - velocity
    actual = pb.asarray(START, dtype=precision[0])
    optimizer = optim.LARS(0.5, weight_decay=0.1, trust_coefficient=0.02)
    for grad in [*GRADS] * 4:
        optimizer.update(actual, grad)
    assert_close(actual, weight, precision[1])


def test_lars_is_sgd_for_zero_weights_and_where_it_does_not_adapt():
    model = {"zero": pb.zeros(2), "bias": pb.ones(2)}
    optimizer = optim.LARS(0.5, groups={"bias": {"adapt": False}})
    optimizer.update(model, pb.map_leaves(pb.ones_like, model))
    assert values_of(model) == {"zero": [-0.5] * 2, "bias": [0.5] * 2}


def test_muon_steps_along_a_nearly_orthogonal_matrix_and_leaves_the_rest_to_adamw():
    model = {"kernel": pb.zeros((2, 3, 4)), "table": pb.zeros((2, 2)), "bias": pb.zeros(3)}
    grads = pb.map_leaves(lambda x: pb.random.normal(x.shape), model)
    optim.Muon(1.0, groups={"table": {"orthogonalize": False}}).update(model, grads)
    left, _, right = np.linalg.svd(np.reshape(grads["kernel"], (6, 4)), full_matrices=False)
    assert_close(-left.T @ np.reshape(model["kernel"], (6, 4)) @ right.T > 0.6, np.eye(4))
    assert np.linalg.norm(np.reshape(model["kernel"], (6, 4)), 2) < 1.25
    for name in ("table", "bias"):
        assert_close(model[name], -np.sign(grads[name]), 1e-4)


@pytest.mark.parametrize("make", EVERY)
def test_zero_gradient_moves_nothing_and_any_other_goes_downhill(make):
    optimizer, weight = make(weight_decay=0), pb.ones((2, 2))
    optimizer.update(weight, pb.zeros((2, 2)))
    assert weight.tolist() == [[1, 1], [1, 1]]
    optimizer.update(weight, np.array([[1, -1], [-1, 1]]))
    assert np.sign(weight - 1).tolist() == [[-1, 1], [1, -1]]


def test_repr_shows_the_settings():
    text = "SGD(lr=0.1, momentum=0.0, weight_decay=0.0, nesterov=False, groups={'*': {'lr': 1}})"
    assert repr(optim.SGD(0.1, groups={"*": {"lr": 1}})) == text


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16], ids=str)
def test_half_precision_parameter_has_float32_state(dtype):
    weight, optimizer = pb.ones(2, dtype=dtype), optim.Adam(0.25)
    for _ in range(2):
        optimizer.update(weight, pb.asarray([1e-4, -1e-4], dtype=dtype))
    assert (weight.dtype, weight.astype(pb.float32).tolist()) == (dtype, [0.5, 1.5])


@pb.differentiable
class Spring:
    stiffness: float
    rest: pb.Tensor
    name: str = pb.no_derivative(default="")


def test_update_moves_a_struct_and_makes_its_float_a_tensor():
    spring = Spring(2.0, pb.ones(2), "soft")
    optim.SGD(0.25).update(spring, pb.gradient(lambda s: s.stiffness * s.rest.sum(), spring))
    assert (values_of(spring), spring.name) == ({"stiffness": 1.5, "rest": [0.5, 0.5]}, "soft")


@pb.differentiable
class OnSphere:
    point: pb.Tensor

    def move(self, by):
        moved = self.point + by.point
        self.point = moved / pb.sqrt((moved * moved).sum())


@pytest.mark.parametrize("prepare", [lambda function: function, pb.compile])
def test_update_honours_a_structs_own_move_with_state_and_groups(prepare):
    model, target = {"sphere": OnSphere(pb.asarray([1.0, 0]))}, np.float32([0, 1])
    optimizer = optim.SGD(9.0, 0.5, groups={"sphere.*": {"lr": 0.5}})

    @prepare
    def step():
        optimizer.update(model, pb.gradient(lambda m: -m["sphere"].point @ target, model))

    point, velocity = np.array([1.0, 0]), 0
    for _ in range(4):
        step()
        velocity = 0.5 * velocity + target
        point = point + 0.5 * velocity
        point /= np.linalg.norm(point)
    assert_close(model["sphere"].point, point)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lr", pb.ones(2), "lr must be one number"),
        ("momentum", np.ones(2), "momentum must be a number or a schedule"),
        ("lr", lambda updates: math.nan, "lr must be finite"),
        ("groups", {"*": {"ns_steps": 0.5}}, "ns_steps must be an integer"),
        ("adjust_lr_fn", "rms", "adjust_lr_fn must be one of"),
    ],
)
def test_a_bad_setting_is_named_and_the_update_changes_nothing(name, value, message):
    optimizer, weight = optim.Muon(), pb.ones((2, 2))
    setattr(optimizer, name, value)
    with pytest.raises(pb.PullbackError, match=message):
        optimizer.update(weight, weight)
    assert (optimizer.updates, weight.tolist()) == (0, [[1, 1], [1, 1]])


def test_the_mean_of_a_gradient_that_has_stopped_reaches_zero():
    x, optimizer = pb.ones(2), optim.Adam()
    optimizer.update(x, pb.asarray([1e-36, 1.0]))
    for _ in range(25):  # 1e-37 * 0.9**25 is 7e-39, and the least normal number is 1.2e-38.
        optimizer.update(x, pb.zeros(2))
    assert optimizer.state[""]["mean"].tolist() == [0, pytest.approx(0.1 * 0.9**25, rel=1e-5)]
