"""Whether less or more of a column of the history is better."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pullback._base.errors import ArgumentError
from pullback.train._measuring import name_of

Mode = Literal["min", "max"]

# The first that matches decides, so a "dice_loss" falls and a "dice" rises.
_WORDS: list[tuple[Mode, str]] = [
    ("min", "loss|error|err"),
    ("max", "accuracy|acc|precision|recall|f1|fbeta|auc|auroc|map|iou|miou|jaccard|dice|mcc|kappa"),
    ("max", "specificity|sensitivity|r2|correlation|pearson|spearman|bleu|rouge|mrr|ndcg"),
    ("max", "psnr|ssim|reward"),
    ("min", "cost|distance|divergence|entropy|perplexity|ppl|nll|kl|bpc|brier|ece|fid"),
    ("min", "mae|mape|mse|rms|rmse|rmsle|wer|cer"),
]


def checked(mode: Any) -> Mode | None:
    if mode not in (None, "min", "max"):
        raise ArgumentError(f'mode must be "min" or "max", not {mode!r}.')
    found: Mode | None = mode
    return found


def mode_of(column: str, metrics: Sequence[Any] = ()) -> Mode:
    """Go by the metric's own `mode`, or else by the words of the name."""
    name = column.partition("/")[2]
    metric = next((each for each in metrics if name_of(each) == name), None)
    if (own := getattr(getattr(metric, "func", metric), "mode", None)) in ("min", "max"):
        return "min" if own == "min" else "max"
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", column).lower()
    for mode, words in _WORDS:
        if re.search(rf"(?<![a-z])({words})(?![a-z])", spaced):
            return mode
    if metric is not None:
        raise ArgumentError(
            f"It is not known whether less or more of {column!r} is better.",
            hint='Pass mode="min" or mode="max", or give the metric an attribute `mode`.',
        )
    return "min"
