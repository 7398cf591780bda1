# ruff: noqa: F401
from pullback.nn._losses import cross_entropy, mse_loss
