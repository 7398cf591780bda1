"""`Embedding(sparse=True)`. The expected values come from dense tables."""

import contextlib
import copy
import operator

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from pullback._backends.running import Native
from tests.helpers import assert_close, assert_equal, values_of

ROWS = 40
TOKENS = np.random.default_rng(0).integers(0, 12, (6, 4, 2))  # Six batches, with repeats and row 0.


class Net(nn.Module):
    def __init__(self, sparse=True, rows=ROWS, padding_idx=None):
        pb.random.seed(0)
        self.table = nn.Embedding(rows, 3, padding_idx, sparse=sparse)
        self.head = nn.Linear(3, 1)

    def __call__(self, tokens):
        return self.head(pb.tanh(self.table(tokens[:, 0]) * self.table(tokens[:, 1]) + 1))[:, 0]


def gradient(model, tokens, loss=lambda model, tokens: (model(tokens) ** 2).mean()):
    return pb.gradient(lambda model: loss(model, pb.asarray(tokens)), model)


def assert_same_weights(model, expected, tolerance=1e-5):
    for x, y in zip(pb.leaves(model).values(), pb.leaves(expected).values(), strict=True):
        assert_close(x.astype(float), np.asarray(y.astype(float)), tolerance)


LOSSES = {
    "two lookups": (lambda m, t: m(t).sum(), 8),
    "one token": (lambda m, t: m.table(t[0, 0]).sum(), 2),
    "indexing": (lambda m, t: m.table.weight[t - 3].sum(), 8),
    "compiled": (lambda m, t: pb.compile(m)(t).sum(), 8),
    "checkpoint": (lambda m, t: pb.checkpoint(m)(t).sum(), 8),
    "unreached": (lambda m, t: m.head.bias.sum(), 0),
    "tied head": (lambda m, t: pb.tanh(m.table.attend(m.table(t))).sum(), ROWS),
    "scan": (lambda m, t: pb.scan(lambda s, x: (s + m.table(x).sum(), None), 0.0, t)[0], ROWS),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_is_the_dense_one_in_as_few_rows_as_the_shapes_allow(name):
    loss, size = LOSSES[name]
    found, expected = (gradient(Net(sparse), TOKENS[0], loss) for sparse in (True, False))
    assert_close(found.table.weight, expected.table.weight)
    rows = np.asarray(found.table.weight.rows)
    assert len(rows) == size and (np.diff(rows[rows >= 0]) > 0).all()


def lazily(optimizer, model, grads):
    """Update a dense table, and put back the rows that had no gradient."""
    is_unused = ~np.asarray(grads.table.weight).any(1, keepdims=True)
    tensors = lambda: {"": model.table.weight} | optimizer.state.get("table.weight", {})  # noqa: E731
    before = copy.deepcopy(tensors())
    optimizer.update(model, grads)
    for name, x in tensors().items():
        if x.shape:
            x[...] = pb.where(is_unused, before.get(name, 0), x)


OPTIMIZERS = [
    optim.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1),
    optim.AdamW(0.1, weight_decay=0.1, amsgrad=True),
    optim.Adamax(0.1),
    optim.RAdam(0.1),
    optim.RMSprop(momentum=0.5, centered=True),
    optim.Adagrad(0.1, lr_decay=0.1),
    optim.Adadelta(),
    optim.LARS(0.1, groups={"table.*": {"adapt": False}}),
    optim.Muon(0.1, groups={"table.*": {"orthogonalize": False}}),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda x: type(x).__name__)
def test_each_optimizer_steps_the_used_rows_and_leaves_the_others(optimizer):
    (model, ours), (dense, theirs) = (
        (Net(x, padding_idx=5), copy.deepcopy(optimizer)) for x in (1, 0)
    )
    unused = model.table.weight[12:].tolist()
    for tokens in TOKENS[:4]:
        ours.update(model, optim.clip_by_norm(gradient(model, tokens), 0.3))
        with pb.eager():
            lazily(theirs, dense, optim.clip_by_norm(gradient(dense, tokens), 0.3))
    assert_same_weights(model, dense, 1e-4)
    assert model.table.weight[12:].tolist() == unused


@pytest.mark.parametrize("optimizer", [optim.LARS(), optim.Muon()], ids=["LARS", "Muon"])
def test_an_optimizer_of_whole_matrices_says_which_group_to_add(optimizer):
    with pytest.raises(ValueError, match=r"groups=\{'table.weight': \{'\w+': False"):
        optimizer.update(model := Net(), gradient(model, TOKENS[0]))


@pytest.mark.parametrize("how", ["compiled", "eager", "scan", "xla-cpu:0", "bfloat16"])
def test_every_way_to_run_a_step_gives_the_same_weights(how, followed_calls):
    def trained(how):
        model, optimizer = Net(), optim.AdamW(0.01, weight_decay=0.5)
        model = pb.to_device(model, how) if "xla" in how else model
        model = (
            pb.map_leaves(lambda x: x.astype(pb.bfloat16), model) if how == "bfloat16" else model
        )

        def step(tokens):
            optimizer.update(model, gradient(model, tokens))

        if how == "scan":
            step(TOKENS[0])
            pb.scan(lambda state, tokens: (state, step(tokens)), 0.0, pb.asarray(TOKENS[1:]))
            return model
        with pb.eager() if how == "eager" else contextlib.nullcontext():
            for tokens in map(pb.asarray, TOKENS) if (run := pb.compile(step)) else ():
                followed_calls.clear()
                (step if how == "plain" else run)(tokens)
        assert how != "compiled" or not followed_calls
        return model

    assert_same_weights(trained(how), trained("plain"), 0.05 if how == "bfloat16" else 1e-5)


@pytest.mark.parametrize("how", ["compiled", "eager", "scan"])
def test_a_row_that_is_looked_up_to_no_effect_keeps_its_value_and_momentum(how):
    table, optimizer = nn.Embedding(ROWS, 3, sparse=True), optim.Adam(0.1)
    start, tokens = np.asarray(table.weight), pb.asarray([3, 7])

    def loss(table, weights):
        if how == "scan":
            return pb.scan(
                lambda s, x: (s + table(x[0]).sum() * x[1], None), 0.0, (tokens, weights)
            )[0]
        return table(tokens).sum(1) @ weights

    step = pb.compile(lambda x: optimizer.update(table, pb.gradient(lambda t: loss(t, x), table)))
    with pb.eager() if how == "eager" else contextlib.nullcontext():
        for weights in ([1.0, 1.0], [1.0, 0.0], [1.0, 0.0]):
            step(pb.asarray(weights))
    assert_close((start - table.weight)[[3, 7], 0], [0.3, 0.1], 1e-4)


def test_arithmetic_on_gradients_is_that_of_the_dense_ones():
    model = Net()
    sparse, dense = ([gradient(Net(x), tokens) for tokens in TOKENS[:2]] for x in (True, False))
    for is_sparse, function in [
        (True, lambda a, b: (a + 2 * b - a / pb.asarray(4.0)) * a),
        (True, lambda a, b: sum([a, -b])),
        (True, lambda a, b: pb.map_leaves(pb.maximum, a, b)),
        (True, lambda a, b: optim.clip_by_value(a, 0.01)),
        (False, lambda a, b: a + 1),
        (False, lambda a, b: pb.map_leaves(operator.sub, model, a)),
        (False, lambda a, b: pb.map_leaves(operator.add, a, model)),
        (False, lambda a, b: (pb.move(moved := Net(), -0.5 * a), moved)[1]),
    ]:
        found = function(*sparse).table.weight
        assert isinstance(found, pb.SparseGradient) == is_sparse
        assert_close(found, function(*dense).table.weight)


def test_tied_tables_share_one_sparse_gradient():
    def tied(sparse):
        tables = [nn.Embedding(ROWS, 3, sparse=sparse), nn.Embedding(ROWS, 3)]
        tables[0].weight = tables[1].weight = Net().table.weight
        grads = pb.gradient(lambda x: (x[0]([1, 2]) * x[1]([2, 7])).sum(), tables)
        optim.SGD(1.0).update(tables, optim.clip_by_norm(grads, 0.5))
        return grads[1].weight, tables

    (grad, tables), (_, expected) = tied(True), tied(False)
    assert_equal(grad.rows, [-1, 1, 2, 7])
    assert_same_weights(tables, expected)


def test_derivatives_of_derivatives_and_checks_see_tensors():
    tokens = pb.asarray(TOKENS[0])
    assert pb.check_gradient(lambda model: model(tokens), Net(rows=12), order=2)


def learner_of(model, size=4, **options):
    tokens = TOKENS.reshape(-1, 2)
    loader = data.Loader((tokens, tokens.sum(1) / 10), size)
    return train.Learner(model, optim.AdamW(0.1), nn.mse_loss, loader, progress=False, **options)


@pytest.mark.parametrize("rows", [12, 1000])
def test_accumulated_batches_are_one_large_batch(rows):
    parts, whole = Net(rows=rows), Net(rows=rows)
    learner_of(parts, 3, accumulate=4, callbacks=[train.ClipGradients(0.3)]).fit(epochs=2)
    learner_of(whole, 12, callbacks=[train.ClipGradients(0.3)]).fit(epochs=2)
    assert_same_weights(parts, whole, 1e-4)


def test_a_run_that_stops_within_a_window_resumes_to_the_bit(tmp_path):
    def run(folder, stops=False):
        def stop(event, learner):
            if stops and event == "before_batch" and (learner.epoch, learner.batch) == (1, 2):
                raise KeyboardInterrupt

        options = {"accumulate": 3, "callbacks": [stop], "run_dir": tmp_path / folder}
        learner_of(model := Net(rows=1000), **options).fit(epochs=2)
        return values_of(model)

    with pytest.raises(KeyboardInterrupt):
        run("broken", stops=True)
    assert run("broken") == run("whole")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_learners_step_makes_nothing_of_the_tables_size(accumulate, monkeypatch):
    model, sizes, start = Net(rows=100_000), [], Native.start
    callbacks = [train.ClipGradients(1.0), train.StopOnNaN()]
    learner = learner_of(model, accumulate=accumulate, callbacks=callbacks)
    learner.fit(steps=1)
    address = model.table.weight._node.value.address

    def noting(program, inputs):
        sizes.extend([program.executable.arena_bytes, *(size for _, size in program._types)])
        return start(program, inputs)

    monkeypatch.setattr(Native, "start", noting)
    learner.fit(steps=6)
    assert max(sizes) < 100_000 and model.table.weight._node.value.address == address


def test_a_compiled_step_on_batches_of_many_sizes_gives_the_dense_weights():
    def trained(sparse):
        model, optimizer, random = Net(sparse), optim.SGD(0.1), np.random.default_rng(0)
        step = pb.compile(lambda tokens: optimizer.update(model, gradient(model, tokens)))
        with contextlib.nullcontext() if sparse else pb.eager():
            for size in [3, 3, 3, 5, 5, 5, 7, 4, 9, 6, 20, 25, 1, 8]:  # Some have every row.
                step(pb.asarray(random.integers(0, ROWS, (size, 2))))
        return model

    assert_same_weights(trained(True), trained(False))
