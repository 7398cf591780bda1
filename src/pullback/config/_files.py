"""Reading a config's files: its own, and those that it includes."""

import contextlib
import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from pullback._base.redaction import MARK
from pullback.config._errors import ConfigError, nearest
from pullback.config._syntax import REFERENCE, Keys, children, descend, escaped

MOST_BYTES, MOST_NESTED = 2**20, 64
# In a file that cannot be read, any URL may be a webhook's.
_URL_PATH = re.compile(r"(?<=://)[^\s\"']+")
_LINE_TAG = re.compile(r"-line-(\d+)$")


class File(NamedTuple):
    path: Path
    text: str
    entries: dict[str, Any]

    def place(self, keys: Keys) -> str:
        line = self._line(keys)
        return f"{self.path}:{line}" if line else str(self.path)

    def has(self, keys: Keys) -> bool:
        return descend(self.entries, keys)[0] == keys

    def _line(self, keys: Keys) -> int | None:
        """tomllib keeps no positions, so parse again with its line's number added to the key."""
        while keys and keys[-1].isdecimal():
            keys = keys[:-1]
        if not keys:
            return None
        key = re.compile(rf"(?<![\w-]){re.escape(keys[-1])}(?=[\"']?\s*[=\]])")
        lines = enumerate(self.text.split("\n"), 1)
        tagged = "\n".join(key.sub(rf"\g<0>-line-{number}", line) for number, line in lines)
        with contextlib.suppress(tomllib.TOMLDecodeError, StopIteration):
            value: Any = tomllib.loads(tagged)
            for wanted in keys:
                inside = children(value).items()
                name, value = next(x for x in inside if _LINE_TAG.sub("", x[0]) == wanted)
            return int(found[1]) if (found := _LINE_TAG.search(name)) else None
        return None


def read_with_includes(path: Path) -> list[File]:
    """Return each file once, after those that it includes."""
    files: dict[str, File] = {}

    def visit(path: Path, chain: dict[str, Path], place: str) -> None:
        if (real := os.path.realpath(path)) in chain:
            circle = " -> ".join(map(str, [*chain.values(), path]))
            raise ConfigError(f"These files include each other: {circle}.", place=place)
        if real in files:
            return
        file = _read(path, place)
        included = file.entries.pop("include", [])
        place = file.place(("include",))
        for name in included if isinstance(included, list) else [included]:
            if not isinstance(name, str):
                raise ConfigError(f"include takes names of files, not {name!r}.", place=place)
            visit(path.parent / os.path.expanduser(name), {**chain, real: path}, place)
        files[real] = file

    visit(path, {}, "")
    return list(files.values())


def _read(path: Path, place: str) -> File:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(MOST_BYTES + 1)
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        near = nearest(path.name, [each.name for each in path.parent.glob("*.toml")])
        hint = f"Did you mean {path.parent / near}?" if near and near != path.name else ""
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}.", hint=hint, place=place
        ) from None
    if "\0" in text:  # UTF-16 without a byte order mark decodes, with one in every other place.
        raise ConfigError(
            f"{path} is not UTF-8 text, as TOML must be.",
            hint="If it is in UTF-16 or another encoding, save it as UTF-8.",
            place=place,
        )
    if len(text) > MOST_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, the limit for a config.", place=place)
    try:
        entries = _located(tomllib.loads(text), escaped(str(path.parent.absolute())), MOST_NESTED)
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(path, text, str(error)) from None
    except RecursionError:
        raise ConfigError(f"{path} nests over {MOST_NESTED} deep.", place=place) from None
    return File(path, text, entries)


def _located(value: Any, folder: str, levels: int) -> Any:
    """Replace `${here}` now, since merging forgets which file a value came from."""
    if not levels:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _located(item, folder, levels - 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_located(item, folder, levels - 1) for item in value]
    if isinstance(value, str):
        return REFERENCE.sub(lambda match: folder if match[1] == "here" else match[0], value)
    return value


def _syntax_error(path: Path, text: str, message: str) -> ConfigError:
    if not (found := re.fullmatch(r"(.*) \(at line (\d+), column (\d+)\)", message)):
        return ConfigError(f"This is not TOML: {message}.", place=str(path))
    line, column = text.split("\n")[int(found[2]) - 1], int(found[3])
    hint = f"The line is {_URL_PATH.sub(MARK, line)!r:.200}"
    # A word processor's quotes and spaces look like the right ones.
    if not (character := line[column - 1 : column]).isascii():
        hint += f", and that character is a {unicodedata.name(character, repr(character))}."
    return ConfigError(
        f"This is not TOML: {found[1]}, at column {column}.", hint=hint, place=f"{path}:{found[2]}"
    )
