"""The table of what each ONNX op does, and the values that its rules pass to each other.

A rule takes a node's inputs by position and its attributes by name, so one rule serves the opsets
on both sides of an attribute's turning into an input. Its annotations say in what form it wants
each: see `Rule.convert`. An attribute that it does not name, or a choice that its `Literal` does
not list, is refused at load.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from pullback._graph.types import Array
from pullback._importing.values import Value, image_of, tensor_of
from pullback._tensor.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


Image: TypeAlias = Annotated[Tensor, "arrives with its channels last"]
Statistic: TypeAlias = Annotated[Tensor, "is not trained"]
Ints: TypeAlias = list[int]
# What a rule must know while tracing. A value that depends on the data is read.
KNOWN = (Array, Ints, int, float)


class Rule:
    """One ONNX op from the opset `since` on. An `elementwise` one works in any layout.

    It is refused for a node whose attributes pass all of the tests in `not_together`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        since: int = 1,
        elementwise: bool = False,
        not_together: Mapping[str, Callable[[Any], bool]] | None = None,
    ) -> None:
        self.function, self.since, self.elementwise = function, since, elementwise
        self.not_together = not_together or {}

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @functools.cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [each for each in self.parameters.values() if each.kind is not each.KEYWORD_ONLY]

    def input(self, position: int) -> inspect.Parameter | None:
        if position < len(self._inputs):
            return self._inputs[position]
        return next((each for each in self._inputs if each.kind is each.VAR_POSITIONAL), None)

    def convert(self, position: int, value: Value | None, read: Callable[[Value], Array]) -> Any:
        """Return an input in the form that its annotation asks for."""
        parameter = self.input(position)
        assert parameter is not None
        form = form_of(parameter)
        if value is None:
            return None if parameter.default is parameter.empty else parameter.default
        if form == Value:
            return value
        if form not in KNOWN:
            return image_of(value) if form == Image else tensor_of(value)
        array = read(value)
        if form == Ints:
            return (array if array.dtype == object else array.astype(np.int64)).ravel().tolist()
        return array if form == Array else form(array.item())


def form_of(parameter: inspect.Parameter | None) -> Any:
    """Return a parameter's annotation without its `| None`."""
    return _without_none(parameter and parameter.annotation)


@functools.cache
def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation
    members = [each for each in typing.get_args(annotation) if each is not type(None)]
    return members[0] if len(members) == 1 else Value


RULES: dict[str, list[Rule]] = {}


def imports(*names: str, **options: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            RULES.setdefault(name, []).append(Rule(function, **options))
        return function

    return register


def rule_for(name: str, opset: int) -> Rule | None:
    rules = [rule for rule in RULES.get(name, ()) if rule.since <= opset]
    return max(rules, key=lambda rule: rule.since, default=None)
