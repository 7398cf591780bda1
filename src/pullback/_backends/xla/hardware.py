"""JAX's devices, under our names."""

import functools
from typing import Any

import jax

# JAX has one CPU device unless it is told otherwise before it starts, and that setting is the
# user's. So `xla-cpu:N` wraps around the ones that there are.
_CPU_DEVICES = 8


def count(kind: str) -> int:
    found = len(_local(kind))
    return max(found, _CPU_DEVICES) if kind == "xla-cpu" and found else found


@functools.cache
def named(name: str) -> Any:
    kind, _, number = name.partition(":")
    found = _local(kind)
    return found[int(number) % len(found)]


def _local(kind: str) -> list[Any]:
    jax.local_devices()  # A plugin that is installed but broken says so here.
    try:
        return list(jax.local_devices(backend=kind.removeprefix("xla-")))
    except RuntimeError:
        return []
