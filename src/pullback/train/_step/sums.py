"""The running sums of an epoch, and the means that they give."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._base.errors import ArgumentTypeError
from pullback._graph import ops
from pullback._graph.types import Array, float64
from pullback._tensor.applying import apply, lazy_zeros
from pullback._tensor.creation import asarray
from pullback._tensor.tensor import Tensor
from pullback._transforms.compiled import Compiled
from pullback.train._step import kept
from pullback.train._step.terms import SAMPLES, joined


@Compiled
def _all_weighted(pairs: list[Tensor], weight: int) -> list[Tensor]:
    return [apply(ops.chain, asarray(weight, dtype=float64), pair) for pair in pairs]


class Sums(NamedTuple):
    """An epoch's sums so far. Adding gives new sums, so a failed step can keep the old ones."""

    # A report's `[total, weight]`, the sums of each term of a loss or a metric, or its own sums.
    tensors: Mapping[str, Any] = {}
    # Python numbers are added up on the host, so that reporting one changes no program.
    numbers: Mapping[str, tuple[float, float]] = {}
    rows: Mapping[str, kept.Chunks] = {}  # What the metrics of a whole pass have kept.

    def replacing(self, tensors: Mapping[str, Any]) -> "Sums":
        return tuple.__new__(Sums, ({**self.tensors, **tensors}, self.numbers, self.rows))

    def keeping(self, name: str, new: Mapping[str, Tensor], batch: int) -> "Sums":
        chunks = kept.plus(self.rows.get(name, ()), new, batch)
        return Sums(self.tensors, self.numbers, {**self.rows, name: chunks})

    def plus(self, other: "Sums") -> "Sums":
        """Add up on the host. The result holds NumPy arrays, and is not for a step to add to."""
        tensors, numbers, rows = dict(self.tensors), dict(self.numbers), dict(self.rows)
        for name, x in other.tensors.items():
            if isinstance(x, dict):
                old = tensors[name] if isinstance(tensors.get(name), dict) else {}
                tensors[name] = old | {key: _added(old.get(key), y) for key, y in x.items()}
            else:
                tensors[name] = _added(tensors.get(name), x)
        for name, (total, weight) in other.numbers.items():
            so_far = numbers.get(name, (0.0, 0))
            numbers[name] = so_far[0] + total, so_far[1] + weight
        rows |= {name: (*rows.get(name, ()), *chunks) for name, chunks in other.rows.items()}
        return Sums(tensors, numbers, rows)

    def renamed(self, rename: Callable[[str], str | None]) -> "Sums":
        """Leave out the columns whose new name is None, and the kept rows."""
        return Sums(
            {new: x for name, x in self.tensors.items() if (new := rename(name))},
            {new: x for name, x in self.numbers.items() if (new := rename(name))},
        )

    def plus_reports(self, reports: Sequence[tuple[str, Tensor | float]], weight: int) -> "Sums":
        numbers, names, tensors = dict(self.numbers), [], []
        for name, value in reports:
            if isinstance(value, Tensor):
                names.append(name)
                tensors.append(value)
            else:
                total, count = numbers.get(name, (0.0, 0))
                numbers[name] = total + (value * weight if weight else 0.0), count + weight
        sums = Sums(self.tensors, numbers, self.rows)
        for name, pair in zip(names, _all_weighted(tensors, weight) if names else (), strict=True):
            old = sums.tensors[name] if name in sums.tensors else zeros_as_data(pair)
            sums = sums.replacing({name: old + pair})
        return sums

    def means(self, metrics: Sequence[Any] = ()) -> dict[str, Any]:
        """Read the sums. `metrics` are those that may turn their own sums into a result."""
        results = {metric.name: metric.result for metric in metrics if has_result(metric)}
        means: dict[str, Any] = {}
        for name in {**self.tensors, **self.numbers}:
            sums = self.tensors.get(name, (0.0, 0.0))
            if not isinstance(sums, dict):
                total, weight = np.asarray(sums) + self.numbers.get(name, 0.0)
                means[name] = float(total / weight) if weight else 0.0
            elif result := results.get(name.partition("/")[2]):
                means[name] = _as_result(name, result({k: np.asarray(x) for k, x in sums.items()}))
            elif SAMPLES in sums:
                terms = (joined(np.asarray(sums[key])) for key in sorted(sums))
                means[name] = _as_result(name, sum(terms))
        for name, chunks in self.rows.items():
            if result := results.get(name.partition("/")[2]):
                means[name] = _as_result(name, result(kept.in_order(chunks)))
        if self.rows:  # Each pass's columns stay together.
            passes = list(dict.fromkeys(name.partition("/")[0] for name in means))
            return dict(sorted(means.items(), key=lambda x: passes.index(x[0].partition("/")[0])))
        return means


def has_result(metric: Any) -> bool:
    """Whether a metric is an object that makes its own result, from sums or from kept rows."""
    return hasattr(metric, "sums") or hasattr(metric, "_kept_rows")


def _added(old: Any, new: Any) -> Array:
    return np.array(new) if old is None else np.asarray(np.asarray(old) + np.asarray(new))


def _as_result(name: str, value: Any) -> float | Array:
    """Return a Python number, or an array such as a confusion matrix."""
    if (array := np.array(value)).dtype.kind not in "biuf":
        raise ArgumentTypeError(
            f"The result of {name} must be a number or an array, not {value!r}."
        )
    return array if array.ndim else float(array)


def zeros_as_data(like: Tensor) -> Tensor:
    """Zeros that are an input of the program, so that a first step is like any other."""
    return lazy_zeros(like.shape, like.dtype)
