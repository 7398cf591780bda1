"""`pullback launch`: run a script as several processes."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from pullback._base.system.processes import apart_from_terminal, cause_of_death, dying_with_parent
from pullback._base.system.signals import STOPS
from pullback._cluster.errors import BYSTANDER, require_ranks
from pullback._cluster.launchers import JOINED, LOOPBACK, Address

MOST_PROCESSES = 1024
# Once a rank has failed, the others get so long to end by themselves, and again after SIGTERM.
_GRACE_SECONDS = 5

Process = subprocess.Popen[bytes]


def launch(
    command: Annotated[
        list[str], typer.Argument(help="A script and its arguments, or with -m a module's name.")
    ],
    processes: Annotated[
        int,
        typer.Option("--processes", "-n", min=1, max=MOST_PROCESSES, help="Ranks on each host."),
    ],
    hosts: Annotated[int, typer.Option(min=1, help="How many hosts run this command.")] = 1,
    host_rank: Annotated[int | None, typer.Option(min=0, help="This host's number.")] = None,
    coordinator: Annotated[
        str | None, typer.Option(help="HOST:PORT, where host 0 is to listen for the others.")
    ] = None,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="How often to start all ranks again after a failure.")
    ] = 0,
    module: Annotated[bool, typer.Option("--module", "-m", help="As python -m.")] = False,
) -> None:
    """Run a script as several processes that train together."""
    require_ranks()
    if hosts > 1 and (host_rank is None or coordinator is None):
        raise typer.BadParameter("several hosts need --host-rank and --coordinator.")
    if (host_rank := host_rank or 0) >= hosts:
        raise typer.BadParameter(f"--host-rank must be below --hosts, which is {hosts}.")
    if not module and not os.path.exists(command[0]):
        raise typer.BadParameter(f"there is no script {command[0]!r}.")
    given = None if coordinator is None else Address.parsed(coordinator, "--coordinator")
    arguments = [sys.executable, "-m" if module else "--", *command]
    job = _Job(arguments, range(host_rank * processes, (host_rank + 1) * processes), hosts)
    for restarts in range(max_restarts + 1):
        # Hosts restart at their own pace. A new port keeps their new ranks from old ones.
        address = given._replace(port=given.port + restarts) if given else _free_address()
        code = job.run(address, restarts)
        if not code or job.was_stopped or restarts == max_restarts:
            raise typer.Exit(code)
        _say(f"starting again, {restarts + 1} of {max_restarts} times.")


class _Job:
    def __init__(self, arguments: Sequence[str], ranks: range, hosts: int) -> None:
        self._arguments, self._ranks, self._size = arguments, ranks, hosts * len(ranks)
        self._running: dict[int, Process] = {}
        self._name, self.was_stopped = secrets.token_hex(8), False
        for number in STOPS:
            signal.signal(number, self._pass_on)

    def run(self, coordinator: Address, restarts: int) -> int:
        """Run this host's ranks to their end, and return an exit code for them all."""
        try:
            for rank in self._ranks:
                if not self.was_stopped:
                    self._running[rank] = self._start(rank, coordinator, restarts)
            failures = self._watch()
        finally:
            self._each(Process.kill)
        if not failures:
            return int(self.was_stopped)
        rank, code = min(failures, key=lambda failure: failure[1] == BYSTANDER)
        if not self.was_stopped:
            _say(f"rank {rank} {_fate(code)}.")
        return code if code > 0 else 128 - code

    def _start(self, rank: int, coordinator: Address, restarts: int) -> Process:
        place = {
            "RANK": rank,
            "WORLD_SIZE": self._size,
            "LOCAL_RANK": self._ranks.index(rank),
            "LOCAL_SIZE": len(self._ranks),
            "COORDINATOR": coordinator,
            "JOB": self._name,
            "RESTARTS": restarts,
        }
        variables = {name: value for name, value in os.environ.items() if name != JOINED}
        variables |= {f"PULLBACK_{name}": str(value) for name, value in place.items()}
        variables.setdefault("PYTHONUNBUFFERED", "1")  # A rank that is killed loses no output.
        # A rank gets Ctrl-C once: from here, not from the terminal too.
        return subprocess.Popen(
            self._arguments,
            env=variables,
            stdin=subprocess.DEVNULL if rank else None,
            **apart_from_terminal(),
            **dying_with_parent(),
        )

    def _watch(self) -> list[tuple[int, int]]:
        """Return the ranks that failed with their codes, the earliest first."""
        failures: list[tuple[int, int]] = []
        measures, due = [Process.terminate, Process.kill], float("inf")
        while self._running:
            time.sleep(0.05)
            for rank, process in list(self._running.items()):
                if (code := process.poll()) is not None:
                    del self._running[rank]
                    failures += [(rank, code)] * (code != 0)
            if failures and measures:
                due = min(due, time.monotonic() + _GRACE_SECONDS)
                if time.monotonic() >= due:
                    self._each(measures.pop(0))
                    due = float("inf")
        return failures

    def _pass_on(self, number: int, frame: Any) -> None:
        self.was_stopped = True
        self._each(lambda process: process.send_signal(number))

    def _each(self, act: Callable[[Process], None]) -> None:
        for process in list(self._running.values()):
            act(process)


def _free_address() -> Address:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return Address(*probe.getsockname())


def _fate(code: int) -> str:
    if code == BYSTANDER:
        return "stopped because of another rank"
    return f"{'was ended by' if code < 0 else 'failed with'} {cause_of_death(code)}"


def _say(text: str) -> None:
    print(f"pullback launch: {text}", file=sys.stderr, flush=True)
