"""Op attributes as JSON. One encoding serves every op, and a schema's annotations check it."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Op
from pullback._graph.ops.foreign import Foreign
from pullback._graph.sizes import Span, is_size, vary
from pullback._graph.types import DTYPES, TensorType

_DTYPES = {dtype.name: dtype for dtype in DTYPES}


class Invalid(Exception):
    """Something that the format does not allow."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Invalid(complaint)


def encode(value: Any, number: Callable[[Any], Any]) -> Any:
    """A tuple is a list, and any other value that JSON lacks is an object with one key, its kind.

    Graphs, Python ops and free sizes refer to tables, and `number` gives such a reference.
    """
    if is_size(value):
        return {"size": number(value)}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is tuple:
        return [encode(each, number) for each in value]
    if type(value) in _named_tuples().values():
        fields = {name: encode(each, number) for name, each in value._asdict().items()}
        return {type(value).__name__: fields}
    match value:
        case float():
            return {"float": repr(value)}
        case bytes():
            return {"bytes": value.hex()}
        case range():
            plain = _plain(value)
            return {"range": [plain.start, plain.stop, plain.step]}
        case Span():
            return {"span": encode((value.start, value.length, value.step), number)}
        case np.dtype():
            return {"dtype": value.name}
        case Graph():
            return {"graph": number(value)}
        case Foreign():
            return {"python": number(value)}
    raise Invalid(f"it holds {value!r}, which is not plain data")


def decode(
    data: Any, graphs: Sequence[Graph], foreigns: Sequence[Foreign], size: Callable[[Any], Any]
) -> Any:
    if isinstance(data, list):
        return tuple(decode(each, graphs, foreigns, size) for each in data)
    if not isinstance(data, dict):
        require(not isinstance(data, float), f"{data} is not an integer")
        require(not isinstance(data, int) or abs(data) < 2**63, "an integer has over 63 bits")
        return data
    match list(data.items()):
        case [("float", str(text))]:
            return float(text)
        case [("bytes", str(text))]:
            return bytes.fromhex(text)
        case [("range", [int(), int(), int()] as bounds)]:
            return _plain(range(*decode(bounds, graphs, foreigns, size)))
        case [("size", reference)]:
            return size(reference)
        case [("span", [_, _, _] as parts)]:
            start, length, step = numbers = decode(parts, graphs, foreigns, size)
            is_span = vary(*numbers) and all(conforms(x, int) for x in numbers)
            require(is_span and length >= 0 and step != 0, "a span is malformed")
            return Span(start, length, step)
        case [("dtype", str(name))] if name in _DTYPES:
            return _DTYPES[name]
        case [("graph", position)]:
            return item(graphs, position, "earlier graph")
        case [("python", position)]:
            return item(foreigns, position, "Python op")
        case [(name, dict(fields))] if name in _named_tuples():
            kind = _named_tuples()[name]
            return kind(
                **{key: decode(each, graphs, foreigns, size) for key, each in fields.items()}
            )
    raise Invalid(f"an attribute of the kind {list(data)} is malformed or unknown")


def item(table: Sequence[Any], position: Any, noun: str) -> Any:
    require(type(position) is int and 0 <= position < len(table), f"there is no {noun} {position}")
    return table[position]


def check(op: Op, attributes: dict[str, Any]) -> None:
    """A schema trusts the kinds of its attributes, and so does the code generator."""
    hints, others = _annotations(op)
    for name, value in attributes.items():
        require(name in hints or others is not None, f"it has no attribute {name!r}")
        require(conforms(value, hints.get(name, others)), f"its {name} cannot be {value!r:.100}")


def conforms(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(conforms(value, each) for each in arguments)
    if origin is typing.Literal:
        return any(type(value) is type(each) and value == each for each in arguments)
    if origin is tuple:
        if type(value) is not tuple:
            return False
        hints = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return len(hints) == len(value) and all(map(conforms, value, hints))
    if hint in (int, float):
        return value.__class__ in (int, hint)
    if hint is range:
        return type(value) in (range, Span)
    if hint in _named_tuples().values():
        return type(value) is hint and all(map(conforms, value, _fields(hint.__name__)))
    return hint is Any or isinstance(value, origin or hint)


def _plain(positions: range) -> range:
    """Drop the numbers that do not matter, such as the step of one position: they may be huge."""
    if not positions:
        return range(0)
    step = positions.step if positions[0] != positions[-1] else 1
    return range(positions[0], positions[-1] + (1 if step > 0 else -1), step)


@functools.cache
def _annotations(op: Op) -> tuple[dict[str, Any], Any]:
    """Return the annotation of each attribute, and that of any others if others are allowed."""
    parameters = inspect.signature(op.schema, eval_str=True).parameters.values()
    hints = {x.name: x.annotation for x in parameters if x.kind is x.KEYWORD_ONLY}
    return hints, next((x.annotation for x in parameters if x.kind is x.VAR_KEYWORD), None)


@functools.cache
def _fields(name: str) -> list[Any]:
    return list(typing.get_type_hints(_named_tuples()[name]).values())


@functools.cache
def _named_tuples() -> dict[str, Any]:
    """The named tuples that the op families use, by name."""
    families = [x for name, x in list(sys.modules.items()) if name.startswith(f"{ops.__name__}.")]
    values = [TensorType, *(value for family in families for value in vars(family).values())]
    return {x.__name__: x for x in values if isinstance(x, type) and hasattr(x, "_fields")}
