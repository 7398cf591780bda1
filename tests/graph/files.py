"""Editing saved files as a person would, so that the checksum is right."""

import contextlib
import copy

from pullback._storage.container import Format


@contextlib.contextmanager
def edit(path, kind="graph"):
    content, arrays = Format(kind, 2).load(path)
    yield content, arrays
    Format(kind, 2).write(path, content, arrays)


_ODD = [0, 1, -1, 2, 3, 7, 2**31, 2**62, 10**30, True, None, 1.5, "", "x", [], [0], {}]


def mutated(content, generator):
    """Return a copy of some JSON with one value changed, dropped or doubled."""
    content, places = copy.deepcopy(content), []
    waiting = [content]
    while waiting:
        owner = waiting.pop()
        for key in owner if isinstance(owner, dict) else range(len(owner)):
            places.append((owner, key))
            if isinstance(owner[key], dict | list):
                waiting.append(owner[key])
    owner, key = generator.choice(places)
    other_owner, other_key = generator.choice(places)
    match generator.randrange(6):
        case 0:
            del owner[key]
        case 1 if isinstance(owner, list):
            owner.insert(key, copy.deepcopy(owner[key]))
        case 2:
            owner[key] = copy.deepcopy(other_owner[other_key])
        case 3 | 4 if isinstance(owner[key], int):
            owner[key] += generator.choice([-2, -1, 1, 2])
        case _:
            owner[key] = generator.choice(_ODD)
    return content
