"""Training and evaluation modes, for a model that may be any tree of modules."""

from typing import Any

from pullback._base import trees
from pullback.nn import Module


def of(model: Any) -> dict[str, bool]:
    return {path: module.training for path, module in trees.walk(model, Module).items()}


def restore(model: Any, modes: dict[str, bool]) -> None:
    for path, module in trees.walk(model, Module).items():
        module.training = modes.get(path, module.training)


def evaluate(model: Any) -> None:
    for module in _outermost(model):
        module.eval()


def start_training(model: Any) -> None:
    """A part that the user has put in evaluation mode stays so, unless the whole model is in it."""
    if not any(module.training for module in _outermost(model)):
        for module in _outermost(model):
            module.train()
    restore(model, of(model))  # Validation will set every flag, and that would cost a new trace.


def _outermost(model: Any) -> list[Module]:
    return [model] if isinstance(model, Module) else list(trees.walk(model, Module).values())
