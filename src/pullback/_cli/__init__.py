"""The command line. Each command is a function in a file of its own, listed here."""

import sys
import sysconfig
from pathlib import Path

import typer

from pullback._cli.run import run
from pullback._errors import PullbackError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(run)


@app.callback()
def _describe() -> None:
    """Deep learning in ordinary Python, run as one compiled program for each step."""


def main() -> None:
    """Run a command. A user's mistake gets a message and the exit code 1."""
    try:
        app(prog_name="pullback")
    except PullbackError as error:
        print(_message(error), file=sys.stderr)
        sys.exit(1)


def _message(error: PullbackError) -> str:
    # With no code of the user's running, the innermost line outside of Pullback is a library's.
    libraries = (Path(typer.__file__).parent, sysconfig.get_path("stdlib"))
    is_users = not any(map(Path(error.place).absolute().is_relative_to, libraries))
    lines = [f"Error: {error.args[0]}", f"at {error.place}" * is_users, error.hint]
    return "\n  ".join(filter(None, lines + getattr(error, "__notes__", [])))
