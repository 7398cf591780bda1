"""The samples that a model does worst on."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pullback._base.errors import ArgumentError
from pullback._tensor.creation import asarray
from pullback._tensor.leaves import leaves, map_leaves
from pullback._transforms.compiled import Compiled
from pullback.distributed import _messages
from pullback.train._batches import samples_in
from pullback.train._events import Callback, Order
from pullback.train._metrics.whole_pass import by_paths, from_paths
from pullback.train._reporters import plots, text
from pullback.train._step.calls import call_model, with_targets
from pullback.train._step.reports import listener

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_COLUMNS, _MOST_CHARACTERS = 5, 32


class Sample(NamedTuple):
    """`position` is its index in the data. The last three are NumPy arrays, or trees of them."""

    position: int
    loss: float
    inputs: Any
    outputs: Any
    targets: Any


class TopLosses(list[Sample]):
    """Samples, the worst first. It prints as a table."""

    def __repr__(self) -> str:
        rows = [[str(x.position), text.number(x.loss), *_described(x, None)] for x in self]
        return "\n".join(text.aligned([["position", "loss", "target", "output"], *rows]))

    def plot(self, classes: list[str] | None = None) -> "Figure":
        """Return a matplotlib figure of the inputs, which must be images. Each is scaled to fit."""
        titles = [
            "#{} loss {:.3g}\ntarget {}\noutput {}".format(*x[:2], *_described(x, classes))
            for x in self
        ]
        columns = math.ceil(len(self) / math.ceil(len(self) / _MOST_COLUMNS))
        panels = plots.panels([""] * len(self), "", columns, (2.2, 2.7))
        for axes, title, sample in zip(panels, titles, self, strict=True):
            axes.imshow(_as_image(sample.inputs), cmap="gray", interpolation="nearest")
            axes.set_title(title, size=9, parse_math=False)
            axes.set_axis_off()
        return plots.figure_of(panels[0])


class TopLossSearch(Callback):
    """Calls the loss on each sample as a batch of one, which suits any loss."""

    order = Order.READS

    def __init__(self, count: int) -> None:
        self._count, self._loss = count, Compiled(_loss_of)
        self._sizes: dict[int, int] = {}  # Of this rank's part of each batch.
        self._worst: list[tuple[float, int, int, dict[str, Any]]] = []
        self._losses: list[float] = []
        self._others: set[str] = set()  # The fields that some batch had no row a sample of.

    def before_batch(self, learner: Any) -> None:
        if learner.loss_function is None:  # Later, averaged weights have been put back.
            model, key = learner.model, learner._targets_key
            given = with_targets(model, learner.inputs, learner.targets, key)
            self._measure(learner, call_model, (model,), (given,))

    def after_batch(self, learner: Any) -> None:
        if not (size := self._size(learner)) or learner.loss is None:
            return
        if learner.loss_function is not None:
            self._measure(learner, learner.loss_function, (), (learner.outputs, learner.targets))
        self._sizes[learner.batch] = size
        outputs = None if learner.loss_function is None else learner.outputs
        whole = by_paths({"inputs": learner.inputs, "outputs": outputs, "targets": learner.targets})
        self._others.update(name for name, x in whole.items() if x.shape[:1] != (size,))
        arrays = {name: np.asarray(x) for name, x in whole.items() if name not in self._others}
        for row in sorted(range(size), key=lambda n: _rank(self._losses[n]))[: self._count]:
            own = {name: np.array(x[row]) for name, x in arrays.items()}
            self._worst.append((self._losses[row], learner.batch, row, own))
        self._worst = sorted(self._worst, key=lambda x: _rank(x[0]))[: self._count]

    def found(self, is_sharded: bool) -> TopLosses:
        worst = [(*x[:3], [name for name in x[3] if name not in self._others]) for x in self._worst]
        content = list(self._sizes.items()), worst
        arrays = {f"{n} {k}": x for n, each in enumerate(self._worst) for k, x in each[3].items()}
        own = _messages.Message(content, arrays)
        messages = _messages.gather("top_losses", *own) if is_sharded else [own]
        parts = sorted((n, rank, size) for rank, x in enumerate(messages) for n, size in x[0][0])
        ends = np.cumsum([size for _, _, size in parts]).tolist()
        starts = {(n, rank): end - size for (n, rank, size), end in zip(parts, ends, strict=True)}
        samples = []
        for rank, ((_, worst), arrays) in enumerate(messages):
            for n, (loss, batch, row, names) in enumerate(worst):
                tree = from_paths({name: arrays[f"{n} {name}"] for name in names}) or {}
                values = map(tree.get, Sample._fields[2:])
                samples.append(Sample(starts[batch, rank] + row, loss, *values))
        return TopLosses(sorted(samples, key=lambda x: (_rank(x.loss), x.position))[: self._count])

    def _size(self, learner: Any) -> int:
        return (samples_in(learner.targets) or learner._meter.samples) * bool(
            learner._meter.samples
        )

    def _measure(self, learner: Any, function: Any, fixed: Any, batch: Any) -> None:
        size = self._size(learner)
        arrays = {id(x): np.asarray(x) for x in leaves(batch).values() if x.shape[:1] == (size,)}
        # A weight among the outputs, as for a penalty, may happen to be as long as the batch.
        weights = [x for x in leaves(learner.model).values() if x.shape[:1] == (size,)]
        for key in arrays.keys() & map(id, leaves([learner.outputs]).values()):
            if any(
                x.shape == arrays[key].shape and np.array_equal(x, arrays[key]) for x in weights
            ):
                del arrays[key]

        def loss_at(row: int) -> float:
            def pick(x: Any) -> Any:
                return (
                    asarray(arrays[id(x)][row : row + 1], dtype=x.dtype) if id(x) in arrays else x
                )

            return float(self._loss(function, *fixed, *map_leaves(pick, batch)))

        with listener.changed(receive=None):
            self._losses = list(map(loss_at, range(size)))


def _loss_of(function: Any, *arguments: Any) -> Any:
    return function(*arguments).sum()


def _rank(loss: float) -> float:
    return -math.inf if math.isnan(loss) else -loss


def _described(sample: Sample, classes: list[str] | None) -> tuple[str, str]:
    """Return the target and the output in a few words. Logits show their likeliest class."""
    target, output = sample.targets, sample.outputs
    is_label = isinstance(target, np.ndarray) and not target.shape and target.dtype.kind in "iu"
    if not (is_label and isinstance(output, np.ndarray) and output.ndim == 1 and output.size > 1):
        return _briefly(target), _briefly(output)
    names = dict(enumerate(map(text.printable, map(str, classes or ()))))
    best, is_shares = int(output.argmax()), output.min() >= 0 and abs(output.sum() - 1) < 1e-4
    share = output[best] if is_shares else 1 / np.exp(output - output[best]).sum()
    return names.get(int(target), str(target)), f"{names.get(best, best)} ({share:.0%})"


def _briefly(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return "" if value is None else "..."
    shown = " ".join(f"{x:.4g}" for x in value.ravel()[:_MOST_CHARACTERS].tolist())
    return shown if len(shown) <= _MOST_CHARACTERS else text.number(value)


def _as_image(inputs: Any) -> Any:
    parts = inputs.values() if isinstance(inputs, dict) else inputs
    for x in [inputs] if isinstance(inputs, np.ndarray) else parts or ():
        if getattr(x, "ndim", 0) == 2 or (getattr(x, "ndim", 0) == 3 and x.shape[2] in (1, 3, 4)):
            x = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
            return (x - x.min()) / (np.ptp(x) or 1)
    raise ArgumentError(
        "Only images can be drawn: (height, width), or that and 1, 3 or 4 channels.",
        hint="Print the samples, or read each one's inputs, outputs and targets.",
    )
