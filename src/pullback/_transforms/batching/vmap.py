"""`vmap`: tracing a function for one member of a batch, and applying it to all of them."""

import copy
import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError, TracingError
from pullback._base.source import Source
from pullback._base.tracebacks import with_short_tracebacks
from pullback._capture.reach import Reach
from pullback._capture.stand_ins import is_array
from pullback._capture.tracer import Capture, capture, symbol
from pullback._graph import ops
from pullback._graph.node import next_serial
from pullback._graph.types import TensorType, uint64
from pullback._runtime.context import context, node_of, rebind
from pullback._tensor import collective, generator, printing
from pullback._tensor.applying import apply, call
from pullback._tensor.creation import asarray, astype
from pullback._tensor.leaves import aligned, in_role_of
from pullback._tensor.shape import broadcast_to, moveaxis, stack
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.mirror import Copies
from pullback._transforms.batching.graphs import batched
from pullback._transforms.control.branches import require_functions
from pullback._transforms.control.effects import Body, settled

_SUBJECT = "A function under vmap"


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Return a function that applies `function` to each member of a batch, and stacks the results.

    `in_axes` is the axis of the members in every tensor of the arguments, or a tuple with an entry
    for each argument. An entry is an axis, None for what the members share, or a tree of those.
    `out_axes` says the same of the result. Keyword arguments are shared. Each member draws its own
    random numbers, and may change its own tensors but no shared ones.

    Numbers, strings and other settings are passed through. The function is traced once, and under
    `pb.eager()` it runs as a Python loop with the same random numbers.

    - A tensor from outside is shared and has a gradient. To share random numbers, draw them
      outside.
    - Changes to a mapped tensor, module or container reach the caller's argument, so an ensemble
      keeps its running statistics. A shared `BatchNorm` in training mode is an error.
    - With `cond` or `switch` on a member's own value, each branch that any member takes runs for
      the whole batch. A member gets no errors or NaN gradients from a branch that it does not take.
      A `while_loop` runs until the last member is done.
    - Custom derivatives are mapped too, and `pb.print` prints for each member. Python ops, and
      attention with dropout, run member by member in a compiled loop.
    - Reading a value, changing other Python state and creating an optimizer are errors.

    To make an ensemble from existing models, use
    `pb.map_leaves(lambda *xs: pb.stack(xs), *models)`. Its layers must know their input sizes.
    """
    require_functions("vmap", function)
    return _Mapped(function, in_axes, out_axes)


class _Mapped(trees.Struct):
    """As a struct, it keeps the parameters of a wrapped layer in any tree that holds it."""

    def __init__(self, function: Callable[..., Any], in_axes: Any, out_axes: Any) -> None:
        self.function, self.in_axes, self.out_axes = function, in_axes, out_axes

    @with_short_tracebacks
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = _Batch(args, self.in_axes)
        roots = {"function": self.function, "arguments": batch.shared, "keywords": kwargs}
        run = _in_a_loop if context.eager and batch.size else _as_one_graph
        member, values = run(functools.partial(self.function, **kwargs), batch, roots)
        return member.finish(values, self.out_axes)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"vmap({self.function!r})"


class Output(NamedTuple):
    tensor: Tensor
    is_batched: bool

    def whole(self, size: int) -> Tensor:
        x = self.tensor
        return x if self.is_batched else broadcast_to(x, (size, *x.shape))


def over_rows(function: Callable[..., Any], stacks: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    """Map a function that changes nothing. Return one member's result, and its stacked leaves."""
    body = capture(function, list(map(_row_of, stacks)), _SUBJECT)
    outputs, size = _applied(body, stacks), stacks[0].shape[0]
    return body.result, [x.whole(size) for x in outputs]


def _row_of(x: Tensor) -> Tensor:
    return symbol(TensorType(x.shape[1:], x.dtype))


def _applied(body: Capture, stacks: Sequence[Tensor]) -> list[Output]:
    """Apply the trace of one member to all. Return the leaves of its result."""
    size, count = stacks[0].shape[0], len(body.graph.outputs) - len(body.writes)
    for tensor, node in zip(body.writes, body.graph.outputs[count:], strict=True):
        _require_allowed(tensor, None if node.op is ops.parameter else node.source)
    # Each member has its own print token, so it prints even what all of them share.
    inputs = [Output(x, x is printing.token) for x in body.inputs]
    shared = [broadcast_to(x, (size,)) if is_token else x for x, is_token in inputs]
    graph, flags = batched(body.graph, size, [True] * len(stacks) + [x for _, x in inputs])
    outputs = list(map(Output, call(graph, list(map(node_of, [*stacks, *shared]))), flags))
    for tensor, (token, is_batched) in zip(body.writes, outputs[count:], strict=True):
        rebind(tensor, node_of(apply(ops.sum, token, axes=(0,)) if is_batched else token))
    printing.flush()
    return outputs[:count]


def _require_allowed(changed: Tensor, source: Source | None) -> None:
    if changed is not printing.token and not collective.is_token(changed):
        raise TracingError(
            f"{_SUBJECT} changes a tensor of {changed._node.type} that all the members share.",
            source=source,
            hint="Return the new value, or map over that tensor too. A layer with running "
            "statistics, such as BatchNorm, must be mapped or in evaluation mode.",
        )


class _Batch:
    """The arguments of a call. `stacks` are the mapped ones, each with its members first."""

    def __init__(self, arguments: tuple[Any, ...], in_axes: Any) -> None:
        self.flat = flat = _flattened(arguments)
        parts = _axes_of(flat, in_axes, "in_axes")
        _require_sized(flat, [n for n, part in enumerate(parts) if part is not None], "argument")
        self.shared = [x for x, part in zip(flat.values, parts, strict=True) if part is None]
        self.containers = [n for n in flat.contents if parts[n] is not None]
        self.axes = {
            n: _checked_axis(parts[n], flat.values[n].ndim, _name(flat, n, "argument"))
            for n in flat.leaves()
            if parts[n] is not None and _is_data(flat, n)
        }
        if not self.axes:
            raise ArgumentError(
                "vmap needs a tensor or an array to map over, among the positional arguments.",
                hint="Stack a list with pb.stack. For so many runs, map over pb.arange(count).",
            )
        sizes = {n: flat.values[n].shape[axis] for n, axis in self.axes.items()}
        leader, self.size = next(iter(sizes.items()))
        if others := [n for n, size in sizes.items() if size != self.size]:
            found = [f"{sizes[n]} in {_name(flat, n, 'argument')}" for n in (leader, others[0])]
            raise ShapeError(
                f"vmap needs one number of members, but there are {' and '.join(found)}.",
                hint="For an argument that the members share, put None in in_axes.",
            )
        first: dict[tuple[int, int], int] = {}
        # What is tied, and mapped along one axis, is tied for each member too.
        self.firsts = {
            n: first.setdefault((id(flat.values[n]), x), n) for n, x in self.axes.items()
        }
        self.stacks = {n: _moved(asarray(flat.values[n]), x, 0) for (_, x), n in first.items()}

    def operands(self) -> list[Tensor]:
        """Return the members' numbers, and then the stacks."""
        return [astype(apply(ops.iota, shape=(self.size,)), uint64), *self.stacks.values()]


class _Member:
    """One call of the function, on its number and its rows.

    Its `outputs` are the values of its result, of its arguments, and of the tensors that it has
    stored in those. The last is its count of random draws.
    """

    def __init__(self, function: Callable[..., Any], batch: _Batch, *rows: Tensor) -> None:
        flat, start, self._batch = batch.flat, next_serial(), batch
        self._own = own = {
            n: _in_role(flat.values[n], row) for n, row in zip(batch.stacks, rows[1:], strict=True)
        }
        self._before = {n: x._node for n, x in own.items()}
        self._copies = Copies(flat, {n: own[x] for n, x in batch.firsts.items()}, batch.containers)
        draws = generator.current.generator.of_member(rows[0])
        unused = draws.draws._node
        with generator.current.changed(generator=draws):
            result = function(*self._copies.tree)
        self.has_drawn = draws.draws._node is not unused
        self.changed = {n for n, x in own.items() if x._node is not self._before[n]}
        if len({id(flat.values[n]) for n in self.changed}) < len(self.changed):
            raise ArgumentError(f"{_SUBJECT} changes one tensor along two different axes.")
        self._result = found = _flattened(result, trees.readers)
        _require_sized(found, found.leaves(), "result")
        self._returned = [n for n in found.leaves() if _is_data(found, n, with_numbers=True)]
        self._stored = [
            x
            for x in trees.walk(self._copies.tree, Tensor).values()
            if x._node.serial > start and not any(x is y for y in own.values())
            if id(x) not in flat.positions
        ]
        returned = [found.values[n] for n in self._returned]
        self.outputs = list(map(Tensor, [*returned, *own.values(), *self._stored, draws.draws]))

    def finish(self, outputs: list[Output], out_axes: Any) -> Any:
        """Given the outputs of all the members, write back their changes and return the result."""
        batch, found, values = self._batch, self._result, iter(outputs)
        parts, new = _axes_of(found, out_axes, "out_axes"), {}
        for n, output in zip(self._returned, values, strict=False):
            name = _name(found, n, "result")
            if parts[n] is not None:
                whole = output.whole(batch.size)
                value = _moved(whole, 0, _checked_axis(parts[n], whole.ndim, name))
            elif output.is_batched and not (context.eager and _are_all_equal(output.tensor)):
                raise ArgumentError(
                    f"out_axes has None for {name}, which differs among the members."
                )
            else:
                value = output.tensor[0] if output.is_batched else output.tensor
            new[n] = _in_role(found.values[n], value)
        for (n, tensor), output in zip(self._own.items(), values, strict=False):
            tensor._node = self._before[n]
            if n in self.changed:
                tensor._node = node_of(_moved(output.whole(batch.size), 0, batch.axes[n]))
        for tensor, output in zip(self._stored, values, strict=False):
            rebind(tensor, node_of(output.whole(batch.size)))
        self._copies.write_back()
        if self.has_drawn and batch.size:
            generator.current.generator.draws += apply(
                ops.max, next(values).whole(batch.size), axes=(0,)
            )
        return found.unflatten(new)


_Outcome = tuple[_Member, list[Output]]


def _as_one_graph(function: Callable[..., Any], batch: _Batch, roots: dict[str, Any]) -> _Outcome:
    operands, members = batch.operands(), []
    checked = functools.partial(Body(_SUBJECT, **roots).call, function)

    def run(*rows: Tensor) -> list[Tensor]:
        members.append(_Member(checked, batch, *rows))
        return members[-1].outputs

    body = settled(lambda: capture(run, list(map(_row_of, operands)), _SUBJECT), _SUBJECT)
    return members[-1], _applied(body, operands)


def _in_a_loop(function: Callable[..., Any], batch: _Batch, roots: dict[str, Any]) -> _Outcome:
    """Run plain Python for each member, with the same random numbers and the same refusals."""
    before, members = {x: x._node for x in Reach(roots).tensors()}, []
    for rows in zip(*batch.operands(), strict=True):
        reach = Reach(roots)
        members.append(_Member(function, batch, *rows))
        replaced = [pair for each in reach.effects().replaced for pair in each.pairs]
        changes = {x: x._node for x, node in before.items() if x._node is not node}
        changes |= {old: new._node for old, new in replaced if old is not new}
        for tensor, node in changes.items():
            reach.undo()
            for each, old in before.items():
                each._node = old
            _require_allowed(tensor, node.source)
    last = members[-1]
    if len({tuple(x._node.type for x in each.outputs) for each in members}) > 1:
        raise ShapeError(f"{_SUBJECT} must give the same shapes and dtypes for every member.")
    last.has_drawn = any(each.has_drawn for each in members)
    last.changed = {n for each in members for n in each.changed}
    columns = zip(*(each.outputs for each in members), strict=True)
    return last, [Output(stack(column), True) for column in columns]


def _flattened(tree: Any, readers: trees.Readers = trees.own_readers) -> trees.Flat:
    return trees.flatten(tree, readers, whole=trees.outside_structs, ties_in=trees.Struct)


def _is_data(flat: trees.Flat, position: int, with_numbers: bool = False) -> bool:
    """A module's arrays are settings, as are the numbers of any object."""
    if isinstance(value := flat.values[position], Tensor):
        return True
    if with_numbers and isinstance(value, bool | int | float | complex | np.number | np.bool_):
        return all(isinstance(owner, tuple | list | dict) for owner, _ in flat.above(position))
    return is_array(value) and not flat.is_in_struct(position)


def _require_sized(flat: trees.Flat, positions: Sequence[int], noun: str) -> None:
    """One lazy layer would give every member the same weights."""
    for n in positions:
        if isinstance(flat.values[n], trees.Unsized):
            raise ArgumentError(
                f"vmap cannot map {_name(flat, n, noun)}, which has no size yet.",
                hint="Give the layer its input size, or call each model once before stacking.",
            )


def _axes_of(flat: trees.Flat, axes: Any, subject: str) -> list[Any]:
    """Return what `axes` says of each position. An axis or None stands for a whole branch."""

    def parts_of(position: int, part: Any) -> trees.Children:
        ours = flat.contents[position]
        if trees.readers[type(part)] is None:
            return dict.fromkeys(ours, part)
        theirs = trees.own_children(part)
        if isinstance(flat.values[position], tuple) and isinstance(part, tuple | list):
            theirs = dict(zip(ours, part, strict=True)) if len(ours) == len(part) else theirs
        if theirs.keys() != ours.keys():
            place = f" at {flat.path(position)!r}" if position else ""
            raise ArgumentError(
                f"{subject} has the parts {list(theirs)}{place}, but the "
                f"{'arguments have' if subject == 'in_axes' else 'result has'} {list(ours)}.",
                hint="For one argument that is a tree, write in_axes=(tree,).",
            )
        return theirs

    return aligned(flat, axes, parts_of)


def _checked_axis(axis: Any, rank: int, name: str) -> int:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise ArgumentTypeError(f"The axis for {name} must be an integer or None, not {axis!r}.")
    if not -rank <= axis < rank:
        raise ShapeError(
            f"vmap cannot have its members on axis {axis} of {name}, which has {rank} axes.",
            hint="For a value that the members share, give None as its axis.",
        )
    return int(axis) % rank


def _name(flat: trees.Flat, position: int, noun: str) -> str:
    return f"{noun} {flat.path(position)}" if position else f"the {noun}"


def _are_all_equal(rows: Tensor) -> bool:
    """A Python loop has only their values to tell whether the members share a result."""
    return len({row._array().tobytes() for row in rows}) <= 1


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    return x if source == destination else moveaxis(x, source, destination)


def _in_role(like: Any, value: Tensor) -> Tensor:
    found: Tensor = in_role_of(like, value) if isinstance(like, Tensor) else value
    return copy.copy(found)
