import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, train
from tests.helpers import place, values_of


class Logarithm(nn.Module):
    line = place(3)

    def __call__(self, x):
        return pb.log(x)


class Network(nn.Module):
    def __init__(self):
        self.scale, self.drop, self.head = pb.ones(()), nn.Dropout(0), Logarithm()

    def __call__(self, x):
        harmless = pb.where(x > 9, pb.sqrt(x - 9), 0) if self.drop.p else 0
        return self.head(self.scale * self.drop(x) + harmless) * 2


AT_THE_LOGARITHM = rf"`log` made a NaN\.\s+at \S*{Logarithm.line}, in model\.head"


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda model: model,
        pb.compile,
        pb.checkpoint,
        lambda model: lambda x: pb.scan(lambda x, _: (model(abs(x)) - 9, model(x)), -x, length=2),
        lambda model: lambda x: pb.while_loop(lambda x: x.sum() < 0, model, x),
        lambda model: lambda x: pb.cond(x.sum() < 0, model, pb.exp, x),
    ],
    ids=["plain", "compile", "checkpoint", "scan", "while_loop", "cond"],
)
def test_first_nan_is_named_with_its_line_and_module(wrapper):
    function, x = wrapper(Network()), pb.asarray([-2.0, -1])
    function(x)  # Whatever is cached must not hide it.
    with pytest.raises(FloatingPointError, match=AT_THE_LOGARITHM), pb.find_nans():
        function(x)


def test_infinity_that_led_to_a_nan_is_named_too():
    expected = rf"(?s)`divide` made a NaN.*{place(3)}.*inf; inf.*{place(2)}: `exp` made an inf"
    with pytest.raises(pb.PullbackError, match=expected), pb.find_nans():
        large = pb.exp(pb.asarray(100.0))
        large / large


def test_nan_in_the_backward_pass_names_the_forward_line():
    def length(x):
        return pb.sqrt((x * x).sum())

    expected = rf"(?s)NaN in the backward pass.*{place(-2)}.*infinity.*gradient of `sqrt`"
    with pytest.raises(FloatingPointError, match=expected), pb.find_nans():
        pb.gradient(length, pb.zeros(2))


def test_nan_in_a_loop_that_was_traced_before_names_the_line_in_its_body():
    def step(y, x):
        z = y * x
        return pb.sqrt(z * z), None

    line, inputs = place(-2), pb.asarray([1.0, 0])
    _, pullback = pb.value_with_pullback(lambda y: pb.scan(step, y, inputs)[0], 2.0)
    with pytest.raises(FloatingPointError, match=f"(?s)backward pass.*{line}"), pb.find_nans():
        pullback(1.0)


def test_nan_in_a_custom_rule_names_the_rules_line():
    function = pb.custom_derivative(lambda x: x)
    pb.derivative_of(function)(lambda x: (x, lambda seed: pb.log(-seed)))
    expected = f"(?s)`log` made a NaN.*custom rule.*{place(-1)}"
    with pytest.raises(FloatingPointError, match=expected), pb.find_nans():
        pb.gradient(function, 1.0)


def test_nan_in_data_may_be_masked_but_not_computed_with():
    gappy = pb.asarray([[1.0, np.nan]])
    with pb.find_nans():
        assert pb.where(pb.isnan(gappy[0]), 0, gappy[0]).tolist() == [1, 0]
        with pytest.raises(FloatingPointError, match=r"(?s)`sum` was given a NaN.*in the data"):
            gappy.sum()


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (lambda x: nn.log_softmax(x)[1], [1000, 0]),
        (lambda x: nn.logsumexp(x), [0, -np.inf]),
        (lambda x: nn.cross_entropy(x[None], pb.asarray([[1.0, 0, 0]])), [0, -np.inf, 0]),
        (lambda x: (x**2).sum() + pb.linalg.vector_norm(x), [0, 0]),
        (lambda x: pb.where(x > 0, pb.log(x), 0).sum(), [0, 1]),
        (
            lambda x: nn.attention(*[x.reshape(1, 1, 2, 1)] * 3, mask=pb.zeros((2, 2)) > 1).sum(),
            [0, 1],
        ),
    ],
)
def test_awkward_point_with_a_finite_gradient_raises_nothing(function, point):
    with pb.find_nans():
        assert np.isfinite(pb.gradient(function, pb.asarray(point, dtype=pb.float32))).all()


def test_block_ends_the_search_even_when_it_raises():
    with pytest.raises(FloatingPointError), pb.find_nans():
        pb.log(-pb.ones(()))
    assert np.isnan(pb.log(-pb.ones(())))


def test_block_inside_a_compiled_function_searches_at_every_call():
    @pb.compile
    def function(x):
        with pb.find_nans():
            return pb.log(x + 1)

    assert [float(function(pb.zeros(()))) for _ in range(3)] == [0, 0, 0]
    with pytest.raises(FloatingPointError, match="`log` made"):
        function(-2 * pb.ones(()))


def stopped(model, x, *callbacks):
    """Return the error of a step that StopOnNaN stops, which must change nothing."""
    learner = train.Learner(
        model,
        optim.SGD(lr=1),
        lambda outputs, _: outputs.mean(),
        [(np.array(x, np.float32), np.zeros(len(x)))],
        callbacks=[train.StopOnNaN(), *callbacks],
        progress=False,
    )
    before = values_of(model)
    with pytest.raises(FloatingPointError, match="NaN or infinite") as raised:
        learner.fit(epochs=1)
    assert (values_of(model), learner.step) == (before, 0)
    return raised


def test_stop_on_nan_names_the_op_whose_nan_reached_the_loss():
    model = Network()
    model.drop.p = 1e-9
    stopped(model, [1, -1]).match(AT_THE_LOGARITHM)


def test_stop_on_nan_replays_the_same_random_numbers():
    class Drawing(nn.Module):
        def __call__(self, x):
            return pb.log(self.scale * x * pb.random.uniform(()))

    def draw(event, learner):
        if event is train.Event.BEFORE_BATCH:
            pb.random.uniform(())

    model = Drawing()
    model.scale = pb.ones(())
    second = [float(pb.random.uniform(())) for _ in range(2)][1]
    pb.random.seed(0)
    stopped(model, [-1], draw).match(f"Its inputs: {-second:.6g}")


def test_stop_on_nan_finds_a_callbacks_op_and_undoes_its_replay():
    class Penalty(train.Callback):
        def __init__(self):
            self.calls = 0

        def after_loss(self, learner):
            self.calls += 1
            print(learner.loss)  # This cuts the step in two.
            learner.loss = learner.loss + 1 / learner.loss

    line, penalty = place(-2), Penalty()
    stopped(Network(), [1], penalty).match(rf"`divide` made an infinity\.\s+at \S*{line}")
    assert penalty.calls == 0


def test_stop_on_nan_says_when_the_data_is_at_fault():
    stopped(Network(), [np.nan]).match("was given a NaN")
