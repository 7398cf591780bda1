"""From LLVM's text to object code, through a cache on disk.

As a script, this fills the cache for another process. To start quickly it imports only llvmlite.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any, TypeAlias

from llvmlite import binding

# A triple, a processor and its features.
Machine: TypeAlias = tuple[str, str, str]

_CHECKSUM_BYTES = 32


def cached(path: Path, text: str, machine: Machine) -> bytes:
    """Return the object code of a text, which is kept at `path`."""
    if (compiled := read(path)) is None:
        write(path, compiled := object_code(text, machine))
    return compiled


def object_code(text: str, machine: Machine) -> bytes:
    emitter = _emitter(machine)
    # A context keeps every constant and type that it has seen, so each module has its own.
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine[0], str(emitter.target_data)
        module.verify()  # LLVM would end the process on faulty code.
        # Kernels arrive vectorised, tiled and hoisted, so no pass runs. Each run would also leak.
        return bytes(emitter.emit_object(module))


def new_emitter(machine: Machine, level: int = 2) -> Any:
    binding.initialize_native_target()  # The others would take 10 MB.
    binding.initialize_native_asmprinter()
    triple, processor, features = machine
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu=processor, features=features, opt=level, jit=True)


_emitter = functools.cache(new_emitter)


def read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The cache keeps what was used last.
    checksum, compiled = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return compiled if checksum == _checksum(path, compiled) else None


def write(path: Path, compiled: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        partial.write_bytes(_checksum(path, compiled) + compiled)
        partial.replace(path)
    except OSError as error:
        logging.getLogger("pullback").info("Could not cache a kernel: %s", error)
        with contextlib.suppress(OSError):
            partial.unlink()


def _checksum(path: Path, compiled: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + compiled).digest()


if __name__ == "__main__":
    for job in pickle.load(sys.stdin.buffer):
        cached(*job)
        if not job[0].exists():  # The cache cannot be written, so nobody would get the rest.
            break
