from pullback._graph.ops import placement
from pullback._tensor.applying import apply
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import vjp_of


@vjp_of(placement.to_device)
@vjp_of(placement.beside)
def _copy_back(seed: Tensor, y: Tensor, x: Tensor, *other: Tensor, **attributes: str) -> Tensor:
    return apply(placement.beside, seed, x)
