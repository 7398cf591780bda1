"""State that is not trained."""

from pullback._tensor.tensor import Tensor


class Buffer(Tensor):
    """State of a module that is saved but not trained, such as a running mean.

    It reads as a tensor. Assigning to its attribute changes its value, and it stays a buffer.

    To keep its old value across an assignment, use `copy.copy`.
    """

    __slots__ = ()

    @property
    def _is_parameter(self) -> bool:
        return False
