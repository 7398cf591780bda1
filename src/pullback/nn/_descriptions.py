"""The settings that a module's `repr` shows."""

import inspect
from typing import Any

_PLAIN = (type(None), bool, int, float, str)


def settings_of(module: object) -> str:
    """Write a call of the constructor, from the plain attributes named after its parameters.

    The first parameter and the required ones go by position, and others only if they are changed.
    """
    parameters = list(inspect.signature(type(module).__init__).parameters.values())[1:]
    texts: list[str] = []
    for position, parameter in enumerate(parameters):
        value = _simplest(getattr(module, parameter.name, parameter), parameter.default)
        if not all(isinstance(x, _PLAIN) for x in (value if type(value) is tuple else [value])):
            continue
        is_first = position == 0 and value is not None
        is_expected = is_first or parameter.default is parameter.empty
        if is_expected and len(texts) == position and parameter.kind < parameter.KEYWORD_ONLY:
            texts.append(repr(value))
        elif not (type(parameter.default) in _PLAIN and value == parameter.default):
            texts.append(f"{parameter.name}={value!r}")
    return ", ".join(texts)


def _simplest(value: Any, default: Any) -> Any:
    if isinstance(default, bool) and not isinstance(value, bool | inspect.Parameter):
        return value is not None  # Such as `bias`, whose attribute is a tensor or None.
    is_uniform = type(value) is tuple and all(
        type(x) in (int, float) and x == value[0] for x in value
    )
    return value[0] if is_uniform and value else value
