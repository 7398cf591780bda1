import operator
from typing import TYPE_CHECKING, Any

from pullback._base import trees
from pullback._base.errors import ArgumentError
from pullback._tensor.creation import astype
from pullback._tensor.leaves import leaves, map_leaves
from pullback._tensor.shape import stack
from pullback._tensor.tensor import Tensor
from pullback._transforms.compiled import compile
from pullback.nn._module import Module
from pullback.nn._running import observed_by
from pullback.train import _generators
from pullback.train._callbacks.arguments import part_of
from pullback.train._reporters import plots
from pullback.train._reporters.history import HistoryFile
from pullback.train._step.calls import call_model, with_targets
from pullback.train._step.reports import listener
from pullback.train._triggers import Every, When

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = ("activations", "parameters", "gradients")
_MEASURES = {"mean": "mean", "std": "standard deviation", "zeros": "share of zeros"}
_MOST_SAMPLES = 256
_MOST_LABELS = 10


class Statistics(HistoryFile, When):
    """Record the mean, standard deviation and share of zeros of each layer's output, and of each
    parameter and its gradient, whenever `trigger` fires. The default is every 50 steps.

    `series["gradients"]["0.weight"]` holds the lists "step", "mean", "std" and "zeros". With a
    run folder, they are drawn in `statistics.png`. A sample is an extra forward pass, on a copy
    of the model, so training itself is unchanged.

    The other series are "activations" and "parameters". Activations are the outputs of modules that
    contain no other modules, so a function such as `nn.relu` has no entry. At 256 samples, every
    other one is dropped and the interval doubles.
    """

    _needs_folder = False

    def __init__(self, trigger: Any = None) -> None:
        super().__init__(Every(steps=50) if trigger is None else trigger, self._sample)
        self.series: dict[str, dict[str, dict[str, list[float]]]] = {kind: {} for kind in _KINDS}
        self.firings = 0
        self.stride = 1
        self._drawn = 0
        self._measure = compile(_measure)

    def plot(self) -> "Figure":
        """Return a matplotlib figure. Colours go from dark to light with depth."""
        from matplotlib import colormaps

        if not any(self.series.values()):
            raise ArgumentError("There are no statistics yet: the trigger has not fired.")
        places = [(kind, measure) for kind in _KINDS for measure in _MEASURES]
        panels = plots.panels([f"{kind}: {_MEASURES[each]}" for kind, each in places], "step")
        for axes, (kind, measure) in zip(panels, places, strict=True):
            layers = self.series[kind]
            for depth, layer in enumerate(layers.values()):
                color = colormaps["viridis"](0.9 * depth / max(1, len(layers) - 1))
                marker = "." if len(layer["step"]) < 20 else ""
                axes.plot(layer["step"], layer[measure], color=color, marker=marker)
            if measure == "std" and any(x > 0 for each in layers.values() for x in each["std"]):
                axes.set_yscale("log", nonpositive="mask")
            if measure == "zeros" and layers:
                axes.set_ylim(-0.02, 1.02)
                every = -(-len(layers) // _MOST_LABELS)
                plots.add_legend(axes, list(layers), every, loc="upper left", bbox_to_anchor=(1, 1))
        return plots.figure_of(panels[0])

    def before_fit(self, run: Any) -> None:
        super().before_fit(run)
        part_of(run, "model", self)

    def after_epoch(self, learner: Any) -> None:
        When.after_epoch(self, learner)
        HistoryFile.after_epoch(self, learner)

    def _after_row(self, run: Any) -> None:
        """It shows none of the log's rows."""

    def _result(self) -> str:
        return "Statistics"

    def _sample(self, learner: Any) -> None:
        self.firings += 1
        if self.firings % self.stride:
            return
        model = map_leaves(operator.pos, learner.model)
        targets = learner.targets if learner.loss_function is None else None
        receive, listener.receive = listener.receive, None
        try:
            with _generators.borrowed(_generators.capture()):
                measured = self._measure(
                    model, learner.inputs, targets, learner._targets_key, learner.grads
                )
        finally:
            listener.receive = receive
        for kind, layers in measured.items():
            for path, values in layers.items():
                layer = self.series[kind].setdefault(path, {x: [] for x in ("step", *_MEASURES)})
                layer["step"].append(learner.step)
                for measure, value in zip(_MEASURES, values.tolist(), strict=True):
                    layer[measure].append(value)
        if self.firings >= self.stride * _MOST_SAMPLES:
            self._thin()

    def _thin(self) -> None:
        """Keep every other sample, from now on too, so that memory and snapshots stay small."""
        self.stride *= 2
        for layers in self.series.values():
            for layer in layers.values():
                for points in layer.values():
                    del points[-2::-2]

    def _write(self, run: Any) -> None:
        if self._drawn != self.firings and any(self.series.values()):
            run.folder.write("statistics.png", plots.as_png(self.plot()))
            self._drawn = self.firings


def _measure(
    model: Any, inputs: Any, targets: Any, key: str, grads: Any
) -> dict[str, dict[str, Tensor]]:
    # A container's output is that of one of its layers, or close to it.
    paths = {
        id(module): path or "model"
        for path, module in trees.walk(model, Module).items()
        if len(trees.walk(module, Module)) == 1
    }
    outputs: dict[str, Tensor] = {}

    def observe(module: Module, result: Any) -> None:
        if id(module) in paths and (tensors := list(leaves(result).values())):
            outputs[paths[id(module)]] = +tensors[0]

    if inputs is not None:
        with observed_by(observe):
            call_model(model, with_targets(model, inputs, targets, key))
    parameters = {path: x for path, x in leaves(model).items() if x._is_parameter}
    return {
        kind: {path: _summary(x) for path, x in tensors.items()}
        for kind, tensors in zip(_KINDS, [outputs, parameters, leaves(grads)], strict=True)
    }


def _summary(x: Tensor) -> Tensor:
    x = astype(abs(x) if x.dtype.kind == "c" else x, float)
    return stack([x.mean(), x.std(), (x == 0).mean()])
