"""The gradients of the batches since the last update."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pullback._graph import ops
from pullback._graph.types import Dtype
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype, widened
from pullback._tensor.sparse import SparseGradient, combined, from_dense, resized
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.moves import from_paths
from pullback._transforms.autodiff.structs import parameters_of
from pullback._transforms.autodiff.unreached import Unreached
from pullback._transforms.compiled import Compiled
from pullback.distributed import _messages
from pullback.distributed._reduction import reduced
from pullback.train._step.sums import zeros_as_data
from pullback.train._step.terms import divisor_of, main_name, tally_of

# The one term of a snapshot of version 1, until the next batch shows which it is.
_UNNAMED = ""


class Share(NamedTuple):
    """One batch's gradient of one term of the loss, by path, and that term's tally."""

    grads: Mapping[str, Tensor]
    tally: Tensor


class Window(NamedTuple):
    """Weighted sums of gradients, by term and path. Adding gives a new window, as for `Sums`.

    A sparse total is `(rows, values, count, a bound on the rows used)`, which a snapshot can hold.
    """

    totals: Mapping[str, Mapping[str, Any]] = {}
    tallies: Mapping[str, Tensor] = {}
    batches: int = 0
    reached: tuple[str, ...] = ()  # The paths that some batch's loss has depended on.
    is_own: bool = False  # Whether the totals are only this rank's share, yet to be exchanged.

    @staticmethod
    def restored(saved: dict[str, Any]) -> "Window":
        if "weight" not in saved:
            return Window(**saved)
        if saved["weight"] is None:
            return Window()
        totals = {path: widened(x) for path, x in saved["totals"].items()}
        tally = tally_of(saved["weight"])
        return Window({_UNNAMED: totals}, {_UNNAMED: tally}, saved["batches"], tuple(totals))

    def plus(self, shares: Mapping[str, Share]) -> "Window":
        totals, tallies, reached = dict(self.totals), dict(self.tallies), set(self.reached)
        if _UNNAMED in totals:
            name = main_name(shares)
            totals[name], tallies[name] = totals.pop(_UNNAMED), tallies.pop(_UNNAMED)
        for name, (grads, tally) in shares.items():
            reached |= {path for path, x in grads.items() if not isinstance(x, Unreached)}
            old, new = (
                totals.get(name, {}),
                {path: combined(widened, x) for path, x in grads.items()},
            )
            tables = {
                path: _plus_rows(old.get(path), new.pop(path), tally)
                for path in list(new)
                if isinstance(new[path], SparseGradient) or isinstance(old.get(path), tuple)
            }
            so_far = {path: old[path] if path in old else zeros_as_data(new[path]) for path in new}
            totals[name] = {**old, **_plus(so_far, new, tally), **tables}
            tallies[name] = (tallies[name] if name in tallies else zeros_as_data(tally)) + tally
        return Window(totals, tallies, self.batches, tuple(sorted(reached)), self.is_own)

    def pooled(self) -> "Window":
        """Return the window with the totals of all ranks, which must all call this."""
        if not self.is_own:
            return self
        own = [{name: list(each) for name, each in self.totals.items()}, self.reached]
        every = [message.content for message in _messages.gather("the end of a window", own)]
        like = {path: x for each in self.totals.values() for path, x in each.items()}
        # A term may have reached a parameter on only some ranks.
        keys = sorted({(name, x) for paths, _ in every for name in paths for x in paths[name]})
        values = [self.totals.get(name, {}).get(x, zeros_as_data(like[x])) for name, x in keys]
        totals: dict[str, dict[str, Tensor]] = {name: {} for name in self.totals}
        for (name, path), total in zip(keys, reduced(values), strict=True):
            totals.setdefault(name, {})[path] = total
        reached = tuple(sorted({path for _, paths in every for path in paths}))
        return Window(totals, self.tallies, self.batches, reached)

    def gradient(self, model: Any) -> Any:
        """Return the gradient of one large batch, in the shape and the dtypes of the model."""
        grads, parameters = _joined(self.totals, self.tallies), parameters_of(model)
        reached = set(self.reached)
        for path, x in grads.items():
            x = _in_dtype(x, parameters.get(path, x).dtype)
            grads[path] = x if path in reached else Unreached(x)
        return from_paths(model, grads)

    def without(self, is_dropped: Callable[[str], bool]) -> "Window":
        totals = {
            name: {path: x for path, x in each.items() if not is_dropped(path)}
            for name, each in self.totals.items()
        }
        return self._replace(totals=totals)


@Compiled
def _plus(totals: dict[str, Tensor], grads: dict[str, Tensor], tally: Tensor) -> dict[str, Tensor]:
    weight = divisor_of(tally) * (tally[0] != 0)
    # With `chain`, a mean over nothing adds zero even if its gradient is NaN.
    return {
        path: totals[path] + apply(ops.chain, astype(weight, x.dtype), x)
        for path, x in grads.items()
    }


def _plus_rows(total: Any, grad: Any, tally: Tensor) -> tuple[Tensor, Tensor, int, int]:
    """Sizes are powers of two, so that a long window or ragged batches need few programs."""
    grad, weight = _as_sparse(grad), astype(divisor_of(tally) * (tally[0] != 0), grad.dtype)
    used, grad = _power_of_two(len(grad.rows)), grad._with(apply(ops.chain, weight, grad.values))
    if total is not None:
        used += total[3] if isinstance(total, tuple) else grad.count
        grad = _as_sparse(total) + grad
    grad = resized(grad, _power_of_two(used))
    return grad.rows, grad.values, grad.count, used


def _as_sparse(x: Any) -> Any:
    """A callback may have made a table's gradient dense."""
    if isinstance(x, tuple):
        return SparseGradient(*x[:3])
    return from_dense(x) if isinstance(x, Tensor) else x


def _in_dtype(gradient: Any, dtype: Dtype) -> Any:
    return combined(lambda x: astype(x, dtype, copy=False), gradient)


def _power_of_two(count: int) -> int:
    return count and 1 << (count - 1).bit_length()


@Compiled
def _joined(
    totals: Mapping[str, Mapping[str, Any]], tallies: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    grads: dict[str, Tensor] = {}
    for name, each in totals.items():
        divisor = divisor_of(tallies[name])
        for path, total in each.items():
            total = _as_sparse(total) if isinstance(total, tuple) else total
            x = total / astype(divisor, total.dtype)
            grads[path] = grads[path] + x if path in grads else x
    return grads
