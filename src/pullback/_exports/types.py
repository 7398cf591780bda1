# ruff: noqa: F401
from pullback._autodiff.derivatives import (
    gradient,
    value_with_gradient,
    value_with_pullback,
    without_derivative,
)
