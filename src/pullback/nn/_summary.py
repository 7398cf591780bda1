"""A table of a model's layers."""

import copy
from typing import Any

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError
from pullback._graph.types import is_inexact
from pullback._tensor.leaves import leaves
from pullback.nn._buffer import Buffer
from pullback.nn._module import Module
from pullback.nn._running import observed_by


class _SummaryText(str):
    """Text that shows as itself at a prompt and in a notebook."""

    __repr__ = str.__str__


def summary(model: Module, /, *args: Any, **kwargs: Any) -> str:
    """Return a table of each layer's output shape and count of parameters, for an example input.

    It calls a copy of the model in evaluation mode, so the model itself does not change.

    Each row counts the parameters that belong to none of its inner modules, and a tied parameter is
    counted once. A module that was not called shows `-` as its output.
    """
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"summary needs a Module, not {type(model).__name__}.")
    model, outputs = copy.deepcopy(model).eval(), {}

    def note(module: object, result: Any) -> None:
        outputs[id(module)] = ", ".join(str(x.shape) for x in leaves(result).values())

    with observed_by(note):
        model(*args, **kwargs)
    modules = trees.walk(model, Module)
    counts = dict.fromkeys(modules, 0)
    totals = {"trained": 0, "frozen": 0, "buffered": 0}
    for path, tensor in leaves(model).items():
        if isinstance(tensor, Buffer) or not is_inexact(tensor.dtype):
            totals["buffered"] += tensor.size
            continue
        totals["frozen" if tensor._frozen else "trained"] += tensor.size
        while (path := path.rpartition(".")[0]) not in counts:
            pass
        counts[path] += tensor.size
    rows = [("Path", "Layer", "Output", "Parameters")] + [
        (
            path or "(model)",
            type(each).__name__,
            outputs.get(id(each), "-"),
            f"{counts[path]:,}",
        )
        for path, each in modules.items()
    ]
    a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        f"{path:{a}}  {kind:{b}}  {shapes:{c}}  {count:>{d}}" for path, kind, shapes, count in rows
    ]
    trained, frozen, buffered = totals.values()
    footer = f"Parameters: {trained:,} trained, {frozen:,} frozen. Buffers: {buffered:,}."
    return _SummaryText("\n".join([*lines, footer]))
