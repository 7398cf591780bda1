"""What all optimizers share: settings, state for each parameter, and one compiled update."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from pullback._errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._graph import ops
from pullback._graph.types import Shape, float64
from pullback._tensor import pending, trees
from pullback._tensor.compilation.compiled import compile
from pullback._tensor.compilation.recording import from_host
from pullback._tensor.context import context
from pullback._tensor.creation import as_tensor, astype
from pullback._tensor.tensor import Tensor, apply, assign, from_array

# A number, or a function of the count of updates already made.
Setting: TypeAlias = float | Tensor | Callable[[int], float]


class Optimizer:
    """The base of optimizers. It binds to no model in advance, and keeps its state by path.

    Settings are attributes, and inputs of the compiled update, so changing one costs nothing.
    """

    lr: Setting

    def __init__(self, **settings: Any) -> None:
        if context.trace is not None:
            context.trace.refuse("makes an optimizer")
        self._setting_names = tuple(settings)
        vars(self).update(settings)
        self.state: dict[str, dict[str, Tensor]] = {}
        self._updates = from_array(np.array(0))  # A tensor, so that a failed step undoes it too.
        self._compiled = compile(self._update)
        self._values(0)

    def __setattr__(self, name: str, value: Any) -> None:
        # A replay reads numbers and schedules before it starts, so it would miss this one.
        is_setting = name in vars(self).get("_setting_names", ())
        if context.trace is not None and is_setting and not isinstance(value, Tensor):
            context.trace.refuse(f"sets an optimizer's `{name}`")
        super().__setattr__(name, value)

    @property
    def updates(self) -> int:
        """The count of updates made."""
        return int(self._updates)

    def update(self, model: Any, grads: Any) -> None:
        """Move the parameters of any tree, in place. Those without a gradient stay as they are."""
        pairs = trees.counterparts(model, grads)
        work = {path: (x, as_tensor(grad)) for path, x, grad in pairs if x._is_parameter}
        if not work and not trees.leaves(model):
            raise ArgumentTypeError(
                f"There are no tensors to update in this {type(model).__name__}.",
                hint="A lazy layer has none until its first use.",
            )
        if grads is None and any(x._is_parameter for x in trees.leaves(model).values()):
            raise ArgumentTypeError("update needs the model's gradient, but got None.")
        for path, (parameter, grad) in work.items():
            self._prepare(path, parameter, grad)
        with pending.own_step():
            self._compiled(work, from_host(self._count_update), self._tensor_settings())

    def _state_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Name the tensors that are kept for a parameter. They start as zeros.

        All have its dtype, except that "steps" is an integer.
        """
        return {}

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Tensor:
        """Return the change of one parameter, and assign the new values of its `state`."""
        raise NotImplementedError

    def _with_decay(self, settings: Any, parameter: Tensor, grad: Tensor) -> Tensor:
        """Return `grad + weight_decay * parameter`. With no decay, an infinity does no harm."""
        return grad + apply(ops.chain, settings.weight_decay, parameter)

    def _switches(self) -> tuple[Any, ...]:
        """Return the plain values that decide which ops `_advance` makes."""
        return ()

    def _guarded(self) -> dict[str, Any]:
        return {"state": self.state, "switches": self._switches(), **self._tensor_settings()}

    def _prepare(self, path: str, parameter: Tensor, grad: Tensor) -> None:
        name = repr(path) if path else "The tensor"
        if grad.shape != parameter.shape:
            raise ShapeError(f"{name} has shape {parameter.shape}, but its gradient {grad.shape}.")
        state = self.state.setdefault(path, {})
        for field, shape in self._state_shapes(parameter.shape).items():
            if field not in state:
                state[field] = from_array(
                    np.zeros(shape, int if field == "steps" else parameter.dtype)
                )
            elif state[field].shape != shape:
                raise ShapeError(
                    f"{name} has shape {parameter.shape}, but this optimizer has been updating "
                    f"a parameter of shape {state[field].shape} under that name.",
                    hint="Give each model an optimizer of its own. Keep state in an nn.Buffer.",
                )

    def _tensor_settings(self) -> dict[str, Tensor]:
        settings = {name: getattr(self, name) for name in self._setting_names}
        return {name: value for name, value in settings.items() if isinstance(value, Tensor)}

    def _values(self, updates: int) -> list[float]:
        values = []
        for name in self._setting_names:
            setting = getattr(self, name)
            value = 0.0 if isinstance(setting, Tensor) else setting
            value = (
                value(updates) if callable(value) and not isinstance(value, trees.Struct) else value
            )
            if not isinstance(value, int | float | np.number | Tensor):
                raise ArgumentTypeError(
                    f"{name} must be a number or a schedule, not a {type(value).__name__}.",
                    hint="An optimizer takes no parameters: pass the model to `update`.",
                )
            if not 0 <= float(value) < np.inf:
                raise ArgumentError(f"{name} must be finite and not negative, but is {value}.")
            values.append(float(value))
        return values

    def _count_update(self) -> Tensor:
        """Return the settings for this update. It runs in Python even inside a compiled step."""
        updates = self.updates
        values = from_array(np.array(self._values(updates), float64))
        assign(self._updates, from_array(np.array(updates + 1)))
        return values

    def _update(
        self, work: dict[str, tuple[Tensor, Tensor]], values: Tensor, tensors: dict[str, Tensor]
    ) -> None:
        named = dict(zip(self._setting_names, values, strict=True)) | tensors
        settings = {
            dtype: SimpleNamespace(**{name: astype(value, dtype) for name, value in named.items()})
            for dtype in dict.fromkeys(parameter.dtype for parameter, _ in work.values())
        }
        for path, (parameter, grad) in work.items():
            state, grad = SimpleNamespace(**self.state[path]), astype(grad, parameter.dtype)
            with context.changed(numbers_are_constants=True):
                parameter += self._advance(settings[parameter.dtype], state, parameter, grad)
            for field, tensor in self.state[path].items():
                assign(tensor, getattr(state, field))
