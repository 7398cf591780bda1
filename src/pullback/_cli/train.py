"""`pullback train`: train as a config describes."""

import ast
import contextlib
import datetime
import tomllib
from typing import Annotated, Any

import typer

from pullback import config
from pullback._base.redaction import redacted


def train(
    file: Annotated[str, typer.Argument(help="A TOML file that describes the run.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(help="Other values for its entries, such as optimizer.lr=0.01 epochs=5."),
    ] = None,
    show: Annotated[
        bool, typer.Option("--show", help="Print the resolved config, and build nothing.")
    ] = False,
) -> None:
    """Train a model as a config file describes, with no script.

    With a run_dir, the same command resumes a run that was stopped; resume=false starts it again.

    A config can import and call any Python, so trust it as you would a script.
    """
    loaded = config.load(file)
    for text in overrides or []:
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise typer.BadParameter(redacted(f"{text!r} is not like optimizer.lr=0.01."))
        loaded = loaded.override({key.strip(): _value(value.strip())})
    if show:
        print(loaded, end="")
    else:
        loaded.train()


def _value(text: str) -> Any:
    """Read a value as TOML or Python writes it. Anything else is text, which needs no quotes."""
    if text in ("none", "null"):
        return None
    with contextlib.suppress(tomllib.TOMLDecodeError):
        value = tomllib.loads(f"value = {text}")["value"]
        return text if isinstance(value, datetime.date | datetime.time) else value
    with contextlib.suppress(SyntaxError, ValueError, TypeError):
        if isinstance(value := ast.literal_eval(text), float | int | tuple | list | dict | None):
            return value
    if text.startswith(("[", "{")):
        raise typer.BadParameter(
            redacted(f"{text} is no list or table. Does a text in it lack its quotes?")
        )
    return text
