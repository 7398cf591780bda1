"""Recording one call of a function as a program and its weights."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError, TracingError, warn
from pullback._base.source import here
from pullback._capture.tracer import Tracer
from pullback._graph import ops
from pullback._graph.graph import Graph, outline, uncomputed
from pullback._graph.node import Node
from pullback._graph.ops import foreign
from pullback._runtime import pending
from pullback._runtime.context import context, node_of, rebind
from pullback._tensor.applying import apply, wrap
from pullback._tensor.creation import as_tensor, asarray
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.graph._forms import NUMERIC, Form, form_of, joined
from pullback.graph._program import RANDOM, Program, edited, random_state, source_at
from pullback.graph._surroundings import Surroundings
from pullback.nn._buffer import Buffer
from pullback.nn._module import Module
from pullback.nn._running import observed_by

Weights = dict[str, Tensor]


def record(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Program, Weights]:
    if not callable(function):
        raise ArgumentTypeError(f"trace takes a function or a model, not {function!r}.")
    if context.trace is not None:
        context.trace.refuse("traces a graph")
    with context.changed(trace=None, tapes=()):
        call = _Call(function, args, kwargs)
        if call.before.first_change(call.after):  # A lazy layer or an optimizer made its state.
            call = _Call(function, args, kwargs)
        finished = call.finished()
        if changed := call.before.first_change(call.after):
            warn(
                f"The traced function changes `{changed}`, which is Python state. "
                "The graph holds this one call, and will not change it again."
            )
        return finished


class _Call:
    """One traced call on the example's real values. It leaves every tensor as it was."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        args, kwargs = _own_tensors(args), _own_tensors(kwargs)
        arguments = dict(zip(_positional_names(function, len(args)), args, strict=True)) | kwargs
        self._inputs: Weights = {}
        self._arguments = form_of(arguments, "", self._inputs)
        self._origin, self._marks = here(), set[str]()
        self._outputs: dict[str, Node] = {}
        self.before = self.after = Surroundings(function, arguments)
        self._tracer = tracer = Tracer("The traced function", is_concrete=True)
        with context.changed(eager=False, in_step=True, pending=[], journal=[]):
            try:
                with context.changed(trace=tracer), observed_by(self._mark):
                    for tensor in self._inputs.values():
                        tracer.see(tensor)
                    self._result = self._read(function(*args, **kwargs))
            finally:
                self.after = Surroundings(function, arguments)
                replaced = self.before.put_back(self.after)
                self._changes = tracer.writes()
                self._changes |= {old: tracer.see(new) for old, new in replaced}
                for entry in reversed(context.journal):
                    if (handle := entry.handle()) is not None:
                        handle._node = entry.before
                tracer.undo()
        for host, _ in tracer.hosts:
            owner = getattr(host, "__self__", None)
            if hasattr(owner, "_is_scheduled") and owner._is_scheduled():  # type: ignore[union-attr]
                raise TracingError(
                    "The optimizer has a schedule, which is Python that a graph cannot hold.",
                    hint="Compute the rate from a tensor that counts steps, and assign it to `lr`.",
                )
        self.before.require_simple(replaced)
        for old, _ in replaced:
            tracer.see(old)

    def finished(self) -> tuple[Program, Weights]:
        names = {id(tensor): name for name, tensor in (random_state() | self._inputs).items()}
        reads: dict[str, Node] = {}
        weights: Weights = {}
        constants: dict[Node, Tensor] = {}
        changes: dict[str, Node] = {}
        taken = {*RANDOM, *self._inputs}
        pending.evaluate([original for _, original, _ in list(self._tracer.outer.values())])
        for tensor, _, placeholder in self.before.in_order(list(self._tracer.outer.values())):
            if id(tensor) not in names:
                name = self.before.names.get(id(tensor))
                if name is None and tensor not in self._changes:
                    constants[placeholder] = tensor
                    continue
                names[id(tensor)] = name = _unique(name or "state", taken)
                taken.add(name)
                weights[name] = copy.copy(tensor)
            reads[name := names[id(tensor)]] = placeholder
            if (new := self._changes.get(tensor)) is not None:
                if new.type != placeholder.type:
                    raise TracingError(
                        f"The traced function changes {name} from {placeholder.type} to "
                        f"{new.type}, but a graph's state keeps its shape and dtype."
                    )
                changes[name] = new

        roots = [*self._outputs.values(), *changes.values()]
        nodes = uncomputed(roots, {*reads.values(), *constants})
        work = outline(nodes, roots, list(reads.values()))
        operands = list(reads.values())
        for node in work.inputs[len(reads) :]:
            value = constants[node] if node in constants else wrap(node)
            operands.append(_constant(value, reads, weights))
        body = edited(Graph(work), self._without_own_line, {})
        found = body.evaluate(operands, lambda node, inputs: node.with_inputs(tuple(inputs)))
        outputs = dict(zip(self._outputs, found, strict=False))
        changes = dict(zip(changes, found[len(outputs) :], strict=True))
        program = Program.between(reads, outputs, changes, self._arguments, self._result)
        return program, {name: weights[name] for name in program.weights}

    def _read(self, result: Any) -> Form:
        found: dict[str, Any] = {}
        is_unnamed = isinstance(result, (*NUMERIC, list, tuple)) and not hasattr(result, "_fields")
        form = form_of(result, "output" if is_unnamed else "", found, is_result=True)
        self._outputs = {name: node_of(as_tensor(value)) for name, value in found.items()}
        return form

    def _mark(self, module: Module, result: Any) -> None:
        """Give a module's result the module's name."""
        if name := self.before.names.get(id(module)):
            self._marks.add(name := _unique(name, self._marks))
            for path, tensor in leaves(result).items():
                # An input or a weight that is only passed on has a name already.
                if node_of(tensor) is tensor._node and tensor._node.op is not ops.parameter:
                    full = joined(name, path) if path else name
                    rebind(tensor, apply(foreign.named, tensor, name=full)._node)

    def _without_own_line(self, node: Node) -> None:
        """The line that calls `trace` is no part of the program, so it must not change a file."""
        code, offset, module_path = node.source
        if code is self._origin.code and offset == self._origin.offset:
            node.source = source_at(code.co_filename, 0, module_path)


def _constant(tensor: Tensor, reads: dict[str, Node], weights: Weights) -> Node:
    """Write a number into the graph. An array is named by its content, so names never clash."""
    array = np.asarray(tensor)
    if not array.shape:
        node = ops.filled(array, array.dtype)
        node.source = source_at("", 0, "")
        return node
    digest = hashlib.sha256(str(tensor._node.type).encode() + array.tobytes()).hexdigest()
    weights[name := f"constant.{digest[:16]}"] = Buffer(tensor)
    return reads.setdefault(name, ops.parameter(type=tensor._node.type))


def _own_tensors(value: Any) -> Any:
    """Give each place of an example a tensor of its own. A module is passed as it is."""
    if isinstance(value, NUMERIC):
        tensor = copy.copy(value) if isinstance(value, Tensor) else asarray(value)
        pending.read(tensor)
        return tensor
    if isinstance(value, trees.Struct) or not trees.readers[type(value)]:
        return value
    if isinstance(value, tuple):
        return trees.like_tuple(value, map(_own_tensors, value))
    duplicate = trees.shallow_copy(value)
    for key, child in trees.children(value).items():
        trees.set_child(duplicate, key, _own_tensors(child))
    return duplicate


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A built-in function may have no signature.
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if not names and count == 1:
        return ["input"]
    return [*names, *(f"input_{position}" for position in range(len(names), count))][:count]


def _unique(name: str, taken: Container[str]) -> str:
    count, candidate = 1, name
    while candidate in taken:
        count += 1
        candidate = f"{name}#{count}"
    return candidate
