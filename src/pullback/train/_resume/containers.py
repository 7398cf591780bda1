"""A changed list or dict of the script's, as a rearrangement of what it first held.

So samples that a run has only shuffled are not saved, and a resume writes into none of them.
"""

import collections
from typing import Any

import numpy as np

from pullback._base import trees
from pullback.train._resume.restore import ABSENT, Restoration
from pullback.train._resume.serializer import Serializer

# By a container's id: the container, and its items before any fit changed it.
Originals = dict[int, tuple[Any, list[Any]]]


def holds_objects(value: Any) -> bool:
    if not isinstance(value, list | dict | collections.deque):
        return False
    return not trees.PLAIN.issuperset(map(type, _items(value)))


def describe(
    container: Any, original: list[Any], serializer: Serializer, path: str, is_lenient: bool
) -> dict[str, Any]:
    known = {id(x): n for n, x in enumerate(original) if type(x) not in trees.PLAIN}
    origins = [known.get(id(x), -1) for x in _items(container)]
    keys = list(container) if isinstance(container, dict) else None
    return {
        "origins": serializer.describe(np.array(origins, np.int64), f"{path}.__origins__", False),
        "keys": serializer.describe(keys, f"{path}.__keys__", False),
        "new": [
            serializer.describe_change(x, f"{path}.{n}", False, is_lenient)
            for n, x in enumerate(_items(container))
            if origins[n] < 0
        ],
    }


def restore(
    container: Any, original: list[Any], restoration: Restoration, saved: Any, path: str
) -> None:
    origins, new = restoration.value(saved["origins"], ABSENT, "").tolist(), iter(saved["new"])
    if max(origins, default=-1) >= len(original):
        return  # It is other data, which only `strict=False` lets through.
    keys = restoration.value(saved["keys"], ABSENT, "")
    items = [
        original[origin] if origin >= 0 else restoration.value(next(new), ABSENT, f"{path}.{n}")
        for n, origin in enumerate(origins)
    ]

    def fill() -> None:
        container.clear()
        if keys is None:
            container.extend(x for x in items if x is not ABSENT)
        else:
            container.update((k, x) for k, x in zip(keys, items, strict=True) if x is not ABSENT)

    restoration.later(fill)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container
