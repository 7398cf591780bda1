"""Layers that multiply by a matrix."""

from pullback._base.errors import ShapeError
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import as_tensor, astype
from pullback._tensor.following import followed
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._deferred import Deferred, sized
from pullback.nn._dropout import dropped
from pullback.nn._initialisers import Initialiser
from pullback.nn._layouts import TRANSPOSED, TorchTensor
from pullback.nn._module import Module


class Linear(Module):
    """`x @ weight + bias` on the last axis. `weight` is `(in_features, out_features)`.

    With None for `in_features`, the layer is sized by its first input.
    """

    # `add_lora` sets these.
    lora_A: Tensor
    lora_B: Tensor
    lora_scale: Tensor
    lora_dropout: float

    def __init__(
        self,
        in_features: int | None,
        out_features: int,
        bias: bool = True,
        *,
        weight_init: Initialiser | None = None,
        bias_init: Initialiser | None = None,
    ) -> None:
        self.out_features = as_integer(out_features, "out_features", least=0)
        self.weight: Tensor | Deferred = Deferred((None, self.out_features), weight_init)
        self.bias: Tensor | Deferred | None = (
            Deferred((self.out_features,), bias_init) if bias else None
        )
        if in_features is not None:
            self._size(as_integer(in_features, "in_features", least=0))

    @property
    def in_features(self) -> int | None:
        return self.weight.shape[0] if isinstance(self.weight, Tensor) else None

    @followed
    def __call__(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        if not x.shape or self.in_features not in (None, x.shape[-1]):
            raise ShapeError(
                f"Linear's weight is {(self.in_features, self.out_features)}, so it expects "
                f"{self.in_features or 'its'} features on the last axis, but the input is "
                f"{x.shape}.",
                hint="Linear(None, ...) takes its size from its first input.",
            )
        weight, bias = self._size(x.shape[-1])
        y = x @ weight if bias is None else x @ weight + bias
        return y + astype(self._adapted(x), y.dtype) if self._has_adapter else y

    @property
    def _has_adapter(self) -> bool:
        return "lora_A" in self.__dict__

    def _adapted(self, x: Tensor) -> Tensor:
        if self.training and self.lora_dropout:
            x = dropped(x, self.lora_dropout, x.shape)
        return (x @ self.lora_A * self.lora_scale) @ self.lora_B

    def _as_stored(self, matrix: Tensor) -> Tensor:
        """Turn `(in_features, out_features)` into the layout of `weight`, or back."""
        return matrix

    def _size(self, features: int) -> tuple[Tensor, Tensor | None]:
        if isinstance(self.weight, Deferred):
            self.weight = sized(self.weight, (features, self.out_features), features)
        if isinstance(self.bias, Deferred):
            self.bias = sized(self.bias, (self.out_features,), features)
        return self.weight, self.bias

    def _torch_layout(self) -> list[TorchTensor]:
        return [TorchTensor("weight", ("weight",), TRANSPOSED)]
