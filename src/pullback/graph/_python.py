"""Python functions as ops, and the builders by which a file names them."""

import dataclasses
import functools
import importlib
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError, FormatError, warn
from pullback._graph.ops import foreign
from pullback._graph.ops.foreign import Foreign, Recipe
from pullback._graph.types import TensorType
from pullback._tensor.applying import apply_several
from pullback._tensor.creation import as_tensor
from pullback._tensor.tensor import Operand, Tensor


class PythonOp:
    """A function of NumPy arrays, as an op that may stand inside compiled code.

    `function(*inputs)` returns an array, or a tuple of them. They must have the shapes and dtypes
    of what `like(*zeros)` returns, and by default those of the first input.

    `gradient(seed, result, *inputs)` returns a cotangent for each input, or None for a zero one.
    With several results, `seed` and `result` are tuples, and an integer result's seed is None.

    The function receives copies, and must be pure: equal calls in one step may be merged, an unused
    call is dropped, and a derivative may repeat one. `like=function` often works. Without
    `gradient`, differentiating the op is an error, and there is never a second derivative. To be
    saved, an op must come from a `builder`.

    ```python
    sinc = pb.graph.PythonOp(
        np.sinc, gradient=lambda seed, y, x: seed * (np.cos(np.pi * x) - y) / x
    )
    assert np.isclose(pb.gradient(sinc, pb.asarray(1.0)), -1)
    ```
    """

    def __init__(
        self,
        function: Callable[..., Any],
        gradient: Callable[..., Any] | None = None,
        *,
        like: Callable[..., Any] | None = None,
    ) -> None:
        if not callable(function) or not all(x is None or callable(x) for x in (gradient, like)):
            raise ArgumentTypeError("A Python op's function, gradient and `like` are functions.")
        self._foreign, self._like = Foreign(function, gradient), like

    def __call__(self, *inputs: Operand) -> Any:
        tensors = [as_tensor(x) for x in inputs]
        types = self._result_types(tensors)
        results = apply_several(foreign.python, *tensors, foreign=self._foreign, types=types)
        return tuple(results) if len(results) > 1 else results[0]

    def _result_types(self, inputs: list[Tensor]) -> tuple[TensorType, ...]:
        if self._like is None:
            examples: Any = tuple(inputs[:1])
        else:
            with np.errstate(all="ignore"):
                examples = self._like(*[np.zeros(x.shape, x.dtype) for x in inputs])
        if not isinstance(examples, tuple):
            examples = (examples,)
        if not examples:
            raise ArgumentError(f"The Python op {self._foreign} needs `like` to give a result.")
        return tuple(as_tensor(example)._node.type for example in examples)

    def __repr__(self) -> str:
        return f"PythonOp({self._foreign})"


def builder(function: Callable[..., PythonOp]) -> Callable[..., PythonOp]:
    """Mark a top-level function that makes a `PythonOp` from JSON arguments.

    A graph that uses such an op can be saved. The function runs once for each set of arguments.

    The file holds the builder's name and arguments. Loading imports its module only if exactly that
    module is listed in `allow`, and a file can call nothing that is not marked as a builder.
    """
    if not inspect.isfunction(function):
        raise ArgumentTypeError(f"A builder is a function, not {function!r}.")
    return _OpBuilder(function)


class _OpBuilder:
    def __init__(self, function: Callable[..., PythonOp]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._built: dict[str, PythonOp] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> PythonOp:
        name = self._function.__qualname__
        try:
            text = json.dumps([args, dict(sorted(kwargs.items()))], allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(f"The arguments of {name} must be JSON: {error}") from None
        if text not in self._built:
            # It gets what another process would get, such as a list for a tuple.
            args, kwargs = json.loads(text)
            made = self._function(*args, **kwargs)
            if not isinstance(made, PythonOp):
                raise ArgumentTypeError(f"{name} must return a PythonOp, not {made!r}.")
            op = PythonOp(made._foreign.function, like=made._like)
            recipe = Recipe(self._function.__module__, name, text)
            op._foreign = dataclasses.replace(made._foreign, recipe=recipe)
            self._built.setdefault(text, op)
        return self._built[text]


def recipe_of(op: Foreign) -> Recipe:
    """Return what a file holds for a Python op, if another process could follow it."""
    recipe = op.recipe
    namespace = vars(sys.modules[recipe.module]) if recipe and recipe.module in sys.modules else {}
    if recipe is None or not isinstance(namespace.get(recipe.builder), _OpBuilder):
        raise FormatError(
            f"The Python op {op} cannot be saved, because no other process could find it.",
            hint="Make it in a function at the top of a module, marked with @pb.graph.builder.",
        )
    if recipe.module == "__main__":
        warn(
            f"The builder {recipe.builder} is in the main script, so only that script can load it."
        )
    return recipe


def following(recipe: Recipe) -> Foreign:
    """Import a builder and call it. Nothing else of its module can be called."""
    try:
        module = importlib.import_module(recipe.module)
    except ImportError as error:
        raise MissingBuilderError(
            f"Cannot import the Python op {recipe.builder}: {error}"
        ) from error
    found = vars(module).get(recipe.builder)
    if not isinstance(found, _OpBuilder):
        raise MissingBuilderError(f"{recipe.module} has no builder named {recipe.builder!r}.")
    args, kwargs = json.loads(recipe.arguments)
    return found(*args, **kwargs)._foreign


class MissingBuilderError(FormatError, ImportError):
    """A Python op whose builder is not allowed, or cannot be imported."""
