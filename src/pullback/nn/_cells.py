"""Recurrent cells: one step from an input and a state to the next state."""

from collections.abc import Callable
from typing import Any, ClassVar

from pullback._base.errors import ArgumentTypeError, ShapeError
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import as_float, astype, zeros
from pullback._tensor.elementwise import tanh
from pullback._tensor.following import followed
from pullback._tensor.inspection import result_type
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._activations import relu, sigmoid
from pullback.nn._arguments import as_choice, as_size
from pullback.nn._deferred import Deferred, sized
from pullback.nn._layouts import TRANSPOSED, TorchTensor
from pullback.nn._module import Module

WEIGHTS, BIASES = ("weight_ih", "weight_hh"), ("bias_ih", "bias_hh")


class Cell(Module):
    """A step in two parts, of which the first can be done for a whole sequence at once.

    `weight_ih` is `(input_size, gates * hidden_size)`, and `weight_hh` has `hidden_size` rows.
    """

    _label: ClassVar[str]
    _gates: ClassVar[int]
    _state_names: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(self, input_size: int | None, hidden_size: int, bias: bool = True) -> None:
        self.hidden_size = hidden = as_integer(hidden_size, "hidden_size", least=1)
        width = self._gates * hidden
        self.weight_ih: Tensor | Deferred = Deferred((None, width))
        self.weight_hh = sized(Deferred(), (hidden, width), hidden)
        self.bias_ih, self.bias_hh = (
            sized(Deferred(), (width,), hidden) if bias else None for _ in BIASES
        )
        if size := as_size(input_size, "input_size"):
            self._size(size)

    @property
    def input_size(self) -> int | None:
        return self.weight_ih.shape[0] if isinstance(self.weight_ih, Tensor) else None

    @followed
    def __call__(self, x: Operand, state: Any = None) -> Any:
        """Return the state after `x`, which is `(batch, input_size)`. None stands for zeros."""
        x = as_float(x)
        weights = self._weights_for(x)
        projected = self._projected(x, weights)
        return self._packed(self._step(projected, self._parts(state, x.shape[:-1], x), weights))

    def _size(self, features: int) -> Tensor:
        shape = features, self.weight_hh.shape[1]
        if isinstance(self.weight_ih, Deferred):
            self.weight_ih = sized(self.weight_ih, shape, self.hidden_size)
        return self.weight_ih

    def _weights_for(self, x: Tensor) -> list[Tensor]:
        """Return the two weights, and then the two biases if there are any."""
        if not x.shape or self.input_size not in (None, x.shape[-1]):
            raise ShapeError(
                f"{type(self).__name__} expects {self.input_size or 'its'} features on the last "
                f"axis, but the input is {x.shape}.",
                hint="With None for input_size, it takes that from its first input.",
            )
        biases = [bias for bias in (self.bias_ih, self.bias_hh) if bias is not None]
        return [self._size(x.shape[-1]), self.weight_hh, *biases]

    def _parts(self, state: Any, batch: tuple[int, ...], x: Tensor) -> list[Tensor]:
        """Return a state as a list of tensors, in the dtype that a step will give."""
        shape, count = (*batch, self.hidden_size), len(self._state_names)
        dtype = result_type(x, self.weight_hh)
        if state is None:
            return [zeros(shape, dtype=dtype) for _ in range(count)]
        if count > 1 and not (isinstance(state, tuple | list) and len(state) == count):
            raise ArgumentTypeError(
                f"An LSTM's state is a pair (h, c), not a {type(state).__name__}."
            )
        parts = [astype(part, dtype) for part in (state if count > 1 else [state])]
        for name, part in zip(self._state_names, parts, strict=True):
            if part.shape != shape:
                raise ShapeError(
                    f"For an input of {x.shape}, the state's {name} must be {shape}, "
                    f"not {part.shape}."
                )
        return parts

    def _packed(self, parts: list[Tensor]) -> Any:
        return tuple(parts) if len(parts) > 1 else parts[0]

    def _projected(self, x: Tensor, weights: list[Tensor]) -> Tensor:
        """Return all of the gates' input that does not depend on the state."""
        return x @ weights[0] + (weights[2] + weights[3]) if weights[2:] else x @ weights[0]

    def _step(self, projected: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def _split(self, gates: Tensor) -> list[Tensor]:
        size = self.hidden_size
        return [gates[..., n * size : (n + 1) * size] for n in range(self._gates)]

    def _details(self) -> dict[str, Any]:
        """What a format with an op for this layer must know, besides the tensors."""
        return {}

    def _torch_layout(self) -> list[TorchTensor]:
        return [TorchTensor(name, (name,), TRANSPOSED) for name in WEIGHTS]

    def _settings(self) -> str:
        details = "".join(f", {name}={value!r}" for name, value in self._details().items())
        bias = ", bias=False" * (self.bias_ih is None)
        return f"{self.input_size}, {self.hidden_size}{bias}{details}"


class RNNCell(Cell):
    """`h = tanh(x @ weight_ih + bias_ih + h @ weight_hh + bias_hh)`, or `relu` of the same."""

    _label, _gates = "rnn", 1

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
    ) -> None:
        self.nonlinearity = as_choice(nonlinearity, "nonlinearity", ("tanh", "relu"))
        super().__init__(input_size, hidden_size, bias)

    def _step(self, projected: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        activation: Callable[[Tensor], Tensor] = tanh if self.nonlinearity == "tanh" else relu
        return [activation(state[0] @ weights[1] + projected)]

    def _details(self) -> dict[str, Any]:
        return {"nonlinearity": self.nonlinearity}


class LSTMCell(Cell):
    """`c = f * c + i * g`, then `h = o * tanh(c)`. The state is `(h, c)`.

    The weights' columns are the gates `i`, `f`, `g` and `o`: `g` is a tanh, and the rest sigmoids.
    """

    _label, _gates, _state_names = "lstm", 4, ("h", "c")

    def _step(self, projected: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        h, c = state
        i, f, g, o = self._split(h @ weights[1] + projected)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        return [sigmoid(o) * tanh(c), c]


class GRUCell(Cell):
    """`h = (1 - z) * n + z * h`, where `n = tanh(x @ W + b + r * (h @ U + c))`.

    The weights' columns are the sigmoid gates `r` and `z`, and then `n`.
    """

    _label, _gates = "gru", 3

    def _projected(self, x: Tensor, weights: list[Tensor]) -> Tensor:
        return x @ weights[0] + weights[2] if weights[2:] else x @ weights[0]

    def _step(self, projected: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        (h,), (r, z, n) = state, self._split(projected)
        of_r, of_z, of_n = self._split(
            h @ weights[1] + weights[3] if weights[2:] else h @ weights[1]
        )
        n = tanh(n + sigmoid(r + of_r) * of_n)
        return [n + sigmoid(z + of_z) * (h - n)]
