import functools

import pytest

from pullback._backends import cpu, programs
from pullback._backends.cpu import machine_code, object_files
from pullback._backends.cpu.target import Target, host

_unoptimised = functools.cache(functools.partial(object_files.new_emitter, level=0))


def targets():
    """The host, and the host made to use the vectors of other processors."""
    found = {"host": host()}
    if not {"+avx2", "+fma"} <= set(host().features.split(",")):
        found["avx2-shaped"] = host()._replace(vector_bytes=32, registers=16)
    elif host().vector_bytes != 32:  # Otherwise its kernels are the host's, to the letter.
        found["avx2"] = Target.describe(host().triple, "haswell", "+avx,+avx2,+fma")
    if host().vector_bytes != 64:
        found["avx512-shaped"] = host()._replace(vector_bytes=64, registers=32, has_masks=True)
    if host().vector_bytes != 16:
        found["neon-shaped"] = host()._replace(vector_bytes=16, registers=32, has_masks=False)
    return found


@pytest.fixture(params=targets())
def target(request, monkeypatch):
    """The processor that native code is generated for."""
    chosen = targets()[request.param]
    monkeypatch.setattr(cpu, "prepare", lambda graph, *pairs: cpu.Executable(graph, chosen, *pairs))
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
    # No processor runs these shapes, so they test our IR and not LLVM, which takes a third as long.
    if request.param.endswith("-shaped"):
        monkeypatch.setattr(object_files, "_emitter", _unoptimised)
        monkeypatch.setattr(machine_code, "_MOST_PROCESSES", 1)
    return chosen
