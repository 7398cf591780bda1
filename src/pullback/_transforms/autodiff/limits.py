"""How the seeds of an op change with its results, which is the numerator in L'Hôpital's rule."""

import math
from collections.abc import Mapping, Sequence

from pullback._capture.tracer import capture
from pullback._graph import ops
from pullback._graph.node import derived_from
from pullback._graph.types import float32
from pullback._tensor.applying import apply, apply_several, beside
from pullback._tensor.creation import astype, constant
from pullback._tensor.elementwise import sin
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.regions import Region
from pullback._transforms.autodiff.table import at_positions
from pullback._transforms.autodiff.tape import pulled_back, unlisted


class Downstream:
    """A region, as a function of its starts."""

    def __init__(self, region: Region) -> None:
        def replayed(*starts: Tensor) -> list[Tensor]:
            values = dict(zip(region.starts, starts, strict=True))
            for node, inputs, results, _ in region.entries.values():
                operands = [values[x] if x in values else unlisted(x) for x in inputs]
                with derived_from(node):
                    if node.op.has_several_results:
                        made = apply_several(node.op, *operands, **dict(node.attributes))
                    else:
                        made = [apply(node.op, *operands, **dict(node.attributes))]
                values.update(zip(results, made, strict=True))
            return [+values[x] for x in region.seeds]

        self._starts, self._seeds = list(map(unlisted, region.starts)), list(region.seeds.values())
        self._body = capture(replayed, self._starts, "A derivative rule")

    def drifts(self, directions: Mapping[int, Tensor]) -> list[Tensor]:
        """Return the derivative of each start's cotangent, as some starts move in these directions.

        Second derivatives are symmetric, so that is a pullback of the moving ones' cotangents.
        """

        def of_moving(*starts: Tensor) -> list[Tensor]:
            found = self._cotangents(starts, self._seeds)
            return [+found[n] for n in directions]

        body, every = (
            capture(of_moving, self._starts, "A derivative rule"),
            range(len(self._starts)),
        )
        found = pulled_back(body.graph, self._starts + body.inputs, [*directions.values()], every)
        return at_positions(found, self._starts, every)

    def probed(self) -> list[Tensor]:
        """Return the starts' cotangents for generic seeds, which show what the region can tell."""
        return self._cotangents(self._starts, [generic(x, n) for n, x in enumerate(self._seeds)])

    def matters(self, directions: Tensor) -> Tensor:
        """Return where the first start has a cotangent, once all have moved a little this way."""
        moved = [x + constant(2**-4, x.dtype) * directions for x in self._starts]
        return self._cotangents(moved, self._seeds)[0] != 0

    def _cotangents(self, starts: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor]:
        inputs = [*starts, *self._body.inputs]
        found = pulled_back(self._body.graph, inputs, seeds, range(len(starts)))
        return at_positions(found, starts, range(len(starts)))


def unknown_slope(moved: Tensor) -> Tensor:
    """Given a zero that has a slope, return one whose slope is NaN."""
    return apply(ops.chain, moved, constant(math.nan, moved.dtype))


def generic(like: Tensor, number: int) -> Tensor:
    """Return a small seed with no pattern."""
    places = astype(apply(ops.iota, shape=like.shape), float32)
    waves = sin(constant(2.4, float32) * places + constant(number + 1, float32))
    return beside(astype(constant(2**-12, float32) * waves, like.dtype), like)
