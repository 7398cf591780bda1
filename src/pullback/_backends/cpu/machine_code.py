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
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from pullback._backends.cpu import object_files
from pullback._backends.cpu.code import ENTRY_POINT
from pullback._backends.cpu.target import Target, host
from pullback._base import settings

# LLVM takes about twice as long over so much text as a helper takes to start.
_CHARACTERS_A_PROCESS, _MOST_PROCESSES = 120_000, 8

_addresses: dict[str, int] = {}
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def address_of(text: str, target: Target) -> int:
    """Return the address of the text's entry point. Equal texts compile once."""
    name = _name(text, target)
    with _lock:
        if name not in _addresses:
            compiled = object_files.cached(*_job(name, text, target))
            _engine().add_object_file(binding.ObjectFileRef.from_data(compiled))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
        return _addresses[name]


def load_together(texts: Iterable[str], target: Target, cores: int) -> None:
    """Make `address_of` quick for many texts.

    llvmlite lets one thread at a time into LLVM, so the helpers are processes. They fill the disk
    cache from the end of the list, while this one goes through all of it from the start.
    """
    names = {_name(text, target): text for text in dict.fromkeys(texts)}
    jobs = [_job(name, text, target) for name, text in names.items() if name not in _addresses]
    jobs = sorted((job for job in jobs if not os.path.exists(job[0])), key=lambda job: len(job[1]))
    worthwhile = sum(len(text) for _, text, _ in jobs) // _CHARACTERS_A_PROCESS
    # An embedded Python may have no executable, and a frozen one's is the user's application.
    has_python = sys.executable and not getattr(sys, "frozen", False)
    count = min(cores, worthwhile, _MOST_PROCESSES) - 1 if has_python else 0
    with contextlib.ExitStack() as helpers:
        for number in range(count):
            with contextlib.suppress(OSError):  # This process then does that part too.
                helpers.enter_context(_helper(jobs[::-1][number::count]))
        for path, _, _ in jobs:
            address_of(names[path.name], target)


def _name(text: str, target: Target) -> str:
    key = f"{llvmlite.__version__} {binding.llvm_version_info} {target}\n{text}"
    return "kernel_" + hashlib.sha256(key.encode()).hexdigest()[:40]


def _job(name: str, text: str, target: Target) -> tuple[Path, str, object_files.Machine]:
    path = settings.cache_folder() / "kernels" / name
    return path, text.replace(ENTRY_POINT, name), target.machine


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


@functools.cache
def _engine() -> Any:
    emitter = object_files.new_emitter(host().machine)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), emitter)
