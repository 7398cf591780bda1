"""An ONNX model as a module."""

import collections
import inspect
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from pullback._base.errors import (
    ArgumentTypeError,
    DamagedFileError,
    DtypeError,
    FormatError,
    ShapeError,
)
from pullback._graph.types import Array, is_float
from pullback._importing.values import tensor_of
from pullback._runtime.context import context
from pullback._tensor.applying import from_array
from pullback._tensor.creation import as_tensor, stored_as
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._buffer import Buffer
from pullback.nn._module import Module
from pullback.onnx._import import rules  # noqa: F401
from pullback.onnx._import.files import read_model
from pullback.onnx._import.interpreter import Frame
from pullback.onnx._import.program import Parser, Program, Step
from pullback.onnx._import.table import KNOWN, Rule, Statistic, form_of
from pullback.onnx._types import TRAINED, dtype_of


def load(source: "str | os.PathLike[str] | onnx.ModelProto", /) -> "Model":
    """Return an ONNX model, from a file or in memory, as a module that can be trained.

    Everything in it that Pullback does not support is listed in one error.

    The module takes its inputs by position or by name, and converts them to their declared dtypes.
    It returns a tensor, or a tuple in the order of `output_names`. For inference, wrap it in
    `pb.compile`.

    **Weights.** `weights` holds the float initializers by name. Batch-norm statistics and
    quantization scales become buffers. Scalars, tensors that hold an infinity, settings such as
    `Resize`'s scales, `Constant` nodes and the initializers of nested graphs become constants. The
    rest are parameters. A file that Pullback exported marks its own parameters and buffers.

    **Behaviour.** The module starts in training mode, which matters only to a `Dropout` that was
    exported in that mode. Random ops draw from `pb.random`. Whatever depends only on shapes and
    constants is computed while tracing. `If`, `Loop` and `Scan` become `cond`, `while_loop` and
    `scan`, or run as Python if their shapes vary. A shape that depends on data, as after `NonZero`,
    splits the model into several programs. `Log(ReduceSum(Exp(x)))` is computed as one log-sum-exp,
    and `Atan(Div(y, x))` is 0 where both are zero.

    **Support.** It reads opsets from 7 on, functions defined in the model, and every op that ONNX
    defines in terms of supported ones. These raise a `NotImplementedError`:

    - Strings, sequences, optionals, sparse and complex tensors, floats of 8 bits or fewer, and
      integers of 4 bits or fewer.
    - Random ops that have a `seed`, since they ask for another generator's numbers.
    - `DeformConv`, `RoiAlign`, `MaxRoiPool`, `MaxUnpool`, `NonMaxSuppression`, `ImageDecoder`,
      `MelWeightMatrix`, `TfIdfVectorizer`, `QLinearConv` and `DequantizePacked`.
    - The domains `ai.onnx.ml` and `com.microsoft`, and the training ops.
    - `AveragePool` with `ceil_mode`, `count_include_pad` and dilations all at once, where ONNX's
      reference and onnxruntime disagree.

    **Bad files.** Loading runs no code. A file that is truncated, foreign or newer than the
    installed `onnx` is an error, as is a node that breaks its schema or a tensor whose size does
    not match its data. ONNX has no checksum, so a flipped bit in a weight goes unnoticed. With its
    functions expanded, a model may have 1,000,000 nodes nested 24 deep. External data must lie
    inside the model's folder after links are followed, so download such a model from Hugging Face
    with `local_dir=`.
    """
    if isinstance(source, onnx.ModelProto):
        model, folder = source, None
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        model, folder = read_model(path), path.parent
    else:
        raise ArgumentTypeError(f"load takes a path or a ModelProto, not {type(source).__name__}.")
    if not (model.ir_version > 0 and model.graph.output and model.opset_import):
        raise DamagedFileError("This is not an ONNX model, or it is cut short.")
    if model.ir_version > onnx.IR_VERSION:
        raise FormatError(
            f"The model has IR version {model.ir_version}, "
            f"but the onnx package knows none after {onnx.IR_VERSION}.",
            hint="Upgrade onnx.",
        )
    parser = Parser(folder, model.functions)
    program = parser.model(model)
    parser.refuse_the_unsupported()
    return Model(program, model.graph)


class Model(Module):
    """Takes its inputs by position or by name. Returns a tensor, or a tuple of several.

    `weights` holds the file's float initializers, by their names and in their ONNX layouts.
    """

    def __init__(self, program: Program, graph: onnx.GraphProto) -> None:
        self.weights = _take_weights(program, graph)
        self._graph = _Graph(program, graph)

    @property
    def input_names(self) -> list[str]:
        return list(self._graph.program.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self._graph.program.outputs)

    def __call__(self, /, *args: Operand, **kwargs: Operand) -> Any:
        names = self.input_names
        given = dict(zip(names, args, strict=False))
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            raise ArgumentTypeError(
                f"The model takes the inputs {names}, "
                f"but got {len(args)} by position and {list(kwargs)} by name."
            )
        inputs = {name: self._graph.fitted(name, x) for name, x in (given | kwargs).items()}
        with context.changed(numbers_are_constants=True):
            outputs = Frame(collections.ChainMap(), self.training).steps(
                self._graph.program, self.weights | inputs
            )
        tensors = tuple(+tensor_of(x) for x in outputs)
        return tensors if len(tensors) > 1 else tensors[0]

    def _settings(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"


class _Graph:
    """What never changes in a model. Copies share it, and tree walks do not enter it."""

    def __init__(self, program: Program, graph: onnx.GraphProto) -> None:
        self.program, self._identity = program, uuid.uuid4().int
        self._dtypes, self._shapes = {}, {}
        for each in graph.input:
            declared = each.type.tensor_type
            if declared.elem_type:
                self._dtypes[each.name] = dtype_of(declared.elem_type)
            if declared.HasField("shape"):
                self._shapes[each.name] = tuple(
                    size.dim_value if size.dim_value > 0 else size.dim_param or "any"
                    for size in declared.shape.dim
                )

    def fitted(self, name: str, value: Operand) -> Tensor:
        """Return an input in its declared dtype, having checked its declared sizes."""
        dtype = self._dtypes.get(name)
        try:
            x = as_tensor(value) if dtype is None else stored_as(value, dtype)
        except DtypeError:
            raise DtypeError(
                f"The input {name!r} is {dtype}, not {as_tensor(value).dtype}."
            ) from None
        expected = self._shapes.get(name, x.shape)
        if len(expected) != x.ndim or any(
            isinstance(size, int) and size != actual
            for size, actual in zip(expected, x.shape, strict=True)
        ):
            raise ShapeError(f"The input {name!r} has the shape {expected}, not {x.shape}.")
        return x

    def _guarded(self) -> dict[str, Any]:
        return {"identity": self._identity}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _take_weights(program: Program, graph: onnx.GraphProto) -> dict[str, Tensor]:
    """Turn float initializers into parameters and buffers. The rest stay constants."""
    forms = collections.defaultdict(list)
    for name, parameter in _uses(program):
        forms[name].append(form_of(parameter))
    weights = {}
    for stored in graph.initializer:
        name, marks = stored.name, {each.key: each.value for each in stored.metadata_props}
        array = program.constants.get(name)
        if array is None or not is_float(array.dtype) or any(x in KNOWN for x in forms[name]):
            continue
        if TRAINED in marks or _looks_like_a_weight(array):
            tensor = from_array(program.constants.pop(name))
            is_state = Statistic in forms[name] or marks.get(TRAINED) == "false"
            weights[name] = Buffer(tensor) if is_state else tensor
    return weights


def _looks_like_a_weight(array: Array) -> bool:
    """Exporters also keep epsilons, exponents and masks of infinities among the initializers."""
    return array.ndim > 0 and array.size > 0 and bool(np.isfinite(array).all())


def _uses(program: Program) -> Iterator[tuple[str, inspect.Parameter | None]]:
    """Yield each name that a rule reads, with the rule's parameter, seeing through aliases."""
    originals: dict[str, str] = {}
    for step in program.steps:
        if step.op == "Identity" and step.inputs and step.outputs:
            originals[step.outputs[0]] = originals.get(step.inputs[0], step.inputs[0])
        yield from ((originals.get(name, name), use) for name, use in _uses_by(step))


def _uses_by(step: Step) -> Iterator[tuple[str, inspect.Parameter | None]]:
    if isinstance(step.action, Rule):
        yield from ((name, step.action.input(place)) for place, name in enumerate(step.inputs))
    elif isinstance(step.action, Program):
        arguments = dict(zip(step.action.inputs, step.inputs, strict=False))
        yield from ((arguments.get(name, ""), use) for name, use in _uses(step.action))
    for body in step.attributes.values():
        if isinstance(body, Program):
            yield from _uses(body)
