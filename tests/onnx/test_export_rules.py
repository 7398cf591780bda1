"""Every op's export, run in onnxruntime against the reference back end."""

import dataclasses
import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import pullback as pb
from pullback._graph import ops
from pullback._graph.node import OPS
from pullback._graph.ops import ordering
from pullback._graph.types import HALVES, is_float
from pullback.onnx._export.table import EXPANSIONS, REFUSED, RULES
from tests.onnx.runtime import run
from tests.samples import COMPUTING, SAMPLES

# ONNX leaves open what these do with NaN and infinities, and these with integers that overflow.
COMPARING = {ops.max, ops.min, ops.argmax, ordering.argsort}
COMPARING |= {ops.max_pool, ops.max_pool_pick, ops.max_pool_spread}
OVERFLOWING = {ops.power, ops.sum}


def test_every_op_has_an_entry():
    entries = {*RULES, *EXPANSIONS, *REFUSED, ops.parameter, ops.result}
    entries |= {ops.complex, ops.real, ops.imag}  # They go when complex values become pairs.
    assert [op for op in OPS.values() if op not in entries and not op.decomposition] == []


def within_onnx(sample):
    def tamed(x):
        if sample.op in COMPARING and is_float(x.dtype):
            return np.where(np.isfinite(x), x, np.ones_like(x))
        return x & 7 if sample.op in OVERFLOWING and not is_float(x.dtype) else x

    return dataclasses.replace(sample, inputs=tuple(np.asarray(tamed(x)) for x in sample.inputs))


def dtypes(sample):
    return [x.dtype.name for x in sample.inputs], sample.attributes.get("dtype") == pb.bfloat16


def results(path, samples):
    """onnxruntime lacks some kernels for 64 bits, and cannot pass bfloat16 to NumPy.

    Those files run in our importer, which is itself checked against ONNX's cases.
    """
    inputs = [x for sample in samples for x in sample.inputs]
    names, gives_bfloat16 = dtypes(samples[0])
    if "bfloat16" not in names and not gives_bfloat16:
        try:
            return run(path, *inputs)
        except NoKernel:
            assert {"float64", "uint64"} & set(names)
    with pb.eager():
        return list(map(np.asarray, pb.leaves(pb.onnx.load(path)(*inputs)).values()))


def agrees(sample, actual, expected):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not is_float(expected.dtype):
        # A conversion saturates at the last float below the greatest integer.
        is_rounded = sample.op is ops.convert and is_float(sample.inputs[0].dtype)
        return np.allclose(actual, expected, 2e-7, 0) if is_rounded else (actual == expected).all()
    tolerance = 2e-2 if expected.dtype in HALVES else 1e-4
    with np.errstate(all="ignore"):
        return np.allclose(actual.astype(float), expected.astype(float), tolerance, tolerance, True)


@pytest.mark.parametrize("op", [op for op in COMPUTING if op not in REFUSED], ids=str)
def test_an_exported_op_agrees_with_the_reference(op, tmp_path):
    path, wrong = tmp_path / "op.onnx", []
    small = [within_onnx(each) for each in SAMPLES[op] if sum(x.size for x in each.inputs) < 20_000]
    small = [each for each in small if not each.attributes.get("dropout")]
    for _, group in itertools.groupby(sorted(small, key=dtypes), dtypes):
        samples = list(group)

        def every_sample(inputs, samples=samples):
            return [sample(*tensors) for sample, tensors in zip(samples, inputs, strict=True)]

        inputs = [list(map(pb.asarray, sample.inputs)) for sample in samples]
        pb.onnx.export(every_sample, (inputs,), path, free_batch=False)
        with pb.eager():
            expected = map(np.asarray, every_sample(inputs))
        compared = zip(samples, results(path, samples), expected, strict=True)
        wrong += [str(each[0]) for each in compared if not agrees(*each)]
    assert small
    assert wrong == []


@pytest.mark.parametrize("op", [op for op in COMPUTING if op in REFUSED], ids=str)
def test_an_op_that_onnx_lacks_is_refused_by_name(op, tmp_path):
    sample = SAMPLES[op][0]
    with pytest.raises(NotImplementedError, match=f"cannot be exported: {op.name} "):
        pb.onnx.export(lambda *x: sample(*x), sample.inputs, tmp_path / "a.onnx", free_batch=False)
    assert list(tmp_path.iterdir()) == []
