"""The training loop, its callbacks and its metrics."""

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
