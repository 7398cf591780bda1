"""A batch's gradient: over all ranks, and for a window, that of each term of the loss."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.types import float64
from pullback._tensor.applying import apply, from_array
from pullback._tensor.creation import astype, ones_like, zeros
from pullback._tensor.shape import concat, stack
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.moves import by_path, from_paths
from pullback._transforms.autodiff.unreached import Unreached
from pullback.distributed import _messages
from pullback.distributed._reduction import all_gather, combined_tree, reduced
from pullback.distributed._shards import batch
from pullback.train._step.accumulation import Share
from pullback.train._step.terms import SAMPLES, Term, divisor_of

# Each of these costs a backward pass and a copy of the gradient. Any others count as means.
MOST_SHARES = 8
_TABLE_ROWS = 16


class Backward:
    """`pullback` takes a seed for the loss and a dict of seeds for its terms.

    `varying` names the terms that depend on a parameter.
    """

    def __init__(
        self,
        tree: Any,
        pullback: Callable[..., Any],
        terms: Mapping[str, Term],
        varying: list[str],
        samples: int,
    ) -> None:
        self._tree, self._pullback, self._terms = tree, pullback, terms
        self._varying, self._samples = varying, samples
        self._is_split = batch.parts > 1
        self._tallies: dict[str, Tensor] = {}
        self._seeds: dict[str, Tensor] = {}
        self._shares: dict[str, Share] = {}
        self._before: dict[str, Node] = {}

    def whole(self, loss: Tensor) -> tuple[Tensor, Any]:
        """Return the loss and the gradient of the batch of which this rank has had a part."""
        if not self._is_split:
            return loss, self._pullback([ones_like(loss), None])
        self._meet()
        return combined_tree([self._own_loss(), self._of(self._varying, True)], reduced)  # type: ignore[no-any-return]

    def by_terms(self, loss: Tensor, is_own: bool) -> tuple[Tensor, Any]:
        """Do the same, and keep the parts for `shares`. On several ranks its Python must run.

        If it `is_own`, the gradient is only this rank's share of the batch's.
        """
        if self._is_split:
            # Each rank may have other terms, and all must reduce the same gradients.
            messages = _messages.gather("the terms of the loss", self._varying)
            self._varying = list(dict.fromkeys(name for x in messages for name in x.content))
            self._meet()
        else:
            self._tallies = {name: term.tally() for name, term in self._terms.items()}
            self._seeds = {name: ones_like(term.value) for name, term in self._terms.items()}
        groups = {name: [name] for name in self._varying[:MOST_SHARES]} or {SAMPLES: []}
        if rest := self._varying[MOST_SHARES:]:
            groups[SAMPLES] = groups.get(SAMPLES, []) + rest
        found = [self._of(names, len(groups) == 1) for names in groups.values()]
        if is_own:
            (loss,) = reduced([self._own_loss()])
        elif self._is_split:
            loss, found = combined_tree([self._own_loss(), found], reduced)
        total: dict[str, Tensor] = {}
        for name, grads in zip(groups, found, strict=True):
            parts = by_path(self._tree, grads)
            if total:  # The first holds the zeros for all.
                parts = {path: x for path, x in parts.items() if not isinstance(x, Unreached)}
            self._shares[name] = Share(parts, self._tallies[name])
            total |= {path: total[path] + x if path in total else +x for path, x in parts.items()}
        self._before = {path: x._node for path, x in total.items()}
        return loss, from_paths(self._tree, total)

    def shares(self, tree: Any, grads: Any) -> dict[str, Share]:
        """Return what joins the window, given the gradient as callbacks have left it.

        An edited gradient cannot be split again. If several terms made it, it counts as a mean.
        """
        now = by_path(tree, grads)
        shares = {SAMPLES: Share({}, self._tallies[SAMPLES])} | self._shares
        kept = {path for path, x in now.items() if x._node is self._before.get(path)}
        parts = {
            name: {path: x for path, x in share.grads.items() if path in kept}
            for name, share in shares.items()
        }
        for path in [path for path in now if path not in kept]:
            names = [
                name
                for name, share in self._shares.items()
                if path in share.grads and not isinstance(share.grads[path], Unreached)
            ] or list(self._shares)
            parts[names[0] if len(names) == 1 else SAMPLES][path] = now[path]
        return {name: Share(parts[name], share.tally) for name, share in shares.items()}

    def _of(self, names: list[str], is_all: bool) -> Any:
        seeds = {name: x if name in names else None for name, x in self._seeds.items()}
        return self._pullback([None, seeds], may_be_zero=not is_all)

    def _own_loss(self) -> Tensor:
        first, *others = (apply(ops.chain, self._seeds[n], x.value) for n, x in self._terms.items())
        return sum(others, first)

    def _meet(self) -> None:
        """Add up the ranks' tallies, through a table whose size does not depend on their terms."""
        labels = [[int(name)] for name in self._terms]
        own = stack([term.tally() for term in self._terms.values()]) * float(self._samples > 0)
        own = concat([from_array(np.array(labels, np.float64)), own], axis=1)
        rows = concat([own, zeros((-len(own) % _TABLE_ROWS, 5), dtype=float64)])
        table = all_gather(rows).reshape(-1, 5)
        for name in dict.fromkeys([*self._terms, *self._varying]):
            self._tallies[name] = (table[:, 1:] * (table[:, :1] == int(name))).sum(0)
        # The share goes into the seed, since gradients may cross between ranks on their way back.
        for number, (name, term) in enumerate(self._terms.items()):
            share = own[number, 1] / divisor_of(self._tallies[name])
            self._seeds[name] = astype(share, term.value.dtype)
