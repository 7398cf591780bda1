"""The errors of a job with several processes."""

from pullback._base.errors import PullbackError
from pullback._base.system import processes

# The exit code of a rank that stopped only because another did, so a launcher can name the cause.
BYSTANDER = 75


class RankError(PullbackError, RuntimeError):
    """Ranks that do not do the same thing."""


class LostRankError(RankError):
    """Another rank has failed, has ended or cannot be reached."""


def require_ranks() -> None:
    if not processes.CAN_BE_RANKS:
        raise RankError(
            "Several processes cannot train together on Windows, where JAX has no collectives.",
            hint="Use WSL, or run the script as one process, which uses all cores.",
        )
