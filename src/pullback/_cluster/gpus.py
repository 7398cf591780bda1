"""Which of a host's GPUs is a rank's own."""

from pullback._base.system import machine
from pullback._cluster.errors import RankError
from pullback._cluster.launchers import Membership, Variables

# With one of these, Slurm shows each task only its own GPUs.
_BOUND = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")


def number_for(own: Membership, variables: Variables) -> int:
    """Return the position of this rank's GPU among those that it sees."""
    return 0 if _sees_only_its_own(variables) else own.local_rank


def require_one(own: Membership, variables: Variables) -> None:
    """Refuse a rank for which no GPU is left, on a host that has some."""
    if (count := len(_visible(variables))) and number_for(own, variables) >= count:
        raise RankError(
            f"Rank {own.rank} is number {own.local_rank + 1} on its host, but sees only {count} "
            f"GPU{'s' * (count > 1)}, and each rank needs its own.",
            hint="Start one rank for each GPU, or set PULLBACK_DEVICE=cpu.",
        )


def _visible(variables: Variables) -> list[str]:
    if (listed := variables.get("CUDA_VISIBLE_DEVICES")) is None:
        return machine.nvidia_gpus()
    return [name for name in listed.split(",") if name not in ("", "-1", "NoDevFiles")]


def _sees_only_its_own(variables: Variables) -> bool:
    if any(map(variables.get, _BOUND)):
        return True
    # A wrapper script may have chosen one for each rank. Any that are all given GPU 0 share it.
    visible = _visible(variables)
    is_chosen = "CUDA_VISIBLE_DEVICES" in variables and len(visible) == 1 and visible != ["0"]
    return is_chosen and "PULLBACK_WORLD_SIZE" not in variables
