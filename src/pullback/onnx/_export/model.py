"""Exporting a function or a module."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError, warn
from pullback._capture.reach import Reach
from pullback._graph.graph import Graph, uncomputed
from pullback._graph.node import Node
from pullback._graph.pairs import packed_array, packed_type
from pullback._graph.sizes import is_size, vary
from pullback._storage.container import Location, split_url
from pullback._tensor.creation import asarray
from pullback.graph import _graph as traced
from pullback.graph._free import Axes
from pullback.graph._program import RANDOM, Program, ambient_state
from pullback.graph._sizes import Condition, FixedSizeError
from pullback.graph._surgery import on_new_sizes
from pullback.graph._tracing import record
from pullback.nn._buffer import Buffer
from pullback.nn._module import Module
from pullback.onnx._export import rules  # noqa: F401
from pullback.onnx._export.builder import Builder, Value, value_of
from pullback.onnx._export.files import Assembly, write_test_data
from pullback.onnx._export.sizes import guard
from pullback.onnx._export.walk import prepared, write
from pullback.onnx._types import UnsupportedError

_BATCH = "batch"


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

    `example` is a tuple of its arguments, or a dict of them by name. Axes that are marked with
    `pb.graph.free` stay free. So does the first axis of the inputs that `free_batch` lists, or
    else, unless a first axis is marked, of each in which it is as long as in the first input.
    Weights go into `path + ".data"` with `external_data`, or if they exceed 2 GB.
    `test_data` writes the example and its results into `test_data_set_0`, beside the file.

    `model` may also be a traced graph, which keeps just the free axes that it was traced with.
    Modes are restored afterwards. The file has opset 21, passes `onnx.checker` and is written
    atomically, and the same model always gives the same bytes. By default, inputs and outputs are
    named as in `pb.graph.trace`.

    **Free axes** follow the rules of `pb.graph.free`, the default batch axis included. Pass
    `free_batch=False` for code that branches or loops on the batch size. For a size that the model
    cannot take, the runtime fails at a node with a name like "This model needs time <= 512".
    Padding that depends on a free size becomes a `Pad` before its layer.

    **In the file,** layers become ONNX's own ops, such as `Gemm`, `Conv`, `BatchNormalization`,
    `LayerNormalization`, `LSTM` and `Gelu`. Attention becomes two `MatMul`s around a `Softmax`, and
    `cond`, `scan` and `while_loop` become `If`, `Scan` and `Loop`. Images stay in ONNX's layout
    from the first convolution to the last. Weights are named by their paths, and a tied weight is
    stored once. Each node is named after its module, and its metadata has the file name and line of
    your code.

    **Limits.**

    - Python ops, random numbers, solvers and factorisations other than `det`, `signbit`, `copysign`
      and `nextafter` are refused.
    - A complex input, output or weight becomes a real tensor with the two parts on a last axis, and
      `pb.fft` becomes `DFT`.
    - A file has no state, so you get a warning if the outputs depend on a buffer that the model
      changes.
    - The runtime decides the result of NaN in a maximum, a pool or a sort, of several writes to one
      index, and of integer sums and powers that overflow.
    - An index out of range and a loop past `max_steps` fail with the runtime's own error, but a
      negative token counts from the end.
    - onnxruntime's CPU kernels lack float64 convolutions and several float64 functions. bfloat16
      arithmetic is written as float32 between casts.
    """
    if not isinstance(example, tuple | dict):
        raise ArgumentTypeError(
            f"The example must be a tuple or a dict of arguments, not {type(example).__name__}.",
            hint="For one argument, pass (x,).",
        )
    folder, file = split_url(path)
    args, kwargs = (example, {}) if isinstance(example, tuple) else ((), example)
    batched: list[str] = []

    def with_batch(program: Program, marked: Axes) -> Axes:
        names = _named(list(program.inputs), input_names, "input", ())
        batched.extend(_batched(program, names, marked, free_batch))
        return marked | {name: {0: _BATCH, **marked.get(name, {})} for name in batched}

    try:
        if isinstance(model, traced.Graph):
            graph = model
        else:
            with _evaluating(model, example):
                graph = traced.Graph(*record(model, args, kwargs, with_batch))
        inputs = _named(list(graph.inputs), input_names, "input", ())
        outputs = _named(list(graph.outputs), output_names, "output", inputs.values())
        if graph is model and not isinstance(free_batch, bool):
            _require_free_batches(graph._program, inputs, free_batch)
        values = graph._bound(args, kwargs)
        assembly = _assembled(graph, inputs, outputs)
    except FixedSizeError as error:
        error.hint += " To fix the batch size, pass free_batch=False." * bool(batched)
        raise
    assembly.save(folder, file, external_data)
    if test_data:
        tensors = {name: asarray(values[name], dtype=graph.inputs[name].dtype) for name in inputs}
        results, _ = graph._program.apply({**graph.weights, **ambient_state(), **tensors})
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


def _batched(
    program: Program, names: dict[str, str], marked: Axes, free: bool | Collection[str]
) -> list[str]:
    sizes = {name: shape[0] for name in program.inputs if (shape := program.types[name].shape)}
    if isinstance(free, bool):
        is_said = any(0 in axes or _BATCH in axes.values() for axes in marked.values())
        first = next(iter(sizes.values()), None)
        return [name for name in sizes if free and not is_said and sizes[name] == first]
    possible = {names[name]: name for name in sizes}
    if isinstance(free, str) or not isinstance(free, Collection) or set(free) - set(possible):
        raise ArgumentError(
            f"free_batch must be a bool or list some of {list(possible)}, not {free!r}."
        )
    return [possible[name] for name in free]


def _require_free_batches(program: Program, names: dict[str, str], free: Collection[str]) -> None:
    if not all(is_size(program.types[x].shape[0]) for x in _batched(program, names, {}, free)):
        raise ArgumentError(
            "This graph's sizes are settled, so it has no batch axis to leave free.",
            hint="Trace it on pb.graph.free(x, batch=0), or export the model itself.",
        )


def _assembled(graph: traced.Graph, inputs: dict[str, str], outputs: dict[str, str]) -> Assembly:
    program = on_new_sizes(graph._program)  # Writing it may add conditions.
    reads = _reads(program)
    if not set(RANDOM).isdisjoint(reads):
        raise UnsupportedError(
            "The model draws random numbers, even in evaluation mode.",
            hint="Pass the noise as an input.",
        )
    if changed := [name for name in program.changes if name in reads.keys() - inputs]:
        warn(f"The model changes {', '.join(changed)}. The file keeps the present values.")
    body = prepared(Graph.between(list(reads.values()), program.body.outputs[: len(outputs)]))
    while True:
        builder, conditions = Builder(), program.conditions
        for name in (*inputs.values(), *outputs.values()):
            builder.unique(name)
        given = {
            name: value_of(inputs.get(name) or builder.unique(name), *packed_type(node.type))
            for name, node in reads.items()
        }
        for name in [name for name in reads if name not in inputs]:
            builder.arrays[given[name].name] = packed_array(
                np.asarray(weight := graph.weights[name])
            )
            builder.trained[given[name].name] = not isinstance(weight, Buffer)
        results = write(builder, body, _guarded(builder, list(given.values()), conditions))
        if program.sizes is not None:
            program.sizes.require_free()
        if len(program.conditions) == len(conditions):
            named = dict(zip(outputs.values(), results, strict=True))
            return Assembly(builder, [given[name] for name in inputs], named)


def _guarded(builder: Builder, values: list[Value], conditions: list[Condition]) -> list[Value]:
    """Make whatever reads an input with a free axis wait for the checks of the conditions."""

    def measure() -> None:
        for x in reversed(values):
            builder.axes |= {size: (x.name, n) for n, size in enumerate(x.shape) if is_size(size)}

    measure()
    if conditions:
        with builder.nested() as steps:
            shape = builder("Concat", *[guard(builder, x) for x in conditions], axis=0)
        builder.steps += steps
        values = [
            value_of(builder("Expand", x, shape), x.shape, x.dtype) if vary(*x.shape) else x
            for x in values
        ]
        measure()
    return values


def _reads(program: Program) -> dict[str, Node]:
    """Return the inputs, and whatever else the outputs depend on."""
    results = program.body.outputs[: len(program.outputs)]
    needed = set(uncomputed(results))
    parameters = zip(program.reads, program.body.parameters, strict=True)
    return {name: node for name, node in parameters if node in needed or name in program.inputs}
