"""Mistakes raise an error that says what and where, and change nothing."""

import contextlib
import copy
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from tests.helpers import place, values_of

# The mistake, with `x` of shape (2, 3), `y` of (4, 5) and integers `i` of (2,); then the built-in
# error that users would catch, and the words that its message must hold.
MISTAKES = [
    ("x + y", ValueError, "(2, 3)", "(4, 5)"),
    ("x @ y", ValueError, "(2, 3)", "(4, 5)"),
    ("x @ 2", ValueError, "(2, 3)", "()"),
    ("pb.ones((2, 1, 3)) @ pb.ones((4, 3, 1))", ValueError, "(2, 1, 3)", "(4, 3, 1)"),
    ("pb.where(x > 0, y, 0)", ValueError, "(2, 3)", "(4, 5)"),
    ("pb.concat([x, y])", ValueError, "(2, 3)", "(4, 5)"),
    ("pb.stack([x, y])", ValueError, "(2, 3)", "(4, 5)"),
    ("pb.asarray([x, y])", ValueError, "(2, 3)", "(4, 5)"),
    ("pb.stack([])", ValueError, "no tensors"),
    ("x.reshape(4, 5)", ValueError, "(2, 3)", "(4, 5)"),
    ("x.reshape(-1, -1)", ValueError, "(2, 3)", "(-1, -1)"),
    ("x.reshape(-1, 0)", ValueError, "(2, 3)", "(-1, 0)"),
    ("x.reshape(-2, -3)", ValueError, "(-2, -3)"),
    ("x.reshape(2.0, 3)", TypeError, "2.0"),
    ("pb.broadcast_to(x, (4, 5))", ValueError, "(2, 3)", "(4, 5)"),
    ("pb.permute_dims(x, (0,))", ValueError, "(2, 3)", "(0,)"),
    ("pb.squeeze(x, 0)", ValueError, "(2, 3)"),
    ("x[:] = y", ValueError, "(2, 3)", "(4, 5)"),
    ("x[x > 0] = y", ValueError, "(6,)", "(4, 5)"),
    ("x += pb.ones((4, 2, 3))", ValueError, "(2, 3)", "(4, 2, 3)"),
    ("i += 0.5", TypeError, "float32", "int64"),
    ("i[0] = 0.5", TypeError, "float32", "int64"),
    ("x & x", TypeError, "float32 (2, 3)"),
    ("i + pb.ones(1, dtype=pb.uint64)", TypeError, "int64 (2,)", "uint64 (1,)"),
    ("i.astype(pb.uint8) + 300", TypeError, "300", "uint8"),
    ("x * 10**400", TypeError, "too large"),
    ("pb.where(x, x, x)", TypeError, "boolean", "float32 (2, 3)"),
    ("x < 1j", TypeError, "complex"),
    ("(x * 1j).astype('float32')", TypeError, "imaginary part"),
    ("x.astype('nonsense')", TypeError, "nonsense"),
    ("x.sum(2)", IndexError, "2", "(2, 3)"),
    ("x.sum((0, 0))", ValueError, "twice"),
    ("x[:0].max()", ValueError, "(0, 3)"),
    ("x[:0].argmax(0)", ValueError, "(0, 3)"),
    ("bool(x)", ValueError, "(2, 3)"),
    ("len(x.sum())", TypeError, "()"),
    ("x[2]", IndexError, "2", "(2, 3)"),
    ("x[0, 0, 0]", IndexError, "3 axes", "(2, 3)"),
    ("x[..., ...]", IndexError, "ellipsis"),
    ("x[0.5]", TypeError, "0.5"),
    ("x[x]", TypeError, "float32"),
    ("x[::0]", ValueError, "zero"),
    ("x[y > 0]", IndexError, "(2, 3)", "(4, 5)"),
    ("x[i, [0, 1, 2]]", ValueError, "(2,)", "(3,)"),
    ("x[:0][i]", IndexError, "size 0"),
    ("x[i + 2**62].tolist()", IndexError, str(2**62)),
    ("x[i - 5].tolist()", IndexError, "-5", "-2 to 1"),
    ("x[np.array([2**64 - 1], np.uint64)].tolist()", IndexError, str(2**64 - 1)),
    ("x[0, i + 3] = 1; x.tolist()", IndexError, "Index 3", "-3 to 2"),
    ("pb.asarray([[1], [1, 2]])", ValueError, "shape"),
    ("pb.asarray('text')", TypeError, "cannot hold"),
    ("pb.asarray(None)", TypeError, "cannot hold"),
    ("pb.asarray(None, dtype=pb.float32)", TypeError, "None"),
    ("x[0] = '1.5'", TypeError, "'1.5'"),
    ("pb.asarray(np.ones(1, complex), dtype=pb.float32)", TypeError, "1.+0.j"),
    ("pb.set_default_float(pb.float16)", TypeError, "float16"),
    ("x[i, [0, 1, 2]] = 0", IndexError, "(2,)", "(3,)"),
    ("x['a']", IndexError, "'a'"),
    ("i.mT", ValueError, "(2,)"),
    ("pb.tril(i)", ValueError, "(2,)"),
    ("pb.nonzero(x.sum())", ValueError, "()"),
    ("pb.tile(x, (2, -1))", ValueError, "-1"),
    ("pb.tile(x, 10**12)", MemoryError, "GiB"),
    ("pb.repeat(x, [1, -1], axis=0)", ValueError, "-1"),
    ("pb.repeat(x, [1, 2], axis=1)", ValueError, "(2,)", "(2, 3)"),
    ("pb.repeat(x, 1.5)", TypeError, "integers"),
    ("pb.repeat(i, [2**62, 2**62])", MemoryError, "GiB"),
    ("pb.roll(x, (1, 2, 3), axis=(0, 1))", ValueError, "(1, 2, 3)"),
    ("pb.meshgrid(i, indexing='yx')", ValueError, "'yx'"),
    ("pb.diff(x, n=-1)", ValueError, "-1"),
    ("pb.pad(x, (1, 1, 2, 2))", ValueError, "(2, 3)", "pair"),
    ("pb.pad(x, -1)", ValueError, "-1"),
    ("pb.pad(x, 0.5)", TypeError, "0.5"),
    ("pb.pad(x, 1, 'mirror')", ValueError, "'mirror'", "reflect"),
    ("pb.pad(x, 1, constant_values=(1, 2))", ValueError, "one number"),
    ("pb.pad(i, 1, constant_values=0.5)", TypeError, "int64"),
    ("pb.pad(x[:0], 1, 'edge')", ValueError, "(0, 3)"),
    ("pb.pad(x, 10**12, 'wrap')", MemoryError, "GiB"),
    ("pb.broadcast_shapes((2, 3), (4, 5))", ValueError, "(2, 3)", "(4, 5)"),
    ("pb.finfo(i)", TypeError, "int64"),
    ("pb.iinfo(pb.bfloat16)", TypeError, "bfloat16"),
    ("pb.isdtype(x.dtype, 'float')", ValueError, "real floating"),
    ("pb.result_type(i, pb.uint64)", TypeError, "int64", "uint64"),
    ("x.__array_namespace__(api_version='1999.12')", ValueError, "1999.12"),
    ("pb.asarray([1, 2**63])", TypeError, "int64"),
    ("x.astype(None)", TypeError, "None"),
    ("pb.arange('a')", TypeError, "'a'"),
    ("pb.arange(pb.nan)", ValueError, "nan"),
    ("pb.linspace(i, 1, 2)", ValueError, "(2,)"),
    ("pb.stack(3)", TypeError, "sequence"),
    ("pb.take(x, i > 0, axis=0)", TypeError, "integers", "bool"),
    ("x.var(correction='a')", TypeError, "correction"),
    ("pb.zeros(-1)", ValueError, "negative"),
    ("pb.zeros((1,) * 70)", ValueError, "axes"),
    ("pb.zeros((0, 2**70))", ValueError, "too large"),
    ("pb.arange(0, 1, 0)", ValueError, "steps of 0"),
    ("pb.arange(pb.inf)", ValueError, "inf"),
    ("pb.set_default_float(pb.int32)", TypeError, "int32"),
    ("pb.zeros((10**6, 10**6))", MemoryError, "GiB"),
    ("pb.arange(10**30)", MemoryError, "GiB"),
    ("pb.ones((10**6, 1)) + pb.ones(10**6)", MemoryError, "(1000000, 1000000)"),
    ("pb.asarray(np.broadcast_to(0.0, (10**6, 10**6)))", MemoryError, "GiB"),
    ("nn.Linear(10**6, 10**6)", MemoryError, "GiB"),
    ("pb.random.integers(3, 3)", ValueError, "3 up to 3"),
    ("pb.random.normal(dtype=pb.int32)", TypeError, "int32"),
    ("pb.random.normal((4, 5), x)", ValueError, "(2, 3)", "(4, 5)"),
    ("pb.random.seed(0.5)", TypeError, "0.5"),
    ("pb.compile(3)", TypeError, "function"),
    ("pb.gradient(pb.exp)", TypeError, "arguments"),
    ("pb.gradient(x, pb.exp)", TypeError, "function"),
    ("pb.gradient(pb.exp, x)", ValueError, "(2, 3)", "sum"),
    ("pb.gradient(pb.argmax, x)", TypeError, "int64"),
    ("pb.gradient(lambda x: (x.sum(), x), x)", TypeError, "has_aux"),
    ("pb.value_with_gradient(pb.sum, x, has_aux=True)", TypeError, "pair"),
    ("pb.value_with_pullback(pb.exp, x)[1](y)", ValueError, "(2, 3)", "(4, 5)"),
    ("nn.Linear(4, 5)(x)", ValueError, "(2, 3)", "(4, 5)"),
    ("nn.Linear(2.5, 5)", TypeError, "in_features"),
    ("nn.Conv2d(3, 4, 3)(pb.ones((2, 3, 8, 8)))", ValueError, "(2, 3, 8, 8)", "moveaxis(x, 1, -1)"),
    ("nn.Conv2d(1, 4, 3)(pb.ones((2, 8, 8)))", ValueError, "(2, 8, 8)", "x[..., None]"),
    ("nn.Conv2d(1, 4, 9)(pb.ones((2, 8, 8, 1)))", ValueError, "(9, 9)", "(2, 8, 8, 1)"),
    ("nn.Conv2d(1, 4, 1, stride=10**30)(pb.ones((2, 8, 8, 1)))", ValueError, "too large"),
    ("nn.Conv2d(3, 4, 3, groups=2)", ValueError, "2 groups"),
    ("nn.Conv2d(3, 4, 3, stride=0)", ValueError, "stride"),
    ("nn.Conv2d(3, 4, 3, padding='full')", ValueError, "'full'"),
    ("nn.MaxPool2d(2, padding=2)", ValueError, "half"),
    ("nn.MaxPool2d((2, 2, 2))", ValueError, "kernel_size"),
    ("nn.Dropout(1.5)", ValueError, "1.5"),
    ("nn.Sequential(nn.Flatten)", TypeError, "Flatten()"),
    ("nn.Module()(x)", TypeError, "__call__"),
    ("nn.mse_loss(x[:, :1], x[:, 0])", ValueError, "(2, 1)", "(2,)"),
    ("nn.cross_entropy(y, i)", ValueError, "(4, 5)", "(2,)"),
    ("nn.cross_entropy(x, i * 1.0)", TypeError, "integers"),
    ("float(nn.cross_entropy(x, i - 1))", IndexError, "Label -1", "0 to 2"),
    ("optim.SGD(-1)", ValueError, "lr"),
    ("optim.SGD(nn.Linear(1, 1), 0.1)", TypeError, "lr", "Linear"),
    ("optim.SGD([x], 0.1)", TypeError, "lr"),
    ("optim.Adam(betas=(0.9, 1))", ValueError, "betas"),
    ("optim.Adam(betas=0.9)", ValueError, "betas"),
    ("optim.SGD().update([x], [y])", ValueError, "(2, 3)", "(4, 5)"),
    ("optim.SGD().update({'a': x}, {'b': x})", ValueError, "'a'"),
    ("optim.SGD().update(nn.Linear(None, 1), None)", TypeError, "lazy"),
    ("optim.SGD().update([x], None)", TypeError, "None"),
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake[0])
def test_mistake_raises_at_the_users_line_and_changes_nothing(mistake):
    source, built_in, *words = mistake
    tensors = {"x": pb.ones((2, 3)), "y": pb.ones((4, 5)), "i": pb.zeros(2, dtype=pb.int64)}
    before = values_of(tensors)
    with pytest.raises(built_in) as raised:
        names = {"pb": pb, "nn": nn, "optim": optim, "np": np, **tensors}
        exec(compile(f"\n{source}", "script.py", "exec"), names)
    assert isinstance(raised.value, pb.PullbackError)
    assert [word for word in [*words, "at script.py:2"] if word not in str(raised.value)] == []
    assert values_of(tensors) == before


def test_error_names_the_layer_and_survives_pickling():
    model = nn.Sequential(nn.relu, nn.Sequential(nn.Linear(4, 5)))
    with pytest.raises(pb.ShapeError, match=f"{place(1)}, in model.1.0") as raised:
        model(pb.ones(3))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def loss_of(model, labels):
    return nn.cross_entropy(model(pb.ones((2, 4))), labels)


def step(model, optimizer, labels, loss=loss_of):
    optimizer.update(model, pb.gradient(loss, model, labels)[0])


@pytest.mark.parametrize("steps_before", [0, 2, 3])
@pytest.mark.parametrize("mode", ["lazy", "eager", "compiled step", "compiled loss"])
def test_bad_label_leaves_the_weights_and_the_optimizer_as_they_were(mode, steps_before):
    take_step = pb.compile(step) if mode == "compiled step" else step
    loss = pb.compile(loss_of) if mode == "compiled loss" else loss_of
    broken = nn.Linear(4, 3), optim.Adam(lambda updates: 0.1 / (1 + updates))
    unbroken, good = copy.deepcopy(broken), pb.asarray([0, 2])
    line = f"test_bad_input.py:{loss_of.__code__.co_firstlineno + 1}"
    with pb.eager() if mode == "eager" else contextlib.nullcontext():
        for number in range(steps_before + 2):
            if number == steps_before:
                with pytest.raises(IndexError, match=f"(?s)Label 3 .*{line}"):
                    take_step(*broken, pb.asarray([0, 3]), loss)
                assert values_of(broken[0]) == values_of(unbroken[0])
                assert broken[1].updates == steps_before
            take_step(*broken, good, loss)
            take_step(*unbroken, good, loss)
    assert values_of([broken[0], broken[1].state]) == values_of([unbroken[0], unbroken[1].state])


def test_bad_index_undoes_only_the_changes_that_depend_on_it():
    weight, count = pb.zeros(2), pb.zeros(())
    weight += 1
    spoilt = weight[pb.asarray([0, 2])]
    weight -= spoilt
    weight *= 3
    count += 1
    with pytest.raises(IndexError, match=f"(?s)Index 2.*{place(-4)}"):
        pb.barrier()
    pb.barrier()
    assert (weight.tolist(), float(count)) == ([1, 1], 1)
    with pytest.raises(IndexError, match="Index 2"):
        spoilt.tolist()


def test_step_too_large_for_memory_changes_nothing(monkeypatch):
    total = pb.asarray(0.0)

    @pb.compile
    def function(x):
        total[...] += 1
        return [x + number for number in range(8)]

    x = pb.asarray(np.zeros(2**22 + 5, np.float32))
    monkeypatch.setattr("pullback._base.system.machine.memory", lambda: 4 * 4 * x.size)
    with pytest.raises(MemoryError, match="GiB"):
        function(x)
    monkeypatch.undo()
    assert float(total) == 0
