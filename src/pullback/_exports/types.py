# ruff: noqa: F401
from pullback._autodiff.checking import check_gradient
from pullback._autodiff.custom import custom_derivative, derivative_of
from pullback._autodiff.derivatives import (
    gradient,
    value_with_gradient,
    value_with_pullback,
    without_derivative,
)
from pullback._autodiff.moves import move
from pullback._autodiff.nans import find_nans
from pullback._autodiff.structs import differentiable, no_derivative
