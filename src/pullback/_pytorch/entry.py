"""`from_torch`, which imports PyTorch and the importer only when it is called."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pullback._base.errors import ArgumentTypeError, MissingExtraError

if TYPE_CHECKING:
    from pullback._pytorch.model import Converted


def from_torch(module: Any, example: tuple[Any, ...] | Mapping[str, Any]) -> "Converted":
    """Return a PyTorch module as a Pullback module, with a copy of its weights and in its mode.

    Inputs, outputs and weights keep PyTorch's layouts, and the weights its names, ties and frozen
    flags. All the operators that Pullback does not support are listed in one error.

    Args:
        example: The arguments of one call, as a tuple or as a dict by name. Later calls may have
            other shapes and other arguments. Its values that are not tensors become defaults.
    """
    try:
        from pullback._pytorch import model, tensors
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"from_torch needs PyTorch, which cannot be imported: {error}.",
            hint='Run: pip install "pullback[torch]"',
        ) from None
    tensors.require_module(module, "from_torch")
    if not isinstance(example, tuple | Mapping):
        raise ArgumentTypeError(
            f"The example must be a tuple or a dict of arguments, not {type(example).__name__}.",
            hint="For one argument, pass (x,).",
        )
    return model.converted(module, example)
