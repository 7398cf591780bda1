"""The command line. Each command is a function in a file of its own, listed here."""

import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import typer

from pullback._base.errors import PullbackError, PullbackWarning
from pullback._base.system import terminal
from pullback._cli.compare import compare
from pullback._cli.info import info
from pullback._cli.inspect import inspect
from pullback._cli.launch import launch
from pullback._cli.run import run
from pullback._cli.train import train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train)
app.command()(inspect)
app.command()(compare)
app.command()(info)
app.command()(run)
app.command(context_settings={"allow_interspersed_args": False})(launch)


@app.callback()
def _describe() -> None:
    """Deep learning in ordinary Python, run as one compiled program for each step."""


def main() -> None:
    """Run a command. A user's mistake gets a message and the exit code 1."""
    terminal.print_utf8()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="pullback")
    except PullbackError as error:
        print(_message(error), file=sys.stderr)
        sys.exit(1)


def _message(error: PullbackError) -> str:
    lines = [f"Error: {error.args[0]}", f"at {error.place}" * _is_users(error.place), error.hint]
    return "\n  ".join(filter(None, lines + getattr(error, "__notes__", [])))


def _show_warning(
    message: Warning | str, category: type, filename: str, *_: Any, **__: Any
) -> None:
    text = str(message)
    if issubclass(category, PullbackWarning) and not _is_users(filename):
        text = text.rpartition("\n  at ")[0]
    print(f"Warning: {text}", file=sys.stderr)


def _is_users(place: str) -> bool:
    # With no code of the user's running, the innermost line outside of Pullback is a library's.
    libraries = (Path(typer.__file__).parent, Path(sysconfig.get_path("stdlib")))
    return not any(map(Path(place).absolute().is_relative_to, libraries))
