"""Trading channels for space, with the channels in PyTorch's order."""

from pullback._base.errors import ShapeError
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import as_tensor
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._module import Module
from pullback.nn._windows import require_rank


class PixelShuffle(Module):
    """`(batch, height, width, channels * r * r)` to `(batch, height * r, width * r, channels)`."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = as_integer(upscale_factor, "upscale_factor", least=1)

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x, r = as_tensor(x), self.upscale_factor
        require_rank(x, "PixelShuffle", 2)
        batch, height, width, channels = x.shape
        if channels % (r * r):
            raise ShapeError(
                f"PixelShuffle({r}) needs a multiple of {r * r} channels on the last axis, but the "
                f"input is {x.shape}."
            )
        blocks = x.reshape(batch, height, width, channels := channels // (r * r), r, r)
        return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(batch, height * r, width * r, channels)
