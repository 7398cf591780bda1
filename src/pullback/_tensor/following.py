"""Following: a built-in function repeats what it did when its line last called it on such operands.

The first call records the ops. Later ones skip the checks, the promotion and the Python behind
them, and make one node that stands for the whole recording.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

from pullback._backends import devices
from pullback._backends.buffer import Buffer, Value
from pullback._base import trees
from pullback._base.habits import refuse_keywords
from pullback._base.source import Source, library_files, scope
from pullback._graph import ops
from pullback._graph.graph import Graph, subgraph, uncomputed
from pullback._graph.node import NO_SINGLE_VALUE, Node, new_node, next_serial
from pullback._graph.types import DTYPES, Dtype, bfloat16, float32, float64
from pullback._runtime import pending
from pullback._runtime.context import Rebinding, context, rebind_all
from pullback._tensor import dtypes, generator
from pullback._tensor.applying import result_forms, wrap
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import WeakFloat

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ENTRIES, _MOST_ITEMS = 2**14, 64
_PLAIN = frozenset({type(None), type(...), bool, int, str, type, *map(type, DTYPES)})
_NUMBERS = (float, int)


class _Entry:
    """What one line's call did. It is the `form` of the nodes that repeat it.

    The graph takes the arguments' tensors, those of the generator if it `draws`, and `constants`.
    It gives the new values of the tensors at the positions `writes`, and then the result's.
    """

    __slots__ = (
        "attributes",
        "constants",
        "draws",
        "is_tuple",
        "op",
        "results",
        "source",
        "type",
        "writes",
    )
    constants: list[Value]
    draws: tuple[str, ...]
    writes: list[int]

    def __init__(self, graph: Graph, source: Source, is_tuple: bool) -> None:
        first, self.source, self.is_tuple = graph.nodes[0], source, is_tuple
        is_one_op = graph.nodes == graph.outputs == [first] and not is_tuple
        if is_one_op and list(first.inputs) == graph.parameters:
            self.op, self.attributes, self.type = first.op, first.attributes, first.type
            self.results = []
        else:
            self.op, self.attributes, self.type = ops.call, (("graph", graph),), NO_SINGLE_VALUE
            self.results = result_forms(graph)


# None marks a call that cannot be followed, such as one that returns its argument.
_entries: dict[Hashable, _Entry | None] = {}
_UNKNOWN: Any = object()


def followed(function: Function, number_is_operand: bool = False) -> Function:
    """Decorate a function of tensors, plain values and built-in layers that returns new tensors.

    It may change tensors in place and draw random numbers, but must not call a layer or
    depend on anything else. With `number_is_operand`, a Python number beside a float tensor
    counts as a scalar of that dtype, whatever its value.
    """
    new, reference, caller = object.__new__, weakref.ref, sys._getframe

    @functools.wraps(function)
    def follow(*args: Any, **kwargs: Any) -> Any:
        state, place = context.__dict__, scope.__dict__
        if kwargs:
            refuse_keywords(function, kwargs)
        if state["eager"] or state["trace"] or state["numbers_are_constants"] or place["source"]:
            return function(*args, **kwargs)
        frame = caller(1)
        while library_files[(code := frame.f_code).co_filename] and (outer := frame.f_back):
            frame = outer
        device, path, narrow = place["device"], place["module_path"], state["products_in"]
        key = [
            frame.f_lasti,
            id(code),
            function,
            path,
            device,
            devices.in_use,
            narrow,
            dtypes.default,
        ]
        if number_is_operand and len(args) == 2 and type(args[0]) is not type(args[1]):
            args = _with_scalar(*args)
        given: list[Tensor] = []
        for value in args:  # Most calls have nothing but tensors.
            if type(value) is not Tensor:
                if not _describe(args[len(given) :], key, given):
                    return function(*args, **kwargs)
                break
            given.append(value)
            key.append(value._node.type)
        if kwargs and not _describe((*kwargs, *kwargs.values(), len(kwargs)), key, given):
            return function(*args, **kwargs)
        entry = _entries.get(whole := tuple(key), _UNKNOWN)
        if entry is _UNKNOWN:
            source = Source(code, frame.f_lasti, path)
            entry = _entry_for(whole, source, function, args, kwargs)
        if entry is None:
            return function(*args, **kwargs)
        if entry.draws:
            if tuple(fields := vars(generator.current.generator)) != entry.draws:
                return function(*args, **kwargs)
            given += fields.values()

        source, nodes = entry.source, []
        for tensor in given:
            nodes.append(tensor._node)
        for value in entry.constants:
            nodes.append(pending.data(value, source, device))
        node = new_node(entry.op, tuple(nodes), entry.attributes, entry.type, source, device, entry)
        if entry.results:
            result = _results_of(node, entry, given)
        else:
            for tape in state["tapes"]:
                tape.record(node, [node])
            result = new(Tensor)
            result._node, result._frozen = node, False
            state["pending"].append(reference(result))
        if len(state["pending"]) + state["waiting"] > pending.MOST_PENDING:
            pending.barrier()
        return result

    vars(follow)["number_is_operand"] = number_is_operand
    return follow  # type: ignore[return-value]


def followed_like(function: Callable[..., Any], wrapper: Function) -> Function:
    """Follow a wrapper of a followed function, so that a call which repeats skips both."""
    number_is_operand = vars(function).get("number_is_operand")
    return wrapper if number_is_operand is None else followed(wrapper, number_is_operand)


def _results_of(call: Node, entry: _Entry, given: list[Tensor]) -> Any:
    """Make the changes of an entry that has several ops, and return its result."""
    results, source, device = [], call.source, call.device
    for attributes, type, form in entry.results:
        results.append(new_node(ops.result, (call,), attributes, type, source, device, form))
    for tape in context.tapes:
        tape.record(call, results)
    if entry.writes:
        rebind_all([given[n] for n in entry.writes], results)
    return tuple(map(wrap, results[len(entry.writes) :])) if entry.is_tuple else wrap(results[-1])


def _describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor], depth: int = 0) -> bool:
    """Add values to a key, and their tensors to a list. Return whether all could be."""
    for value in values:
        if (kind := type(value)) is Tensor:
            tensors.append(value)
            key.append(value._node.type)
        elif kind in _PLAIN:
            key += kind, value
        elif kind is float:
            key += kind, value.hex()
        elif kind is slice and _PLAIN.issuperset(
            map(type, parts := (value.start, value.stop, value.step))
        ):
            key += kind, parts
        elif isinstance(value, Tensor) and kind is not WeakFloat:
            tensors.append(value)
            key += kind, value._node.type
        elif (kind is tuple or kind is list) and depth < 3:
            key += kind, len(value)
            if len(value) > _MOST_ITEMS or not _describe(value, key, tensors, depth + 1):
                return False
        elif (
            not depth
            and isinstance(value, trees.Struct)
            and kind.__module__.startswith("pullback.")
        ):
            key += kind, getattr(value, "training", None), tuple(attributes := value.__dict__)
            if not _describe(attributes.values(), key, tensors, 1):
                return False
        else:
            return False
    return True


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
    # An offset changes as Python specialises its bytecode, and the place in the text does not.
    span = next(itertools.islice(source.code.co_positions(), max(source.offset, 0) // 2, None))
    by_text = (source.offset if None in span else span, None, *key[1:])
    if (entry := _entries.get(by_text, _UNKNOWN)) is _UNKNOWN:
        entry = _entries[by_text] = _recorded(source, function, args, kwargs)
    _entries[key] = entry
    return entry


def _recorded(
    source: Source, function: Callable[..., Any], args: Any, kwargs: Any
) -> _Entry | None:
    """Call the function on twins of its arguments, whose tensors have no values."""
    # A tensor that is met twice gives two symbols, as it gave two operands.
    flat = trees.flatten((args, kwargs, generator.current.generator), whole=True, ties_in=())
    symbols = {n: _symbol(x) for n, x in enumerate(flat.values) if isinstance(x, Tensor)}
    parameters = [symbol._node for symbol in symbols.values()]
    args, kwargs, own = twins = flat.unflatten(symbols)
    before, start, journal = trees.flatten(twins, whole=True), next_serial(), list[Rebinding]()
    apart = {"tapes": (), "pending": [], "waiting": 0, "transaction": None, "in_step": True}
    try:
        with (
            scope.changed(source=source),
            context.changed(journal=journal, **apart),
            generator.current.changed(generator=own),
        ):
            result = function(*args, **kwargs)
    except Exception:  # It needs a value, or else the plain call will raise the error too.
        result = None
    if _undo_outer_writes(journal, set(symbols.values()), start):
        return None
    tensors = result if (is_tuple := type(result) is tuple) else (result,)
    if not tensors or before.changed() or any(type(x) is not Tensor for x in tensors):
        return None
    now = [symbol._node for symbol in symbols.values()]
    writes = {n: node for n, node in enumerate(now) if node is not parameters[n]}
    outputs = [*writes.values(), *[tensor._node for tensor in tensors]]
    if any(node.op is ops.parameter for node in outputs) or not set(symbols.values()).isdisjoint(
        tensors
    ):
        return None
    count = len(parameters) - len(vars(own))
    draws = tuple(vars(own)) if max(writes, default=-1) >= count else ()
    parameters = parameters if draws else parameters[:count]
    work = subgraph(uncomputed(outputs, set(parameters)), outputs, parameters)
    if any(node.serial < start for node in (*work.nodes, *work.inputs[len(parameters) :])):
        return None  # It reads a tensor that it was not given, which may change.
    entry = _Entry(Graph(work), source, is_tuple)
    entry.constants = [node.value for node in work.inputs[len(parameters) :]]
    entry.draws, entry.writes = draws, list(writes)
    return entry


def _undo_outer_writes(journal: list[Rebinding], given: set[Tensor], start: int) -> bool:
    """Restore the older tensors that were changed though not given, and say if there were any."""
    firsts = {
        x: before for reference, before, _, _ in reversed(journal) if (x := reference()) is not None
    }
    outer = {x: node for x, node in firsts.items() if node.serial < start and x not in given}
    for tensor, node in outer.items():
        tensor._node = node
    return bool(outer)


def _symbol(like: Tensor) -> Tensor:
    symbol = object.__new__(type(like))
    symbol._node, symbol._frozen = ops.parameter(type=like._node.type), False
    return symbol
