"""Layers that run cells along `(batch, time, features)`."""

from collections.abc import Callable
from typing import Any, ClassVar

from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError
from pullback._capture.bodies import labelled
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import arange, as_float, as_tensor, constant
from pullback._tensor.elementwise import where
from pullback._tensor.following import followed
from pullback._tensor.indexing import checked
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.shape import concat, moveaxis, stack
from pullback._tensor.tensor import Operand, Tensor
from pullback._transforms.control.loops import scan
from pullback.nn._arguments import as_choice, require_batch_first
from pullback.nn._cells import BIASES, WEIGHTS, Cell, GRUCell, LSTMCell, RNNCell
from pullback.nn._dropout import Dropout
from pullback.nn._layouts import SAME, TRANSPOSED, TorchTensor
from pullback.nn._module import Module


class Recurrent(Module):
    """A stack of layers, each a cell, or a pair of cells of which the second runs backwards.

    A cell is `cell(x, state) -> state`, and its output is the first tensor of that state. Unless
    it is given a state, it starts from `cell.initial_state(batch_size)`. `dropout` acts between
    the layers.

    A state is any tree of tensors with the batch axis first. The loop is a `pb.scan`, so a long
    sequence takes no longer to compile.

    ```python
    class Leaky(nn.Module):
        def __init__(self, width):
            self.linear = nn.Linear(None, width)

        def initial_state(self, batch_size):
            return pb.zeros((batch_size, self.linear.out_features))

        def __call__(self, x, state):
            return 0.9 * state + 0.1 * pb.tanh(self.linear(x))

    outputs, state = nn.Recurrent(Leaky(4))(pb.ones((2, 5, 3)), lengths=[5, 2])
    assert outputs.shape == (2, 5, 4)
    ```
    """

    def __init__(self, *layers: Any, dropout: float = 0.0) -> None:
        groups = [list(each) if isinstance(each, tuple | list) else [each] for each in layers]
        self.cells = [cell for group in groups for cell in group]
        is_cell = [callable(cell) and not isinstance(cell, type) for cell in self.cells]
        if not groups or not all(is_cell) or any(len(group) not in (1, 2) for group in groups):
            raise ArgumentTypeError(
                "Each layer of Recurrent must be a cell, or a pair of cells.",
                hint="For example, Recurrent((forwards, backwards), nn.GRUCell(None, 8)).",
            )
        self.directions = tuple(map(len, groups))
        self.dropout = Dropout(dropout) if dropout else None

    def __call__(
        self, x: Operand, state: Any = None, *, lengths: "Operand | None" = None
    ) -> tuple[Tensor, Any]:
        """Return the last layer's output at every step, and the last state.

        The state is a list with that of each cell, or if there is one cell, its own. From step
        `lengths[n]` on, sequence `n` leaves its state as it is, and has outputs of zero.
        """
        x = as_float(x)
        if x.ndim < 3:
            raise ShapeError(
                f"{type(self).__name__} expects (batch, time, features), not {x.shape}.",
                hint="For one sequence use x[None], and for one feature x[..., None].",
            )
        lengths = None if lengths is None else _checked_lengths(as_tensor(lengths), x)
        starts, ends = iter(zip(self.cells, self._unpacked(state, x), strict=True)), []
        for layer, count in enumerate(self.directions):
            x = self.dropout(x) if layer and self.dropout else x
            runs = [_run(*next(starts), x, lengths, reverse=bool(way)) for way in range(count)]
            ends += [end for _, end in runs]
            x = concat([outputs for outputs, _ in runs], axis=-1) if count > 1 else runs[0][0]
        return x, self._packed(ends)

    def _unpacked(self, state: Any, x: Tensor) -> list[Any]:
        count = len(self.cells)
        if state is None or count == 1:
            return [state] * count
        if not isinstance(state, list | tuple) or len(state) != count:
            raise ArgumentError(f"The state must be a list with that of each of {count} cells.")
        return list(state)

    def _packed(self, states: list[Any]) -> Any:
        return states if len(states) > 1 else states[0]

    def _settings(self) -> str:
        return f"directions={self.directions}" * (max(self.directions) > 1)


def _checked_lengths(lengths: Tensor, x: Tensor) -> Tensor:
    if lengths.shape != x.shape[:1]:
        raise ShapeError(
            f"An input of {x.shape} needs lengths of {x.shape[:1]}, not {lengths.shape}."
        )
    return checked(lengths, x.shape[1] + 1, "length")


def _run(
    cell: Any, state: Any, x: Tensor, lengths: Tensor | None, reverse: bool
) -> tuple[Tensor, Any]:
    if type(cell).__call__ is Cell.__call__:
        outputs, *last = _run_in_two_parts(cell, state, x, lengths, reverse)
        return outputs, cell._packed(last)
    if state is None and isinstance(cell, Cell):
        state = cell._packed(cell._parts(None, x.shape[:1], x))
    elif state is None and not hasattr(cell, "initial_state"):
        raise ArgumentTypeError(
            f"The cell {getattr(cell, '__name__', type(cell).__name__)} has no first state.",
            hint="Give it a method initial_state(batch_size), or pass the state.",
        )
    return _along(
        cell, cell.initial_state(x.shape[0]) if state is None else state, x, lengths, reverse
    )


@followed
def _run_in_two_parts(
    cell: Cell, state: Any, x: Tensor, lengths: Tensor | None, reverse: bool
) -> tuple[Tensor, ...]:
    """Multiply all the inputs at once, so that the loop has only the product with the state."""
    if x.ndim != 3:
        raise ShapeError(
            f"{type(cell).__name__} runs along (batch, time, features), not {x.shape}."
        )
    weights, parts = cell._weights_for(x), cell._parts(state, x.shape[:1], x)
    count, has_lengths = len(weights), lengths is not None

    def layer(x: Tensor, *tensors: Tensor) -> list[Tensor]:
        weights, rest = list(tensors[:count]), list(tensors[count:])
        lengths = rest.pop() if has_lengths else None
        outputs, last = _along(
            lambda projected, state: cell._step(projected, state, weights),
            rest,
            x,
            lengths,
            reverse,
            lambda x: cell._projected(x, weights),
        )
        return [outputs, *last]

    tensors = [x, *weights, *parts, *([] if lengths is None else [lengths])]
    details = {"bias": count > 2, "lengths": has_lengths, "reverse": reverse, **cell._details()}
    return tuple(labelled(cell._label, layer, *tensors, **details))


def _along(
    cell: Callable[[Tensor, Any], Any],
    state: Any,
    x: Tensor,
    lengths: Tensor | None,
    reverse: bool,
    prepare: Callable[[Tensor], Tensor] = lambda x: x,
) -> tuple[Tensor, Any]:
    x = moveaxis(x, 1, 0)
    within = None if lengths is None else arange(x.shape[0])[:, None] < lengths

    def step(state: Any, inputs: tuple[Tensor, Tensor | None]) -> tuple[Any, Tensor]:
        x, within = inputs
        following = cell(x, state)
        if (output := next(iter(leaves(following).values()), None)) is None:
            raise ArgumentTypeError(f"A cell must return its next state, not {following!r}.")
        if within is not None:
            following = map_leaves(lambda *xs: _chosen(within, *xs), following, state)
        return following, output

    # Padding may hold anything, and a NaN there would reach the weights' gradients.
    state, outputs = scan(step, state, (prepare(_zeroed(within, x)), within), reverse=reverse)
    return moveaxis(_zeroed(within, outputs), 0, 1), state


def _chosen(within: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    if x.shape[: within.ndim] != within.shape:
        raise ShapeError(f"With lengths, the batch must be the state's first axis, not {x.shape}.")
    return where(within.reshape(within.shape + (1,) * (x.ndim - within.ndim)), x, otherwise)


def _zeroed(within: Tensor | None, x: Tensor) -> Tensor:
    return x if within is None else _chosen(within, x, constant(0, x.dtype))


class _CellStack(Recurrent):
    """Layers of one kind of cell. Each tensor of the state is `(cells, batch, hidden_size)`."""

    _cell: ClassVar[type[Cell]]

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        require_batch_first(batch_first)
        ways, later = 1 + bool(bidirectional), as_integer(num_layers, "num_layers", least=1) - 1
        self.hidden_size = as_integer(hidden_size, "hidden_size", least=1)
        sizes = [input_size, *[ways * self.hidden_size] * later]
        layers = [[self._cell(size, hidden_size, bias) for _ in range(ways)] for size in sizes]
        super().__init__(*layers, dropout=dropout)

    @property
    def input_size(self) -> int | None:
        size: int | None = self.cells[0].input_size
        return size

    @property
    def num_layers(self) -> int:
        return len(self.directions)

    @property
    def bidirectional(self) -> bool:
        return self.directions[0] == 2

    def _unpacked(self, state: Any, x: Tensor) -> list[Any]:
        if state is None:
            return [None] * len(self.cells)
        first = self.cells[0]
        parts = first._parts(state, (len(self.cells), x.shape[0]), x)
        return [first._packed([part[n] for part in parts]) for n in range(len(self.cells))]

    def _packed(self, states: list[Any]) -> Any:
        is_pair = isinstance(states[0], tuple)
        return tuple(map(stack, zip(*states, strict=True))) if is_pair else stack(states)

    def _torch_layout(self) -> list[TorchTensor]:
        suffixes = [
            f"_l{layer}" + "_reverse" * way
            for layer, ways in enumerate(self.directions)
            for way in range(ways)
        ]
        return [
            TorchTensor(
                name + suffix, (f"cells.{n}.{name}",), TRANSPOSED if name in WEIGHTS else SAME
            )
            for n, suffix in enumerate(suffixes)
            for name in (*WEIGHTS, *BIASES)
        ]

    def _settings(self) -> str:
        layers = f", num_layers={self.num_layers}" * (self.num_layers > 1)
        ways = ", bidirectional=True" * self.bidirectional
        return f"{self.input_size}, {self.hidden_size}{layers}{ways}"


class LSTM(_CellStack):
    """Layers of `LSTMCell`: `outputs, (h, c) = lstm(x, state=None, lengths=None)`.

    `x` is `(batch, time, input_size)`, and `outputs` `(batch, time, directions * hidden_size)`.
    `h` and `c` are `(num_layers * directions, batch, hidden_size)`.
    """

    _cell = LSTMCell


class GRU(_CellStack):
    """Layers of `GRUCell`: `outputs, h = gru(x, state=None, lengths=None)`, shaped as an LSTM's."""

    _cell = GRUCell


class RNN(_CellStack):
    """Layers of `RNNCell`: `outputs, h = rnn(x, state=None, lengths=None)`, shaped as an LSTM's."""

    _cell = RNNCell

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        nonlinearity = as_choice(nonlinearity, "nonlinearity", ("tanh", "relu"))
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        )
        for cell in self.cells:
            cell.nonlinearity = nonlinearity
