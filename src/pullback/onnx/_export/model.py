"""Exporting a function or a module."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, warn
from pullback._capture.reach import Reach
from pullback._graph import ops
from pullback._graph.graph import Graph, uncomputed
from pullback._graph.node import Node
from pullback._graph.types import TensorType
from pullback._storage.container import Location, split_url
from pullback._tensor.creation import asarray, zeros
from pullback.graph import _graph as traced
from pullback.graph._program import RANDOM, random_state
from pullback.nn._buffer import Buffer
from pullback.nn._module import Module
from pullback.onnx._export import rules  # noqa: F401
from pullback.onnx._export.builder import Builder, Value, value_of
from pullback.onnx._export.files import Assembly, write_test_data
from pullback.onnx._export.sizes import NotFollowingError, merged
from pullback.onnx._export.walk import Traces, prepared, write
from pullback.onnx._types import UnsupportedError

# One trace has a batch this large, unless its largest tensor would then exceed so many bytes.
_LARGE_BATCH, _MOST_BYTES = 1001, 2**28


def export(
    model: Callable[..., Any],
    example: tuple[Any, ...] | dict[str, Any],
    path: Location,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    free_batch: bool | Collection[str] = True,
    external_data: bool = False,
    test_data: bool = False,
) -> None:
    """Write a model or a function, in evaluation mode, as an ONNX file.

    `example` is a tuple of its arguments, or a dict of them by name. The first axis stays free in
    the inputs that `free_batch` lists, or else in each whose first axis is as long as the first
    input's. Weights go into `path + ".data"` with `external_data`, or if they exceed 2 GB.
    `test_data` writes the example and its results into `test_data_set_0`, beside the file.
    """
    if not isinstance(example, tuple | dict):
        raise ArgumentTypeError(
            f"The example must be a tuple or a dict of arguments, not {type(example).__name__}.",
            hint="For one argument, pass (x,).",
        )
    folder, file = split_url(path)
    args, kwargs = (example, {}) if isinstance(example, tuple) else ((), example)
    with _evaluating(model, example):
        graph = model if isinstance(model, traced.Graph) else traced.trace(model, *args, **kwargs)
        inputs = _named(list(graph.inputs), input_names, "input", ())
        outputs = _named(list(graph.outputs), output_names, "output", inputs.values())
        batched = _batched(graph, inputs, free_batch)
        if graph is model:
            if batched and free_batch is not True:
                raise ArgumentError(
                    "A traced graph keeps its shapes, so it has no batch axis to leave free.",
                    hint="Export the model itself, or leave out free_batch.",
                )
            batched = []
        values = graph._bound(args, kwargs)
        graphs = _at_other_sizes(model, graph, example, batched) if batched else [graph]
    _assembled(graphs, inputs, outputs, batched).save(folder, file, external_data)
    if test_data:
        tensors = {name: asarray(values[name], dtype=graph.inputs[name].dtype) for name in inputs}
        results, _ = graph._program.apply({**graph.weights, **random_state(), **tensors})
        write_test_data(folder, "input", list(inputs.values()), list(tensors.values()))
        write_test_data(folder, "output", list(outputs.values()), [results[x] for x in outputs])


@contextlib.contextmanager
def _evaluating(model: Any, example: Any) -> Iterator[None]:
    """Put every module that a model and its arguments reach in evaluation mode, for a while."""
    reached = Reach({"model": model, "example": example}).flat.values
    modules = {id(x): x for x in reached if isinstance(x, Module)}
    training = [module for module in modules.values() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _named(
    ours: list[str], chosen: Sequence[str] | None, kind: str, taken: Collection[str]
) -> dict[str, str]:
    """Map the trace's names to those in the file."""
    if kind == "output" and not ours:
        raise ArgumentError("The model returns no tensor, so there is nothing to export.")
    names = [f"output.{x}" if x in taken else x for x in ours] if chosen is None else chosen
    if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
        raise ArgumentTypeError(f"{kind}_names must be a list of names, not {names!r}.")
    if not len(ours) == len(names) == len(set(names) - set(taken)):
        raise ArgumentError(f"Each {kind} of {ours} needs a name of its own, but got {names}.")
    return dict(zip(ours, names, strict=True))


def _batched(graph: traced.Graph, names: dict[str, str], free: bool | Collection[str]) -> list[str]:
    sizes = {name: type.shape[0] for name, type in graph.inputs.items() if type.shape}
    if isinstance(free, bool):
        return [name for name in sizes if free and sizes[name] == next(iter(sizes.values()))]
    possible = {names[name]: name for name in sizes}
    if isinstance(free, str) or not isinstance(free, Collection) or set(free) - set(possible):
        raise ArgumentError(
            f"free_batch must be a bool or list some of {list(possible)}, not {free!r}."
        )
    return [possible[name] for name in free]


def _at_other_sizes(
    model: Callable[..., Any],
    graph: traced.Graph,
    arguments: tuple[Any, ...] | dict[str, Any],
    batched: list[str],
) -> list[traced.Graph]:
    """Trace at four batch sizes, odd and even, small and large.

    None is a size within the model, at which a reshape or a slice might happen to do nothing.
    """
    form = graph._program.arguments
    if is_positional := isinstance(arguments, tuple):
        arguments = dict(zip(dict(form.content), arguments, strict=True))
    flat = trees.flatten(arguments, whole=trees.outside_structs, ties_in=trees.Struct)
    paths = {n: flat.path(n) for n in flat.leaves()}

    def at(size: int) -> traced.Graph:
        tensors = {
            name: zeros((size, *type.shape[1:]), dtype=type.dtype)
            for name, type in graph.inputs.items()
            if name in batched
        }
        resized = flat.unflatten({n: tensors[path] for n, path in paths.items() if path in tensors})
        try:
            if is_positional:
                return traced.trace(model, *resized.values())
            return traced.trace(model, **resized)
        except (ValueError, IndexError, AssertionError) as error:
            raise NotFollowingError(f"the model fails on a batch of {size}") from error

    sizes, example = _sizes_in(graph), graph.inputs[batched[0]].shape[0]
    affordable = (
        _MOST_BYTES * example // max(1, *[x.nbytes for x in _types_in(graph._program.body)])
    )
    large = max(example + 1, min(_LARGE_BATCH, affordable), 23)
    graphs = [at(_first_unlike(sizes, start, step=2)) for start in (13, 18, large)]
    return [*graphs, at(_first_unlike(_sizes_in(graphs[0]) | sizes - {example}, 2, step=1))]


def _first_unlike(taken: set[int], start: int, step: int) -> int:
    """Return the first size from `start` on that is not taken, and take it."""
    size = next(size for size in itertools.count(start, step) if size not in taken)
    taken.add(size)
    return size


def _sizes_in(graph: traced.Graph) -> set[int]:
    return {size for type in _types_in(graph._program.body) for size in type.shape}


def _types_in(graph: Graph) -> Iterator[TensorType]:
    for node in (*graph.parameters, *graph.nodes):
        yield node.type
        for body in ops.bodies(node).values():
            yield from _types_in(body)


def _assembled(
    graphs: list[traced.Graph], inputs: dict[str, str], outputs: dict[str, str], batched: list[str]
) -> Assembly:
    builder = Builder()
    for name in (*inputs.values(), *outputs.values()):
        builder.unique(name)
    reads = [_reads(graph) for graph in graphs]
    if any(list(each) != list(reads[0]) for each in reads):
        raise NotFollowingError("the model makes a NumPy array that changes with it")
    if not set(RANDOM).isdisjoint(reads[0]):
        raise UnsupportedError(
            "The model draws random numbers, even in evaluation mode.",
            hint="Pass the noise as an input.",
        )
    if changed := [name for name in graphs[0]._program.changes if name in reads[0].keys() - inputs]:
        warn(f"The model changes {', '.join(changed)}. The file keeps the present values.")
    arguments: dict[str, Value] = {}
    for name in reads[0]:
        type: TensorType = merged([each[name].type for each in reads])
        arguments[name] = value_of(inputs.get(name) or builder.unique(name), *type)
        if name not in inputs:
            weight = graphs[0].weights[name]
            builder.arrays[arguments[name].name] = np.asarray(weight)
            builder.trained[arguments[name].name] = not isinstance(weight, Buffer)
    builder.batched = arguments[batched[0]] if batched else None
    bodies = [
        prepared(Graph.between(list(each.values()), graph._program.body.outputs[: len(outputs)]))
        for graph, each in zip(graphs, reads, strict=True)
    ]
    results = write(builder, Traces(bodies), list(arguments.values()))
    named = dict(zip(outputs.values(), results, strict=True))
    return Assembly(builder, [arguments[name] for name in inputs], named)


def _reads(graph: traced.Graph) -> dict[str, Node]:
    """Return the inputs, and whatever else the outputs depend on."""
    program = graph._program
    results = program.body.outputs[: len(program.outputs)]
    needed = set(uncomputed(results))
    parameters = zip(program.reads, program.body.parameters, strict=True)
    return {name: node for name, node in parameters if node in needed or name in program.inputs}
