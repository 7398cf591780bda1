"""An exported graph as a list of steps, and running those on tensors."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

from pullback._base.source import scope
from pullback._graph.types import Dtype
from pullback._importing.pushdown import Pushdown, last_readers
from pullback._importing.values import VALUES, ChannelsLast, tensor_of, with_channels_last
from pullback._pytorch.table import RULES, AtenRule
from pullback._tensor.tensor import Tensor


class Name(str):
    """Stands for the value of an input or a step."""


class WeightPath(str):
    """Stands for the model's tensor at this path."""


class LinearPath(str):
    """Stands for the model's `Linear` at this path."""


@dataclasses.dataclass
class AtenCall:
    """`dtypes` has the result's, or a list for several. That of a Python number is None."""

    name: str
    rule: AtenRule
    args: list[Any]
    kwargs: dict[str, Any]
    dtypes: Any
    module: str


@dataclasses.dataclass
class AtenGraph:
    """A module's graph, a branch or a backward pass. Its steps may read the names around it."""

    inputs: list[str]
    constants: dict[str, Any]
    steps: list[AtenCall]
    outputs: list[Any]

    @functools.cached_property
    def last_readers(self) -> dict[str, int]:
        """Asking for a size is no read, or bits would depend on which sizes are free."""
        readers = [None if x.rule is RULES["sym_size.int"] else x for x in self.steps]
        return last_readers(map(names_in, [*readers, self.outputs]))


class Exported(NamedTuple):
    """A program, and the inputs' shapes for which it holds.

    Its outputs are the new values of `changed` weights and inputs, and then the parts of the
    `result`, which has a `Name` with the number of each.
    """

    program: AtenGraph
    changed: list[Name | WeightPath]
    result: Any
    accepts: Callable[[Sequence[Sequence[int]]], bool]


def names_in(argument: Any) -> Iterator[str]:
    """Yield all that an argument reads: names, weights and layers."""
    if isinstance(argument, Name | WeightPath | LinearPath):
        yield argument
    elif isinstance(argument, AtenCall):
        yield from names_in([*argument.args, *argument.kwargs.values()])
    elif isinstance(argument, AtenGraph):
        own = {*argument.inputs, *argument.constants, *(step.name for step in argument.steps)}
        inner = names_in([*argument.steps, *argument.outputs])
        yield from (name for name in inner if not (type(name) is Name and name in own))
    elif isinstance(argument, list):
        for each in argument:
            yield from names_in(each)


class Interpreter:
    """The values of one run of a program. `find` gives the weight or the layer at a path."""

    def __init__(
        self, values: MutableMapping[str, Any], find: Callable[[Any], Any], path: str
    ) -> None:
        self._values, self._find, self._path = values, find, path

    def run(self, program: AtenGraph, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(program.constants)
        self._values.update(zip(program.inputs, arguments, strict=True))
        pushdown = Pushdown()
        with scope.changed(module_path=scope.module_path), pushdown.recording():
            for number, step in enumerate(program.steps):
                scope.module_path = f"{self._path}.{step.module}" if step.module else self._path
                last = program.last_readers.get(step.name, number)
                self._values[step.name] = pushdown.result(self.result_of(step), number, last)
        return _each(tensor_of, self._resolved(program.outputs))  # type: ignore[no-any-return]

    def result_of(self, step: AtenCall) -> Any:
        rule, dtypes = step.rule, step.dtypes
        args = self._resolved(step.args)
        kwargs = {name: self._resolved(x) for name, x in step.kwargs.items()}
        if rule.takes == "values":
            return _in_dtypes(rule.function(*args, **kwargs), dtypes)
        moved = with_channels_last([*args, *kwargs.values()]) if rule.takes != "tensors" else []
        operands = _each(tensor_of, moved or [*args, *kwargs.values()])
        if rule.takes == "operands":
            operands = _each(lambda x: _in_dtypes(x, dtypes), operands)
        named = dict(zip(kwargs, operands[len(args) :], strict=True))
        result = _in_dtypes(rule.function(*operands[: len(args)], **named), dtypes)
        return _each(ChannelsLast, result) if moved else result

    def _resolved(self, argument: Any) -> Any:
        kind = type(argument)
        if kind is Name:
            return self._values[argument]
        if kind is list:
            return list(map(self._resolved, argument))
        if kind is AtenGraph:
            return lambda *inputs: self._inner().run(argument, inputs)
        return self._find(argument) if kind is WeightPath or kind is LinearPath else argument

    def _inner(self) -> "Interpreter":
        return Interpreter(collections.ChainMap({}, self._values), self._find, self._path)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is list:
        return [_each(function, each) for each in value]
    return function(value) if isinstance(value, VALUES) else value


def _in_dtypes(result: Any, dtypes: Dtype | list[Dtype] | None) -> Any:
    if isinstance(dtypes, list):
        return list(map(_in_dtypes, result, dtypes))
    if dtypes is None or result is None or result.dtype == dtypes:
        return result
    if isinstance(result, ChannelsLast):
        return ChannelsLast(result.tensor.astype(dtypes))
    tensor: Tensor = tensor_of(result)
    return tensor.astype(dtypes)
