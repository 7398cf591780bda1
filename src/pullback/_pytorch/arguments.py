"""A call's arguments, as its tensors and all else that an export depends on."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError
from pullback._capture.proof import is_immutable
from pullback._graph.traced_sizes import is_free
from pullback._graph.types import Dtype, kind_of
from pullback._pytorch.outputs import Outputs
from pullback._pytorch.tensors import array_of
from pullback._tensor.creation import asarray, astype
from pullback._tensor.tensor import Tensor


class Call:
    """Arguments by the names of `forward`'s parameters, however they were passed.

    They follow the `example`: its settings are the defaults, and its dtypes the ones to convert to.
    """

    def __init__(
        self, signature: inspect.Signature, args: Any, kwargs: Any, example: "ExampleCall | None"
    ) -> None:
        self._signature, dtypes = signature, example.dtypes if example else {}
        try:
            given = signature.bind_partial(*args).arguments
            defaults = example.settings if example else {}
            named = {name: x for name, x in defaults.items() if name not in given} | kwargs
            bound = signature.bind(*args, **dict(sorted(named.items())))
        except TypeError as error:
            raise ArgumentTypeError(f"The model takes {signature}: {error}.") from None
        arguments = {name: _plain(x, dtypes.get(name)) for name, x in bound.arguments.items()}
        self._flat = flat = trees.flatten(arguments, whole=True, ties_in=())
        self._places = [n for n in flat.leaves() if _is_array(flat.values[n])]
        self.paths = list(map(flat.path, self._places))
        self.tensors = [
            _fitted(flat.values[n], dtypes.get(path))
            for n, path in zip(self._places, self.paths, strict=True)
        ]
        forms = {n: (x.dtype, x.ndim) for n, x in zip(self._places, self.tensors, strict=True)}
        self.form: Hashable = tuple(
            (flat.owners[n], flat.keys[n], forms.get(n) or self._setting(n))
            for n in range(len(flat.values))
        )

    @property
    def has_free_axes(self) -> bool:
        return any(is_free(size) for x in self.tensors for size in x.shape)

    def _setting(self, n: int) -> Any:
        value = self._flat.values[n]
        if n in self._flat.contents:
            return type(value)
        if not is_immutable(value):
            raise ArgumentTypeError(
                f"The argument {self._flat.path(n)} is a {type(value).__name__}.",
                hint="A converted model takes tensors, numbers, strings and None, and tuples, "
                "lists and dicts of those.",
            )
        return type(value), repr(value)

    def with_tensors(self, tensors: Sequence[Any]) -> inspect.BoundArguments:
        arguments = self._flat.unflatten(dict(zip(self._places, tensors, strict=True)))
        return inspect.BoundArguments(self._signature, arguments)

    def __str__(self) -> str:
        pairs = zip(self.paths, self.tensors, strict=True)
        return ", ".join(f"{path} of {x.dtype} {x.shape}" for path, x in pairs) or "no tensors"


class ExampleCall:
    """What later calls take from the first. It holds no tensors."""

    def __init__(self, call: Call, signature: inspect.Signature) -> None:
        self.dtypes: dict[str, Dtype] = {
            path: x.dtype for path, x in zip(call.paths, call.tensors, strict=True)
        }
        self.settings: dict[str, Any] = {}
        for name, value in call.with_tensors(call.tensors).arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                self.settings |= value
            elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                self.settings[name] = value
        self.settings = {name: x for name, x in self.settings.items() if is_immutable(x)}


def _plain(value: Any, dtype: Dtype | None) -> Any:
    if isinstance(value, Outputs):  # Such as an encoder's, which transformers takes as a tuple.
        return value.to_tuple()
    if dtype is not None and isinstance(value, list | int | float):
        return np.asarray(value)
    return dict(value) if isinstance(value, Mapping) and not isinstance(value, dict) else value


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _fitted(value: Any, dtype: Dtype | None) -> Tensor:
    if hasattr(type(value), "detach") and not isinstance(value, Tensor):
        value = array_of(value)
    kinds = {kind_of(value.dtype), kind_of(value.dtype if dtype is None else dtype)}
    if dtype is None or not (len(kinds) == 1 or kinds == {"i", "u"}):
        return value if isinstance(value, Tensor) else asarray(value)
    if isinstance(value, Tensor):
        return value if value.dtype == dtype else astype(value, dtype)
    return asarray(value, dtype=dtype)
