"""The errors of a job with several processes."""

from pullback._base.errors import PullbackError

# The exit code of a rank that stopped only because another did, so a launcher can name the cause.
BYSTANDER = 75


class RankError(PullbackError, RuntimeError):
    """Ranks that do not do the same thing."""


class LostRankError(RankError):
    """Another rank has failed, has ended or cannot be reached."""
