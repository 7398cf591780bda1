"""A converted model's named outputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from pullback._base import trees


class Outputs(trees.Struct, Mapping[Any, Any]):
    """Values by attribute, key or position. As in transformers, only attributes may be None."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, items: Mapping[Any, Any]) -> None:
        vars(self).update(items)

    def __iter__(self) -> Iterator[Any]:
        return iter([key for key, value in vars(self).items() if value is not None])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return vars(self).get(key) is not None  # type: ignore[call-overload]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return self.to_tuple()[key]
        return vars(self)[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(vars(self)[key] for key in self)

    def __repr__(self) -> str:
        return f"Outputs({', '.join(f'{key}={self[key]!r}' for key in self)})"
