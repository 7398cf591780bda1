"""Sharding a run's tensors over the ranks, and preparing its batches for sharded programs."""

from typing import Any

from pullback import _cluster
from pullback._backends import devices
from pullback._backends.buffer import Buffer
from pullback._backends.sharded import BatchField, Partition, Sharded
from pullback._backends.sharding import shard
from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._cluster.errors import RankError
from pullback._graph.places import HOST, place_of
from pullback._runtime import pending
from pullback._tensor.applying import holding
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.distributed import _messages
from pullback.nn._deferred import Deferred
from pullback.train import _batches
from pullback.train._strategy import agreement


def device_for(model: Any) -> str:
    """Return the one XLA device that a model is on."""
    places = [place_of(x._node) for x in leaves(model).values()]
    places += [getattr(x, "_device", None) for x in trees.walk(model, Deferred).values()]
    device, *others = sorted(set(filter(None, places))) or [devices.default()]
    if others:
        raise ArgumentError(
            f"shard=True needs the model on one device, but it is on {device!r} and {others[0]!r}."
        )
    if device == HOST:
        raise ArgumentError(
            "shard=True needs a device that XLA drives, but the model is on 'cpu'.",
            hint="Use a GPU, or on CPUs the device 'xla-cpu': set PULLBACK_DEVICE=xla-cpu.",
        )
    return device


def spread(objects: Any, device: str) -> None:
    """Leave each rank its part of rank 0's large tensors. Only one at a time is ever whole."""
    pending.barrier()
    tensors = leaves(objects)
    types = {path: f"{x.dtype}{list(x.shape)}" for path, x in tensors.items()}
    agreement.differing_digests("the sharding of a model", types)
    for path, tensor in tensors.items():
        value, node = pending.read(tensor), tensor._node
        if not isinstance(value, Sharded) and Partition.of(node.type, _cluster.size):
            whole = holding(Buffer.copy_of(value.peek(())), node.source, None)
            agreement.copy_from_rank_0("the sharding of a model", {path: whole})
            # The node stays, so that whatever else holds it lets go of the whole value too.
            node.value = shard(pending.read(whole), device)


def as_rows(batch: Any) -> Any:
    """Mark the tensors of a batch that have its samples on their first axis."""
    count = _batches.samples_in(batch)

    def marked(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.shape[:1] != (count,):
            return x
        rows = BatchField.copy_of(pending.read(x).view())
        return holding(rows, x._node.source, x._node.device)

    return trees.transform(batch, marked)


def require_common(batch: Any) -> None:
    first, *others = (
        x.content for x in _messages.gather("a batch", _messages.digests(leaves(batch)))
    )
    if any(other != first for other in others):
        raise RankError(
            "With shard=True all ranks must get the same batches, but this one differs.",
            hint="Use a data.Loader over all the data. Each rank computes on its share of a batch.",
        )


def make_whole(tree: Any) -> None:
    for tensor in leaves(tree).values():
        if isinstance(value := tensor._node.value, Sharded):
            tensor._node.value = Buffer.copy_of(value.view())
