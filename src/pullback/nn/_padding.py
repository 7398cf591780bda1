"""Margins around the spatial axes."""

from collections.abc import Sequence

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph.traced_sizes import coincide
from pullback._tensor.arguments import as_integers
from pullback._tensor.creation import as_tensor
from pullback._tensor.following import followed
from pullback._tensor.padding import pad
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._arguments import as_choice, as_number, require_axes
from pullback.nn._module import Module
from pullback.nn._windows import Sizes

# PyTorch's names, and those of `pad`.
PADDING_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def padded(
    x: Tensor, widths: Sequence[tuple[int, ...]], mode: str = "constant", value: float = 0
) -> Tensor:
    """Add `(before, after)` to each of the last spatial axes."""
    if all(coincide(pair, (0, 0)) for pair in widths):
        return x
    every = [*[(0, 0)] * (x.ndim - 1 - len(widths)), *widths, (0, 0)]
    return pad(x, every, PADDING_MODES.get(mode, mode), constant_values=value)


class Pad(Module):
    """Pad the spatial axes of `(batch, *space, channels)`.

    `padding` is one width for every side, or pairs that start from the last spatial axis, as in
    PyTorch: `(left, right, top, bottom)`. `mode` is "constant", "reflect", "replicate" or
    "circular".
    """

    def __init__(self, padding: Sizes, mode: str = "constant", value: float = 0) -> None:
        self.padding = as_integers(padding, "padding")
        if min(self.padding, default=-1) < 0 or (len(self.padding) % 2 and len(self.padding) > 1):
            raise ArgumentError(
                f"padding must be one width, or two for each axis, and none negative: {padding!r}."
            )
        self.mode = as_choice(mode, "mode", ["constant", *PADDING_MODES])
        as_number(value, "value")
        self.value = value

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        require_axes(self, x, 3)
        sides = self.padding * (2 * (x.ndim - 2) if len(self.padding) == 1 else 1)
        if len(sides) > 2 * (x.ndim - 2):
            raise ShapeError(f"padding {sides} is for more spatial axes than {x.shape} has.")
        widths = list(zip(sides[::2], sides[1::2], strict=True))[::-1]
        return padded(x, widths, self.mode, self.value)
