# ruff: noqa: F401
from pullback._tensor.contraction import vecdot
from pullback._tensor.cumulative import cumulative_prod, cumulative_sum, prod
from pullback._tensor.einsum import einsum, tensordot
from pullback._tensor.ordering import argsort, isin, searchsorted, sort, top_k
from pullback._tensor.unique import unique_all, unique_counts, unique_inverse, unique_values
