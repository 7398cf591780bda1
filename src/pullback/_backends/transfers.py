"""Copies of values between devices."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._backends.buffer import Buffer, Value
from pullback._graph.places import HOST


def on(
    device: str, values: Sequence[Value], copied: Callable[[list[Value]], Sequence[Value]]
) -> list[Any]:
    """Return values on a device. Each is `copied` there once in its life."""
    absent = {id(x): x for x in values if x.device != device and device not in x.copies}
    if absent:
        for value, copy in zip(absent.values(), copied(list(absent.values())), strict=True):
            value.copies[device] = copy
    return [x if x.device == device else x.copies[device] for x in values]


def on_host(values: Sequence[Value]) -> list[Any]:
    return on(HOST, values, lambda absent: [Buffer.copy_of(x.view()) for x in absent])
