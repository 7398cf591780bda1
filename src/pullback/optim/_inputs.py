"""An optimizer's settings at one moment, as its compiled update takes them."""

import operator
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from pullback._backends.buffer import Buffer
from pullback._tensor.tensor import Tensor
from pullback.optim._settings import value_of

# Where a setting is given: the pattern of its group, or None for the optimizer, and its name.
SettingKey: TypeAlias = tuple[str | None, str]
_Names: TypeAlias = tuple[str, ...]

_CONSTANT = {bool, int, float}


class Inputs:
    """`forms` is what the update's ops depend on: for most settings, a position in `values`."""

    def __init__(
        self, given: Iterable[tuple[SettingKey, Any]], switches: _Names, optional: _Names
    ) -> None:
        self.forms: dict[SettingKey, Any] = {}
        self.guarded: dict[str, Any] = {}
        self._inputs: list[tuple[str, Any]] = []
        for position, ((pattern, name), value) in enumerate(given):
            is_input = name not in switches and not isinstance(value, Tensor)
            is_off = name in optional and isinstance(value, Real) and value == 0
            self.forms[pattern, name] = (None if is_off else position) if is_input else value
            self._inputs.append((name, value if is_input else 0.0))
            if isinstance(value, Tensor):
                self.guarded[name if pattern is None else f"{name} of {pattern}"] = value
        shown = {k: "a tensor" if isinstance(x, Tensor) else x for k, x in self.forms.items()}
        self.guarded["settings"] = repr(shown)
        self._is_constant = all(type(setting) in _CONSTANT for _, setting in self._inputs)
        self._values: Buffer | None = None

    def values(self, updates: int) -> Buffer:
        """Return the numbers for the update that follows so many."""
        if self._values is None or not self._is_constant:
            numbers = [value_of(name, setting, updates) for name, setting in self._inputs]
            self._values = Buffer.copy_of(np.array(numbers, np.float64))
        return self._values

    def rates(self) -> dict[str | None, float]:
        """Return the learning rates among the latest values: the optimizer's, and its groups'."""
        assert self._values is not None
        values = self._values.view()
        return {
            pattern: float(x if isinstance(x, Tensor) else values[x])
            for (pattern, name), x in self.forms.items()
            if name == "lr"
        }


class InputsCache:
    """An optimizer's latest inputs, which hold while its settings are the same objects."""

    def __init__(self, names: _Names) -> None:
        self._names = names
        self._read = operator.attrgetter("groups", "_switches", *names)  # Two make it a tuple.
        self._settings: tuple[Any, ...] = ()
        self._latest: Inputs | None = None
        self.used: Inputs | None = None  # By the last update in this process.

    def of(self, optimizer: Any) -> Inputs:
        settings = self._read(optimizer)
        for pattern, group in settings[0].items() if settings[0] else ():
            settings += (pattern, *group, *group.values()) if isinstance(group, Mapping) else ([],)
        known, inputs = self._settings, self._latest
        if inputs and len(known) == len(settings) and all(map(operator.is_, known, settings)):
            return inputs
        inputs = Inputs(optimizer._given().items(), optimizer._switches, optimizer._optional)
        if not any(isinstance(setting, list) for setting in settings):  # Betas may change in place.
            self._settings, self._latest = settings, inputs
        return inputs

    def __reduce__(self) -> tuple[Any, ...]:
        return InputsCache, (self._names,)
