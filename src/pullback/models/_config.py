"""A checkpoint's `config.json`, read with the defaults that transformers has for its family."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from pullback import nn
from pullback._base.errors import DamagedFileError, FormatError
from pullback._tensor.tensor import Tensor

Activation = Callable[[Tensor], Tensor]

_ALIKE: dict[type, tuple[type, ...]] = {float: (int, float), bool: (bool, int)}
_TANH_GELU = functools.partial(nn.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(["gelu", "gelu_python"], nn.gelu),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], _TANH_GELU),
    **dict.fromkeys(["silu", "swish"], nn.silu),
    "relu": nn.relu,
    "tanh": nn.tanh,
}


def unsupported(what: str) -> FormatError:
    return FormatError(
        f"{what}, which pullback.models does not have.",
        hint="Load it with transformers, and convert it: pb.from_torch(module, example).",
    )


class ModelConfig:
    """`config[option]` is the file's value, or else the default, and has the default's type.

    `tensors` has the names that the checkpoint gives its tensors, where that decides a layer.
    """

    def __init__(self, name: str, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.name, self.values, self._defaults = name, dict(values), defaults
        self.tensors: frozenset[str] = frozenset()

    def __getitem__(self, option: str) -> Any:
        default = self._defaults.get(option)
        value = self.values.get(option, default)
        kinds = _ALIKE.get(type(default), (type(default),))
        if default is not None and type(value) not in kinds:
            raise DamagedFileError(f"The config of {self.name} has {value!r} for {option}.")
        return value

    def get(self, option: str, fallback: Any = None) -> Any:
        """Return an option that may be null."""
        value = self.values.get(option, self._defaults.get(option))
        return fallback if value is None else value

    def require(self, option: str, *allowed: Any) -> None:
        """Refuse an option that would change the result. Null stands for its absence."""
        if (value := self.get(option)) is not None and value not in allowed:
            raise self.refusal(option, value)

    def refusal(self, option: str, value: Any) -> FormatError:
        return unsupported(f"{self.name} sets {option} to {value!r:.200}")

    def activation(self, option: str) -> Activation:
        self.require(option, *_ACTIVATIONS)
        return _ACTIVATIONS[self[option]]

    def head_width(self, width: str, heads: str) -> int:
        if self[heads] < 1 or self[width] % self[heads]:
            raise DamagedFileError(
                f"The config of {self.name} has a {width} of {self[width]}, which does not divide "
                f"into {self[heads]} heads."
            )
        return int(self[width] // self[heads])

    @property
    def classes(self) -> int:
        return int(self.get("num_labels", len(self.get("id2label", range(2)))))
