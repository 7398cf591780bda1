"""Running a program's steps on tensors, and computing at once what depends on no data."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from pullback._base.errors import FormatError, PullbackError
from pullback._base.source import scope
from pullback._graph.types import Array
from pullback._importing.pushdown import Pushdown
from pullback._importing.sizes import sizes_in
from pullback._importing.values import (
    ChannelsLast,
    Value,
    folded,
    is_known,
    tensor_of,
    with_channels_last,
)
from pullback._runtime.context import context
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.program import Definition, Program, Step
from pullback.onnx._import.table import Rule
from pullback.onnx._types import CODES


class NotKnownError(Exception):
    """A rule needs the value of a tensor that is only a symbol in a traced body."""


class Frame:
    """The values of one run of a program. A rule gets it by naming the parameter `frame`."""

    def __init__(
        self, values: collections.ChainMap[str, Any], training: bool, symbolic: bool = False
    ) -> None:
        self.values, self.training, self.symbolic = values, training, symbolic

    def run(
        self, program: Program, arguments: Sequence[Value | None], symbolic: bool = False
    ) -> list[Value]:
        """Run a graph that sees this frame's names."""
        given = dict(zip(program.inputs, arguments, strict=True))
        inner = Frame(self.values.new_child(), self.training, self.symbolic or symbolic)
        return inner.steps(program, given)

    def steps(self, program: Program, given: Mapping[str, Value | None]) -> list[Value]:
        self.values.update({"": None, **program.constants, **given})
        path, pushdown = scope.module_path, Pushdown()
        with scope.changed(module_path=path), pushdown.recording():
            for number, step in enumerate(program.steps):
                scope.module_path = f"{path}.{step.name}" if path else step.name
                results = self._checked(step, [self.values[name] for name in step.inputs])
                for name, x in zip(step.outputs, results, strict=False):
                    last = program.last_readers.get(name, number)
                    self.values[name] = pushdown.result(x, number, last)
                self.values[""] = None
        return [self.values[name] for name in program.outputs]

    def read(self, value: Value) -> Array:
        if isinstance(value, Tensor) and context.trace and (sizes := sizes_in(value)) is not None:
            return sizes
        if self.symbolic and not isinstance(value, np.ndarray):
            raise NotKnownError
        return value if isinstance(value, np.ndarray) else np.asarray(tensor_of(value))

    def _checked(self, step: Step, inputs: list[Value | None]) -> list[Value]:
        try:
            results = self._step(step, inputs)
            if any(step.outputs[len(results) :]):
                raise ValueError(f"It has only {len(results)} outputs here.")
            return results
        except PullbackError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # ONNX's schemas leave ranks and the lengths of attributes unchecked.
            types = [x if x is None else f"{x.dtype} {x.shape}" for x in inputs]
            raise FormatError(f"This {step.op} node cannot run on {types}: {error}") from error

    def _step(self, step: Step, inputs: list[Value | None]) -> list[Value]:
        action = step.action
        if isinstance(action, Rule):
            apply = functools.partial(self._apply, step, action, inputs)
            if "frame" not in action.parameters and all(map(is_known, inputs)):
                return folded(apply) or apply()
            return apply()
        body = (
            action.body(list(map(_type_of, inputs))) if isinstance(action, Definition) else action
        )
        given = dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False))
        return Frame(collections.ChainMap(), self.training, self.symbolic).steps(body, given)

    def _apply(self, step: Step, rule: Rule, inputs: list[Any]) -> list[Value]:
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        if rule.elementwise and (moved := with_channels_last(inputs)):
            return [ChannelsLast(tensor_of(x)) for x in self._apply(step, rule, moved)]
        offered = {"frame": self, "training": self.training, "outputs": len(step.outputs)}
        results = rule.function(
            *[rule.convert(position, x, self.read) for position, x in enumerate(inputs)],
            **{name: x for name, x in offered.items() if name in rule.parameters},
            **step.attributes,
        )
        return results if isinstance(results, list) else [results]


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(CODES[value.dtype], value.shape)
