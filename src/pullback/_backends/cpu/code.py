"""The vocabulary that kernels are written in. Only it and `amx.py` know LLVM's instructions.

It writes LLVM's text directly, which is several times faster than building it from objects, and
makes the text the key of the cache. No instruction carries a fast-math flag, so LLVM may neither
reorder nor contract arithmetic.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from pullback._backends.cpu.llvm_names import POINTER, cast, opcode, suffix, type_name
from pullback._backends.cpu.target import Target
from pullback._graph.sizes import is_size
from pullback._graph.types import HALVES, Array, Dtype, boolean, int32, int64, uint8

Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

ENTRY_POINT = "ENTRY_POINT"


def _operator(symbol: str) -> tuple[Callable[[Value, Number], Value], ...]:
    return (lambda a, b: a.code.binary(symbol, a, b), lambda a, b: a.code.binary(symbol, b, a))


class Value:
    """A number or a vector in a register. `/` and `%` on integers truncate, as in C.

    A 16-bit float is only bits, which `halves.convert` makes and reads.
    """

    __slots__ = ("code", "dtype", "lanes", "name")

    def __init__(self, code: Code, name: str, dtype: Dtype, lanes: int) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes

    __add__, __radd__ = _operator("+")
    __sub__, __rsub__ = _operator("-")
    __mul__, __rmul__ = _operator("*")
    __truediv__, __rtruediv__ = _operator("/")
    __mod__ = _operator("%")[0]
    __and__ = _operator("&")[0]
    __or__ = _operator("|")[0]
    __xor__ = _operator("^")[0]
    __lshift__ = _operator("<<")[0]
    __rshift__ = _operator(">>")[0]
    __lt__, __gt__ = _operator("<")
    __le__, __ge__ = _operator("<=")
    equals = _operator("==")[0]
    differs = _operator("!=")[0]

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        if self.dtype.kind != "f":
            return 0 - self
        return self.code.instruction(f"fneg {self}", self.dtype, self.lanes)

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        return suffix(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Variable:
    """A value that a loop or a branch changes. It lasts until the end of the one that made it."""

    def __init__(self, initial: Value) -> None:
        self._code, self._number = initial.code, len(initial.code.variables)
        self._code.variables.append(initial)

    def get(self) -> Value:
        return self._code.variables[self._number]

    def set(self, value: Value) -> None:
        self._code.variables[self._number] = self._code.splat(value, self.get().lanes)


class Code:
    """One kernel: a function that does the units of work from `begin` up to `end`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.variables: list[Value] = []  # What each `Variable` holds at this point.
        self.scratch_bytes = 0
        self.sizes: dict[int, Value] = {}  # Those that vary, which it reads when it runs.
        self._block = "entry"
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}

    @property
    def begin(self) -> Value:  # As an attribute it would be a cycle, which keeps all the lines.
        return Value(self, "%begin", int64, 1)

    @property
    def end(self) -> Value:
        return Value(self, "%end", int64, 1)

    def scratch(self, size: int) -> Value:
        """Return so many bytes of aligned memory, which each thread has to itself."""
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + size + -size % 64
        return self.at(Value(self, "%scratch", POINTER, 1), start, uint8)

    def function(self, result: Value | None = None) -> str:
        width = 8 * self.target.vector_bytes
        return "\n".join([
            *self._declarations,
            f"define {result.type if result else 'void'} @{ENTRY_POINT}"
            "(ptr %bases, ptr %places, i64 %begin, i64 %end, ptr %scratch) nounwind "
            f'"min-legal-vector-width"="{width}" "prefer-vector-width"="{width}" {{',
            "entry:",
            *self._slots,
            *self._lines,
            f"ret {result or 'void'}\n}}",
        ])  # fmt: skip

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def instruction(self, text: str, dtype: Dtype, lanes: int = 1) -> Value:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {text}")
        return Value(self, name, dtype, lanes)

    def table(self, numbers: Array) -> Value:
        """Return the address of constants that are part of the kernel."""
        name, text = f"@table{len(self._declarations)}", numbers.tobytes().hex("\\")
        type = f"[{numbers.nbytes} x i8]"
        self._declarations[f'{name} = private constant {type} c"\\{text}", align 64'] = None
        return Value(self, name, POINTER, 1)

    def reserve(self, type: str) -> Value:
        self._slots.append(f"%s{len(self._slots)} = alloca {type}")
        return Value(self, f"%s{len(self._slots) - 1}", POINTER, 1)

    # Arithmetic

    def constant(self, number: Any, dtype: Dtype, lanes: int = 1) -> Value:
        if is_size(number):
            return self.splat(self.convert(self._size(number), dtype), lanes)
        if dtype in HALVES:
            text = str(np.asarray(number, dtype).view(np.int16))
        elif dtype.kind == "f":
            text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
        else:
            text = ("true" if number else "false") if dtype == boolean else str(int(number))
        return Value(
            self, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes
        )

    def _size(self, size: int) -> Value:
        """Sizes lie before the places, from the last to the first."""
        if size not in self.sizes:
            name, position = f"%n{len(self.sizes)}", ~len(self.sizes)
            self._slots.append(f"{name}.at = getelementptr i64, ptr %places, i64 {position}")
            self._slots.append(f"{name} = load i64, ptr {name}.at")
            self.sizes[size] = Value(self, name, int64, 1)
        return self.sizes[size]

    def steps(self, lanes: int, step: int, dtype: Dtype = int64) -> Value:
        """Return 0, `step`, twice that and so on."""
        if is_size(step):
            return self.steps(lanes, 1, dtype) * step
        numbers = [lane * step for lane in range(lanes)]
        return self.sequence(numbers, dtype) if lanes > 1 else self.constant(0, dtype)

    def sequence(self, numbers: Sequence[int], dtype: Dtype) -> Value:
        if dtype.kind == "i":  # Shuffles have thousands of these.
            type = type_name(dtype)
            elements = ", ".join([f"{type} {int(number)}" for number in numbers])
        else:
            elements = ", ".join(str(self.constant(number, dtype)) for number in numbers)
        return Value(self, f"<{elements}>", dtype, len(numbers))

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Value(self, f"splat ({value})", value.dtype, lanes)
        empty = f"{type_name(value.dtype, lanes)} poison"
        first = self.instruction(f"insertelement {empty}, {value}, i64 0", value.dtype, lanes)
        return self.shuffle(first, [0] * lanes)

    def shuffle(self, value: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Return the given lanes of a vector, or of two side by side."""
        if len(lanes) == 1:
            return self.instruction(f"extractelement {value}, i64 {lanes[0]}", value.dtype)
        other = second or f"{value.type} poison"
        text = f"shufflevector {value}, {other}, {self.sequence(lanes, int32)}"
        return self.instruction(text, value.dtype, len(lanes))

    def bits(self, flags: Value) -> Value:
        """Return an int64 that has a bit for each lane of booleans, from the lowest up."""
        if flags.lanes == 1:
            return self.convert(flags, int64)
        packed = self.instruction(f"bitcast {flags} to i{flags.lanes}", int64)
        if flags.lanes == 64:
            return packed
        return self.instruction(f"zext i{flags.lanes} {packed.name} to i64", int64)

    def alike(self, *numbers: Number, lanes: int = 1) -> list[Value]:
        """Give Python numbers the dtype of the values, and all the same count of lanes."""
        values = [each for each in numbers if isinstance(each, Value)]
        dtype, lanes = values[0].dtype, max(lanes, *(each.lanes for each in values))
        return [
            self.splat(x, lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes)
            for x in numbers
        ]

    def binary(self, symbol: str, a: Number, b: Number) -> Value:
        a, b = self.alike(a, b)
        name = opcode(symbol, a.dtype)
        return self.instruction(
            f"{name} {a}, {b.name}", boolean if "cmp" in name else a.dtype, a.lanes
        )

    def select(self, condition: Value, a: Number, b: Number) -> Value:
        a, b = self.alike(a, b, lanes=condition.lanes)
        text = f"select {self.splat(condition, a.lanes)}, {a}, {b}"
        return self.instruction(text, a.dtype, a.lanes)

    def clamp(self, x: Value, low: Number, high: Number) -> Value:
        """NaN stays NaN."""
        return self.select(x < low, low, self.select(x > high, high, x))

    def multiply_add(self, a: Number, b: Number, c: Number) -> Value:
        a, b, c = self.alike(a, b, c)
        fused = a.dtype.kind == "f" and self.target.has_fused_multiply_add
        return self.intrinsic("fma", a, b, c) if fused else a * b + c

    def multiply_add_pairs(self, a: Value, b: Value, c: Value) -> Value:
        """Add both products of two pairs of bfloat16, each of which has the bits of a float32."""
        lanes, width = c.lanes, max(4, c.lanes)
        a, b, c = (self.splat(x, width) if lanes == 1 else x for x in (a, b, c))
        if 1 < lanes < width:
            a, b, c = (self.shuffle(x, [n % lanes for n in range(width)]) for x in (a, b, c))
        pairs, name = f"<{2 * width} x bfloat>", f"llvm.x86.avx512bf16.dpbf16ps.{32 * width}"
        name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if self.target.is_arm else name
        left, right = (self.instruction(f"bitcast {x} to {pairs}", c.dtype).name for x in (a, b))
        self._declarations[f"declare {c.type} @{name}({c.type}, {pairs}, {pairs})"] = None
        text = f"call {c.type} @{name}({c}, {pairs} {left}, {pairs} {right})"
        total = self.instruction(text, c.dtype, width)
        return total if lanes == width else self.shuffle(total, range(lanes))

    def intrinsic(self, name: str, *numbers: Number) -> Value:
        values = self.alike(*numbers)
        return self._call(f"llvm.{name}.{values[0].suffix}", values[0], values)

    def library(self, name: str, *numbers: Number) -> Value:
        """Call a function of the C maths library on each lane."""
        values = self.alike(*numbers)
        name, like = name + "f" * (values[0].dtype.itemsize == 4), values[0]
        # As a built-in, `pow(x, 0.5)` would be rewritten only where the exponent is a constant.
        if like.lanes == 1:
            return self._call(name, like, values, "nobuiltin")
        result = Variable(like)
        with self.loop(0, like.lanes) as lane:
            place = self.alike(lane, self.begin)[0]
            scalars = [self.instruction(f"extractelement {x}, {place}", x.dtype) for x in values]
            scalar = self._call(name, scalars[0], scalars, "nobuiltin")
            text = f"insertelement {result.get()}, {scalar}, {place}"
            result.set(self.instruction(text, like.dtype, like.lanes))
        return result.get()

    def convert(self, x: Value, dtype: Dtype) -> Value:
        source, like = x.dtype, Value(self, "", dtype, x.lanes)
        if dtype == boolean:
            return x.differs(0)
        if source.kind == "f" and dtype.kind != "f":
            name = f"llvm.fpto{'si' if dtype.kind == 'i' else 'ui'}.sat.{like.suffix}.{x.suffix}"
            return self._call(name, like, [x])
        if like.type == x.type:
            return Value(self, x.name, dtype, x.lanes)
        return self.instruction(f"{cast(source, dtype)} {x} to {like.type}", dtype, x.lanes)

    def reinterpret(self, x: Value, dtype: Dtype) -> Value:
        return self.instruction(f"bitcast {x} to {type_name(dtype, x.lanes)}", dtype, x.lanes)

    def effect(self, name: str, arguments: Sequence[Value]) -> None:
        """Call an intrinsic that has no result."""
        self.statement(self._call_text(name, "void", arguments))

    def _call(self, name: str, like: Value, arguments: Sequence[Value], flags: str = "") -> Value:
        text = self._call_text(name, like.type, arguments, flags)
        return self.instruction(text, like.dtype, like.lanes)

    def _call_text(self, name: str, returns: str, values: Sequence[Value], flags: str = "") -> str:
        types = ", ".join(x.type for x in values)
        self._declarations[f"declare {returns} @{name}({types}) {flags}"] = None
        return f"call {returns} @{name}({', '.join(map(str, values))})"

    # Memory. An access of `count` lanes, out of a vector's `lanes`, touches nothing beyond them.

    def argument(self, number: int) -> Value:
        """Return the kernel's n-th pointer. Its place is the number of a base, and an offset."""
        start = self.instruction(f"load ptr, {self._base(number)}", POINTER)
        return self.at(start, self._place(2 * number + 1), uint8)

    def move_base(self, number: int, pointer: Value) -> None:
        """Change the base of the n-th pointer, for all later kernels."""
        self.statement(f"store {pointer}, {self._base(number)}")

    def _place(self, field: int) -> Value:
        return self.load(self.at(Value(self, "%places", POINTER, 1), field, int64), int64)

    def _base(self, number: int) -> Value:
        return self.at(Value(self, "%bases", POINTER, 1), self._place(2 * number), int64)

    def at(self, pointer: Value, index: Index, dtype: Dtype) -> Value:
        """Return the address of an element, or a vector of addresses for a vector of indices."""
        if not isinstance(index, Value):
            if index == 0:
                return pointer
            index = self.constant(index, int64)
        text = f"getelementptr i{8 * dtype.itemsize}, {pointer}, {index}"
        return self.instruction(text, POINTER, max(pointer.lanes, index.lanes))

    def load(self, pointer: Value, dtype: Dtype, lanes: int = 1, count: int = 1) -> Value:
        if dtype == boolean:
            return self.load(pointer, uint8, lanes, count).differs(0)
        if self._needs_mask(pointer, lanes, count):
            return self.load_where(pointer, dtype, self.mask(lanes, count))
        text = f"load {type_name(dtype, count)}, {pointer}, align {dtype.itemsize}"
        value = self.instruction(text, dtype, count)
        if count in (1, lanes):
            return self.splat(value, lanes)
        return self.shuffle(value, [min(lane, count - 1) for lane in range(lanes)])

    def load_where(self, pointer: Value, dtype: Dtype, mask: Value) -> Value:
        """The other lanes are zero."""
        zeros = self.constant(0, dtype, mask.lanes)
        arguments = [pointer, self.constant(dtype.itemsize, int32), mask, zeros]
        return self._call(self._masked("gather", "load", zeros, pointer), zeros, arguments)

    def prefetch(self, pointer: Value) -> None:
        """Ask for the cache line at an address. One that does not exist does no harm."""
        to_read, to_keep, as_data = (self.constant(x, int32) for x in (0, 3, 1))
        self.effect("llvm.prefetch.p0", [pointer, to_read, to_keep, as_data])

    def store(self, value: Value, pointer: Value, count: int = 1) -> None:
        value = self.convert(value, uint8) if value.dtype == boolean else value
        if self._needs_mask(pointer, value.lanes, count):
            self.store_where(value, pointer, self.mask(value.lanes, count))
        else:
            value = value if count == value.lanes else self.shuffle(value, range(count))
            self.statement(f"store {value}, {pointer}, align {value.dtype.itemsize}")

    def store_where(self, value: Value, pointer: Value, mask: Value) -> None:
        arguments = [value, pointer, self.constant(value.dtype.itemsize, int32), mask]
        self.effect(self._masked("scatter", "store", value, pointer), arguments)

    def _needs_mask(self, pointer: Value, lanes: int, count: int) -> bool:
        return pointer.lanes > 1 or is_size(count) or (count < lanes and self.target.has_masks)

    def mask(self, lanes: int, count: int) -> Value:
        if is_size(count):
            return self.steps(lanes, 1, int32) < count
        return self.sequence([lane < count for lane in range(lanes)], boolean)

    @staticmethod
    def _masked(scattered: str, contiguous: str, value: Value, pointer: Value) -> str:
        if pointer.lanes > 1:
            return f"llvm.masked.{scattered}.{value.suffix}.v{pointer.lanes}p0"
        return f"llvm.masked.{contiguous}.{value.suffix}.p0"

    # Control

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index) -> Iterator[Index]:
        """Run the block for each index from `start` up to `stop`, which must be greater."""
        if isinstance(start, int) and stop == start + 1:
            yield start
            return
        first = self.alike(start, self.begin)[0]
        label, entry, before = f"loop{len(self._lines)}", self._block, [*self.variables, first]
        self._continue_at(label, f"br label %{label}")
        # Each phi is written once the value that comes round again is known.
        line, phis = len(self._lines), [self.instruction("", x.dtype, x.lanes) for x in before]
        *self.variables, index = phis
        yield index
        after = [*self.variables[: len(phis) - 1], following := index + 1]
        for number, (phi, old, new) in enumerate(zip(phis, before, after, strict=True), line):
            self._lines[number] += (
                f"phi {phi.type} [{old.name}, %{entry}], [{new.name}, %{self._block}]"
            )
        self.variables = [
            old if new is phi else new
            for phi, old, new in zip(phis, before, after[:-1], strict=False)
        ]
        self._continue_at(
            f"{label}.end", f"br {following < stop}, label %{label}, label %{label}.end"
        )

    @contextlib.contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        """Run the block only if the condition holds."""
        if condition is True:
            yield
            return
        label, entry, before = f"when{len(self._lines)}", self._block, list(self.variables)
        self._continue_at(
            label, f"br {condition or 'i1 false'}, label %{label}, label %{label}.end"
        )
        yield
        last = self._block
        self._continue_at(f"{label}.end", f"br label %{label}.end")
        self._join(self.variables, last, before, entry)

    def either(
        self, condition: Value | bool, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        label, before = f"if{len(self._lines)}", list(self.variables)
        self._continue_at(label, f"br {condition}, label %{label}, label %{label}.else")
        then()
        first, taken, self.variables = self._block, self.variables[: len(before)], before
        self._continue_at(f"{label}.else", f"br label %{label}.end")
        otherwise()
        second = self._block
        self._continue_at(f"{label}.end", f"br label %{label}.end")
        self._join(taken, first, self.variables, second)

    def _join(self, taken: list[Value], first: str, others: list[Value], second: str) -> None:
        """Give each variable its value from whichever of two blocks came before."""
        self.variables = [
            a
            if a is b
            else self.instruction(
                f"phi {a.type} [{a.name}, %{first}], [{b.name}, %{second}]", a.dtype, a.lanes
            )
            for a, b in zip(taken, others, strict=False)
        ]

    def _continue_at(self, label: str, branch: str) -> None:
        """End the current block with a branch, and start another."""
        self.statement(f"{branch}\n{label}:")
        self._block = label
