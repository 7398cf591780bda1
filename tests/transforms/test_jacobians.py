import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback._transforms import jacobians
from tests.helpers import assert_close
from tests.samples import COMPUTING, SAMPLES

STEP = 1e-6


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def differences(function, x):
    """The Jacobian by central differences."""
    with pb.eager():
        columns = [
            np.asarray(function(pb.asarray(x + unit)) - function(pb.asarray(x - unit))) / (2 * STEP)
            for unit in STEP * np.eye(x.size).reshape(-1, *x.shape)
        ]
    return np.stack(columns, axis=-1).reshape(columns[0].shape + x.shape)


def smooth_sample(op):
    found = [x for x in SAMPLES[op] if x.smooth and any(y.dtype == np.float64 for y in x.inputs)]
    return found[0] if found and op.name != "without_derivative" else None


@pytest.mark.parametrize("op", list(filter(smooth_sample, COMPUTING)), ids=str)
def test_the_slope_of_every_op_matches_finite_differences(op):
    sample = smooth_sample(op)
    tangents = [normal(*x.shape) if x.dtype == np.float64 else None for x in sample.inputs]

    def along(t):
        pairs = zip(sample.inputs, tangents, strict=True)
        return sample(*(pb.asarray(x) if dx is None else x + t * dx for x, dx in pairs))

    with pb.eager():
        if (slope := pb.jvp(sample, sample.inputs, tangents)[1]) is not None:
            tolerance = 1e-5 if slope.dtype == pb.float64 else 0.5
            np.testing.assert_allclose(
                slope, differences(along, np.zeros(())), tolerance, tolerance
            )


def simulated(x):
    return pb.scan(lambda y, _: (pb.sin(y * x) + x[::-1], y), x, length=4)[1]


FUNCTIONS = {
    "wide": lambda x: pb.tanh(x).sum(keepdims=True) * x[:2],
    "tall": lambda x: pb.linalg.outer(x, pb.exp(x)),
    "scan": simulated,
    "while": lambda x: pb.linalg.outer(
        x, pb.while_loop(lambda y: y @ y < 9, lambda y: y + y * y * y, x)
    ),
    "branch": lambda x: pb.linalg.outer(x, pb.cond(x[0] > 0, pb.sin, pb.cos, x)),
    "python's if": lambda x: pb.stack([x, x * x]) if x[0] > 0 else x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jacobians_and_slopes_match_finite_differences(name):
    function, x, dx = FUNCTIONS[name], normal(3), normal(3, seed=1)
    expected = differences(function, x)
    both = pb.compile(lambda x, dx: (pb.jacobian(function, x), pb.jvp(function, (x,), (dx,))))
    for _ in range(3):
        matrix, (value, slope) = both(x, dx)
    assert_close(matrix, expected)
    assert_close(slope, expected @ dx)
    assert_close(value, function(pb.asarray(x)))


@pytest.mark.parametrize(("outputs", "seeded"), [(2, 2), (50, 3)])
def test_the_side_with_fewer_elements_is_seeded(outputs, seeded, monkeypatch):
    sizes, over_rows, matrix = [], jacobians.over_rows, normal(outputs, 3)
    monkeypatch.setattr(
        jacobians, "over_rows", lambda f, x: sizes.append(len(x[0])) or over_rows(f, x)
    )
    assert_close(pb.jacobian(lambda x: matrix @ x, normal(3)), matrix)
    assert sizes == [seeded]


@pytest.mark.parametrize("repeats", [1, 4])
def test_trees_of_outputs_hold_trees_of_inputs(repeats, mode):
    def function(p, k):
        y = pb.tile(p["a"] * k, (repeats,))
        return {"y": y, "again": y, "count": pb.argmax(y), "fixed": 1.0}

    found = pb.jacobian(function, {"a": pb.asarray([1.0, 2.0]), "n": pb.asarray(1)}, 3.0)
    for of_p, of_k in (found["y"], found["again"]):
        assert of_p["a"].tolist() == [[3, 0], [0, 3]] * repeats and of_p["n"] is None
        assert of_k.tolist() == [1, 2] * repeats
    assert found["count"] is None and found["fixed"][0]["a"].tolist() == [0, 0]


def test_a_module_moves_along_a_gradient_or_another_module_and_a_tie_counts_once():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), pb.ones(2)
    model[1].weight = model[0].weight
    loss = lambda model: pb.sin(model(x)).sum()  # noqa: E731
    grads = pb.gradient(loss, model)
    for tangent in (grads, model):
        pairs = zip(pb.leaves(grads).values(), pb.leaves(tangent).values(), strict=True)
        assert_close(pb.jvp(loss, (model,), (tangent,))[1], sum((g * t).sum() for g, t in pairs))
    assert pb.jacobian(lambda model: model(x), model)[1].bias.tolist() == [[1, 0], [0, 1]]


def test_a_struct_with_its_own_tangent_has_slopes_in_that():
    @pb.differentiable
    class Scale:
        value: pb.Tensor
        Tangent = float

        def move(self, by):
            self.value = self.value * pb.exp(by)

    scale = Scale(pb.asarray(3.0))
    assert_close(pb.jvp(lambda s: Scale(s.value**2), (scale,), (1.0,))[1], 2)
    assert_close(pb.jacobian(lambda s: s.value * pb.arange(3.0), scale), [0, 3, 6])


def test_close_eigenvalues_give_no_plausible_wrong_slope():
    def slope(function, a):
        return pb.jvp(lambda a: function(*pb.linalg.eigh(a)), (a,), (np.ones_like(a),))[1]

    root = slope(lambda values, vectors: vectors * pb.sqrt(values) @ vectors.T, np.eye(2))
    assert float(root[0, 1]) == pytest.approx(0.5)
    first = slope(lambda _, vectors: vectors[:, 0], np.diag(np.float32([1e-7, 3e-7, 1])))
    assert_close(abs(first[1]), 1 / 2e-7, 1e-3)
    basis = np.linalg.qr(normal(3, 3))[0]
    plane, axis = basis[:, :2] @ basis[:, :2].T, np.outer(basis[:, 2], basis[:, 2])
    projector = slope(lambda _, vectors: vectors[:, :2] @ vectors[:, :2].T, plane + 3 * axis)
    coupling = plane @ np.ones((3, 3)) @ axis / (1 - 3)
    assert_close(projector, coupling + coupling.T)


def test_a_sparse_table_has_dense_derivatives():
    table, tokens = nn.Embedding(9, 1, sparse=True), pb.asarray([4, 4, 7])
    total = lambda table: table(tokens).sum()  # noqa: E731
    assert pb.jacobian(total, table).weight[:, 0].tolist() == np.bincount(tokens, None, 9).tolist()
    assert pb.jvp(total, (table,), (pb.gradient(total, table),))[1] == 5
    assert optim.minimize(lambda table: (total(table) - 3) ** 2, table) < 1e-10


def test_hessians(mode):
    def rosenbrock(x):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    assert_close(pb.hessian(rosenbrock, pb.ones(2)), [[802, -400], [-400, 200]])
    assert_close(pb.hessian(lambda a, b: a**3 * b, 2.0, 5.0), [[60, 12], [12, 0]])
    assert pb.hessian(pb.sum, pb.ones(2)).tolist() == [[0, 0], [0, 0]]
    x = normal(3)
    expected = differences(lambda x: pb.jacobian(simulated, x), x)
    assert_close(pb.hessian(simulated, x), expected)


def test_they_compose_with_vmap_and_gradients():
    xs = normal(4, 2)
    laplacian = pb.vmap(lambda x: pb.linalg.trace(pb.hessian(lambda x: pb.sin(x).sum(), x)))
    assert_close(laplacian(xs), -np.sin(xs).sum(1))
    assert_close(pb.gradient(lambda xs: laplacian(xs).sum(), xs), -np.cos(xs))
    slope = lambda x: pb.jvp(pb.sin, (x,), (1.0,))[1]  # noqa: E731
    assert_close(pb.jvp(slope, (0.3,), (1.0,))[1], -np.sin(0.3))


def test_a_rule_in_numpy_and_a_python_op_have_jacobians():
    matrix = normal(5, 2)
    custom = pb.custom_derivative(lambda x: matrix @ np.asarray(x))
    pb.derivative_of(custom)(lambda x: (custom(x), lambda seed: np.asarray(seed) @ matrix))
    op = pb.graph.PythonOp(
        lambda x: matrix @ x,
        like=lambda x: pb.zeros(5, dtype=x.dtype),
        gradient=lambda s, y, x: s @ matrix,
    )
    for function in (custom, op):
        assert_close(pb.jacobian(function, normal(2)), matrix)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pb.jvp(pb.sin, pb.ones(2), pb.ones(2)), r"\(x,\), \(dx,\)"),
        (lambda: pb.jvp(pb.add, (1.0, 2.0), (1.0,)), "2 arguments, but 1 tangents"),
        (lambda: pb.jvp(pb.sin, (pb.ones(2),), (pb.ones(3),)), r"\(2,\), but its tangent \(3,\)"),
        (lambda: pb.jvp(pb.sin, (2,), (1.0,)), "no derivative"),
        (lambda: pb.hessian(pb.sin), "a function and then its arguments"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(pb.PullbackError, match=message):
        mistake()


def test_a_rule_that_reads_its_seed_has_a_jacobian_and_no_jvp():
    square = pb.custom_derivative(lambda x: x * x)
    pb.derivative_of(square)(lambda x: (square(x), lambda seed: 2 * seed.item() * x))
    x = pb.asarray(3.0)
    assert pb.jacobian(lambda x: square(x) * pb.asarray([1.0, 2.0]), x).tolist() == [6, 12]
    with pytest.raises(TypeError, match="cannot follow the seed"):
        pb.jvp(square, (x,), (1.0,))


def test_a_tied_tensor_has_one_tangent():
    x = pb.asarray(3.0)
    assert pb.jvp(lambda p: p[0] * p[1], ([x, x],), ([1.0, 1.0],))[1] == 6
    with pytest.raises(pb.PullbackError, match=r"0\.1 of jvp is tied"):
        pb.jvp(lambda p: p[0] * p[1], ([x, x],), ([1.0, 0.0],))[1].item()


def test_the_direction_of_a_jacobian_sets_no_condition_on_a_free_axis():
    w = pb.asarray(normal(4))
    graph = pb.graph.trace(
        lambda x: pb.jacobian(lambda w: x @ w, w), pb.graph.free(normal(3, 4), batch=0)
    )
    for rows in (1, 9):
        assert_close(graph(normal(rows, 4)), normal(rows, 4))
