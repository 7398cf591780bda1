import math

import numpy as np

from pullback._backends.reference import elementwise
from pullback._graph import ops
from pullback._graph.node import RuleTable
from pullback._graph.ops import composite
from pullback._graph.types import Array, Shape

rules = RuleTable(
    {
        composite.sigmoid: lambda x: 1 / (1 + np.exp(-x.astype(np.float64))),
        composite.safe_sqrt: np.sqrt,
        composite.softplus: lambda x: np.logaddexp(x.astype(np.float64), 0),
    }
)


@rules.of(composite.normalize)
def _normalize(x: Array, *, axes: Shape, centred: bool, eps: float) -> list[Array]:
    x, count = x.astype(np.float64), math.prod(x.shape[axis] for axis in axes)
    mean = x.sum(axes, keepdims=True) / count
    mean = mean if centred else np.zeros_like(mean)
    variance = np.square(x - mean).sum(axes, keepdims=True) / count
    return [(x - mean) / np.sqrt(variance + eps), mean, variance]


@rules.of(composite.gelu)
def _gelu(x: Array, *, approximate: bool) -> Array:
    x = x.astype(np.float64)
    if approximate:
        odd = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        odd = elementwise.rules[ops.erf](x / math.sqrt(2))
    return np.asarray(x * (1 + odd) / 2)
