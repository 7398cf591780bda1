"""Importing this package fills the table of rules."""

from pullback._autodiff.rules import contraction, elementwise, indexing, reduction, shape, window
from pullback._autodiff.rules.table import RULES

__all__ = ["RULES", "contraction", "elementwise", "indexing", "reduction", "shape", "window"]
