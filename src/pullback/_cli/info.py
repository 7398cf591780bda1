"""`pullback info`: what a bug report needs to say of the machine."""

import platform
from importlib import metadata

from pullback._backends import devices
from pullback._base import settings
from pullback._base.extras import install_command
from pullback._base.system import machine
from pullback._cli.text import print_fields, size

_LIBRARIES = ("numpy", "llvmlite", "safetensors", "fsspec")
_EXTRAS = {"data": "duckdb", "onnx": "onnx", "tensorboard": "tensorboardX", "xla": "jax"}


def info() -> None:
    """Show the versions, devices, vector width, threads and cache that Pullback would use."""
    from llvmlite import binding

    from pullback._backends.cpu.target import host

    target, cache = host(), settings.cache_folder()
    cached = [path.stat().st_size for path in cache.rglob("*") if path.is_file()]
    fields = {
        "pullback": _version("pullback"),
        "python": f"{platform.python_version()} on {platform.system()}, {platform.machine()}",
        **{name: _version(name) for name in _LIBRARIES},
        "llvm": ".".join(map(str, binding.llvm_version_info)),
        **{f"extra {extra}": _state_of(extra, name) for extra, name in _EXTRAS.items()},
        "processor": target.processor,
        "vector width": f"{8 * target.vector_bytes} bits",
        "threads": f"{settings.threads() or machine.cores()} (cores: {machine.cores()})",
        "memory": size(machine.memory()),
        "cache": f"{cache} ({size(sum(cached))})",
    }
    # A broken driver is a likely reason to run this command, so all else is printed first.
    print_fields(fields)
    names = [name + " (default)" * (name == devices.default()) for name in devices.available()]
    print_fields({"devices": ", ".join(names)})


def _version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def _state_of(extra: str, package: str) -> str:
    version = _version(package)
    return f"{package} {version}" if version else f"missing: {install_command(extra)}"
