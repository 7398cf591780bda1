"""The names of devices, and which is the default. JAX is imported only when one needs it."""

import functools
import importlib.util
import os
import pkgutil
import re
import sys
from types import ModuleType

from pullback import _cluster
from pullback._base import settings
from pullback._base.errors import ArgumentError, ArgumentTypeError, MissingExtraError, PullbackError
from pullback._base.extras import install_command
from pullback._base.thread_state import guard
from pullback._cluster import gpus, meetings
from pullback._graph.places import HOST

_NAME = re.compile(r"(gpu|tpu|xla-cpu)(?::([0-9]{1,9}))?")
_NAMES = "'cpu', 'gpu:N', 'tpu:N' or 'xla-cpu:N'"


def _has_gpu_plugin() -> bool:
    """JAX's GPU plugins install themselves in this namespace package."""
    found = importlib.util.find_spec("jax_plugins")
    return bool(found and any(pkgutil.iter_modules(found.submodule_search_locations)))


# Until a device is named, nothing is placed, and no step pays for placement.
in_use = settings.device() != HOST and bool(settings.device() or _has_gpu_plugin())
guard(sys.modules[__name__], "in_use")


def checked(name: object) -> str:
    """Return the full name of a device that exists."""
    global in_use
    if not isinstance(name, str):
        raise ArgumentTypeError(f"A device is one of the names {_NAMES}, not {name!r}.")
    full = _full_name(str(name))
    in_use = True
    return full


@functools.cache
def default() -> str:
    """Return the device for work that is placed nowhere else."""
    if chosen := settings.device():
        try:
            return _full_name(chosen)
        except PullbackError as error:
            error.add_note("PULLBACK_DEVICE names it.")
            raise
    return "gpu:0" if _has_gpu_plugin() and _xla("gpu").count("gpu") else HOST


def available() -> tuple[str, ...]:
    """Return the devices that are worth training on, the default among them."""
    kinds = ["gpu"] * _has_gpu_plugin() + ["tpu"] * bool(importlib.util.find_spec("libtpu"))
    names = [f"{kind}:{number}" for kind in kinds for number in range(_xla(kind).count(kind))]
    return tuple(dict.fromkeys([HOST, *names, default()]))


@functools.cache
def _full_name(name: str) -> str:
    if name in (HOST, "cpu:0"):
        return HOST
    if not (match := _NAME.fullmatch(name)):
        raise ArgumentError(
            f"There is no device {name!r}. A device is {_NAMES}.",
            hint="A CUDA device is called 'gpu:N' here." * name.startswith("cuda"),
        )
    kind, number = match[1], int(match[2] or 0)
    if not (count := _xla(kind).count(kind)):
        raise DeviceError(
            f"There is no device {name!r}: JAX finds no {kind.upper()}.",
            hint=f"If this machine has one and its driver, run: {_install_command(kind)}",
        )
    if number >= count:
        raise DeviceError(f"There is no device {name!r}: the last is '{kind}:{count - 1}'.")
    return f"{kind}:{number}"


class DeviceError(PullbackError, RuntimeError):
    """A device that this machine or this installation does not have."""


def _install_command(kind: str) -> str:
    return install_command("cuda" if kind == "gpu" else "xla") + ' "jax[tpu]"' * (kind == "tpu")


def _xla(kind: str) -> ModuleType:
    if not importlib.util.find_spec("jax"):
        raise MissingExtraError(
            f"The device {kind!r} needs JAX.", hint=f"Run: {_install_command(kind)}"
        )
    if _cluster.size > 1:
        if kind == "gpu":
            gpus.require_one(_cluster.own, os.environ)
        meetings.link()  # JAX must know of the other ranks before it starts.
    return importlib.import_module("pullback._backends.xla.hardware")
