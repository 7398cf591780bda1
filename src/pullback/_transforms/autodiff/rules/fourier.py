"""The transpose of each transform is its inverse, with mirrored terms counted once."""

from collections.abc import Sequence

from pullback._graph import ops
from pullback._graph.ops import fourier
from pullback._tensor.applying import apply, apply_several
from pullback._tensor.elementwise import where
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import Cotangents, Seeds, joint_vjp_of, or_zeros

Tensors = Sequence[Tensor]


@joint_vjp_of(fourier.fft)
def _fft(seeds: Seeds, results: Tensors, inputs: Tensors, wanted: list[int]) -> Cotangents:
    real, imag = map(or_zeros, seeds, results)
    of_imag, of_real = apply_several(fourier.fft, imag, real)
    return {0: of_real, 1: of_imag}


@joint_vjp_of(fourier.rfft)
def _rfft(seeds: Seeds, results: Tensors, inputs: Tensors, wanted: list[int]) -> Cotangents:
    length = inputs[0].shape[-1]
    halved = [where(_has_twin(length), x * 0.5, x) for x in map(or_zeros, seeds, results)]
    return {0: apply(fourier.irfft, *halved, length=length)}


@joint_vjp_of(fourier.irfft)
def _irfft(
    seeds: Tensors, results: Tensors, inputs: Tensors, wanted: list[int], *, length: int
) -> Cotangents:
    (real, imag), has_twin = apply_several(fourier.rfft, seeds[0]), _has_twin(length)
    return {0: where(has_twin, 2 * real, real), 1: where(has_twin, 2 * imag, 0)}


def _has_twin(length: int) -> Tensor:
    terms = apply(ops.iota, shape=(length // 2 + 1,))
    return (terms > 0) & (2 * terms < length)
