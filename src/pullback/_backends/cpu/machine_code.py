"""From LLVM's text to a function's address, with other processes to help when there is much."""

import contextlib
import functools
import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding

from pullback._backends import disk_cache
from pullback._backends.cpu import object_files
from pullback._backends.cpu.code import ENTRY_POINT
from pullback._backends.cpu.target import Target, host
from pullback._base import settings
from pullback._base.system import native, processes

# LLVM takes about twice as long over so much text as a helper takes to start.
_CHARACTERS_A_PROCESS, _MOST_PROCESSES = 120_000, 8
# The folder is listed about once for each sixteenth of this that is written.
_MOST_CACHED_BYTES, _TRIMS = 256 * 2**20, 16


class Function(NamedTuple):
    """A kernel's entry point, which is valid while this is held."""

    address: int
    library: "_Library"


class _Library:
    """Kernels that were loaded together. They share pages, and are freed together.

    Loaded one at a time each would take two mappings, and Linux allows a process 65,530.
    """

    def __init__(self, objects: Mapping[str, bytes]) -> None:
        _bind_symbols()
        empty = binding.parse_assembly("")
        engine = binding.create_mcjit_compiler(empty, object_files.new_emitter(host().machine))
        engine.remove_module(empty)  # Compiling it would take longer than all the rest.
        empty.close()
        # The last reference may go in any thread, even during a fork, so `load` does the freeing.
        weakref.finalize(self, _unused_engines.append, engine).atexit = False
        for compiled in objects.values():
            engine.add_object_file(binding.ObjectFileRef.from_data(compiled))
        engine.finalize_object()
        self.addresses = {name: engine.get_function_address(name) for name in objects}


@functools.cache
def _bind_symbols() -> None:
    for name, address in native.symbols().items():
        binding.add_symbol(name, address)


_libraries: weakref.WeakValueDictionary[str, _Library] = weakref.WeakValueDictionary()
_unused_engines: list[Any] = []
_lock = threading.Lock()
processes.hold_over_forks(_lock)


def load(texts: Iterable[str], target: Target, cores: int = 1) -> dict[str, Function]:
    """Return the function of each text. Equal texts share their code while it is in use."""
    named = {name_of(text, target): text for text in dict.fromkeys(texts)}
    found = _loaded(named, lambda names: _object_code({x: named[x] for x in names}, target, cores))
    return {named[name]: function for name, function in found.items()}


def load_cached(names: Iterable[str]) -> dict[str, Function] | None:
    """Return the function of each name, or None if one is no longer on disk."""

    def from_disk(names: list[str]) -> dict[str, bytes]:
        return {name: found for name in names if (found := object_files.read(_folder() / name))}

    found = _loaded(wanted := dict.fromkeys(names), from_disk)
    return found if len(found) == len(wanted) else None


def _loaded(
    names: Collection[str], object_code: Callable[[list[str]], Mapping[str, bytes]]
) -> dict[str, Function]:
    with _lock:
        while _unused_engines:
            _unused_engines.pop().close()
        found = {name: library for name in names if (library := _libraries.get(name))}
    if (missing := [name for name in names if name not in found]) and (
        objects := object_code(missing)
    ):
        with _lock:
            found |= dict.fromkeys(objects, _Library(objects))
            _libraries.update(found)
    return {name: Function(each.addresses[name], each) for name, each in found.items()}


def _folder() -> Path:
    return settings.cache_folder() / "kernels"


def _object_code(texts: Mapping[str, str], target: Target, cores: int) -> dict[str, bytes]:
    """llvmlite lets one thread at a time into LLVM, so the helpers are processes. They fill the
    disk cache from the end of the list, while this one goes through all of it from the start.
    """
    folder, objects = _folder(), {}
    jobs = [
        (folder / name, text.replace(ENTRY_POINT, name), target.machine)
        for name, text in sorted(texts.items(), key=lambda item: len(item[1]))
    ]
    new = [job for job in jobs if not os.path.exists(job[0])]
    worthwhile = sum(len(text) for _, text, _ in new) // _CHARACTERS_A_PROCESS
    # An embedded Python may have no executable, and a frozen one's is the user's application.
    has_python = sys.executable and not getattr(sys, "frozen", False)
    count = min(cores, worthwhile, _MOST_PROCESSES) - 1 if has_python else 0
    with contextlib.ExitStack() as helpers:
        for number in range(count):
            with contextlib.suppress(OSError):  # This process then does that part too.
                helpers.enter_context(_helper(new[::-1][number::count]))
        for job in jobs:
            with _lock:
                objects[job[0].name] = object_files.cached(*job)
    written = sum(disk_cache.on_disk(len(objects[path.name])) for path, _, _ in new)
    disk_cache.trim(folder, "kernel_*", _MOST_CACHED_BYTES, _TRIMS * written / _MOST_CACHED_BYTES)
    return objects


def name_of(text: str, target: Target) -> str:
    key = f"{llvmlite.__version__} {binding.llvm_version_info} {target}\n{text}"
    return "kernel_" + hashlib.sha256(key.encode()).hexdigest()[:40]


@contextlib.contextmanager
def _helper(jobs: list[Any]) -> Iterator[None]:
    with tempfile.TemporaryFile() as letter:
        pickle.dump(jobs, letter)
        letter.seek(0)
        # Without -P, this folder's `code.py` would hide Python's own.
        command, nowhere = [sys.executable, "-P", object_files.__file__], subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=letter, stdout=nowhere, stderr=nowhere)
    with process:
        try:
            yield
        finally:
            process.kill()
