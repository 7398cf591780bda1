"""Layers that standardise their input, and then scale and shift it."""

import math
from collections.abc import Iterable
from typing import Any

from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph import ops
from pullback._graph.ops import composite
from pullback._graph.types import HALVES, Shape, float64
from pullback._runtime.context import node_of, rebind
from pullback._tensor.applying import apply, apply_several, assign
from pullback._tensor.arguments import as_integer, as_integers
from pullback._tensor.conversions import is_symbolic
from pullback._tensor.creation import as_float, astype, constant, ones, widened, zeros
from pullback._tensor.elementwise import sqrt
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback.distributed._shards import batch, moments
from pullback.nn._arguments import as_number, as_size, require_axes, require_channels
from pullback.nn._buffer import Buffer
from pullback.nn._deferred import Deferred, Pattern, sized
from pullback.nn._layouts import TorchTensor
from pullback.nn._module import Module
from pullback.nn._windows import Sizes

_TENSORS = ("weight", "bias", "running_mean", "running_var")


class _Norm(Module):
    """`weight` and `bias` are None where the layer has none."""

    def __init__(self, shape: Pattern, eps: float, weight: bool, bias: bool) -> None:
        self.eps: Any = as_number(eps, "eps", least=0)
        self.weight: Any = Deferred(shape, ones) if weight else None
        self.bias: Any = Deferred(shape, zeros) if weight and bias else None
        self._declared = shape

    @property
    def _shape(self) -> Pattern:
        """The shape of the last axes, as given, or as a first input or loaded weights set it."""
        tensors = [x for name in _TENSORS if isinstance(x := vars(self).get(name), Tensor)]
        return tensors[0].shape if tensors else self._declared

    @property
    def affine(self) -> bool:
        return self.weight is not None

    def _size(self, shape: Pattern) -> None:
        sizes = tuple(size for size in shape if size is not None)
        for name in _TENSORS if sizes == shape else ():
            if isinstance(deferred := vars(self).get(name), Deferred):
                setattr(self, name, sized(deferred, sizes))

    def _with_channels(self, x: Operand, least_axes: int) -> Tensor:
        x = as_float(x)
        require_axes(self, x, least_axes)
        require_channels(self, x, self._shape[0])
        self._size(x.shape[-1:])
        return x

    def _normalized(self, x: Tensor, axes: Iterable[int], centred: bool = True) -> list[Tensor]:
        """Return the standardised input, its mean and its variance. Sums take 32 bits or more."""
        options = {"axes": tuple(axes), "centred": centred, "eps": self._eps_for(x)}
        return apply_several(composite.normalize, widened(x), **options)

    def _eps_for(self, x: Tensor) -> float:
        return float(self.eps)

    def _scaled(self, y: Tensor, x: Tensor) -> Tensor:
        y = y if self.weight is None else y * self.weight
        return _narrowed(y if self.bias is None else y + self.bias, x)


def _narrowed(y: Tensor, x: Tensor) -> Tensor:
    return astype(y, x.dtype) if x.dtype in HALVES else y


class BatchNorm(_Norm):
    """Standardise each channel of `(batch, ..., channels)` over all the other axes.

    Training uses the batch's statistics, and moves `running_mean` and `running_var` towards them
    by `momentum`; with None they are the mean over all batches. Evaluation uses the running ones.
    With `shared`, the batch is that of all processes together, and not this one's part of it.

    `running_var` uses the unbiased variance. Training on a single value for each channel is an
    error, which leaves the statistics unchanged.
    """

    def __init__(
        self,
        num_features: int | None = None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        shared: bool = False,
    ) -> None:
        shape = (as_size(num_features, "num_features"),)
        super().__init__(shape, eps, affine, affine)
        self.momentum = None if momentum is None else as_number(momentum, "momentum", 0, 1)
        self.track_running_stats, self.shared = track_running_stats, shared
        self.running_mean: Any = None
        self.running_var: Any = None
        if track_running_stats:
            self.running_mean = Deferred(shape, zeros, is_buffer=True)
            self.running_var = Deferred(shape, ones, is_buffer=True)
            if momentum is None:
                self.num_batches_tracked: Tensor = Buffer(0)
        self._size(shape)

    @property
    def num_features(self) -> int | None:
        return self._shape[0]

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = self._with_channels(x, least_axes=2)
        if not self.training and self.running_mean is not None:
            y = (widened(x) - self.running_mean) * self._scale(self.running_var)
            return _narrowed(y if self.bias is None else y + self.bias, x)
        mean, variance, correction = self._statistics(x)
        if self.running_mean is not None:
            self._track(mean, variance * correction)
        # With the weight folded into the scale, and the mean's derivative carried by a shift that
        # is zero, all three gradients share two sums over the batch, where they would need four.
        scale, centre = self._scale(variance), apply(ops.without_derivative, mean)
        shift = (centre - mean) * scale
        y = (widened(x) - centre) * scale + (shift if self.bias is None else shift + self.bias)
        return _narrowed(y, x)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the batch's mean and variance, and the factor that makes the latter unbiased."""
        problem = "BatchNorm needs more than one value a channel"
        if self.shared and batch.parts > 1:
            total, mean, variance = moments(widened(x), range(x.ndim - 1))
            variance = apply(ops.checked, variance, total > 1, message=f"{problem}.")
            return mean, variance, astype(total / (total - 1), variance.dtype)
        if (count := math.prod(x.shape[:-1])) < 2:
            raise ShapeError(
                f"{problem}, but the input is {x.shape}.",
                hint="Use model.eval() to predict, or drop_last=True to skip a short last batch.",
            )
        _, mean, variance = self._normalized(x, range(x.ndim - 1))
        return mean, variance, constant(count / (count - 1), variance.dtype)

    def _scale(self, variance: Tensor) -> Tensor:
        deviation = sqrt(widened(variance) + self.eps)
        return (constant(1, deviation.dtype) if self.weight is None else self.weight) / deviation

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        share: Tensor | float | None = self.momentum
        if share is None:
            if "num_batches_tracked" not in vars(self):  # The momentum was changed to None.
                self.num_batches_tracked = Buffer(0)
            self.num_batches_tracked += 1
            share = 1 / self.num_batches_tracked
        for running, seen in ((self.running_mean, mean), (self.running_var, variance)):
            seen = apply(ops.without_derivative, seen).reshape(running.shape)
            # In half precision, a small share of a change is nothing. A loop must keep the dtype.
            if running.dtype in HALVES and not is_symbolic():
                rebind(running, node_of(widened(running)))
            assign(running, running + share * (seen - running))

    def _torch_layout(self) -> list[TorchTensor]:
        # Only the mean over all batches needs PyTorch's count of them.
        return (
            [] if "num_batches_tracked" in vars(self) else [TorchTensor("num_batches_tracked", ())]
        )


class GroupNorm(_Norm):
    """Standardise each sample of `(batch, ..., channels)` over each group of adjacent channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int | None = None,
        eps: float = 1e-5,
        affine: bool = True,
    ) -> None:
        self.num_groups = as_integer(num_groups, "num_groups", least=1)
        super().__init__((as_size(num_channels, "num_channels"),), eps, affine, affine)
        self._size(self._declared)

    @property
    def num_channels(self) -> int | None:
        return self._shape[0]

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = self._with_channels(x, least_axes=2)
        places, width = math.prod(x.shape[1:-1]), x.shape[-1] // self.num_groups
        y, _, _ = self._normalized(x.reshape(x.shape[0], places, self.num_groups, width), (1, 3))
        return self._scaled(y.reshape(x.shape), x)

    def _size(self, shape: Pattern) -> None:
        if (shape[0] or 0) % self.num_groups:
            raise ArgumentError(f"{shape[0]} channels do not divide into {self.num_groups} groups.")
        super()._size(shape)


class InstanceNorm(_Norm):
    """Normalise `(batch, *space, channels)` over its spatial axes, for each sample and channel."""

    def __init__(
        self, num_features: int | None = None, eps: float = 1e-5, *, affine: bool = False
    ) -> None:
        super().__init__((as_size(num_features, "num_features"),), eps, affine, affine)
        self._size(self._declared)

    @property
    def num_features(self) -> int | None:
        return self._shape[0]

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = self._with_channels(x, least_axes=3)
        if math.prod(x.shape[1:-1]) < 2:
            raise ShapeError(
                f"InstanceNorm needs more than one place in space, but the input is {x.shape}."
            )
        return self._scaled(self._normalized(x, range(1, x.ndim - 1))[0], x)


class _LastAxesNorm(_Norm):
    _is_centred: bool
    elementwise_affine = _Norm.affine

    def __init__(self, sizes: Sizes | None, eps: float, weight: bool, bias: bool) -> None:
        shape: Pattern = (None,) if sizes is None else _sizes(sizes)
        super().__init__(shape, eps, weight, bias)
        self._size(shape)

    @property
    def normalized_shape(self) -> Pattern:
        return self._shape

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x, shape = as_float(x), self._shape
        last = x.shape[-len(shape) :]
        if not last or shape not in ((None,), last):
            is_channels_first = x.ndim > 2 and x.shape[1:2] == shape
            raise ShapeError(
                f"{type(self).__name__} expects an input that ends in {shape}, not {x.shape}.",
                hint="Channels are last here: use pb.moveaxis(x, 1, -1)." * is_channels_first,
            )
        self._size(last)
        axes = range(x.ndim - len(shape), x.ndim)
        return self._scaled(self._normalized(x, axes, self._is_centred)[0], x)


def _sizes(sizes: Sizes) -> Shape:
    if not (shape := as_integers(sizes, "normalized_shape")) or min(shape) < 1:
        raise ArgumentError(f"normalized_shape needs one or more positive sizes, not {sizes!r}.")
    return shape


class LayerNorm(_LastAxesNorm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes."""

    _is_centred = True

    def __init__(
        self,
        normalized_shape: Sizes | None = None,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias)


class RMSNorm(_LastAxesNorm):
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axes.

    Unless given, `eps` is the gap between 1 and the next float32, or float64 for such an input.
    """

    _is_centred = False

    def __init__(
        self,
        normalized_shape: Sizes | None = None,
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(normalized_shape, 0 if eps is None else eps, elementwise_affine, False)
        self.eps = None if eps is None else self.eps

    def _eps_for(self, x: Tensor) -> float:
        if self.eps is None:
            return 2**-52 if x.dtype == float64 else 2**-23
        return float(self.eps)
