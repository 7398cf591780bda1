# ruff: noqa: F401
from pullback.nn._attention import attention
from pullback.nn._cache import KeyValueCache
from pullback.nn._cells import GRUCell, LSTMCell, RNNCell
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
from pullback.nn._multihead import MultiheadAttention
from pullback.nn._recurrent import GRU, LSTM, RNN, Recurrent
from pullback.nn._rotary import rotary
from pullback.nn._transformer import TransformerBlock
