"""`pullback run`: run a saved plan."""

import json
import os
import sys
from typing import Annotated, Any

import typer

from pullback import plan, random
from pullback._base.errors import warn
from pullback._storage.container import require_writable
from pullback.plan._workspace import described


def run(
    file: Annotated[str, typer.Argument(help="A saved plan: a path or a URL.")],
    values: Annotated[
        list[str] | None, typer.Argument(help="Values for the workspace, such as lr=0.1.")
    ] = None,
    workspace: Annotated[
        str | None, typer.Option(help="A saved workspace, or a file of weights, to start from.")
    ] = None,
    output: Annotated[str | None, typer.Option(help="Where to save the final workspace.")] = None,
    allow: Annotated[
        list[str] | None, typer.Option(help="A module whose Python ops the plan may run.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the random numbers repeat.")] = None,
) -> None:
    """Run a saved plan, and print the numbers that it gives."""
    given = dict(map(_assignment, values or []))
    if allow:
        sys.path.append(os.getcwd())
    job = plan.load(file, allow=allow or ())
    if unknown := sorted(given.keys() - job.reads):
        raise typer.BadParameter(f"the plan reads no {', '.join(unknown)}.")
    space = plan.Workspace.load(workspace) if workspace else plan.Workspace()
    if space and job.reads and job.reads.isdisjoint(space):
        warn(
            f"The plan reads nothing from {workspace}, which has names like {min(space)!r}. "
            f"The plan's are like {max(job.reads, key=len)!r}."
        )
    space.update(given)
    if output:
        require_writable(output)
    if seed is not None:
        random.seed(seed)
    job.run(space)
    if output:
        space.save(output)
    for name in job.outputs:
        if name in space and not space[name].shape:
            print(described(name, space[name]))


def _assignment(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not like lr=0.1 or sizes=[1,2].") from None
