"""LLVM's names for our dtypes, and for the instructions that compute with them."""

import functools

import numpy as np

from pullback._graph.types import Dtype

POINTER = np.dtype(object)
# For floats, for signed integers, and for unsigned integers and booleans.
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
}


@functools.cache
def type_name(dtype: Dtype, lanes: int = 1) -> str:
    special = {"b1": "i1", "f4": "float", "f8": "double", f"O{POINTER.itemsize}": "ptr"}
    element = special.get(f"{dtype.kind}{dtype.itemsize}", f"i{8 * dtype.itemsize}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(dtype: Dtype, lanes: int) -> str:
    """Return how the name of an intrinsic ends for such an operand."""
    element = {"float": "f32", "double": "f64"}.get(type_name(dtype), type_name(dtype))
    return element if lanes == 1 else f"v{lanes}{element}"


def opcode(symbol: str, dtype: Dtype) -> str:
    return _INSTRUCTIONS[symbol][{"f": 0, "i": 1}.get(dtype.kind, 2)]


def cast(source: Dtype, dtype: Dtype) -> str:
    """Return the instruction for any conversion but that of a float to an integer."""
    if source.kind == "f":
        return "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
    if dtype.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if dtype.itemsize < source.itemsize:
        return "trunc"
    return "sext" if source.kind == "i" else "zext"
