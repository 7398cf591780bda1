"""Making sharded values outside of a program."""

from pullback import _cluster
from pullback._backends.buffer import Buffer, Value
from pullback._backends.sharded import Partition, Sharded


def shard(value: Value, device: str) -> Value:
    """Keep on a device this rank's part of a value that all ranks have, unless it is small."""
    from pullback._backends.xla import memory

    if isinstance(value, Sharded) or not (partition := Partition.of(value.type, _cluster.size)):
        return value
    return Sharded(partition, memory.copied([partition.own_part(value)], device)[0])


def copy_of(value: Value) -> Value:
    """Return the same elements in other memory: on the host, unless they are sharded."""
    if not isinstance(value, Sharded):
        return Buffer.copy_of(value.view())
    from pullback._backends.xla import memory

    return Sharded(value.partition, memory.copied([value.part], value.part.device)[0])
