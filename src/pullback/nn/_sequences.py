"""Checks of the arguments that the layers for sequences share."""

from pullback._errors import ArgumentError
from pullback._tensor.arguments import as_integer


def as_size(size: int | None, name: str) -> int | None:
    return None if size is None else as_integer(size, name, least=1)


def require_batch_first(batch_first: bool) -> None:
    """The argument is there so that PyTorch's calls work, and the later ones keep their places."""
    if not batch_first:
        raise ArgumentError(
            "Sequences are always (batch, time, features), so batch_first cannot be False.",
            hint="Use pb.moveaxis(x, 0, 1) on a time-first input.",
        )
