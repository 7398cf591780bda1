"""Importing this package fills the table of rules."""

from pullback._transforms.autodiff.rules import (
    attention,
    collective,
    composite,
    contraction,
    control,
    custom,
    elementwise,
    foreign,
    fourier,
    indexing,
    linalg,
    ordering,
    placement,
    reduction,
    roots,
    scan,
    shape,
    spectral,
    window,
)
from pullback._transforms.autodiff.table import RULES

__all__ = ["RULES"]
