"""The proof that a call's Python need not run again. Whatever it does not understand, it refuses.

Code can get hold only of its arguments, its constants, the globals and cells that it names, and the
items and named attributes of those. The proof walks all of that, and guards each value. If it meets
nothing but plain data and functions that are pure or were walked too, the call is a function of
what is guarded. If the guards also hold after the call, it has changed nothing but tensors.
"""

import abc
import builtins
import collections
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pullback._backends import devices
from pullback._base import trees
from pullback._base.source import Source
from pullback._capture.code import Watch, declares, is_dunder, is_trusted, names_in
from pullback._graph.graph import Graph
from pullback._graph.node import Op
from pullback._graph.sizes import is_size, vary
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import WeakFloat, is_weak

_BUILTINS = """abs all any bool callable complex dict divmod enumerate filter float frozenset int
    isinstance issubclass iter len list map max min next pow range repr reversed round set slice
    sorted str sum super tuple type zip NotImplemented""".split()  # noqa: SIM905
_PURE = {
    id(value): value
    for value in (
        *[getattr(builtins, name) for name in _BUILTINS],
        *[
            x
            for x in vars(builtins).values()
            if isinstance(x, type) and issubclass(x, BaseException)
        ],
        *[x for module in (math, itertools) for name, x in vars(module).items() if name[0] != "_"],
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul),
        *(operator.neg, operator.pos, functools.reduce, functools.partial, tuple.__new__),
        *(collections.OrderedDict, collections.deque, types.SimpleNamespace),
    )
}
_IMMUTABLE = trees.PLAIN | {range, type(...)}
_OF_A_MEMBER = {"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"}
_SEQUENCES = (tuple, list, collections.deque)
# The classes written in C whose instances hold nothing but their items and their attributes.
_OPEN = {object, dict, collections.OrderedDict, types.SimpleNamespace, *_SEQUENCES}
# The second gives a tuple's field.
_CONSTANT = (np.ufunc, type(Source.code), inspect.Signature, Graph, Op, Source)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
}
_IMMUTABLE_TYPE = 1 << 8  # The flag of a class that is written in C.


class Unprovable(Exception):
    """The call reaches something that the proof does not understand."""


class Expression:
    """Python's text for a check or a part of a value. `{0}` is it, and the rest constants."""

    def __init__(self, text: str, *constants: Any) -> None:
        self.text, self.constants = text, constants


# An object of ours may say itself what our code depends on, in a new dict of existing values.
DECLARED = Expression("{0}._guarded()")


class Reading(NamedTuple):
    """What must be true of a value, and the values within it. A `fixed` one is that very object."""

    checks: list[Expression]
    parts: dict[Expression, Any]
    is_fixed: bool = False


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_immutable, value))
    if kind is slice:
        return is_immutable((value.start, value.stop, value.step))
    if isinstance(value, enum.Enum):
        return is_immutable(value._value_) and vars(value).keys() <= _OF_A_MEMBER
    return kind in _IMMUTABLE or issubclass(kind, np.dtype | np.number | np.bool_)


def _is_same(value: Any, expected: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0 and 0.0 from -0.0."""
    if type(value) is not type(expected) or not is_immutable(value):
        return False
    return repr(value) == repr(expected) and bool(value == expected or value != value)


def _holds_no_state(value: Any) -> bool:
    return not any(isinstance(x, Tensor | trees.Struct) for x in trees.flatten(value).values)


def _fixed(value: Any, *checks: Expression, parts: Any = None) -> Reading:
    return Reading([Expression("{0} is {1}", value), *checks], parts or {}, is_fixed=True)


def require_plain(x: Tensor) -> None:
    if is_weak(x):
        raise Unprovable("a Python float that has become a tensor")
    if not _is_ours(type(x)):
        raise Unprovable("a subclass of Tensor")


class Proof:
    """Reads values, given the code that a call is expected to run.

    If purity is `assumed`, what is not understood is guarded by its identity.
    """

    def __init__(self, watch: Watch, assumed: bool) -> None:
        self._walked: set[int] = set()  # The ids of code that it has read, and of code left out.
        self._idle: set[int] = set()
        self._ignored: set[str] = set()  # The attributes left out.
        self.partly_read: set[type] = set()  # The classes of the objects that had some.
        self._namespaces: dict[type, Any] = {}  # One view of each, so that equal checks merge.
        self._codes, self._assumed = (codes := watch.codes), assumed
        theirs = [code for number, code in codes.items() if number in watch.unexplained]
        self._named = {name for code in theirs for name in names_in(code).attributes}
        # Our own code may also ask any object for an attribute, as it does a metric for `sums`.
        self._asked = self._named | {x for code in codes.values() for x in _words_in(code)}

    def require_covered(self, watch: Watch) -> None:
        """Check that what a call really ran depends on nothing more than has been read."""
        for number in watch.unexplained - self._walked:
            raise Unprovable(f"code that no name leads to: {watch.codes.get(number)}")
        for number, code in watch.codes.items():
            is_new = number not in self._codes
            if is_new and (number in self._idle or not self._ignored.isdisjoint(_words_in(code))):
                raise Unprovable(f"code that the last call did not run: {code}")

    def read(self, value: Any) -> Reading:
        if issubclass(type(value), Tensor):
            return self._tensor(value)
        if is_size(value):  # `any_size` checks these, and the types of the tensors that have some.
            return Reading([], {}, True)
        try:
            return self._read(value)
        except Unprovable:
            if not self._assumed:
                raise
            return _fixed(value)

    def _tensor(self, x: Tensor) -> Reading:
        require_plain(x)
        text = f"type({{0}}) is {{1}} and {'' if x._frozen else 'not '}{{0}}._frozen"
        text += " and ({0}._node.type is {2} or {0}._node.type == {2})" * (not vary(*x.shape))
        text += " and not {3}({0})" * (type(x) is WeakFloat)
        checks = [Expression(text, type(x), x._node.type, is_weak)]
        if "device" in self._named and devices.in_use:
            checks.append(Expression("{0}.device == {1}", x.device))
        elif "device" in self._named:
            checks.append(Expression("not {1}.in_use", devices))
        return Reading(checks, {})

    def _read(self, value: Any) -> Reading:
        kind = type(value)
        if kind is int or kind is str:  # Such as a batch's size, which is often a new object.
            return Reading(
                [Expression("{0} is {1} or (type({0}) is {2} and {0} == {1})", value, kind)],
                {},
                True,
            )
        if is_immutable(value):
            return Reading([Expression("{0} is {1} or {2}({0}, {1})", value, _is_same)], {}, True)
        if id(value) in _PURE or kind in _CONSTANT:
            return _fixed(value)
        if issubclass(kind, type):
            return self._class(value)
        if kind is types.ModuleType:  # As in `xp.tanh(x)`, where `xp` is an argument.
            named = sorted(self._named & vars(value).keys())
            return _fixed(
                value, parts={Expression("vars({0})[{1}]", x): vars(value)[x] for x in named}
            )
        reading = Reading([Expression("type({0}) is {1}", kind)], {})
        if kind is types.FunctionType:
            return self._function(value, reading)
        if kind in _WRAPPERS:
            for name in _WRAPPERS[kind]:
                reading.parts[Expression(f"{{0}}.{name}")] = getattr(value, name)
            if kind is functools.partial:
                self._attributes(value, reading)
        elif kind is set and is_immutable(frozenset(value)):
            reading.checks.append(Expression("{0} == {1}", frozenset(value)))
        elif all(base in _OPEN or not base.__flags__ & _IMMUTABLE_TYPE for base in kind.__mro__):
            self._items(value, reading)
            self._attributes(value, reading)
            if kind not in _OPEN:
                reading.parts[Expression("{1}", kind)] = kind
        else:
            raise Unprovable(f"a {kind.__name__}")
        return reading

    def _items(self, value: Any, reading: Reading) -> None:
        base: Any = next((x for x in type(value).__mro__[:-1] if x in _OPEN), None)
        if base is None or base is types.SimpleNamespace:
            return
        if trees.is_large_and_plain(value):  # Following costs less than comparing it would.
            raise Unprovable("a large container")
        # A subclass might run code of its own.
        is_exact = type(value) is base or (base is tuple and _is_ours(type(value)))
        get = base.__getitem__
        if base in _SEQUENCES:
            keys: list[Any] = list(range(base.__len__(value)))
            reading.checks.append(
                Expression("{1}({0}) == {2}", len if is_exact else base.__len__, len(keys))
            )
            if base is collections.deque:
                reading.checks.append(Expression("{0}.maxlen == {1}", value.maxlen))
        elif is_immutable(tuple(keys := list(base.__iter__(value)))):
            text = "[*{0}] == {1}" if is_exact else "[*{2}({0})] == {1}"
            text = "not {0}" if is_exact and not keys else text
            reading.checks.append(Expression(text, keys, base.__iter__))
            if any(type(key) is not str for key in keys):
                text = "{3}(tuple({2}({0})), {1})"
                reading.checks.append(Expression(text, tuple(keys), base.__iter__, _is_same))
        else:
            raise Unprovable("a key that may change")
        for key in keys:
            text = "{0}[{1}]" if is_exact else "{2}({0}, {1})"
            reading.parts[Expression(text, key, get)] = get(value, key)

    def _attributes(self, value: Any, reading: Reading) -> None:
        kind: Any = type(value)
        names = self._asked
        is_tree = issubclass(kind, trees.Struct)
        if declares(kind, "_guarded"):
            reading.parts[DECLARED], names = value._guarded(), self._named
        elif is_tree:
            names = self._named | _words_of_our_bases(kind)
        if dataclasses.is_dataclass(kind):
            names = names | {field.name for field in dataclasses.fields(kind)}
        for base in kind.__mro__[:-1]:
            for name in () if is_tree and _is_ours(base) else _slots_of(base):
                if name in names:
                    part = Expression("getattr({0}, {1}, {2})", name, ...)
                    reading.parts[part] = getattr(value, name, ...)
                elif names is self._asked:
                    self._ignored.add(name)
        if not kind.__dictoffset__:
            return
        if names is self._asked:
            self._ignored |= value.__dict__.keys() - names
        reading.checks.append(Expression("[*({0}_own := {0}.__dict__)] == {1}", [*value.__dict__]))
        for name, child in value.__dict__.items():
            # Our code finds the items of a `Sequential` under their numbers.
            if name in names or (is_tree and (name.isdecimal() or not _holds_no_state(child))):
                reading.parts[Expression("{0}_own[{1}]", name)] = child
                continue
            self.partly_read.add(kind)
            if is_tree and trees.readers[type(child)]:  # A walk would find a new tensor there.
                reading.checks.append(Expression("{2}({0}_own[{1}])", name, _holds_no_state))
            elif is_tree:
                reading.checks.append(Expression("type({0}_own[{1}]) is {2}", name, type(child)))

    def _class(self, kind: type) -> Reading:
        is_enum = isinstance(kind, enum.EnumType) and is_immutable(tuple(kind))
        if is_enum or issubclass(kind, np.number | np.bool_ | np.dtype):
            named = {x: y for x, y in vars(kind).items() if x in self._named and not _is_code(y)}
            return _fixed(kind, parts={Expression("getattr({0}, {1})", x): named[x] for x in named})
        if kind.__flags__ & _IMMUTABLE_TYPE or type(kind) not in (type, abc.ABCMeta):
            raise Unprovable(f"the class {kind.__name__}")
        reading = _fixed(kind)
        for base in kind.__mro__:
            if base.__flags__ & _IMMUTABLE_TYPE:
                if base not in _OPEN and id(base) not in _PURE and base.__module__ != "typing":
                    raise Unprovable(f"the class {base.__name__}")
                continue
            namespace, is_ours = self._namespaces.setdefault(base, vars(base)), _is_ours(base)
            if is_ours:  # Someone may add an attribute, but none of these can go.
                reading.checks.append(Expression("len({1}) == {2}", namespace, len(namespace)))
            else:
                reading.checks.append(Expression("[*{1}] == {2}", namespace, [*namespace]))
            for name, child in namespace.items():
                if name in ("__dict__", "__weakref__", *_slots_of(base)):
                    continue
                is_implied = is_dunder(name) and _is_code(child)
                if is_ours and (name in self._named or name in ("__call__", "training")):
                    if _is_code(child):
                        reading.checks.append(Expression("{1}[{2}] is {3}", namespace, name, child))
                    else:
                        reading.parts[Expression("{1}[{2}]", namespace, name)] = child
                elif not is_ours and (is_implied or (name in self._asked and not is_dunder(name))):
                    reading.parts[Expression("{1}[{2}]", namespace, name)] = child
                elif not (is_ours or is_dunder(name)):
                    self._ignored.add(name)
        return reading

    def _function(self, function: types.FunctionType, reading: Reading) -> Reading:
        code = function.__code__
        if (
            is_trusted(code.co_filename)
            and _is_ours(function)
            and "<locals>" not in function.__qualname__
            and all(is_immutable(x) for name, x in vars(function).items() if name != "__wrapped__")
        ):
            return _fixed(function)
        text = "{0}.__code__ is {1} and {0}.__globals__ is {2}"
        reading.checks.append(Expression(text, code, function.__globals__))
        self._attributes(function, reading)
        if id(code) not in self._codes:
            self._idle.add(id(code))
            return reading
        reading.parts[Expression("{0}.__defaults__")] = function.__defaults__
        reading.parts[Expression("{0}.__kwdefaults__")] = function.__kwdefaults__
        for number, cell in enumerate(function.__closure__ or ()):
            if cell == types.CellType():
                raise Unprovable("a variable with no value")
            reading.parts[Expression("{0}.__closure__[{1}].cell_contents", number)] = (
                cell.cell_contents
            )
        for inner in () if is_trusted(code.co_filename) else self._that_ran(code):
            self._walked.add(id(inner))
            names = names_in(inner)
            if not ((names.is_plain and names.attributes <= self._named) or self._assumed):
                raise Unprovable(f"the code of {inner.co_name}")
            for chain in names.globals:
                self._global(function, chain, reading)
        return reading

    def _that_ran(self, code: types.CodeType) -> Iterator[types.CodeType]:
        yield code
        for constant in code.co_consts:
            if id(constant) in self._codes:
                yield from self._that_ran(constant)

    def _global(self, function: Any, chain: tuple[str, ...], reading: Reading) -> None:
        """Only the attribute that is read from a module counts, and not the whole module."""
        namespace, (name, *attributes) = function.__globals__, chain
        for fallback in (function.__builtins__, None):
            if name not in namespace:
                reading.checks.append(Expression("{1} not in {2}", name, namespace))
                if (namespace := fallback) is None:
                    return
        while attributes and type(module := namespace[name]) is types.ModuleType:
            if attributes[0] not in vars(module):
                break
            reading.checks.append(Expression("{1}[{2}] is {3}", namespace, name, module))
            namespace, (name, *attributes) = vars(module), attributes
        reading.parts[Expression("{1}[{2}]", namespace, name)] = namespace[name]


def _is_code(attribute: Any) -> bool:
    return callable(attribute) or hasattr(attribute, "__get__")


def _slots_of(kind: type) -> list[str]:
    members = vars(kind).items() if "__slots__" in vars(kind) else ()
    return [name for name, x in members if type(x) is types.MemberDescriptorType]


def _is_ours(value: Any) -> bool:
    module = sys.modules.get(value.__module__ or "")
    return is_trusted(getattr(module, "__file__", None) or "")


@functools.lru_cache(maxsize=8192)
def _words_in(code: types.CodeType) -> frozenset[str]:
    return frozenset([*code.co_names, *[x for x in code.co_consts if type(x) is str]])


@functools.lru_cache(maxsize=1024)
def _words_of_our_bases(kind: type) -> frozenset[str]:
    """Our code reads only those attributes of a module that one of its built-in classes names."""
    words: set[str] = set()
    for base in filter(_is_ours, kind.__mro__):
        words |= {*vars(base), *vars(base).get("__annotations__", ())}
        for member in vars(base).values():
            member = getattr(member, "fget", member)
            if hasattr(member := getattr(member, "__wrapped__", member), "__code__"):
                words |= _words_in(member.__code__)
    return frozenset(words)
