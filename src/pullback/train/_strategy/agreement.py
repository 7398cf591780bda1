"""Keeping the runs of several processes in step. A single process calls none of this."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from pullback import _cluster
from pullback._base import trees
from pullback._base.errors import warn
from pullback._cluster.errors import LostRankError, RankError
from pullback._tensor import generator
from pullback._tensor.applying import assign, from_array
from pullback._tensor.creation import asarray
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback.distributed import _messages
from pullback.nn import Module
from pullback.nn._deferred import Deferred
from pullback.train._events import Cancel, CancelBatch, CancelEpoch, CancelFit, CancelStep, Event
from pullback.train._step import kept
from pullback.train._step.sums import Sums

_CANCELS = (CancelStep, CancelBatch, CancelEpoch, CancelFit)
_LAST = (Event.AFTER_FIT, Event.ON_ERROR)  # Nothing is left to cancel, and a rank may be gone.

Handler = Callable[[Any], Any]


def start_equal(objects: Any) -> None:
    """Give every rank rank 0's tensors, keys of lazy layers, and random state."""
    ours = generator.current.generator
    copy_from_rank_0("the start of a fit", {**objects, "pb.random": [ours.key, ours.draws]})
    lazy = trees.walk(objects, Deferred)
    keys = {path: each.key for path, each in lazy.items()}
    for path, key in _messages.broadcast("the start of a fit", keys).content.items():
        lazy[path].key = key


def share_buffers(objects: Any) -> None:
    """Give every rank rank 0's running statistics, so that all evaluate one model."""
    buffers = {path: x for path, x in _in_modules(objects).items() if type(x) is not Tensor}
    copy_from_rank_0("the sharing of buffers", buffers)


def end_equal(objects: Any) -> None:
    share_buffers(objects)
    trained = {path: x for path, x in _in_modules(objects).items() if x._is_parameter}
    if paths := _differing("the end of a fit", trained):
        warn(
            f"The ranks have trained different weights, such as {paths[0]}. Average gradients "
            "with pb.distributed.all_reduce, and change weights and settings alike on all ranks."
        )


def agreeing(callback: Any, handlers: dict[Event, Handler]) -> dict[Event, Handler]:
    """Return a callback's handlers, made to cancel on all ranks if they do on one."""
    if type(callback).__module__.startswith("pullback.train"):  # Ours go by what all ranks know.
        return handlers
    name = getattr(callback, "__name__", type(callback).__name__)
    return {
        event: handler if event in _LAST else with_agreed_cancels(handler, f"{event} of {name}")
        for event, handler in handlers.items()
    }


def with_agreed_cancels(handler: Handler, purpose: str) -> Handler:
    """If the handler cancels or fails on any rank, it does on all. The widest scope counts."""

    def agreed(run: Any) -> None:
        raised: Cancel | None = None
        try:
            handler(run)
        except _CANCELS as cancel:
            raised = cancel
        except RankError:
            raise
        except Exception as error:
            with contextlib.suppress(RankError):
                _messages.gather(purpose, f"{type(error).__name__}: {error}")
            raise
        own = max((n for n, kind in enumerate(_CANCELS, 1) if isinstance(raised, kind)), default=0)
        votes = [message.content for message in _messages.gather(purpose, own)]
        for rank, vote in enumerate(votes):
            if isinstance(vote, str):
                raise LostRankError(f"In {purpose}, rank {rank} raised {vote}")
        if widest := max(votes):
            raise raised if raised and own == widest else _CANCELS[widest - 1]()

    return agreed


def pooled(sums: Sums) -> Sums:
    """Return the sums of all ranks. Each may have reported other names."""
    arrays: dict[str, Any] = {}

    def numbered(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: numbered(each) for key, each in x.items()}
        arrays[name := str(len(arrays))] = x
        return name

    def filled(x: Any, theirs: Mapping[str, Any]) -> Any:
        return theirs[x] if isinstance(x, str) else {k: filled(y, theirs) for k, y in x.items()}

    rows = {name: kept.joined(chunks) for name, chunks in sums.rows.items()}
    sent, total = [numbered(dict(sums.tensors)), sums.numbers, numbered(rows)], Sums()
    for (tensors, numbers, rows), theirs in _messages.gather("the adding of metrics", sent, arrays):
        chunks = {name: (x,) for name, x in filled(rows, theirs).items()}
        total = total.plus(Sums(filled(tensors, theirs), numbers, chunks))
    return total._replace(tensors=trees.transform(total.tensors, asarray))


def _in_modules(objects: Any) -> dict[str, Tensor]:
    held = set(map(id, leaves(list(trees.walk(objects, Module).values())).values()))
    return {path: x for path, x in leaves(objects).items() if id(x) in held}


def copy_from_rank_0(purpose: str, tree: Any) -> None:
    tensors = leaves(tree)
    if paths := _differing(purpose, tensors):
        sent = {} if _cluster.rank else {path: tensors[path] for path in paths}
        arrays = _messages.broadcast(purpose, None, sent).arrays
        for path, array in arrays.items() if _cluster.rank else ():
            assign(tensors[path], from_array(array))


def _differing(purpose: str, tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the paths of the tensors whose values are not the same on all ranks."""
    return differing_digests(purpose, _messages.digests(tensors))


def differing_digests(purpose: str, digests: dict[str, str]) -> list[str]:
    first, *others = (x.content for x in _messages.gather(purpose, digests))
    for rank, other in enumerate(others, 1):
        for path in first | other:
            ours, theirs = (x.get(path, "missing").partition(" #")[0] for x in (first, other))
            if ours != theirs:
                raise RankError(
                    f"{path} is {ours} on rank 0, but {theirs} on rank {rank}.",
                    hint="All ranks must build the same model.",
                )
    return [path for path in first if any(other[path] != first[path] for other in others)]
