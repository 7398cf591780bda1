"""Reading a process's place in a job from the variables that its launcher has set."""

import os
import re
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pullback._base.errors import ArgumentError
from pullback._base.system import machine, terminal

LOOPBACK = "127.0.0.1"
# Set by a rank that has joined, so that the programs that it starts do not take its place.
JOINED = "PULLBACK_JOINED"
# A launcher that names no port gets one of these, which lie below the system's own picks.
_PORTS = range(20_000, 30_000)

Variables = Mapping[str, str]


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parsed(text: str, name: str) -> "Address":
        match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", text)
        if not match or not 0 < int(match[3]) < 2**16:
            raise ArgumentError(
                f"{name} must be a host and a port, like node1:29400, not {text!r}."
            )
        return Address(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Membership(NamedTuple):
    """`local_size` of the `size` ranks are on this host. Rank 0 listens at `coordinator`."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    coordinator: Address | None = None
    is_pinned: bool = False  # Whether the launcher has given it cores of its own.

    def cores(self) -> int:
        """Return this rank's share of the host's cores."""
        allowed = machine.cores()
        shared = machine.host_cores() if self.is_pinned else allowed
        return max(1, min(allowed, shared // self.local_size))


def membership(variables: Variables) -> Membership:
    """The innermost launcher counts: `pullback launch` and torchrun may run under the others."""
    read = next(
        (read for names, read in _LAUNCHERS.items() if all(map(variables.get, names))), None
    )
    if read is None or JOINED in variables:
        return Membership()
    found = read(variables)
    if found.rank >= found.size:
        raise ArgumentError(f"The launcher calls this process rank {found.rank} of {found.size}.")
    if chosen := variables.get("PULLBACK_COORDINATOR"):
        return found._replace(coordinator=Address.parsed(chosen, "PULLBACK_COORDINATOR"))
    if found.local_size == found.size and found.coordinator:
        return found._replace(coordinator=found.coordinator._replace(host=LOOPBACK))
    return found


def _pullback(variables: Variables) -> Membership:
    if _number(variables, "PULLBACK_WORLD_SIZE", least=1) == 1:
        return Membership()
    return Membership(*_numbers(variables, "PULLBACK_", "RANK WORLD_SIZE LOCAL_RANK LOCAL_SIZE"))


def _torchrun(variables: Variables) -> Membership:
    # torchrun's own store holds MASTER_PORT.
    port = _number(variables, "MASTER_PORT", default=29500) + 1
    numbers = _numbers(variables, "", "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE")
    found = Membership(*numbers, Address(variables["MASTER_ADDR"], port))
    # A script may export these from its scheduler's, which then knows the rest.
    for names, read in list(_LAUNCHERS.items())[2:]:
        if all(map(variables.get, names)) and (outer := read(variables))[:2] == found[:2]:
            local_rank = _number(variables, "LOCAL_RANK", default=outer.local_rank)
            local_size = _number(variables, "LOCAL_WORLD_SIZE", 1, default=outer.local_size)
            return Membership(
                *found[:2], local_rank, local_size, found.coordinator, outer.is_pinned
            )
    return found


def _open_mpi(variables: Variables) -> Membership:
    numbers = _numbers(variables, "OMPI_COMM_WORLD_", "RANK SIZE LOCAL_RANK LOCAL_SIZE")
    # It does not say where rank 0 is.
    port = _port_for(variables, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
    address = Address(LOOPBACK, port) if numbers[1] == numbers[3] else None
    # It binds ranks unless it is told not to. The second name is that of version 5.
    policies = "OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"
    return Membership(*numbers, address, "none" not in map(variables.get, policies))


def _slurm(variables: Variables) -> Membership:
    if _is_typed_into_a_shell(variables):
        return Membership()
    rank, size = _number(variables, "SLURM_PROCID"), _number(variables, "SLURM_STEP_NUM_TASKS", 1)
    hosts = _number(variables, "SLURM_STEP_NUM_NODES", least=1, default=1)
    # Of "gpu[03-05,09]-ib,cpu7", the first is "gpu03-ib".
    names = re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables.get("SLURM_STEP_NODELIST", LOOPBACK))
    address = Address(names.split(",")[0], _port_for(variables, "SLURM_JOB_ID", "SLURM_STEP_ID"))
    local_rank = _number(variables, "SLURM_LOCALID", default=0)
    is_pinned = len(set(variables.get("SLURM_CPU_BIND_LIST", "").split(","))) > 1
    return Membership(rank, size, local_rank, -(-size // hosts), address, is_pinned)


def _is_typed_into_a_shell(variables: Variables) -> bool:
    """`srun --pty bash` gives the first task a terminal, and the others end at once.

    An `srun` from that shell may pass its variables on, but its tasks have no terminal.
    """
    is_the_task = variables.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in variables and not is_the_task and terminal.is_attached()


# A batch script has SLURM_NTASKS too, though it is one process. Only `srun` makes a step.
# One written for PyTorch often exports WORLD_SIZE and MASTER_ADDR, and leaves the rank to `srun`.
_LAUNCHERS: dict[tuple[str, ...], Callable[[Variables], Membership]] = {
    ("PULLBACK_WORLD_SIZE",): _pullback,
    ("WORLD_SIZE", "RANK", "MASTER_ADDR"): _torchrun,
    ("OMPI_COMM_WORLD_SIZE",): _open_mpi,
    ("SLURM_STEP_NUM_TASKS",): _slurm,
}


def _numbers(variables: Variables, prefix: str, names: str) -> tuple[int, int, int, int]:
    rank, size, local_rank, local_size = (prefix + name for name in names.split())
    return (
        _number(variables, rank),
        _number(variables, size, least=1),
        _number(variables, local_rank, default=0),
        _number(variables, local_size, least=1, default=1),
    )


def _number(variables: Variables, name: str, least: int = 0, default: int | None = None) -> int:
    text = variables.get(name, "" if default is None else str(default)).strip()
    if not (text.isdecimal() and int(text) >= least):
        raise ArgumentError(f"{name} must be a whole number from {least} up, not {text!r}.")
    return int(text)


def _port_for(variables: Variables, *names: str) -> int:
    job = " ".join(variables.get(name, "") for name in names)
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
