"""Recording one call of a function as a program and its weights."""

import copy
import hashlib
import inspect
import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, TracingError, warn
from pullback._base.source import here
from pullback._capture.reach import Reach
from pullback._capture.tracer import Tracer
from pullback._graph import ops
from pullback._graph.graph import Graph, subgraph, uncomputed
from pullback._graph.node import Node
from pullback._graph.ops import foreign
from pullback._graph.sizes import vary
from pullback._graph.types import Dtype, float64
from pullback._runtime import pending
from pullback._runtime.context import context, node_of, rebind
from pullback._runtime.transaction import undo_since
from pullback._tensor import weak
from pullback._tensor.applying import apply, wrap
from pullback._tensor.creation import asarray
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.graph._forms import NUMERIC, Form, form_of
from pullback.graph._free import Axes, axes_of, keeping_lengths_free, varying
from pullback.graph._program import AMBIENT, Program, ambient_state, edited, every_node, source_at
from pullback.graph._sizes import FreeSizes
from pullback.nn._buffer import Buffer
from pullback.nn._module import Module
from pullback.nn._running import observed_by

Weights = dict[str, Tensor]


def record(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    choose_axes: Callable[[Program, Axes], Axes] = lambda program, marked: marked,
) -> tuple[Program, Weights]:
    """Trace on the example as it is, and then again if any axes are free."""
    if not callable(function):
        raise ArgumentTypeError(f"trace takes a function or a model, not {function!r}.")
    if context.trace is not None:
        context.trace.refuse("traces a graph")
    with context.changed(trace=None, tapes=()):
        call = _TracedCall(function, args, kwargs, is_wide=False)
        if call.changed is not None:  # A lazy layer or an optimizer made its state.
            call = _TracedCall(function, args, kwargs, is_wide=False)
        program, weights = call.finished()
        is_wide = bool(call.floats) and _has_float64(program)
        if axes := choose_axes(program, call.marked):
            program, weights = _TracedCall(function, args, kwargs, is_wide, axes).finished()
        elif is_wide:
            program, weights = _TracedCall(function, args, kwargs, is_wide).finished()
        if call.changed is not None:
            warn(
                f"The traced function changes `{call.changed or 'itself'}`, which is Python state. "
                "The graph holds this one call, and will not change it again."
            )
        return program, weights


class _TracedCall:
    """One traced call on the example's real values. It leaves every tensor as it was."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        is_wide: bool,
        axes: Axes | None = None,
    ) -> None:
        self._is_wide, self.floats = is_wide, list[tuple[Tensor, Dtype]]()
        names = _positional_names(function, len(args))
        *args, kwargs = self._own_tensors((*args, kwargs))
        arguments = dict(zip(names, args, strict=True)) | kwargs
        self._inputs: Weights = {}
        self._arguments = form_of(arguments, "", self._inputs)
        self._origin, self._marks = here(), set[str]()
        self._outputs: dict[str, Node] = {}
        self.marked, self._sizes = axes_of(self._inputs), FreeSizes() if axes else None
        if axes and self._sizes:
            with varying(self._inputs, axes, self._sizes):
                try:
                    with keeping_lengths_free():
                        self._run(function, names, arguments)
                finally:
                    self._reach.undo()  # What it has stored has no value, nor even a shape.
        else:
            self._run(function, names, arguments)

    def _run(
        self, function: Callable[..., Any], names: list[str], arguments: dict[str, Any]
    ) -> None:
        self._tracer = tracer = Tracer("The traced function", is_concrete=True)
        with context.changed(eager=False, in_step=True, pending=[], journal=[], trace=tracer):
            for tensor in self._inputs.values():
                tracer.see(tensor)
            trees.replace_in(arguments, {id(x): weak.weak(x, dtype) for x, dtype in self.floats})
            self._reach = reach = Reach({**arguments, "": function})
            try:
                with observed_by(self._mark):
                    given = [arguments[name] for name in names]
                    by_name = {key: x for key, x in arguments.items() if key not in names}
                    self._result = self._read(function(*given, **by_name))
            finally:
                replaced, created, others = reach.effects()
                pairs = [(x, y) for each in replaced for x, y in each.pairs if x is not y]
                self._changes = tracer.writes() | {old: tracer.see(new) for old, new in pairs}
                for each in replaced:
                    reach.assign(each.change, each.change.old)
                undo_since(0)
                tracer.undo()
        self.changed = next((reach.name(x.owner, x.key) for x in created + others), None)
        for host, _ in tracer.hosts:
            owner = getattr(host, "__self__", None)
            if hasattr(owner, "_is_scheduled") and owner._is_scheduled():  # type: ignore[union-attr]
                raise TracingError(
                    "The optimizer has a schedule, which is Python that a graph cannot hold.",
                    hint="Compute the rate from a tensor that counts steps, and assign it to `lr`.",
                )
        for old, new in pairs:
            self._require_one_successor(old, new, pairs)
            tracer.see(old)

    def finished(self) -> tuple[Program, Weights]:
        names = {id(tensor): name for name, tensor in (ambient_state() | self._inputs).items()}
        reads: dict[str, Node] = {}
        weights: Weights = {}
        constants: dict[Node, Tensor] = {}
        changes: dict[str, Node] = {}
        taken = {*AMBIENT, *self._inputs}
        outer, positions = self._tracer.outer.values(), self._reach.flat.positions
        pending.evaluate([each.before for each in outer if not vary(*each.before.shape)])
        needed = set(uncomputed([*self._outputs.values(), *self._changes.values()]))
        for tensor, _, placeholder in sorted(
            outer, key=lambda x: positions.get(id(x.tensor), math.inf)
        ):
            if id(tensor) not in names:
                # Such as a module's last output, which no weight of a fixed shape could hold.
                if placeholder not in needed and vary(
                    *self._changes.get(tensor, placeholder).shape
                ):
                    continue
                name = self._name(tensor)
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
        work = subgraph(nodes, roots, list(reads.values()))
        operands = list(reads.values())
        for node in work.inputs[len(reads) :]:
            value = constants[node] if node in constants else wrap(node)
            operands.append(_constant(value, reads, weights))
        body = edited(Graph(work), self._without_own_line, {})
        found = body.evaluate(operands, lambda node, inputs: node.with_inputs(tuple(inputs)))
        outputs = dict(zip(self._outputs, found, strict=False))
        changes = dict(zip(changes, found[len(outputs) :], strict=True))
        program = Program.between(
            reads, outputs, changes, self._arguments, self._result, self._sizes
        )
        if self._sizes:
            self._sizes.require_free()
        return program, {name: weights[name] for name in program.weights}

    def _read(self, result: Any) -> Form:
        found: dict[str, Any] = {}
        is_unnamed = isinstance(result, (*NUMERIC, list, tuple)) and not hasattr(result, "_fields")
        form = form_of(result, "output" if is_unnamed else "", found, is_result=True)
        self._outputs = {name: node_of(self._output(value)) for name, value in found.items()}
        return form

    def _output(self, value: Any) -> Tensor:
        return asarray(value, dtype=float64 if self._is_wide and weak.is_weak(value) else None)

    def _own_tensors(self, example: Any) -> Any:
        """Give each place of an example a tensor of its own. A module is passed as it is.

        A float becomes a float64 input only in a graph that `is_wide`.
        """
        flat, new = trees.flatten(example, trees.shallow_readers, whole=True, ties_in=()), {}
        for n, value in enumerate(flat.values):
            if weak.is_weak(value):
                exact, dtype = weak.split(value)
                new[n] = +exact if self._is_wide else asarray(exact.item(), dtype=dtype)
                self.floats.append((new[n], dtype))
            elif isinstance(value, NUMERIC):
                new[n] = copy.copy(value) if isinstance(value, Tensor) else asarray(value)
        pending.evaluate([x._node for x in new.values()])
        return flat.unflatten(new)

    def _name(self, value: Any) -> str | None:
        position = self._reach.flat.positions.get(id(value))
        return None if position is None else self._reach.name(position)

    def _require_one_successor(
        self, old: Tensor, new: Tensor, pairs: list[tuple[Tensor, Tensor]]
    ) -> None:
        """A graph keeps one value for each tensor, so two places that share one must not part."""
        successors = [y for x, y in pairs if x is old]
        places = sum(value is old for value in self._reach.flat.values)
        if len(successors) < places or any(each is not new for each in successors):
            raise ArgumentError(
                f"The traced function replaces {self._name(old)} in only some of the places that "
                "hold that tensor.",
                hint="Give each place a tensor of its own, or change it in place.",
            )

    def _mark(self, module: Module, result: Any) -> None:
        """Give a module's result the module's name."""
        if name := self._name(module):
            self._marks.add(name := _unique(name, self._marks))
            for path, tensor in leaves(result).items():
                # An input or a weight that is only passed on has a name already.
                if node_of(tensor) is tensor._node and tensor._node.op is not ops.parameter:
                    full = trees.joined(name, path) if path else name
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


def _has_float64(program: Program) -> bool:
    """Scalars within do not count, since floats are computed so."""
    ends = [*program.body.parameters, *program.body.outputs]
    return any(x.dtype == float64 for x in ends + [x for x in every_node(program.body) if x.shape])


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
