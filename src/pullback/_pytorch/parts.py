"""The modules within a converted model. They hold the tensors, under PyTorch's names."""

import functools
from typing import Any

from pullback._base.errors import ArgumentError, ArgumentTypeError, IndexRangeError
from pullback._tensor.tensor import Tensor
from pullback.nn._layouts import TorchTensor
from pullback.nn._linear import Linear
from pullback.nn._module import Module


class Part(Module):
    """One of a PyTorch model's modules. Its own `training` flag sets its mode."""

    _kind: str  # The name of its class in PyTorch.
    # The paths within that its class's `train` leaves in the other mode, by the mode asked for.
    _exceptions: tuple[tuple[str, ...], ...] = ((), ())
    _unsaved: tuple[str, ...] = ()  # The buffers that are not persistent.
    _exported = ""  # The names of its other attributes, which its exports hold as constants.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentTypeError(
            f"This {self._kind} is a part of a converted model, which runs only as a whole.",
            hint="Pass that part of the PyTorch module to pb.from_torch.",
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._exported.split():
            raise ArgumentError(
                f"The attribute {name} of this {self._kind} was fixed when it was converted.",
                hint="Set it on the PyTorch module, and then call pb.from_torch. A value that "
                "changes during training can be a buffer, or an attribute of a config.",
            )
        super().__setattr__(name, value)

    def __getitem__(self, key: int | str) -> Any:
        """Return an item of what was a `Sequential`, a `ModuleList` or a `ModuleDict`."""
        if isinstance(key, str):
            return vars(self)[key]
        items = _items(self)
        if isinstance(key, int) and not -len(items) <= key < len(items):
            raise IndexRangeError(f"Index {key} is out of range for {len(items)} items.")
        return items[key]

    def _enter_mode(self, mode: bool) -> None:
        self.training = mode
        for path in self._exceptions[mode]:
            functools.reduce(getattr, path.split(".") if path else (), self).training = not mode

    def _torch_layout(self) -> list[TorchTensor]:
        return [TorchTensor("", (name,)) for name in self._unsaved]

    def _settings(self) -> str:
        shapes = [f"{name}={x.shape}" for name, x in vars(self).items() if isinstance(x, Tensor)]
        return ", ".join([self._kind, *shapes])


def _items(part: Part) -> list[Any]:
    return [x for x in vars(part).values() if isinstance(x, Module | Tensor)]


class Container(Part):
    """What was a list or a dict of modules."""

    def __len__(self) -> int:
        return len(_items(self))


class TorchLinear(Linear):
    """A `Linear` whose weight is `(out_features, in_features)`, so that ties to it hold."""

    weight: Tensor

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    def _as_stored(self, matrix: Tensor) -> Tensor:
        return matrix.T

    def _size(self, features: int) -> tuple[Tensor, Tensor | None]:
        weight, bias = super()._size(features)
        return weight.T, bias

    def _torch_layout(self) -> list[TorchTensor]:
        return []

    def _settings(self) -> str:
        return f"{self.in_features}, {self.out_features}" + ", bias=False" * (self.bias is None)


class Conv1D(Linear):
    """The `Linear` of GPT-2 in transformers, whose weight lies as ours does."""

    def _torch_layout(self) -> list[TorchTensor]:
        return []

    def _settings(self) -> str:
        return f"{self.in_features}, {self.out_features}"
