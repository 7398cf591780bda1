"""Private copies of a function's arguments.

A differentiated function gets tensors of its own, so that the same tensor, where the function only
captures it, is a constant. What the function does to its copies is then done to the originals.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._capture.stand_ins import StandIns, is_array
from pullback._graph.types import Dtype, float64
from pullback._runtime.context import node_of
from pullback._tensor import weak
from pullback._tensor.applying import wrap
from pullback._tensor.creation import asarray
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.closures import CALLABLES, redirected
from pullback._transforms.autodiff.structs import INEXACT, field_readers, layout_of


class Copies(StandIns):
    """Stand-ins in which the functions that a copied container holds use the copies too."""

    def __init__(
        self, flat: trees.Flat, new: Mapping[int, Tensor], only: Collection[int] | None = None
    ) -> None:
        super().__init__(flat, new, only)
        self._flat = flat
        functions = [n for n, x in enumerate(flat.values) if type(x) in CALLABLES]
        self._redirect([flat.values[n] for n in functions if flat.owners[n] in self._copies])

    def _redirect(self, held: list[Any]) -> None:
        """Point functions, and fields that have no derivative, at the copies."""
        for copy, children in self._contents:
            if constants := layout_of(type(copy)).constants:
                held += [children[name] for name in constants & children.keys()]
        if not held:
            return
        flat = self._flat
        copies = {
            id(flat.values[n]): self._copies[n]
            for n in flat.positions.values()
            if n in self._copies and not (flat.owners[n] == 0 and n not in flat.contents)
        }
        if found := redirected(held, copies):
            self._originals |= {id(found[id(x)]): x for x in held if id(x) in found}
            self.tree = trees.replace_in(self.tree, found)
            self._contents = [(copy, trees.children(copy)) for copy, _ in self._contents]


class Mirror(Copies):
    """Floats and arrays become tensors, except in a module or with `keep_numbers`.

    There they are settings. Those in the fields of a differentiable struct never are. Buffers,
    integers and frozen tensors are shared with the originals, unless `with_state`. A float is a
    float64 tensor, until `entered` or `call` makes it weak.
    """

    def __init__(
        self, arguments: tuple[Any, ...], keep_numbers: bool = False, with_state: bool = False
    ) -> None:
        self._keep_numbers, self._with_state = keep_numbers, with_state
        self.floats: dict[weak.WeakFloat, Dtype] = {}
        flat = trees.flatten(arguments, field_readers, whole=self._varies)
        new, repeats = dict[int, Any](), flat.repeats
        for n, value in enumerate(flat.values):
            if isinstance(value, Tensor):
                if n not in repeats:
                    new[n] = self._private(value)
            elif (
                isinstance(value, INEXACT)
                and self._varies(flat, n)
                and (is_array(value) or np.isscalar(value))
            ):
                # Through NumPy, a Python complex number keeps all its digits.
                is_weak = isinstance(value, float)
                new[n] = self._float(value) if is_weak else asarray(np.asarray(value))
        # A tensor that is an argument itself is an input of its own, whoever else holds it.
        inner: dict[int, Tensor] = {}
        for n, first in repeats.items():
            if first in new and flat.owners[n] == 0:
                new[n] = self._private(flat.values[n])
            elif first in new and flat.owners[first] == 0:
                new[n] = inner.setdefault(first, self._private(flat.values[n]))
        super().__init__(flat, new)
        self.arguments: tuple[Any, ...] = self.tree

    def as_passed(self) -> tuple[Any, ...]:
        """Return the arguments in containers that the function cannot change, except modules."""
        arguments: tuple[Any, ...] = trees.flatten(self.arguments, trees.shallow_readers).unflatten(
            {}
        )
        return arguments

    def entered(self) -> tuple[Any, ...]:
        """Return the arguments for a call. A tape must by now be watching them."""
        for number, dtype in self.floats.items():
            self._nodes[number] = number.round_to(dtype)._node
        return self.arguments

    def call(self, function: Callable[..., Any]) -> Any:
        value = function(*self.entered())
        # The gradient of a float has the float's dtype, and should be as precise as the value.
        if self.floats and any(x.dtype == float64 for x in leaves(value).values()):
            for number in self.floats:
                if number._node is self._nodes[number]:
                    self._nodes[number] = number.round_to(float64)._node
        return value

    def _varies(self, flat: trees.Flat, position: int) -> bool:
        for owner, key in flat.above(position):
            if key in layout_of(type(owner)).variables:
                return True
            if isinstance(owner, trees.Struct):
                return False
        return not self._keep_numbers

    def _private(self, tensor: Tensor) -> Tensor:
        if not tensor._is_parameter:
            return tensor.__copy__() if self._with_state else tensor
        if type(tensor) is not Tensor and weak.is_weak(tensor):
            return self._float(tensor)
        return wrap(node_of(tensor))

    def _float(self, value: Any) -> Tensor:
        exact, dtype = weak.split(value)
        self.floats[number := weak.WeakFloat(exact)] = dtype
        return number
