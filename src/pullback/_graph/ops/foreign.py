"""What a traced graph holds beside its arithmetic: Python functions as ops, and names of values."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from pullback._base.errors import ShapeError
from pullback._graph.node import Node, Op, op_with
from pullback._graph.types import TensorType


class Recipe(NamedTuple):
    """How another process makes the same Python op: `module.builder(**json.loads(arguments))`."""

    module: str
    builder: str
    arguments: str


@dataclasses.dataclass(frozen=True)
class Foreign:
    """A function of NumPy arrays, with its gradient if it has one."""

    function: Callable[..., Any]
    gradient: Callable[..., Any] | None = None
    recipe: Recipe | None = None

    def __repr__(self) -> str:
        if self.recipe:
            return f"{self.recipe.module}.{self.recipe.builder}"
        return getattr(self.function, "__name__", type(self.function).__name__)


def _python(
    *inputs: TensorType, foreign: Foreign, types: tuple[TensorType, ...]
) -> tuple[TensorType, ...]:
    return types


def _python_gradient(
    *operands: TensorType, foreign: Foreign, results: int, wanted: tuple[int, ...]
) -> tuple[TensorType, ...]:
    inputs = operands[2 * results :]
    if foreign.gradient is None or results < 1 or not set(wanted) <= set(range(len(inputs))):
        raise ShapeError(f"{foreign} has no gradient for the inputs {wanted}.")
    return tuple(inputs[position] for position in wanted)


python = Op("python", _python, on_host=True, has_several_results=True, takes_halves=True)
# From the seeds, the `results` and the inputs of a Python op, to the `wanted` inputs' cotangents.
python_gradient = Op(
    "python_gradient", _python_gradient, on_host=True, has_several_results=True, takes_halves=True
)


def _print(
    token: TensorType, *values: TensorType, texts: tuple[str, ...]
) -> tuple[TensorType, ...]:
    if len(texts) != len(values) + 1:
        raise ShapeError(f"print needs {len(values) + 1} texts around its values.")
    return (token,)


# Writes the values between the texts. `token` passes through unchanged, and orders the prints.
print = Op("print", _print, on_host=True, has_several_results=True, takes_halves=True)


@op_with(takes_halves=True)
def named(x: TensorType, *, name: str) -> TensorType:
    """`x` itself, under a name at which a graph can be cut."""
    return x


@named.decomposes
def _named(x: Node, *, name: str) -> Node:
    return x
