"""Complex tensors as real ones that have the two parts on a last axis, and back."""

from pullback._graph.types import Dtype, is_complex
from pullback._tensor.elementwise import complex
from pullback._tensor.shape import stack
from pullback._tensor.tensor import Tensor


def packed(x: Tensor) -> Tensor:
    """A real tensor is returned as it is."""
    return stack([x.real, x.imag], axis=-1) if is_complex(x.dtype) else x


def unpacked(x: Tensor, dtype: Dtype) -> Tensor:
    """Undo `packed`, for a tensor that had `dtype`."""
    return complex(x[..., 0], x[..., 1]) if is_complex(dtype) else x
