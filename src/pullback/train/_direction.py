"""Whether less or more of a column of the history is better."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pullback._base.errors import ArgumentError
from pullback.train._step.measuring import name_of

Mode = Literal["min", "max"]

# A "dice_loss" falls, though a "dice" rises.
_DECISIVE = "loss|error|err"
_REVERSING = "neg|negative|negated|minus|inverse|inv"
_WORDS: list[tuple[Mode, str]] = [
    ("max", "accuracy|acc|precision|recall|f1|fbeta|auc|auroc|map|iou|miou|jaccard|dice|mcc|kappa"),
    ("max", "specificity|sensitivity|r2|correlation|corrcoef|pearson|spearman|bleu|rouge|mrr|ndcg"),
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
    if mode := implied_by(column):
        return mode
    raise ArgumentError(
        f"It is not known whether less or more of {column!r} is better.",
        hint='Pass mode="min" or mode="max", or give the metric an attribute `mode`.',
    )


def implied_by(column: str) -> Mode | None:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", column).lower()

    def has(words: str) -> bool:
        return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", spaced))

    modes: set[Mode] = {"min"} if has(_DECISIVE) else {mode for mode, x in _WORDS if has(x)}
    return modes.pop() if len(modes) == 1 and not has(_REVERSING) else None
