"""Following: a built-in function repeats what it did when its line last called it on such operands.

The first call records the ops. Later ones skip the checks, the promotion and the Python behind
them, and make one node that stands for the whole recording.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from pullback._backends import devices
from pullback._backends.buffer import Buffer, Value
from pullback._base.source import Source, library_files, scope
from pullback._graph import ops
from pullback._graph.graph import Graph, outline, uncomputed
from pullback._graph.node import NO_SINGLE_VALUE, Node
from pullback._graph.types import DTYPES, Dtype, bfloat16, float32, float64
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor import dtypes
from pullback._tensor.applying import result_forms
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import WeakFloat

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ENTRIES = 2**14
_PLAIN = frozenset({type(None), bool, int, str, type, *map(type, DTYPES)})
_NUMBERS, _INTEGERS, _TENSORS = (float, int), frozenset({int}), frozenset({Tensor})


class _Entry:
    """What one line's call did. It is the `form` of the nodes that repeat it."""

    def __init__(self, graph: Graph, constants: list[Value], is_tuple: bool, source: Source):
        self.source, self.constants, self.is_tuple = source, constants, is_tuple
        first = graph.nodes[0]
        if len(graph.nodes) == 1 and list(first.inputs) == graph.parameters:
            self.op, self.attributes, self.type = first.op, first.attributes, first.type
            self.results = []
        else:
            self.op, self.attributes, self.type = ops.call, (("graph", graph),), NO_SINGLE_VALUE
            self.results = result_forms(graph)


# None marks a call that makes no op of its own, and so is not worth following.
_entries: dict[Hashable, _Entry | None] = {}
_UNKNOWN: Any = object()


def followed(function: Function, number_is_operand: bool = False) -> Function:
    """Decorate a pure function of tensors and plain values that returns new tensors.

    It must not read a value, draw a random number or change a tensor. With `number_is_operand`,
    a Python number beside a float tensor counts as a scalar of that dtype, whatever its value.
    """
    new, reference, caller = object.__new__, weakref.ref, sys._getframe

    @functools.wraps(function)
    def follow(*args: Any, **kwargs: Any) -> Any:
        state, place = context.__dict__, scope.__dict__
        if state["eager"] or state["trace"] or state["numbers_are_constants"] or place["source"]:
            return function(*args, **kwargs)
        frame = caller(1)
        while library_files[(code := frame.f_code).co_filename] and (outer := frame.f_back):
            frame = outer
        device = place["device"]
        key = [frame.f_lasti, id(code), function, place["module_path"], device, devices.in_use]
        key += state["products_in"], dtypes.default
        if number_is_operand and len(args) == 2 and type(args[0]) is not type(args[1]):
            args = _with_scalar(*args)
        nodes: list[Node] = []
        value: Any
        for value in (*args, *kwargs, *kwargs.values()) if kwargs else args:
            if (kind := type(value)) is Tensor:
                nodes.append(node := value._node)
                key.append(node.type)
            elif (token := _token(kind, value, nodes)) is _UNKNOWN:
                return function(*args, **kwargs)
            else:
                key.append(token)
        entry = _entries.get(whole := tuple(key), _UNKNOWN)
        if entry is _UNKNOWN:
            source = Source(code, frame.f_lasti, place["module_path"])
            entry = _entry_for(whole, source, function, args, kwargs)
        if entry is None:
            return function(*args, **kwargs)

        source = entry.source
        for value in entry.constants:
            nodes.append(pending.data(value, source, device))
        node = Node(entry.op, tuple(nodes), entry.attributes, entry.type, source, device, entry)
        results = [node]
        if entry.results:
            inputs = (node,)
            results = [
                Node(ops.result, inputs, x, y, source, device, z) for x, y, z in entry.results
            ]
        for tape in state["tapes"]:
            tape.record(node, results)
        tensors, waiting = [], state["pending"]
        for node in results:
            tensors.append(tensor := new(Tensor))
            tensor._node, tensor._frozen = node, False
            waiting.append(reference(tensor))
        if len(waiting) + state["waiting"] > pending.MOST_PENDING:
            pending.barrier()
        return tuple(tensors) if entry.is_tuple else tensor

    return follow  # type: ignore[return-value]


def _token(kind: type, value: Any, nodes: list[Node]) -> Any:
    """Return what stands for an argument in a key, and add its tensors' nodes."""
    if kind in _PLAIN:
        return kind, value
    if kind is float:
        return value.hex()
    if kind is tuple or kind is list:
        if _INTEGERS.issuperset(map(type, value)):
            return kind, *value
        if _TENSORS.issuperset(map(type, value)):
            nodes += (found := [tensor._node for tensor in value])
            return kind, *[node.type for node in found]
    elif isinstance(value, Tensor) and kind is not WeakFloat:
        nodes.append(value._node)
        return value._node.type, kind
    return _UNKNOWN


def _with_scalar(x1: Any, x2: Any) -> tuple[Any, Any]:
    if type(x2) in _NUMBERS and type(x1) is Tensor:
        return x1, _scalar(x2, x1._node)
    if type(x1) in _NUMBERS and type(x2) is Tensor:
        return _scalar(x1, x2._node), x2
    return x1, x2


def _scalar(number: float, beside: Node) -> Any:
    if (value := _buffer_of(number or repr(number), beside.type.dtype)) is None:
        return number
    # Each use has a node of its own, or two numbers that happen to be equal would be one input.
    tensor = object.__new__(Tensor)
    tensor._node, tensor._frozen = pending.data(value, beside.source, scope.device), False
    return tensor


@functools.lru_cache(maxsize=1024)
def _buffer_of(number: float | str, dtype: Dtype) -> Buffer | None:
    """Zeros come as text, since -0.0 equals 0.0. What float16 does depends on the number."""
    if dtype not in (float32, float64, bfloat16) or (
        isinstance(number, int) and abs(number) > 2**53
    ):
        return None
    with np.errstate(all="ignore"):
        return Buffer.copy_of(np.asarray(float(number), dtype))


def _entry_for(
    key: tuple[Any, ...], source: Source, function: Callable[..., Any], args: Any, kwargs: Any
) -> _Entry | None:
    if len(_entries) > _MOST_ENTRIES:
        _entries.clear()
    # An offset changes as Python specialises its bytecode, and a line does not.
    by_line = (~source.line, *key[1:])
    if (entry := _entries.get(by_line, _UNKNOWN)) is _UNKNOWN:
        entry = _entries[by_line] = _recorded(source, function, args, kwargs)
    _entries[key] = entry
    return entry


def _recorded(
    source: Source, function: Callable[..., Any], args: Any, kwargs: Any
) -> _Entry | None:
    parameters = []

    def symbolic(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(symbolic, value))
        if not isinstance(value, Tensor):
            return value
        parameters.append(node := ops.parameter(type=value._node.type))
        symbol = object.__new__(type(value))
        symbol._node, symbol._frozen = node, False
        return symbol

    with scope.changed(source=source), context.changed(tapes=(), pending=[], waiting=0):
        args = symbolic(args)
        result = function(*args, **{name: symbolic(x) for name, x in kwargs.items()})
    tensors = result if (is_tuple := type(result) is tuple) else (result,)
    if not _TENSORS.issuperset(map(type, tensors)):
        return None
    outputs = [tensor._node for tensor in tensors]
    if not outputs or any(node.op is ops.parameter for node in outputs):
        return None
    work = outline(uncomputed(outputs, set(parameters)), outputs, parameters)
    constants = [node.value for node in work.inputs[len(parameters) :]]
    return _Entry(Graph(work), constants, is_tuple, source)
