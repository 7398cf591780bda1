"""Metrics: functions of a batch's outputs and targets that give its mean."""

from pullback._errors import ShapeError
from pullback._tensor.creation import as_tensor
from pullback._tensor.tensor import Operand, Tensor


def accuracy(outputs: Operand, targets: Operand) -> Tensor:
    """The share of samples whose greatest output, on the last axis, is that of their label."""
    outputs, targets = as_tensor(outputs), as_tensor(targets)
    labels = targets.argmax(-1) if targets.shape == outputs.shape else targets
    if labels.shape != outputs.shape[:-1]:
        raise ShapeError(f"Outputs of shape {outputs.shape} do not fit labels of {targets.shape}.")
    return (outputs.argmax(-1) == labels).mean()
