import copy

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from tests.helpers import assert_close, assert_equal, place


def normal(*shape, seed=0):
    return pb.asarray(np.random.default_rng(seed).normal(size=shape), dtype=pb.float32)


def stacked(trees):
    return pb.map_leaves(lambda *xs: pb.stack(xs), *trees)


def looped(function):
    return lambda *stacks: stacked([function(*rows) for rows in zip(*stacks, strict=True)])


def assert_trees_close(actual, expected, tolerance=1e-4):
    actual, expected = pb.leaves(actual), pb.leaves(expected)
    assert list(actual) == list(expected)
    for path, x in actual.items():
        assert_close(x, expected[path], tolerance)


def test_axes_may_be_anywhere_in_any_tree(mode):
    x, w = np.arange(6.0).reshape(2, 3), pb.asarray([1.0, 2.0])
    function = pb.vmap(
        lambda d, name, *, scale: {
            "sum": (d["x"] * d["w"]).sum() * scale,
            name: (d["x"], d["w"], 1),
        },
        in_axes=({"x": -1, "w": None}, None),
        out_axes={"sum": 0, "rest": (1, None, 0)},
    )
    result = function({"x": x, "w": w}, "rest", scale=2)
    assert_close(result["sum"], 2 * (x[0] + 2 * x[1]))
    assert [part.tolist() for part in result["rest"]] == [x.tolist(), [1, 2], [1, 1, 1]]


def test_it_nests_and_one_tensor_may_be_both_mapped_and_shared(mode):
    x = normal(4, 3)
    distances = pb.vmap(pb.vmap(lambda a, b: ((a - b) ** 2).sum(), (None, 0)), (0, None))
    assert_close(distances(x, x), ((np.asarray(x)[:, None] - np.asarray(x)) ** 2).sum(-1))


def test_an_empty_batch_gives_empty_results(mode):
    assert pb.vmap(lambda x: x[pb.argmax(x)] + pb.random.normal(2))(pb.ones((0, 3))).shape == (0, 2)


@pb.custom_derivative
def halved_slope(x, w):
    return pb.tanh(x * w)


@pb.derivative_of(halved_slope)
def _(x, w):
    y = halved_slope(x, w)
    return y, lambda seed: (seed * w * (1 - y * y) / 2, seed * x * (1 - y * y) / 2)


def written(x, w):
    y = w * 1
    y[pb.argmax(x)] = x.min()
    y[1:] += x[pb.argsort(x)[:2]]
    return y


def grown(x, w):
    step = lambda y: y * 1.5 + pb.tanh(pb.linalg.outer(w, w) @ y) * 0.1  # noqa: E731
    return pb.while_loop(lambda y: (y * y).sum() < 30, step, x, max_steps=100)


def logarithm(x, w):
    """The other members would give the shared weight a gradient of NaN."""
    return pb.cond(x[0] > 0, lambda: pb.log(x[:1]) @ w[None], lambda: x * w)


FUNCTIONS = {
    "indexing and writes": written,
    "cond": logarithm,
    "cheap cond": lambda x, w: pb.cond(x[0] > 0, lambda: pb.sqrt(x[0]) * w, lambda: w),
    "shared cond": lambda x, w: pb.cond(w[0] > 0, lambda: w, lambda: x * w) * x,
    "switch": lambda x, w: pb.switch(pb.argmax(x), [pb.sin, lambda y: y * w, lambda _: w], x),
    "scan": lambda x, w: pb.scan(lambda h, e: (pb.tanh(h * w + e), (h, w)), w, x, reverse=True)[1][
        0
    ],
    "while": grown,
    "shared while": lambda x, w: pb.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, pb.sin(s[1] * x)), (0, w)
    )[1],
    "custom rule": halved_slope,
    "checkpoint": lambda x, w: pb.checkpoint(lambda y: pb.sin(y * w))(x),
    "solve": lambda x, w: pb.linalg.solve(pb.linalg.outer(w, w) + pb.eye(3), x),
    "fixed point": lambda x, w: pb.fixed_point(lambda z: pb.tanh(0.3 * w * z + x), 0 * w),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_those_of_a_loop_in_either_order(name):
    function, xs, w = FUNCTIONS[name], normal(5, 3, seed=1), normal(3, seed=2)

    def loss(x, w):
        return pb.sin(function(x, w)).sum()

    with pb.eager():
        values = looped(lambda x: function(x, w))(xs)
        of_x, of_w = looped(lambda x: pb.gradient(loss, x, w))(xs)

    @pb.compile
    def everything(xs, w):
        inside = pb.vmap(lambda x: pb.gradient(loss, x, w))(xs)
        outside = pb.gradient(lambda xs, w: pb.vmap(loss, (0, None))(xs, w).sum(), xs, w)
        return pb.vmap(pb.compile(function), (0, None))(xs, w), inside, outside

    assert_trees_close(everything(xs, w), (values, (of_x, of_w), (+of_x, of_w.sum(axis=0))))


def test_complex_values_pass_through_mapped_branches_loops_and_solvers(mode):
    def function(z):
        start = pb.switch(pb.argmax(abs(z)), [lambda: 2.0, lambda: 1j, lambda: z[0]])
        total = pb.scan(lambda total, x: (total + x, None), 0j, pb.fft.fft(z))[0]
        return pb.fixed_point(lambda y: 0.5j * y + start + total, 0j, tolerance=1e-12)

    zs = np.eye(3) * 5j + 1
    values, slopes = pb.jvp(pb.vmap(function), (zs,), (np.full((3, 3), 1j),))
    assert_close(values, ([2, 1j, 1] + 3 * zs[:, 0]) / (1 - 0.5j), 1e-9)
    assert_close(slopes, np.array([3j, 3j, 4j]) / (1 - 0.5j), 1e-9)
    assert pb.cond(pb.asarray(True), lambda: 0.5, lambda: 1j) == 0.5


def test_samplers_that_loop_draw_as_in_a_loop():
    def draws():
        pb.random.seed(2)
        return pb.vmap(pb.random.gamma)(pb.asarray([0.5, 2.0, 2.0]))

    with pb.eager():
        expected = draws()
    assert_close(draws(), expected)
    assert expected[1] != expected[2]


def test_a_member_fails_no_check_and_enters_no_loop_of_a_branch_that_it_skips(mode):
    table = pb.asarray([10, 20])

    def function(i):
        count_down = lambda: pb.while_loop(lambda n: n != 0, lambda n: n - 1, i)  # noqa: E731
        return pb.cond((i >= 0) & (i < 2), lambda: table[i] + count_down(), lambda: i)

    assert pb.vmap(function)(pb.asarray([-5, 1, 7, 0])).tolist() == [-5, 20, 7, 10]
    assert pb.vmap(function)(pb.asarray([-5, 7])).tolist() == [-5, 7]


def test_a_skipped_branch_puts_no_nan_in_a_hessian():
    def total(x):
        return pb.vmap(lambda x: pb.cond(x > 0, lambda: pb.log(x) / x, lambda: x * x))(x).sum()

    assert_close(pb.hessian(total, pb.asarray([-1.0, 0.0, 1.0])), np.diag([2, 2, -3]))


def test_what_no_batch_can_hold_is_an_error_in_a_loop_too(mode):
    x = pb.asarray([[1.0, 2.0], [3.0, 4.0]])
    with pytest.raises(ValueError, match="differs among the members"):
        pb.vmap(pb.sin, 0, None)(x)
    with pytest.raises(ValueError, match="two different axes"):
        pb.vmap(lambda a, b: (a.__iadd__(1), b.__iadd__(1)), (0, 1))(x, x)


def test_a_member_that_does_fail_a_check_raises(mode):
    with pytest.raises(IndexError, match="Index 3 is out of range"):
        pb.vmap(lambda row, i: row[i])(pb.ones((2, 3)), pb.asarray([0, 3])).tolist()
    count = pb.vmap(lambda n: pb.while_loop(lambda i: i < n, lambda i: i + 1, 0, max_steps=4))
    assert count(pb.asarray([4, 0, 2])).tolist() == [4, 0, 2]
    with pytest.raises(RuntimeError, match="max_steps=4"):
        count(pb.asarray([1, 5])).tolist()


def test_members_and_calls_draw_their_own_numbers_and_the_same_in_every_mode():
    def draw(n):
        walk = pb.while_loop(
            lambda s: s[0] < n, lambda s: (s[0] + 1, pb.random.uniform()), (0, 0.0)
        )
        return pb.vmap(lambda _: pb.random.uniform())(pb.arange(2)) + walk[1]

    def run(function):
        pb.random.seed(3)
        return np.stack([*(function(pb.arange(3)) for _ in range(4)), pb.random.uniform((3, 2))])

    with pb.eager():
        expected = run(pb.vmap(draw))
    assert len(np.unique(expected)) == expected.size
    assert_close(run(pb.compile(pb.vmap(draw))), expected)


def test_a_function_that_draws_nothing_leaves_the_generator_alone(mode):
    expected = pb.random.uniform().item()
    pb.random.seed(0)
    pb.vmap(pb.sin)(pb.ones(2))
    assert pb.random.uniform().item() == expected


def test_per_sample_gradients_of_a_lazy_network():
    model = nn.Sequential(nn.Conv2d(None, 4, 3), nn.relu, nn.MaxPool2d(2), nn.Flatten())
    images, labels = normal(3, 6, 6, 2), pb.asarray([0, 5, 2])

    def gradient(image, label):
        return pb.gradient(lambda m: nn.cross_entropy(m(image[None]), label[None]), model)

    assert_trees_close(pb.vmap(gradient)(images, labels), looped(gradient)(images, labels))


def test_attention_with_dropout_is_as_in_a_loop():
    block, x = nn.TransformerBlock(4, 2, dropout=0.3), normal(2, 1, 3, 4)
    gradients = pb.vmap(lambda x: pb.gradient(lambda x: pb.sin(block(x)).sum(), x))
    pb.random.seed(1)
    actual = gradients(x)
    pb.random.seed(1)
    with pb.eager():
        assert_close(actual, gradients(x), 1e-3)


def test_an_ensemble_trains_as_its_members_do_with_their_running_statistics(mode):
    def build():
        return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm(4), nn.Linear(4, 1))

    members, x = [build() for _ in range(2)], normal(8, 3)
    ensemble = stacked(members)

    def train(model):
        optim.SGD(lr=0.1).update(model, pb.gradient(lambda m: pb.sin(m(x)).mean(), model))

    loss = pb.vmap(lambda model: pb.sin(model(x)).mean())
    optim.SGD(lr=0.1).update(ensemble, pb.gradient(lambda m: loss(m).sum(), ensemble))
    list(map(train, members))
    assert_trees_close(ensemble, stacked(members))


def test_models_built_inside_have_weights_of_their_own():
    def build():
        pb.random.seed(0)
        return pb.vmap(lambda _: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm(2)))(pb.arange(4))

    ensemble = build()
    assert ensemble[0].weight.shape[0] == 4 and len(np.unique(ensemble[0].weight)) == 24
    assert [type(x) for x in pb.leaves(ensemble).values()].count(nn.Buffer) >= 2
    with pb.eager():
        assert_trees_close(ensemble, build())


def test_changes_of_mapped_arguments_reach_the_caller(mode):
    x, array, state = pb.zeros((2, 3)), np.zeros(3), {"count": pb.arange(3)}
    count = state["count"]

    def change(x, array, state):
        x[0] = state["count"]
        array += 1
        state["count"], state["new"] = state["count"] + 1, x.sum()

    assert pb.vmap(change, (1, 0, 0))(x, array, state) is None
    assert x.tolist() == [[0, 1, 2], [0, 0, 0]] and array.tolist() == [1, 1, 1]
    assert state["count"].tolist() == [1, 2, 3] and state["new"].tolist() == [0, 1, 2]
    assert count.tolist() == [0, 1, 2]


def test_ties_structs_and_functions_that_hold_their_module_are_mapped(mode):
    class Scale(nn.Module):
        def __init__(self):
            self.weight = self.tied = pb.asarray([1.0, 2.0])
            self.apply = lambda x: x * self.weight

    @pb.differentiable
    class Spring:
        stiffness: pb.Tensor
        mass: float = 2.0

    grads = pb.vmap(lambda m: pb.gradient(lambda m: m.apply(3.0) * m.tied, m))(Scale())
    assert grads.weight is grads.tied and grads.weight.tolist() == [6, 12]
    assert pb.vmap(lambda s: s.stiffness / s.mass)(Spring(pb.asarray([2.0, 4.0]))).tolist() == [
        1,
        2,
    ]


def test_changing_shared_state_is_an_error_with_its_line(mode):
    total, holder = pb.zeros(()), {"total": pb.zeros(())}

    def in_place(x):
        total[...] += x

    def by_assignment(x):
        holder["total"] = holder["total"] + 1

    for function, line in ((in_place, place(-5)), (by_assignment, place(-2))):
        with pytest.raises(RuntimeError, match=rf"(?s)that all the members share.*{line}"):
            pb.vmap(function)(pb.ones(3))
    if mode != "eager":  # A loop may keep what it likes, as the body of a scan may there.
        stores = pb.vmap(lambda x: holder.update(new=x + 1))
        with pytest.raises(RuntimeError, match=rf"(?s)in holder.new.*{place(-1)}"):
            stores(pb.ones(3))
    assert total == 0 and holder["total"] == 0
    layer = nn.BatchNorm(2)
    before = copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match="evaluation mode"):
        pb.vmap(layer)(normal(3, 4, 2))
    assert_trees_close(layer, before)


def test_a_python_op_runs_for_each_member():
    op = pb.graph.PythonOp(lambda x: np.sort(x), gradient=lambda seed, y, x: 2 * seed)
    x = normal(3, 4)
    assert_equal(pb.vmap(op)(x), np.sort(np.asarray(x)))
    assert_close(pb.gradient(lambda x: pb.vmap(op)(x).sum(), x), np.full((3, 4), 2))


def test_a_mapped_function_is_saved_and_loaded(tmp_path):
    xs, w = normal(4, 3), normal(3, seed=2)
    function = pb.vmap(logarithm, (0, None))
    pb.graph.trace(function, xs, w).save(tmp_path / "mapped")
    assert_close(pb.graph.load(tmp_path / "mapped")(-xs, w), function(-xs, w))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pb.vmap(lambda _: nn.Linear(None, 2))(pb.ones(2)), "result weight, which has no"),
        (lambda: pb.vmap(3), "takes a function"),
        (lambda: pb.vmap(pb.add)(pb.ones(2), pb.ones(3)), "2 in argument 0 and 3 in argument 1"),
        (lambda: pb.vmap(pb.add)(pb.ones(2), pb.ones(())), "axis 0 of argument 1, which has 0"),
        (lambda: pb.vmap(pb.add, (0,))(pb.ones(2), pb.ones(2)), r"in_axes has the parts \[0\]"),
        (lambda: pb.vmap(pb.sin, None)(pb.ones(2)), "needs a tensor or an array"),
        (lambda: pb.vmap(pb.sin)([1.0, 2.0]), "needs a tensor or an array"),
        (lambda: pb.vmap(pb.sin, "x")(pb.ones(2)), "an integer or None"),
        (lambda: pb.vmap(pb.sin, ((0, 0),))(pb.ones(2)), "an integer or None"),
        (lambda: pb.vmap(pb.sin, 0, 1)(pb.ones(2)), "axis 1 of the result"),
        (lambda: pb.vmap(pb.sin, 0, None)(pb.ones(2)), "differs among the members"),
        (lambda: pb.vmap(lambda x: x if x > 0 else -x)(pb.ones(2)), "reads a tensor's value"),
        (lambda: pb.vmap(lambda x: x * np.random.rand())(pb.ones(2)), "Use pb.random"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(pb.PullbackError, match=message):
        mistake()
