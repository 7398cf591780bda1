"""The rules for PyTorch's operators, by family. Importing this fills the table."""

from pullback._pytorch.rules import (  # noqa: F401
    composite,
    contraction,
    control,
    drawing,
    elementwise,
    indexing,
    recurrent,
    reduction,
    shape,
    spectral,
    window,
)
