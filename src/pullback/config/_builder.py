"""Turning entries into objects."""

import contextlib
import functools
import inspect
import numbers
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pullback._base.errors import MissingExtraError, PullbackError
from pullback._base.redaction import MARK, raise_from
from pullback.config import _names
from pullback.config._entries import Entries
from pullback.config._errors import ConfigError, nearest, suggestion
from pullback.config._syntax import MAKERS, NONE, REFERENCE, Keys, children, descend, maker_of, walk

_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


class ObjectBuilder:
    """Builds each entry at most once, so that all references to it share one object."""

    def __init__(self, entries: Entries, folders: Sequence[str]) -> None:
        entries.check_references()
        self.entries, self._folders = entries, folders
        self._built: dict[Keys, Any] = {}

    def follow(self, name: str, source: Keys = ()) -> Any:
        """Return what the reference `${name}`, written at `source`, stands for."""
        keys, rest = self.entries.target(name, source)
        value = self.build(keys)
        for part in rest:
            with self.blaming(source, f"Cannot follow {name}"):
                value = _part_of(value, part)
        return value

    def build(self, keys: Keys) -> Any:
        if keys not in self._built:
            self._built[keys] = self._made(keys, descend(self.entries.tree, keys)[1])
        return self._built[keys]

    def call(
        self,
        function: Callable[..., Any],
        name: str,
        keys: Keys,
        arguments: Sequence[str],
        is_partial: bool = False,
    ) -> Any:
        """Call a function with some entries of the table at `keys`. `args` go by position."""
        signature = _signature(function)
        self._check_names(signature, name, keys, arguments)
        named = {key: self.build((*keys, key)) for key in arguments}
        if not isinstance(positional := named.pop("args", []), list | tuple):
            raise self.entries.error((*keys, "args"), f"args must be a list, not {positional!r}.")
        for key, value in named.items():
            parameter = signature.parameters.get(key) if signature else None
            # Any text would count as true.
            if parameter and isinstance(parameter.default, bool) and isinstance(value, str):
                raise self.entries.error((*keys, key), f"{key} is true or false, not {value!r}.")
        with self.blaming(keys, name, arguments):
            if signature:
                (signature.bind_partial if is_partial else signature.bind)(*positional, **named)
            bound = functools.partial(function, *positional, **named)
            return bound if is_partial else bound()

    @contextlib.contextmanager
    def blaming(self, keys: Keys, subject: str, arguments: Sequence[str] = ()) -> Iterator[None]:
        """Make whatever goes wrong inside this block speak of an entry."""
        try:
            yield
        except (ConfigError, MissingExtraError) as error:
            error.place = self.entries.place(keys)
            raise
        except PullbackError as error:
            raise_from(self._refusal(keys, subject, error, arguments), error)
        except Exception as error:
            message = f"{subject}: {type(error).__name__}: {error}"
            raise_from(self.entries.error(keys, message, self._line_that_raised(error)), error)

    def _made(self, keys: Keys, entry: Any) -> Any:
        if maker := maker_of(entry):
            return self._object(keys, entry, maker)
        if isinstance(entry, str):
            return self._text(keys, entry)
        parts = {key: self.build((*keys, key)) for key in children(entry)}
        if isinstance(entry, list):
            return list(parts.values())
        return parts if isinstance(entry, dict) else entry

    def _object(self, keys: Keys, table: dict[str, Any], maker: str) -> Any:
        value, name = self.build((*keys, maker)), str(table[maker])
        if isinstance(value, str):
            with self.blaming((*keys, maker), f"Cannot import {value}"):
                name, value = value, _names.find(value, self._folders)
        arguments = [key for key in table if key != maker]
        if maker == "import" and not arguments:
            return value
        if not callable(value):
            raise self.entries.error((*keys, maker), f"{name} is no class or function.")
        return self.call(value, name, keys, arguments, is_partial=maker == "import")

    def _text(self, keys: Keys, text: str) -> Any:
        if text == NONE:
            return None
        if (whole := REFERENCE.fullmatch(text)) and whole[1] is not None:
            return self.follow(whole[1], keys)

        def spelled(name: str | None) -> str:
            if name is None:
                return "${"
            value = None if name == "none" else self.follow(name, keys)
            if not isinstance(value, str | numbers.Number | os.PathLike):
                message = f"{name} is a {type(value).__name__}, which cannot be part of a text."
                raise self.entries.error(keys, message)
            if str(value) == MARK:
                message = f"{name} was left out of this saved config, as part of a secret."
                raise self.entries.error(keys, message, f"Give it again: {name}=...")
            return str(value)

        return REFERENCE.sub(lambda match: spelled(match[1]), text)

    def _check_names(
        self, signature: inspect.Signature | None, name: str, keys: Keys, arguments: Sequence[str]
    ) -> None:
        if not signature or any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values()):
            return
        known = [key for key, x in signature.parameters.items() if x.kind in _BY_NAME] + ["args"]
        for key in arguments:
            if key not in known:
                message = f"{name} takes no {key!r}."
                raise self.entries.error((*keys, key), message, suggestion(key, known))

    def _refusal(
        self, keys: Keys, subject: str, error: PullbackError, arguments: Sequence[str]
    ) -> ConfigError:
        """Blame the argument that Pullback's message quotes or starts with, if there is one."""
        message, hint = error.args[0], error.hint
        table = descend(self.entries.tree, keys)[1]
        inside = [x for key in arguments for x in walk(table[key], (*keys, key))]
        suspects = [(at, x) for at, x in inside if isinstance(x, str | dict) and repr(x) in message]
        match suspects:
            case [(keys, str(text))] if name := _names.ours_like(text):
                is_class = isinstance(_names.find(name, ()), type)
                meant, maker = ("an object", "type") if is_class else ("the function", "import")
                hint = f'For {meant} of that name, write {{ {maker} = "{name}" }}.'
            case [(keys, str())]:
                pass
            case [(keys, dict(table)), *_]:
                near = [f"Is {x!r} meant to be {y!r}?" for x in table if (y := nearest(x, MAKERS))]
                hint = near[0] if near else 'A table stands for an object only if it has a "type".'
            case _ if (first := message.partition(" ")[0]) in arguments:
                keys = (*keys, first)
        return self.entries.error(keys, f"{subject}: {message}", hint)

    def _line_that_raised(self, error: Exception) -> str:
        """Return the innermost line of the modules beside the config, which are the user's."""
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if os.path.dirname(x.filename) in self._folders]
        return f"It was raised from {own[-1].filename}:{own[-1].lineno}." if own else ""


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Some built-in types have none.
        return None


def _part_of(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        if name in value:
            return value[name]
        raise ConfigError(f"There is no item {name!r}.", hint=suggestion(name, map(str, value)))
    if name.removeprefix("-").isdecimal():
        return value[int(name)]
    if not hasattr(value, name):
        hint = suggestion(name, _names.public_names(value))
        raise ConfigError(f"A {type(value).__name__} has no {name!r}.", hint=hint)
    return getattr(value, name)
