"""Comparing a converted model with the module that it was made of."""

import copy
from collections.abc import Mapping

import numpy as np
import torch

import pullback as pb


def floats(*shape):
    return torch.randn(shape)


def tokens(*shape, below=40):
    return torch.randint(3, below, shape)


def tensors_in(result, path=""):
    """By path, in either framework."""
    if hasattr(result, "shape"):
        return {path: result}
    if not isinstance(result, Mapping | tuple | list):
        return {}
    items = result.items() if isinstance(result, Mapping) else enumerate(result)
    return {k: x for key, each in items for k, x in tensors_in(each, f"{path}.{key}").items()}


def assert_near(ours, theirs, name="", tolerance=2e-4):
    """The error is measured against the largest element, since sums cancel."""
    ours, theirs = np.asarray(ours), theirs.numpy(force=True)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
    if ours.dtype.kind not in "fc":
        return np.testing.assert_array_equal(ours, theirs, err_msg=name)
    margin = tolerance * abs(theirs[np.isfinite(theirs)]).max(initial=0.05)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=margin, err_msg=name)


def assert_alike(module, example, model=None, tolerance=2e-4):
    """The same results, gradients of parameters and float inputs, and buffers afterwards."""
    model = pb.from_torch(module, example) if model is None else model
    given = dict(enumerate(example)) if isinstance(example, tuple) else example
    varying = {k: x for k, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}

    def call(function, replacements):
        inputs = copy.copy(given) | replacements
        return function(*inputs.values()) if isinstance(example, tuple) else function(**inputs)

    their_inputs = {key: x.clone().requires_grad_() for key, x in varying.items()}
    expected = tensors_in(call(module, their_inputs))
    seeds = {path: torch.randn_like(y) for path, y in expected.items() if y.is_floating_point()}
    total = sum((expected[path] * seed).sum() for path, seed in seeds.items())
    module.zero_grad()
    if total.requires_grad:
        total.backward()
    results = {}

    def loss(both):
        results.update(tensors_in(call(*both)))
        return sum((results[path] * seed.numpy()).sum() for path, seed in seeds.items())

    grads = pb.gradient(loss, (model, {key: pb.asarray(x.numpy()) for key, x in varying.items()}))
    assert list(results) == list(expected)
    for path, y in expected.items():
        assert_near(results[path], y, f"output{path}", tolerance)
    ours = pb.leaves(grads[0]) | grads[1]
    pairs = {**dict(module.named_parameters()), **their_inputs}
    # A gradient that is zero in theory, such as a key's bias, is rounding at the others' scale.
    scale = max([1, *(float(x.grad.abs().max()) for x in pairs.values() if x.grad is not None)])
    for name, x in pairs.items():
        if x.requires_grad:
            grad = torch.zeros_like(x) if x.grad is None else x.grad
            noise = 2e-6 * scale / max(float(grad.abs().max()), 0.05)
            assert_near(ours[name], grad, f"gradient of {name}", tolerance + noise)
    for name, buffer in module.named_buffers():
        assert_near(pb.leaves(model)[name], buffer, name)
    return model


class Applying(torch.nn.Module):
    """`function(self, *inputs)`, with some attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.function(self, *inputs)
