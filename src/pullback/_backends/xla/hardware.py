"""JAX's devices, under our names."""

import functools
from typing import Any, NamedTuple

import jax

from pullback._cluster import link

# JAX has one CPU device unless it is told otherwise before it starts, and that setting is the
# user's. So `xla-cpu:N` wraps around the ones that there are.
_CPU_DEVICES = 8
RANKS = link.AXIS


def count(kind: str) -> int:
    found = len(_local(kind))
    return max(found, _CPU_DEVICES) if kind == "xla-cpu" and found else found


@functools.cache
def named(name: str) -> Any:
    kind, _, number = name.partition(":")
    found = _local(kind)
    return found[int(number) % len(found)]


def mesh(name: str) -> jax.sharding.Mesh:
    """Return the device of this name on each rank, along the axis `RANKS`."""
    return link.mesh_of(named(name))


def _local(kind: str) -> list[Any]:
    jax.local_devices()  # A plugin that is installed but broken says so here.
    try:
        return list(jax.local_devices(backend=kind.removeprefix("xla-")))
    except RuntimeError:
        return []


class XlaTarget(NamedTuple):
    """What lowering needs to know of a device. `capability` is CUDA's, and (0, 0) without it."""

    kind: str
    capability: tuple[int, ...] = (0, 0)

    @staticmethod
    def of(name: str) -> "XlaTarget":
        kind, device = name.partition(":")[0], named(name)
        if "cuda" not in device.client.platform_version:
            return XlaTarget(kind)
        return XlaTarget(kind, tuple(map(int, device.compute_capability.split("."))))
