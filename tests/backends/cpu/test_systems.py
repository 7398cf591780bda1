"""Kernels for Apple silicon and for Windows are emitted and linked on any machine, but not run."""

import struct
from types import SimpleNamespace

import pytest
from llvmlite import binding

import pullback as pb
from pullback._backends import cpu, programs
from pullback._backends.cpu import executable, object_files, threads
from pullback._backends.cpu.code import ENTRY_POINT
from pullback._backends.cpu.machine_code import Function
from pullback._backends.cpu.target import Target
from pullback._base.system import native
from tests.samples import COMPUTING, SAMPLES

# As llvmlite describes these machines. For Apple's it may list no features.
APPLE = Target.describe("arm64-apple-darwin23.0.0", "apple-m1", "")
# Without SSE4.1, rounding is a call too.
WINDOWS = Target.describe("x86_64-pc-windows-msvc", "x86-64", "+sse2,-avx")
MATHS = {x + f for x in "sin cos tan fmod floor ceil rint trunc".split() for f in ("", "f")}  # noqa: SIM905
# What libSystem, and ucrtbase, kernel32 and ntdll, are documented to export. The helpers of a
# compiler's runtime, such as those for half floats and 128-bit division, are in none of them.
IN_MACOS = {f"_{name}" for name in (*MATHS, "sched_yield", "mach_absolute_time")}
IN_WINDOWS = {*MATHS, "SwitchToThread", "QueryPerformanceCounter", "__chkstk"}


def texts_for(target, monkeypatch, samples):
    """Return the scheduler, and the kernels of some samples and of half floats."""

    class Caught(Exception):
        pass

    def catch(graph, *_):
        raise Caught(graph)

    def program(inputs, x):
        halves = [(x.astype(dtype) * 3).astype(x.dtype) for dtype in (pb.float16, pb.bfloat16)]
        return halves, [sample(*tensors) for sample, tensors in zip(samples, inputs, strict=True)]

    inputs, x = [list(map(pb.asarray, each.inputs)) for each in samples], pb.asarray([1.0] * 9)
    monkeypatch.setattr(cpu, "prepare", catch)
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
    monkeypatch.setattr(
        executable, "load", lambda texts, *_: dict.fromkeys(texts, Function(1, None))
    )
    with pytest.raises(Caught) as caught:
        pb.compile(program)(inputs, x)
    kernels = executable.Executable(caught.value.args[0], target).emitted.kernels.values()
    return list({threads.scheduler_text(target), *(kernel.text for kernel in kernels)})


def samples_of_every_op():
    """One for each op, of floats if it takes them, and both widths where C's maths is called."""
    chosen = {}
    for op in COMPUTING:
        for sample in SAMPLES[op]:
            dtype = sample.inputs[0].dtype if sample.inputs else pb.float32
            if dtype == pb.float32 or (dtype == pb.float64 and op.name in {*MATHS, "remainder"}):
                chosen.setdefault((op, dtype), sample)
        chosen.setdefault((op, pb.float32), SAMPLES[op][0])
    return list(chosen.values())


@pytest.fixture
def emitted(monkeypatch):
    def emit(target, os_name):
        texts = texts_for(target, monkeypatch, samples_of_every_op())
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        monkeypatch.setattr(binding.targets, "os", SimpleNamespace(name=os_name))
        named = {f"kernel{n}": x.replace(ENTRY_POINT, f"kernel{n}") for n, x in enumerate(texts)}
        return {name: object_files.object_code(x, target.machine) for name, x in named.items()}

    return emit


def name_at(data, start):
    return data[start : data.index(0, start)].decode()


def undefined_in_mach_o(data):
    assert struct.unpack_from("<II", data) == (0xFEEDFACF, 0x0100000C)  # 64 bits, and arm64.
    command = 32
    while (header := struct.unpack_from("<6I", data, command))[0] != 2:  # LC_SYMTAB
        command += header[1]
    start, count, names = header[2:5]
    symbols = struct.iter_unpack("<IB11x", data[start : start + 16 * count])
    return {name_at(data, names + name) for name, kind in symbols if not kind & 0xE}


def undefined_in_elf(data):
    assert (data[:4], data[18]) == (b"\x7fELF", 62)  # x86-64
    first, count = struct.unpack_from("<Q12xH", data, 40)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", data[first : first + 64 * count]))
    start, size, link = next(rest for kind, *rest in sections if kind == 2)  # SHT_SYMTAB
    symbols = struct.iter_unpack("<I2xH16x", data[start + 24 : start + size])
    return {name_at(data, sections[link][1] + name) for name, section in symbols if not section}


def test_kernels_for_apple_silicon_are_mach_o_that_links_with_the_systems_symbols(emitted):
    objects = emitted(APPLE, "posix")
    needed = set().union(*map(undefined_in_mach_o, objects.values()))
    assert {"_sched_yield", "_sinf", "_fmod"} <= needed <= IN_MACOS

    # The linker must know each relocation, and find each kernel under its name with a prefix.
    for name in needed:
        binding.add_symbol(name, 2**40)
    emitter = object_files.new_emitter(APPLE.machine)
    with binding.create_mcjit_compiler(binding.parse_assembly(""), emitter, True) as engine:
        for compiled in objects.values():
            engine.add_object_file(binding.ObjectFileRef.from_data(compiled))
        engine.finalize_object()
        assert len({0, *map(engine.get_function_address, objects)}) == len(objects) + 1


def test_kernels_for_windows_need_only_the_symbols_that_are_bound_there(emitted):
    needed = set().union(*map(undefined_in_elf, emitted(WINDOWS, "nt").values()))
    assert {"SwitchToThread", "__chkstk", "floorf"} <= needed <= IN_WINDOWS
    assert set(native.WINDOWS_SYMBOLS) == IN_WINDOWS
