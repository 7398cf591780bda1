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
    """Inside this block, create new tensors on a device: "cpu", "gpu:N", "tpu:N" or "xla-cpu:N".

    "gpu" means "gpu:0". The block applies only to the thread that enters it. JAX is not imported
    until an XLA device is named, unless its GPU plugin is installed.

    **Placement.** An op runs where its inputs were placed, and on this block's device if none of
    them was. A tensor that was never placed belongs to the default device, and follows any placed
    tensor that it meets. If inputs are on different devices, indices, masks and scalars are moved
    first, and after that the last input decides, so `x @ weight + bias` runs where the layer is. A
    value is copied once to each device that needs it, and the copy lives as long as the value. A
    tensor keeps its device when it is changed in place, loaded or resumed.

    **A step on XLA** is one executable for each stretch of work on one device. The host runs up to
    two steps ahead. It checks labels, tokens and other integer inputs before the launch, but a
    check of something that the device computes, as in `StopOnNaN`, makes each step wait. Buffers
    are donated, unless the step waits for a check or ends on several devices. Python ops, `pinv`,
    `eig` and the gradient of `det` run on the host. Executables are cached in `PULLBACK_CACHE_DIR`,
    unless JAX has a cache folder of its own.

    Pullback leaves JAX's settings as it finds them, and turns on 64-bit types only during its own
    calls. The "xla-cpu" devices therefore share JAX's one CPU device, unless you set
    `JAX_NUM_CPU_DEVICES`.

    **Differences from "cpu".**

    - Results agree up to rounding, and uniform and integer random numbers agree exactly. XLA
      reorders arithmetic, so reading a value in the middle of a step can change the last bits.
    - "xla-cpu" treats subnormal numbers as zero, and `maximum` and `minimum` may return a zero of
      the other sign. Eigenvectors, singular vectors and the columns of `Q` may have other signs.
    - A loop or a branch runs entirely on one device, and `to_device` inside it copies nothing.
    - Ctrl-C cannot stop an endless `while_loop`, so give it `max_steps`.
    - A loader's worker processes cannot read from a device, so keep data sets in NumPy arrays.
    - If a device fails after it has accepted a launch, the error comes at a later step or read, and
      the weights are lost. Resume from a snapshot.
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
