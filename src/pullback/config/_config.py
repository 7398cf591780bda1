"""The config that users hold."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from pullback import random
from pullback._base.errors import ArgumentTypeError
from pullback.config import _secrets, _training
from pullback.config._builder import ObjectBuilder
from pullback.config._entries import Entries
from pullback.config._files import read_with_includes
from pullback.train import Learner


class Config:
    """Entries from a TOML file, which become objects when they are asked for. Make one with `load`.

    `config["model"]` builds an entry once, and then gives the same object. A key may be dotted, as
    in `config["optimizer.lr"]`. `str(config)` is TOML, with includes and overrides merged in,
    and secrets left out.
    """

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        _secrets.declare_webhooks(entries.tree)

    def __getitem__(self, key: str) -> Any:
        return self._builder.follow(_checked_key(key))

    def __contains__(self, key: str) -> bool:
        return self._entries.has(_checked_key(key))

    def override(self, values: Mapping[str, Any]) -> "Config":
        """Return a config with other values for some dotted keys, and objects of its own.

        A key must exist, unless it is an argument of an object or of the learner.
        """
        if not isinstance(values, Mapping):
            raise ArgumentTypeError(f'Overrides are like {{"optimizer.lr": 0.1}}, not {values!r}.')
        entries = self._entries
        for key, value in values.items():
            entries = entries.override(_checked_key(key), value, _training.KEYS)
        return Config(entries)

    def train(self) -> Learner:
        """Return a learner made of the top-level entries, fitted for `epochs` or `steps`.

        With a `run_dir`, it resumes from there, and saves this config there as `resolved.toml`.
        """
        _training.check(self._entries)
        goal = _training.goal_of(self._builder)
        self._learner.fit(**goal)
        return self._learner

    def __str__(self) -> str:
        tree = _secrets.without_secrets(self._entries.tree)
        return tomli_w.dumps(tree | {"python_path": self._folders()}, indent=2)

    def __repr__(self) -> str:
        return f"Config({self._entries.files[-1].path}: {', '.join(self._entries.tree)})"

    @functools.cached_property
    def _learner(self) -> Learner:
        return _training.learner_of(self._builder, self.__str__)

    @functools.cached_property
    def _builder(self) -> ObjectBuilder:
        builder = ObjectBuilder(self._entries, self._folders())
        if "seed" in self and (seed := builder.build(("seed",))) is not None:
            with builder.blaming(("seed",), "seed"):
                random.seed(seed)
        return builder

    def _folders(self) -> list[str]:
        """Return where the user's own modules are."""
        beside = [file.path.parent for file in reversed(self._entries.files)]
        given = self._entries.tree.get("python_path", beside)
        if not isinstance(given, list) or not all(isinstance(x, str | Path) for x in given):
            raise self._entries.error(("python_path",), "python_path must be a list of folders.")
        return list(dict.fromkeys(os.path.abspath(os.path.expanduser(x)) for x in given))


def load(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a TOML file and those that it includes, and apply `overrides` as `Config.override` does.

    Reading imports nothing. Building an entry imports and calls whatever it names, so trust a
    config as you would a script.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"A config is named by its path, not by {path!r:.80}.")
    config = Config(Entries.of(read_with_includes(Path(path).expanduser())))
    return config if overrides is None else config.override(overrides)


def _checked_key(key: str) -> str:
    if not isinstance(key, str):
        raise ArgumentTypeError(f"A config's key is a text such as 'optimizer.lr', not {key!r}.")
    return key
