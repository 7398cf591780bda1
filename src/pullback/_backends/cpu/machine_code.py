"""From LLVM's text to a function's address, through a cache in memory and one on disk."""

import functools
import hashlib
import os
import threading
import uuid
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from pullback import _settings
from pullback._backends.cpu.code import ENTRY_POINT
from pullback._backends.cpu.target import Target, host

_CHECKSUM_BYTES = 32
_addresses: dict[str, int] = {}
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def address_of(text: str, target: Target) -> int:
    """Return the address of the text's entry point. Equal texts compile once."""
    key = f"{llvmlite.__version__} {binding.llvm_version_info} {target}\n{text}"
    name = "kernel_" + hashlib.sha256(key.encode()).hexdigest()[:40]
    with _lock:
        if name not in _addresses:
            path = _settings.cache_folder() / "kernels" / name
            if (compiled := _read(path)) is None:
                compiled = object_code(text.replace(ENTRY_POINT, name), target)
                _write(path, compiled)
            _engine().add_object_file(binding.ObjectFileRef.from_data(compiled))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
        return _addresses[name]


def object_code(text: str, target: Target) -> bytes:
    machine, module = _machine(target), binding.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()  # LLVM would end the process on faulty code.
    # Kernels arrive vectorised, tiled and hoisted. Only their variables must become registers.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions(1)))
    return bytes(machine.emit_object(module))


def _new_machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.processor, features=target.features, jit=True
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine(host()))


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, compiled = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return compiled if checksum == _checksum(path, compiled) else None


def _write(path: Path, compiled: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_bytes(_checksum(path, compiled) + compiled)
        partial.replace(path)
    except OSError as error:
        _settings.logger.info("Could not cache a kernel: %s", error)


def _checksum(path: Path, compiled: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + compiled).digest()
