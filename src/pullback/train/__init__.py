"""The training loop, its callbacks and its metrics.

## How the losses of several batches are combined

Gradient accumulation, data-parallel ranks and validation all give the loss and the gradient of one
large batch. To do so, the learner splits the loss into terms, including those that callbacks add,
and combines each term according to its own count.

- A mean, such as `mse_loss(x, y)`, becomes the mean over all samples.
- A sum, such as `reduction="sum"`, a loop that adds up the samples, or `norm(x) ** 2`, becomes the
  total. `valid/loss` is then the sum over the whole pass.
- A sum divided by a count, such as `cross_entropy`, `total / mask.sum()`, `total / len(x)` or
  `losses[mask].mean()`, becomes the total of the sums divided by the total of the counts.
- A term that does not depend on the batch, such as a weight penalty, is counted once.
- A term that is not a sum over samples, such as a contrastive loss or the root of a mean, cannot be
  computed from parts. It is averaged over the batches.

The learner tracks the axis of the samples through transposes and reshapes, so for time-major
`losses`, `losses.mean(0).sum()` is a sum. The samples are on the batch's first axis unless it is
time-major. That shows if the model works along the first axis, as a recurrence, a convolution or
attention does, or if the loader's batch size fits only the second. Otherwise pass `batch_axis=1`.

A Python number that divides a sum may be a count or a constant factor. The learner follows it back
through assignments, loops, closures and calls to find out.

- A number that comes from the samples' axis, as in `total / (2 * len(x))`, is a count. So is one
  that differs between batches, a constant with a name like `batch_size`, and one named `B`, `N` or
  `M` that equals the batch size.
- Any other constant, as in `total / 1000` or `total / self.scale`, is a factor.

Multiplying by `1 / len(x)` also makes a mean, and `mean * len(x)` is a sum.

Under `accumulate` or on several ranks, the learner warns of two sums that may be meant as means.
One is divided by a factor that is not a literal and equals the batch size. The other is a sum along
the first axis of a mean along the second, when nothing shows which axis holds the samples.

Under `accumulate`, each distinct count costs one backward pass and one copy of the gradient. Means
over samples share a count, as do terms with the same labels. Beyond eight counts, terms are
weighted by their number of samples.

## What the metrics expect

Outputs are logits with the classes on the last axis. One logit for each sample, of shape `(n,)` or
`(n, 1)`, means two classes. Targets are class numbers, or probabilities in the shape of the logits.
In a learner, outputs that come from a sigmoid or a softmax are treated as probabilities.

`Precision`, `Recall`, `F1` and `IoU` follow scikit-learn, and give 0 for 0/0. Their `average` is
"binary" (the default for two classes), "macro" (the default for more), "micro" or "weighted".
`F1("micro")` writes the column `micro_f1`.

Under `nn.binary_cross_entropy_with_logits`, targets are multi-hot. If a loss of your own expects
such targets, say so with `F1(multilabel=True)` or
`functools.partial(train.accuracy, multilabel=True)`.

The built-in metrics skip padding, which means a label of -100, a row of probabilities that are all
zero, and any position that the loss leaves out in one of these ways:

- It ignores the label, as in `nn.cross_entropy(x, y, ignore_index=0)`.
- It multiplies by zero, as in `(losses * mask).sum()` or `nn.mse_loss(x * mask, y * mask)`.
- It selects positions, as in `pb.where(mask, losses, 0)` or `losses[mask].mean()`.
- It slices positions off, as in `x[i, :length]` or `x[:, warm_up:]`.

A mask that depends on the outputs, as in hard-example mining, is not padding. Neither is what an
index such as `x[:, 0]` leaves out, nor a fixed part of the last axis.

A metric function of your own receives the outputs and targets unfiltered, and its values are
combined over batches like a loss. A metric object with `sums` and `result` methods may return an
array, which the history and the log keep whole.

## Events and errors

Triggers are checked after each training batch and after each epoch. Any function of
`(event, learner)` that returns a boolean can be a trigger. Raising a `Cancel...` exception outside
of its scope is an error, and work that was done before a cancel stays done. Every callback receives
`after_batch`, `after_train`, `after_validate`, `after_epoch` and `after_fit`, even if an earlier
callback raises.

Any other exception rolls the batch back. This restores tensors, counters and running sums, a
replaced model, optimizer or loss function, and reassigned attributes of modules, of the optimizer
and of other callbacks. It does not restore the attributes of the callback that raised, new
attributes, lists and dicts that were changed in place, plain objects, frozen flags, or Python's and
NumPy's random generators. If one of those may have changed, no snapshot is saved, the error says
so, and a restart continues from the previous snapshot.
"""

from pullback.train._callbacks.clipping import ClipGradients
from pullback.train._callbacks.early_stopping import EarlyStopping
from pullback.train._callbacks.keep_best import KeepBest
from pullback.train._callbacks.mixup import CutMix, MixUp
from pullback.train._callbacks.rate_search import find_learning_rate
from pullback.train._callbacks.reduce_on_plateau import ReduceOnPlateau
from pullback.train._callbacks.statistics import Statistics
from pullback.train._callbacks.stop_on_nan import StopOnNaN
from pullback.train._callbacks.weight_average import WeightAverage
from pullback.train._events import (
    Callback,
    CancelBatch,
    CancelEpoch,
    CancelFit,
    CancelStep,
    Event,
    Order,
)
from pullback.train._learner import Learner
from pullback.train._metrics.confusion import ConfusionMatrix
from pullback.train._metrics.ranking import AUROC, AveragePrecision
from pullback.train._metrics.regression import R2, mean_absolute_error
from pullback.train._metrics.scores import (
    F1,
    IoU,
    Perplexity,
    Precision,
    Recall,
    accuracy,
    top_k_accuracy,
)
from pullback.train._metrics.whole_pass import WholePass
from pullback.train._reporters.curves import Curves
from pullback.train._reporters.log import Log
from pullback.train._reporters.mlflow import MLflow
from pullback.train._reporters.table import PrintedTable
from pullback.train._reporters.tensorboard import TensorBoard
from pullback.train._reporters.tracker import Tracker
from pullback.train._reporters.webhook import Webhook
from pullback.train._resume.snapshots import Snapshots
from pullback.train._run import Run
from pullback.train._step.reports import report
from pullback.train._triggers import At, Best, Every, Once, when

__all__ = [
    "AUROC",
    "F1",
    "R2",
    "At",
    "AveragePrecision",
    "Best",
    "Callback",
    "CancelBatch",
    "CancelEpoch",
    "CancelFit",
    "CancelStep",
    "ClipGradients",
    "ConfusionMatrix",
    "Curves",
    "CutMix",
    "EarlyStopping",
    "Event",
    "Every",
    "IoU",
    "KeepBest",
    "Learner",
    "Log",
    "MLflow",
    "MixUp",
    "Once",
    "Order",
    "Perplexity",
    "Precision",
    "PrintedTable",
    "Recall",
    "ReduceOnPlateau",
    "Run",
    "Snapshots",
    "Statistics",
    "StopOnNaN",
    "TensorBoard",
    "Tracker",
    "Webhook",
    "WeightAverage",
    "WholePass",
    "accuracy",
    "find_learning_rate",
    "mean_absolute_error",
    "report",
    "top_k_accuracy",
    "when",
]
