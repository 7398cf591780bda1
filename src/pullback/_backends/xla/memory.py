"""Values in a device's memory."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pullback._backends import transfers
from pullback._backends.buffer import Value, launching
from pullback._backends.devices import DeviceError
from pullback._backends.xla import hardware, settings
from pullback._base.errors import OutOfMemoryError
from pullback._graph.places import HOST
from pullback._graph.types import Array, TensorType

_PROCESS = os.getpid()
_SMALL = 256


class DeviceBuffer(Value):
    """A JAX array, which its device may still be computing."""

    __slots__ = ("__weakref__", "_array", "device")

    def __init__(self, type: TensorType, device: str, array: Any = None) -> None:
        self.type, self.device, self._array = type, device, array

    @property
    def array(self) -> Any:
        if self._array is None:
            with launching:
                if self._array is None:
                    raise DeviceError(f"The step that made this value failed on {self.device!r}.")
        return self._array

    def twin(self) -> Value:
        return DeviceBuffer(self.type, self.device, self._array)

    def view(self) -> Array:
        if os.getpid() != _PROCESS:
            raise DeviceError(
                f"A forked process, such as a loader's worker, cannot reach {self.device!r}.",
                hint="Keep the data set in NumPy arrays, or use threads=True.",
            )
        with translating_errors(self.device):
            return np.asarray(self.array)


def on(device: str, values: Sequence[Value]) -> list[Any]:
    return transfers.on(device, values, lambda absent: copied(absent, device))


def arguments(values: Sequence[Value], device: str) -> list[Any]:
    """Return what an executable takes for values.

    A small one that the host has just made, such as a learning rate, goes along with the launch,
    which is quicker than a copy of its own. It gets that if it is used again.
    """
    fresh = {x for x in values if x.device == HOST and x.type.nbytes <= _SMALL and x.is_first_use()}
    placed = iter(on(device, [x for x in values if x not in fresh]))
    return [x.view().copy() if x in fresh else next(placed).array for x in values]


def copied(values: Sequence[Value], device: str) -> list[DeviceBuffer]:
    """Start new copies of values on a device."""
    # JAX reads host memory later, or shares it, and by then our pool may have given it away.
    sources = [x.array if isinstance(x, DeviceBuffer) else x.view().copy() for x in values]
    may_share = [not isinstance(x, DeviceBuffer) for x in values]
    with settings.wide_types(), translating_errors(device):
        arrays = jax.device_put(sources, hardware.named(device), may_alias=may_share)
    return [DeviceBuffer(x.type, device, array) for x, array in zip(values, arrays, strict=True)]


@contextlib.contextmanager
def translating_errors(device: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OutOfMemoryError(
            f"The memory of {device!r} is full. {error}",
            hint="Use a smaller batch with accumulate=, or pb.checkpoint.",
        ) from None
