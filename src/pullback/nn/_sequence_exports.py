# ruff: noqa: F401
from pullback.nn._attention import attention
from pullback.nn._embedding import Embedding
from pullback.nn._losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    hinge_loss,
    huber_loss,
    kl_div,
    l1_loss,
    log_cosh_loss,
    mse_loss,
    poisson_nll_loss,
)
