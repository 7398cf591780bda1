"""The settings under which JAX works for us. None outlasts its block, so a user's own stay."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as cache_reader
from jax.experimental.compilation_cache import compilation_cache

from pullback._backends import disk_cache
from pullback._base import settings

# XLA would otherwise drop a rounding to 16 bits that is followed by a widening.
_EVERYWHERE = {"xla_allow_excess_precision": False}
_OPTIONS: dict[str, dict[str, Any]] = {
    # YNNPACK's fused reductions give wrong sums or crash in jaxlib 0.10.2 and 0.11.0.
    "xla-cpu": {
        "xla_cpu_experimental_ynn_fusion_type": (
            "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
        ),
    },
    "gpu": {
        # Atomic additions would give a resumed run other bits, as would kernels chosen by timing.
        "xla_gpu_exclude_nondeterministic_ops": True,
        # Without it XLA copies a donated weight whose update need not wait for its last reader.
        "xla_gpu_copy_insertion_use_region_analysis": True,
    },
    "tpu": {},
}
_MOST_CACHED_BYTES = 2 * 2**30
_changing = threading.Lock()


def compiler_options(kind: str) -> dict[str, Any]:
    """Return our options for a kind of device, less those that the user has set."""
    flags = os.environ.get("XLA_FLAGS", "")
    options = _EVERYWHERE | _OPTIONS[kind]
    return {name: value for name, value in options.items() if name not in flags}


def wide_types() -> contextlib.AbstractContextManager[Any]:
    """Outside this block JAX narrows 64-bit values to 32."""
    block: contextlib.AbstractContextManager[Any] = jax.enable_x64(True)
    return block


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    with (
        wide_types(),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
    ):
        yield


@contextlib.contextmanager
def cached_on_disk(kind: str) -> Iterator[None]:
    """Use XLA's persistent cache in our cache folder, unless the user has given it one."""
    with _changing:
        if jax.config.values["jax_compilation_cache_dir"] is not None:
            yield
            return
        folder, start = settings.cache_folder() / "xla", time.monotonic()
        changes: dict[str, Any] = {"jax_compilation_cache_dir": str(folder)}
        if kind == "gpu":  # If the user has kernels chosen by timing, later runs keep the choice.
            changes["jax_persistent_cache_min_compile_time_secs"] = 0
        previous = {name: jax.config.values[name] for name in changes}
        try:
            _change(changes)
            with _dropping_damaged_entries(folder):
                yield
        finally:
            _change(previous)
        # JAX's own limit needs a lock package, and fails on entries that were written without it.
        disk_cache.trim(
            folder, "*-cache", _MOST_CACHED_BYTES, time.monotonic() - start, by_reads=True
        )


@contextlib.contextmanager
def _dropping_damaged_entries(folder: Path) -> Iterator[None]:
    """JAX would warn of one at every run, and never write over it. Only its reader has the key."""
    read = cache_reader.get_executable_and_time

    def read_or_drop(cache_key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(cache_key, *arguments, **options)
        except Exception as error:
            settings.logger.info("An entry in XLA's cache is damaged, and is dropped: %s", error)
            with contextlib.suppress(OSError):
                (folder / f"{cache_key}-cache").unlink()
            return None, None

    cache_reader.get_executable_and_time = read_or_drop
    try:
        yield
    finally:
        cache_reader.get_executable_and_time = read


def _change(values: dict[str, Any]) -> None:
    for name, value in values.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
