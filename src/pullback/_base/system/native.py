"""What generated code needs of the system: a yield, a clock, the C library and AMX's registers.

The triple gives LLVM the calling convention, reserved registers and symbol prefixes. For Windows,
llvmlite emits ELF objects with Windows' convention, since LLVM cannot load COFF safely.
"""

import ctypes
import platform
import sys

if sys.platform == "win32":
    from pullback._base.system import win32

# `@ticks` reads a steady, fine clock, whose unit differs between systems.
_LINUX_CLOCK = """
declare i32 @clock_gettime(i32, ptr)
define private i64 @ticks() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %fraction.at = getelementptr { i64, i64 }, ptr %time, i64 0, i32 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}
"""
_MACOS_CLOCK = """
declare i64 @mach_absolute_time()
define private i64 @ticks() nounwind {
  %count = call i64 @mach_absolute_time()
  ret i64 %count
}
"""
_WINDOWS_CLOCK = """
declare i32 @QueryPerformanceCounter(ptr)
define private i64 @ticks() nounwind {
  %count.at = alloca i64
  call i32 @QueryPerformanceCounter(ptr %count.at)
  %count = load i64, ptr %count.at
  ret i64 %count
}
"""
_MATHS = "sin", "cos", "tan", "fmod", "floor", "ceil", "rint", "trunc"
# Left to itself, LLVM would take each from whichever DLL with such a name was loaded last.
WINDOWS_SYMBOLS = {
    **{name + suffix: "ucrtbase" for name in _MATHS for suffix in ("", "f")},
    **dict.fromkeys(["SwitchToThread", "QueryPerformanceCounter"], "kernel32"),
    "__chkstk": "ntdll",  # It touches each page of a large stack frame, in order.
}


def scheduler_functions(triple: str) -> str:
    """Return LLVM's text of `@yield` and `@ticks` for the system that a triple names."""
    if "windows" in triple:
        name, clock = "SwitchToThread", _WINDOWS_CLOCK
    else:
        name, clock = "sched_yield", _MACOS_CLOCK if "apple" in triple else _LINUX_CLOCK
    body = f"call i32 @{name}()\nret void"
    return f"{clock}declare i32 @{name}()\ndefine private void @yield() nounwind {{\n{body}\n}}\n"


def symbols() -> dict[str, int]:
    """Return the addresses that LLVM must be given. It finds the others as the system would."""
    if sys.platform == "win32":
        return {name: win32.address_of(library, name) for name, library in WINDOWS_SYMBOLS.items()}
    return {}


def request_matrix_tiles() -> bool:
    """Ask for AMX's registers, for all threads. Without leave, Linux ends one that uses them."""
    arch_prctl, request_state, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    is_possible = sys.platform == "linux" and platform.machine() == "x86_64"
    return is_possible and ctypes.CDLL(None).syscall(arch_prctl, request_state, tile_data) == 0
