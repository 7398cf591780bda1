"""Running exported files in onnxruntime, and building small ONNX models."""

import collections

import numpy as np
import onnx
import onnxruntime

import pullback as pb
from tests.helpers import assert_close

onnxruntime.set_default_logger_severity(4)


def run(model, *inputs):
    """Return onnxruntime's results for a path or a `ModelProto`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def assert_runs_alike(function, model, *inputs, tolerance=1e-4):
    with pb.eager():
        expected = list(pb.leaves(function(*map(pb.asarray, inputs))).values())
    for actual, wanted in zip(run(model, *inputs), expected, strict=True):
        assert actual.dtype == wanted.dtype
        assert_close(actual, np.asarray(wanted), tolerance)


def ops_in(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def parsed(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> {text}')


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)
