from typing import Any

from pullback._graph import ops
from pullback._graph.ops import Geometry
from pullback._tensor.applying import apply
from pullback._tensor.elementwise import conj
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import vjp_of


@vjp_of(ops.matmul, 0)
def _left(seed: Tensor, y: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return apply(ops.matmul, seed, conj(right).mT)


@vjp_of(ops.matmul, 1)
def _right(seed: Tensor, y: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return apply(ops.matmul, conj(left).mT, seed)


# The three convolution ops are the partial derivatives of one product of an input, a weight and
# an output. So the rule for any operand is the op that gives that operand from the other two.
_GIVES = {
    ops.convolution: ("output", ("input", "weight")),
    ops.convolution_input_gradient: ("input", ("output", "weight")),
    ops.convolution_weight_gradient: ("weight", ("input", "output")),
}


def _register(op: Any) -> None:
    result_role, roles = _GIVES[op]

    @vjp_of(op, None)
    def _convolution(
        seed: Tensor, y: Tensor, *operands: Tensor, geometry: Geometry, input: int, **_: Any
    ) -> Tensor:
        known = {result_role: seed, **dict(zip(roles, operands, strict=True))}
        other, needs = next(
            (o, needs) for o, (role, needs) in _GIVES.items() if role == roles[input]
        )
        shape = {} if other is ops.convolution else {"shape": operands[input].shape}
        return apply(other, *(known[role] for role in needs), geometry=geometry, **shape)


for _op in _GIVES:
    _register(_op)
