"""Several processes that train one model. Everything here works in a single process too."""

from pullback.distributed._reduction import all_reduce, rank, world_size

__all__ = ["all_reduce", "rank", "world_size"]
