"""Recurrent layers. ONNX's gates are in the orders `i o f c` and `z r h`."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from pullback._tensor import elementwise
from pullback._tensor.creation import zeros
from pullback._tensor.shape import moveaxis, stack, unstack
from pullback._tensor.tensor import Tensor
from pullback.nn._activations import relu, sigmoid
from pullback.nn._recurrent import Recurrent
from pullback.onnx._import.rules.indexing import reversed_within
from pullback.onnx._import.table import imports

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Literal["Sigmoid", "Tanh", "Relu"]
Functions: TypeAlias = Sequence[Callable[[Tensor], Tensor]]
# From the side, the activations, the input's share, the state, and the state's weight and bias.
Cell: TypeAlias = Callable[[int, Functions, Tensor, list[Tensor], Tensor, Tensor], list[Tensor]]

_ACTIVATIONS = {"Sigmoid": sigmoid, "Tanh": elementwise.tanh, "Relu": relu}


def _layer(
    cell: Cell,
    functions: Functions,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    starts: Sequence[Tensor | None],
    direction: Direction,
    layout: int,
) -> list[Tensor]:
    x, input_weight, state_weight, bias, lengths = operands
    x = x if layout else moveaxis(x, 0, 1)
    sides, gates, width = state_weight.shape
    bias = zeros((sides, 2 * gates), dtype=x.dtype) if bias is None else bias
    rest = zeros((len(x), width), dtype=x.dtype)

    def in_order(steps: Tensor, side: int) -> Tensor:
        if direction != "reverse" and side == 0:
            return steps
        if lengths is None:
            return steps[:, ::-1]
        return reversed_within(steps, lengths, batch_axis=0, time_axis=1)

    def one_way(side: int) -> list[Tensor]:
        own = functions[side * len(functions) // 2 :]
        weight, state_bias = state_weight[side].T, bias[side, gates:]
        recurrent = Recurrent(
            lambda share, state: cell(side, own, share, state, weight, state_bias)
        )
        state = [+rest if each is None else unstack(each, axis=layout)[side] for each in starts]
        shares = in_order(x, side) @ input_weight[side].T + bias[side, :gates]
        outputs, last = recurrent(shares, state, lengths=lengths)
        return [in_order(outputs, side), *last]

    outputs, *states = zip(*map(one_way, range(sides)), strict=True)
    joined = stack(outputs, axis=2)
    return [
        joined if layout else moveaxis(joined, 0, 2),
        *[stack(each, axis=layout) for each in states],
    ]


def _functions(names: list[Activation], limit: float | None) -> Functions:
    """The second half of them serves the second direction, if there is one."""

    def clipped(function: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
        return function if limit is None else lambda x: function(elementwise.clip(x, -limit, limit))

    return [clipped(_ACTIVATIONS[name]) for name in names]


def _gates(x: Tensor, count: int) -> Sequence[Tensor]:
    return unstack(x.reshape(*x.shape[:-1], count, x.shape[-1] // count), axis=-2)


@imports("RNN", since=7)
def _rnn(
    x: Tensor,
    input_weight: Tensor,
    state_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    start: Tensor | None = None,
    *,
    activations: list[Activation] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    def cell(
        side: int, f: Functions, share: Tensor, state: list[Tensor], weight: Tensor, bias: Tensor
    ) -> list[Tensor]:
        return [f[0](share + state[0] @ weight + bias)]

    functions = _functions(activations or ["Tanh"] * 2, clip)
    operands = x, input_weight, state_weight, bias, lengths
    return _layer(cell, functions, operands, [start], direction, layout)


@imports("GRU", since=7)
def _gru(
    x: Tensor,
    input_weight: Tensor,
    state_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    start: Tensor | None = None,
    *,
    activations: list[Activation] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    def cell(
        side: int, f: Functions, share: Tensor, state: list[Tensor], weight: Tensor, bias: Tensor
    ) -> list[Tensor]:
        [hidden], width = state, len(weight)
        (x_keep, x_reset, x_new), (h_keep, h_reset, h_new) = (
            _gates(share, 3),
            _gates(hidden @ weight + bias, 3),
        )
        keep, reset = f[0](x_keep + h_keep), f[0](x_reset + h_reset)
        if linear_before_reset:
            h_new = reset * h_new
        else:
            h_new = (reset * hidden) @ weight[:, -width:] + bias[-width:]
        return [(1 - keep) * f[1](x_new + h_new) + keep * hidden]

    functions = _functions(activations or ["Sigmoid", "Tanh"] * 2, clip)
    operands = x, input_weight, state_weight, bias, lengths
    return _layer(cell, functions, operands, [start], direction, layout)


@imports("LSTM", since=7)
def _lstm(
    x: Tensor,
    input_weight: Tensor,
    state_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    start: Tensor | None = None,
    first_memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: list[Activation] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    input_forget: Literal[0] = 0,
) -> list[Tensor]:
    def cell(
        side: int, f: Functions, share: Tensor, state: list[Tensor], weight: Tensor, bias: Tensor
    ) -> list[Tensor]:
        def gate(total: Tensor, number: int, memory: Tensor) -> Tensor:
            return f[0](
                total if peepholes is None else total + _gates(peepholes[side], 3)[number] * memory
            )

        hidden, memory = state
        write, show, keep, new = _gates(share + hidden @ weight + bias, 4)
        memory = gate(keep, 2, memory) * memory + gate(write, 0, memory) * f[1](new)
        return [gate(show, 1, memory) * f[2](memory), memory]

    functions = _functions(activations or ["Sigmoid", "Tanh", "Tanh"] * 2, clip)
    operands = x, input_weight, state_weight, bias, lengths
    return _layer(cell, functions, operands, [start, first_memory], direction, layout)
