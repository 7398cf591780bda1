"""`from_torch`, which imports PyTorch and the importer only when it is called."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pullback._base.errors import ArgumentTypeError, MissingExtraError
from pullback._base.extras import install_command

if TYPE_CHECKING:
    from pullback._pytorch.model import Converted


def from_torch(module: Any, example: tuple[Any, ...] | Mapping[str, Any]) -> "Converted":
    """Return a PyTorch module as a Pullback module, with a copy of its weights and in its mode.

    Inputs, outputs and weights keep PyTorch's layouts, and the weights its names, ties and frozen
    flags. All the operators that Pullback does not support are listed in one error.

    **Inputs and outputs.** Only the shapes and dtypes of the example's tensors matter. The model
    takes tensors of either framework, or arrays, and converts an input to the example's dtype if
    both are floats or both are integers. A dict or a dataclass of outputs can be read by attribute,
    key or position. Other objects, such as a key-value cache, are left out. A `Learner` withholds
    the targets from the model, so compute the loss from the outputs. In your own loop,
    `model(**batch).loss` works as in transformers.

    **Parts.** Each PyTorch module has a part at the same path. `torch.nn.Linear` and GPT-2's
    `Conv1D` become `nn.Linear` layers, which can be called alone, replaced or given adapters. The
    other parts hold only tensors and a mode, so to change one, change the PyTorch module and
    convert it again. `copy_to(module)` copies the weights back, with any adapters merged.

    **Exports.** `torch.export` runs again for a new mode of any part, a new set of arguments, a new
    value of an argument that is not a tensor, or a new height or width of floats with four or more
    axes. It also does for a size that the module's code treats differently, such as a length past a
    sliding window, or an axis on which the example had one element. `len(x)` fixes a size, so write
    `x.shape[0]`. A module that PyTorch cannot trace with dynamic sizes, or only very slowly, is
    exported for each shape. `PULLBACK_LOG_LEVEL=INFO` reports each export. In a graph with free
    axes, a branch on a size becomes a condition of the graph. Attention in transformers has one
    that needs a length of 2 or more.

    **State.** The modules and their attributes are copied. Globals, closures, classes and other
    objects, such as a config or a schedule, stay shared. When you change a value there that
    `forward` may read, the module is exported again, so keep one that changes often in a buffer. It
    is an error for `forward` to keep state in them, to use a random number of Python or NumPy, or
    to let a clock decide its result. Each call reads all of the writeable NumPy arrays there, to
    see whether they have changed. It does not notice a write through `.data` or NumPy to a tensor
    of more than 65,536 elements.

    **What is preserved.** Attention, norms, convolutions, pooling and recurrent layers run on
    Pullback's own kernels. `detach`, `no_grad`, `.data`, an `autograd.Function`, in-place changes,
    buffers, a custom `train` method and `torch.cond` behave as in PyTorch. Buffers that are not
    persistent are left out of files with the layout "torch". Random numbers come from `pb.random`.

    **What differs.** `torch.utils.checkpoint` becomes a plain call, so use `pb.checkpoint` to save
    memory. A shape that depends on data splits the step into several programs. In the
    mixture-of-experts layers of transformers, every expert processes every token. Prints run only
    during an export.

    These are errors too: `BatchNorm` with `momentum=None` in training mode, two parameters in the
    same memory, as after `Parameter(weight.T)`, and a `train` method that changes weights.

    Args:
        example: The arguments of one call, as a tuple or as a dict by name. Later calls may have
            other shapes and other arguments. Its values that are not tensors become defaults.
    """
    try:
        from pullback._pytorch import model, tensors
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"from_torch needs PyTorch, which cannot be imported: {error}.",
            hint=f"Run: {install_command('torch')}",
        ) from None
    tensors.require_module(module, "from_torch")
    if not isinstance(example, tuple | Mapping):
        raise ArgumentTypeError(
            f"The example must be a tuple or a dict of arguments, not {type(example).__name__}.",
            hint="For one argument, pass (x,).",
        )
    return model.converted(module, example)
