"""The lazy `Tensor`, its functions, and trees of tensors."""

from pullback._tensor import operators as operators  # It completes the class.
