"""Where tensors live: device scopes, and copies between devices."""

import contextlib
import copy
from typing import Any, TypeVar

import numpy as np

from pullback._backends import devices
from pullback._base import trees
from pullback._base.errors import warn
from pullback._base.source import is_discarded, scope
from pullback._graph.ops import placement
from pullback._graph.places import Place, place_of
from pullback._graph.types import DTYPES
from pullback._runtime.context import context
from pullback._tensor.applying import apply, from_array
from pullback._tensor.leaves import in_role_of
from pullback._tensor.tensor import Tensor

Tree = TypeVar("Tree")


class _DeviceOf(str):
    """A tensor's device in a trace. What is put there follows the tensor at each replay."""

    tensor: Tensor


def device(name: str) -> contextlib.AbstractContextManager[None]:
    """Inside this block, make new tensors on a device: "cpu", "gpu:N", "tpu:N" or "xla-cpu:N".

    An op runs where its inputs were placed, and on this device if none of them was.
    """
    return placed(devices.checked(name))


def placed(name: Place) -> contextlib.AbstractContextManager[None]:
    """A scope for a place that is known to exist. With None, what is made in it is unplaced."""
    return scope.changed(device=name)


def to_device(tree: Tree, device: str) -> Tree:
    """Return a copy of a tensor, a model or any other tree on a device. It is differentiable.

    Ties, buffers and frozen parameters are kept. NumPy arrays outside of modules become tensors.
    """
    name = devices.checked(device)
    if is_discarded("to_device"):
        warn("This does nothing: to_device returns a copy, which is thrown away here.")

    flat = trees.flatten(tree, whole=trees.outside_structs)
    unsized, new = dict[int, Any](), {n: trees.shallow_copy(flat.values[n]) for n in flat.skipped}
    for n in flat.leaves():
        value = flat.values[n]
        if isinstance(value, np.ndarray) and value.dtype in DTYPES and not flat.is_in_struct(n):
            value = from_array(value)
        if isinstance(value, Tensor):
            new[n] = in_role_of(value, moved(value, device))
        elif hasattr(value, "_device"):  # A parameter that is not yet sized.
            new[n] = unsized.setdefault(id(value), copy.copy(value))
            new[n]._device = name
    result: Tree = flat.unflatten(new)
    return result


def moved(tensor: Tensor, device: str) -> Tensor:
    """Return a tensor's value on a device."""
    if isinstance(device, _DeviceOf):
        return apply(placement.beside, tensor, device.tensor)
    return apply(placement.to_device, tensor, device=devices.checked(device))


def device_of(tensor: Tensor) -> str:
    name = (place_of(tensor._node) if devices.in_use else None) or devices.default()
    if context.trace is None:
        return name
    traced = _DeviceOf(name)
    traced.tensor = tensor
    return traced


def current_device() -> str:
    return scope.device or devices.default()


def available_devices() -> tuple[str, ...]:
    return devices.available()
