# ruff: noqa: F401
from pullback.nn._attention import attention
from pullback.nn._embedding import Embedding
from pullback.nn._losses import cross_entropy, mse_loss
