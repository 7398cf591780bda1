"""Recurrent layers, on our own cells. Each runs as one loop, whatever the length."""

import functools

from pullback._pytorch.rules.drawing import dropout as dropped
from pullback._pytorch.table import converts, layer_with
from pullback._tensor.shape import moveaxis, stack
from pullback._tensor.tensor import Tensor
from pullback.nn._cells import Cell, GRUCell, LSTMCell, RNNCell
from pullback.nn._recurrent import Recurrent

_CELLS: dict[str, type[Cell]] = {"lstm": LSTMCell, "gru": GRUCell, "rnn": RNNCell}


def _cell(kind: str, *tensors: Tensor | None) -> Cell:
    name, _, nonlinearity = kind.partition("_")
    weight_ih, weight_hh, bias_ih, bias_hh = (*tensors, None, None)[:4]
    assert weight_ih is not None and weight_hh is not None
    weights = {"weight_ih": weight_ih.T, "weight_hh": weight_hh.T}
    settings = {"hidden_size": weight_hh.shape[1], "nonlinearity": nonlinearity}
    return layer_with(_CELLS[name], bias_ih=bias_ih, bias_hh=bias_hh, **weights, **settings)


@converts("pullback.recurrent", is_random=True)
def _layers(
    kind: str,
    x: Tensor,
    state: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    count, ways = 2 + 2 * has_biases, 1 + bidirectional
    cells = [_cell(kind, *params[n : n + count]) for n in range(0, len(params), count)]
    starts = [cell._packed([part[n] for part in state]) for n, cell in enumerate(cells)]
    between = functools.partial(dropped, p=dropout, train=train)
    layers = layer_with(Recurrent, cells=cells, directions=(ways,) * num_layers, dropout=between)
    y, last = layers(x if batch_first else moveaxis(x, 0, 1), layers._packed(starts))
    ends = [end if isinstance(end, tuple) else (end,) for end in (last if cells[1:] else [last])]
    return [y if batch_first else moveaxis(y, 0, 1), *map(stack, zip(*ends, strict=True))]
