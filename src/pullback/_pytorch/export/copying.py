"""Copying a module without its weights. Its configs, schedules and other objects are shared."""

import collections
import copy
import functools
import logging
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pullback._base import trees
from pullback._pytorch.export.environment import INTERNAL
from pullback._pytorch.tensors import tensors_of


class Link(NamedTuple):
    """The attributes of a user's object, and of the copy that refers to our modules instead."""

    original: dict[Any, Any]
    duplicate: dict[Any, Any]
    own_keys: set[Any]


def copied(module: torch.nn.Module, device: str) -> tuple[torch.nn.Module, list[Link]]:
    """Copy the modules, with blank weights, and whatever refers to those. Share all else."""
    parts, memo = list(module.modules()), dict[int, Any]()
    for _, tensor in tensors_of(module):
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        memo[id(tensor)] = torch.nn.Parameter(blank, requires_grad=False) if is_parameter else blank
    attributes = [x for part in parts for x in _attributes(part)]
    own = {*map(id, parts), *memo, *(id(x) for x in attributes if isinstance(x, torch.Tensor))}
    readers = trees.stopping_at(lambda x: id(x) in own, _references)
    flat = trees.flatten(attributes, readers, whole=True, deepest=math.inf)
    for x in flat.values:
        is_tensor = isinstance(x, torch.Tensor) and id(x) not in memo
        if is_tensor and (id(x) in own or x.requires_grad or not x.is_cpu):
            memo[id(x)] = x.detach().to("cpu", copy=True)
            own.add(id(x))
    places = flat.holders(n for n, x in enumerate(flat.values) if id(x) in own) - {0}
    holders = [flat.values[n] for n in places]
    own.update(map(id, holders))
    memo |= {id(x): x for x in flat.values if id(x) not in own}
    # A lambda that names `self` would still run the original, whose weights we do not train.
    closures = [x for x in holders if isinstance(x, types.FunctionType)]
    cells = [x for x in holders if isinstance(x, types.CellType)]
    memo |= {id(x): types.CellType() for x in cells}
    memo |= {id(x): _with_cells(x, [memo[id(y)] for y in x.__closure__ or ()]) for x in closures}
    duplicate = copy.deepcopy(module, memo)
    for cell in cells:
        memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    links = []
    for holder in holders:
        if id(holder) in memo and (items := _items(holder)):
            own_keys = {key for key, x in items.items() if id(x) in own}
            if len(own_keys) < len(items):
                links.append(Link(items, _items(memo[id(holder)]), own_keys))
    return duplicate, links


def _attributes(part: torch.nn.Module) -> Iterator[Any]:
    for name, value in vars(part).items():
        if name.startswith("_forward_") and isinstance(value, dict):
            yield from value.values()  # A call may add hooks, which must not reach the original.
        elif name not in INTERNAL:
            yield value


def _items(holder: Any) -> dict[Any, Any]:
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def _reader_of(kind: type) -> trees.Reader | None:
    if issubclass(kind, type | types.ModuleType | torch.Tensor | logging.Logger):
        return None
    if kind is types.FunctionType:
        return lambda function: dict(enumerate(function.__closure__ or ()))
    if kind is types.CellType:
        return lambda cell: {} if cell == types.CellType() else {"": cell.cell_contents}
    if kind is types.MethodType:
        return lambda method: {"": method.__self__}
    if kind is functools.partial:
        return lambda partial: {"": (partial.func, partial.args, partial.keywords)}
    if issubclass(kind, set | frozenset | collections.deque):
        return lambda items: dict(enumerate(items))
    return trees.readers[kind] or (_items if kind.__dictoffset__ else _slots)


def _slots(value: Any) -> trees.Children | None:
    names = [x for base in type(value).__mro__ for x in vars(base).get("__slots__", ())]
    return {name: getattr(value, name, None) for name in names} or None


_references = trees.Readers(_reader_of)


def _with_cells(old: types.FunctionType, cells: list[types.CellType]) -> types.FunctionType:
    new = types.FunctionType(
        old.__code__, old.__globals__, old.__name__, old.__defaults__, tuple(cells)
    )
    new.__kwdefaults__ = old.__kwdefaults__
    return new
