"""Named tensors, which graphs read and write."""

import threading
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentTypeError, PullbackError
from pullback._runtime import pending
from pullback._storage.container import Location, kind_of_file
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor
from pullback.graph._forms import form_of
from pullback.graph._text import shown
from pullback.nn._weight_files import WEIGHTS, WORKSPACE


class MissingNameError(PullbackError, KeyError):
    """A name that a workspace does not hold."""


class Workspace(MutableMapping[str, Tensor]):
    """Tensors by name. A nested value or a model is stored under its paths: "model.0.weight".

    A child sees what its parent holds, but keeps what it writes to itself. After a step with
    copies, `children` holds the workspace of each.

    A list of numbers becomes one tensor. `copy.copy` gives a workspace with all that this one sees,
    and shares no tensor with it. To put what a plan has trained back into a model, pass a saved
    workspace to `nn.load_weights`.
    """

    def __init__(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self.children: list[Workspace] = []
        self._parent: Workspace | None = None
        self._tensors: dict[str, Tensor] = {}
        # One for a whole family, so that a graph reads and writes all its names at one moment.
        self._lock = threading.RLock()
        self.update(values or {}, **more)

    def child(self, **values: Any) -> "Workspace":
        """Return a workspace that sees this one, and whose writes this one never sees."""
        child = Workspace(values)
        child._parent, child._lock = self, self._lock
        return child

    def save(self, path: Location) -> None:
        """Write every tensor that this workspace sees to one safetensors file."""
        WORKSPACE.save(path, None, {name: np.asarray(x) for name, x in self._read(self).items()})

    @staticmethod
    def load(path: Location) -> "Workspace":
        """Read a saved workspace, a file from `nn.save_weights`, or a plain safetensors file."""
        format = WEIGHTS if kind_of_file(path) == WEIGHTS.kind else WORKSPACE
        return Workspace(dict(sorted(format.load(path)[1].items())))

    def __getitem__(self, name: str) -> Tensor:
        with self._lock:
            if name in self._tensors:
                return self._tensors[name]
            if self._parent is None:
                raise MissingNameError(f"The workspace holds no {name!r}.")
            # A copy, so that `child[name] += 1` leaves the parent's tensor alone.
            return +self._parent[name]

    def __setitem__(self, name: str, value: Any) -> None:
        found: dict[str, Any] = {}
        if not isinstance(name, str) or not name:
            raise ArgumentTypeError(f"{name!r} cannot be the name of a value.")
        form_of(asarray(value) if _is_nested_numbers(value) else value, name, found)
        if not found:
            raise ArgumentTypeError(f"A workspace holds tensors, but {name} is {value!r}.")
        tensors = {path: +asarray(each) for path, each in found.items()}
        pending.evaluate([tensor._node for tensor in tensors.values()])
        self._write(tensors)

    def __delitem__(self, name: str) -> None:
        with self._lock:
            if self._tensors.pop(name, None) is None:
                raise MissingNameError(f"This workspace has no {name!r} of its own.")

    def __contains__(self, name: object) -> bool:
        return name in self._tensors or (self._parent is not None and name in self._parent)

    def __iter__(self) -> Iterator[str]:
        with self._lock:
            return iter(dict.fromkeys([*(self._parent or ()), *self._tensors]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds all that this workspace sees, and has a lock of its own."""
        return Workspace, (self._read(self),), {"children": list(self.children)}

    def __repr__(self) -> str:
        return f"Workspace({', '.join(described(*item) for item in self.items())})"

    def _read(self, names: Iterable[str]) -> dict[str, Tensor]:
        with self._lock:
            return {name: self[name] for name in names}

    def _write(self, tensors: Mapping[str, Tensor]) -> None:
        with self._lock:
            self._tensors.update(tensors)


def described(name: str, tensor: Tensor) -> str:
    """Write a number out, and give the type of anything larger."""
    return f"{shown(name)}={tensor._node.type if tensor.shape else np.asarray(tensor)[()]!s}"


def _is_nested_numbers(value: Any) -> bool:
    """A list of Python numbers is one tensor, as it is everywhere else."""
    return isinstance(value, list) and all(
        isinstance(each, int | float) or _is_nested_numbers(each) for each in value
    )
