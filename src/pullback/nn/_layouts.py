"""How a layer says what PyTorch calls its tensors, and how PyTorch arranges them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pullback._graph.types import Array


class TorchLayout(NamedTuple):
    """A rearrangement and its inverse. Each raises `ValueError` for a shape that cannot fit."""

    from_torch: Callable[[Array], Array]
    to_torch: Callable[[Array], Array]


SAME = TorchLayout(np.asarray, np.asarray)
TRANSPOSED = TorchLayout(np.transpose, np.transpose)


class TorchTensor(NamedTuple):
    """One of PyTorch's tensors. `name` and `paths` are relative to the layer.

    It holds the tensors at `paths`, joined on its first axis. With no paths, loading ignores it.
    With no name, PyTorch's files leave those tensors out.
    """

    name: str
    paths: tuple[str, ...]
    layout: TorchLayout = SAME
