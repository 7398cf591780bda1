"""Ops that run by their NumPy rules, in the middle of a loop or a branch on a device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback._backends import reference
from pullback._graph.node import Node, derived_from
from pullback._graph.types import Array, TensorType

# XLA passes on only the text of an exception.
_failures: list[Exception] = []


def call(node: Node, inputs: Sequence[jax.Array]) -> Any:
    """JAX calls back in a thread where it narrows 64-bit values, so those travel as two words."""

    def on_host(*words: Any) -> list[Array]:
        arrays = [
            np.ascontiguousarray(x).view(operand.dtype).reshape(operand.shape)
            for x, operand in zip(words, node.inputs, strict=True)
        ]
        try:
            with derived_from(node):
                found = reference.compute(node, arrays)
        except Exception as error:
            _failures.append(error)
            raise
        return [
            np.ascontiguousarray(x).view(type.dtype).reshape(type.shape)
            for x, type in zip(found if several else [found], carriers, strict=True)
        ]

    several, types = node.op.has_several_results, node.result_types
    carriers = [_carrier(type) for type in types]
    words = [_cast(x, _carrier(TensorType(x.shape, x.dtype))) for x in inputs]
    found = jax.pure_callback(on_host, [jax.ShapeDtypeStruct(*x) for x in carriers], *words)
    results = [_cast(x, type) for x, type in zip(found, types, strict=True)]
    return results if several else results[0]


@contextlib.contextmanager
def raising_their_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError):
        if not _failures:
            raise
        failure = _failures[0]
        _failures.clear()
        raise failure from failure.__cause__


def _carrier(type: TensorType) -> TensorType:
    return TensorType((*type.shape, 2), np.dtype(jnp.uint32)) if type.dtype.itemsize == 8 else type


def _cast(x: jax.Array, type: TensorType) -> jax.Array:
    return x if x.dtype == type.dtype else jax.lax.bitcast_convert_type(x, type.dtype)
