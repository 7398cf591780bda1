"""The gradients of the batches since the last update."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pullback._tensor.creation import astype, widened
from pullback._tensor.elementwise import where
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.moves import by_path, from_paths
from pullback._transforms.autodiff.structs import parameters_of
from pullback._transforms.autodiff.unreached import Unreached
from pullback.train._reports import compile_quietly, zeros_as_data


class Window(NamedTuple):
    """Weighted sums of gradients by path. Adding gives a new window, as it does for `Sums`."""

    totals: Mapping[str, Tensor] = {}
    weight: Tensor | None = None
    batches: int = 0
    unreached: tuple[str, ...] = ()  # The paths that no batch's loss has depended on.

    def plus(self, model: Any, grads: Any, weight: Tensor) -> "Window":
        new = by_path(model, grads)
        reached = self.totals.keys() - self.unreached
        reached |= {path for path, grad in new.items() if not isinstance(grad, Unreached)}
        new = {path: widened(grad) for path, grad in new.items()}
        old = {
            path: self.totals[path] if path in self.totals else zeros_as_data(grad)
            for path, grad in new.items()
        }
        so_far = zeros_as_data(weight) if self.weight is None else self.weight
        totals = {**self.totals, **_plus(old, new, weight)}
        unreached = tuple(path for path in totals if path not in reached)
        return Window(totals, so_far + weight, self.batches, unreached)

    def mean(self, model: Any) -> Any:
        """Return the mean gradient, in the shape and the dtypes of the model."""
        assert self.weight is not None
        means, parameters = _divided(self.totals, self.weight), parameters_of(model)
        for path, x in means.items():
            x = astype(x, parameters.get(path, x).dtype, copy=False)
            means[path] = Unreached(x) if path in self.unreached else x
        return from_paths(model, means)


@compile_quietly
def _plus(totals: dict[str, Tensor], grads: dict[str, Tensor], weight: Tensor) -> dict[str, Tensor]:
    return {path: Tensor(totals[path] + astype(weight, x.dtype) * x) for path, x in grads.items()}


@compile_quietly
def _divided(totals: Mapping[str, Tensor], weight: Tensor) -> dict[str, Tensor]:
    divisor = where(weight == 0, 1, weight)
    return {path: x / astype(divisor, x.dtype) for path, x in totals.items()}
