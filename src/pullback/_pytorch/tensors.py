"""Copying tensors out of a PyTorch module, and back in."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from pullback._base.errors import ArgumentError, ArgumentTypeError, DtypeError, UnsupportedError
from pullback._graph.types import DTYPES, Array, Dtype, bfloat16, kind_of
from pullback._pytorch.parts import Container, Conv1D, Part, TorchLinear
from pullback._pytorch.table import layer_with
from pullback._tensor.applying import from_array
from pullback._tensor.tensor import Tensor
from pullback.nn._buffer import Buffer
from pullback.nn._linear import Linear

Root = TypeVar("Root", bound=Part)

TORCH_DTYPES: dict[Dtype, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_CONTAINERS = (
    *(torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict),
    *(torch.nn.ParameterList, torch.nn.ParameterDict),
)
_MOST_LISTED = 20


def require_module(module: Any, function: str) -> None:
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"{function} takes a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            "A TorchScript module cannot be converted.", hint="Pass the module that it was made of."
        )
    for name, tensor in tensors_of(module):
        if torch.nn.parameter.is_lazy(tensor):
            raise ArgumentError(f"{name} has no size yet.", hint="Call the module once first.")
        if tensor.is_meta:
            raise ArgumentError(f"{name} is on the meta device, so it has no values.")
        if tensor.dtype not in OUR_DTYPES or tensor.layout is not torch.strided:
            kind = tensor.layout if tensor.dtype in OUR_DTYPES else tensor.dtype
            raise UnsupportedError(f"{name} is {kind}, which Pullback does not support.")


def tensors_of(module: torch.nn.Module, recurse: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters and buffers, under each of their names."""
    yield from module.named_parameters(recurse=recurse, remove_duplicate=False)
    yield from module.named_buffers(recurse=recurse, remove_duplicate=False)


def array_of(tensor: torch.Tensor) -> Array:
    """It may share the tensor's memory."""
    if tensor.dtype not in OUR_DTYPES:
        raise DtypeError(f"A tensor cannot hold {tensor.dtype}.")
    if tensor.dtype is torch.bfloat16:
        return np.asarray(array_of(tensor.detach().view(torch.int16)).view(bfloat16))
    return np.asarray(tensor.numpy(force=True))


def linear_class(module: torch.nn.Module) -> type[Linear] | None:
    """Return our class for a linear layer with no more than a weight and perhaps a bias."""
    names = {name for name, _ in tensors_of(module)}
    if names - {"bias"} != {"weight"} or module._modules:
        return None
    if isinstance(module, torch.nn.Linear):
        return TorchLinear
    name = type(module).__module__, type(module).__name__
    return Conv1D if name == ("transformers.pytorch_utils", "Conv1D") else None


def mirrored(root: torch.nn.Module, root_class: type[Root]) -> Root:
    """Return our modules with the same names, ties and modes, and copies of the tensors."""
    made: dict[int, Any] = {}

    def copy(tensor: torch.Tensor) -> Tensor:
        if id(tensor) not in made:
            ours = from_array(array_of(tensor))
            is_parameter = id(tensor) in parameters
            made[id(tensor)] = ours if is_parameter else Buffer(ours)
            made[id(tensor)]._frozen = is_parameter and not tensor.requires_grad
        return made[id(tensor)]  # type: ignore[no-any-return]

    def mirror(module: torch.nn.Module) -> Any:
        if id(module) in made:
            return made[id(module)]
        own: dict[str, Any] = {name: copy(x) for name, x in tensors_of(module, recurse=False)}
        own |= {name: mirror(x) for name, x in module._modules.items() if x is not None}
        own["training"] = module.training
        kind: Any = Container if isinstance(module, _CONTAINERS) else Part
        if module is not root and (linear := linear_class(module)):
            features = own["weight"].shape[linear is Conv1D]
            kind, own = linear, own | {"out_features": features, "bias": own.get("bias")}
        else:
            own["_kind"] = type(module).__name__
            if others := [x for x in vars(module) if x not in own and not x.startswith("_")]:
                own["_exported"] = " ".join(others)
            if unsaved := module._non_persistent_buffers_set & own.keys():
                own["_unsaved"] = tuple(sorted(unsaved))
        made[id(module)] = layer_with(root_class if module is root else kind)
        vars(made[id(module)]).update(own)
        return made[id(module)]

    parameters = set(map(id, root.parameters()))
    return mirror(root)  # type: ignore[no-any-return]


def copy_into(module: torch.nn.Module, ours: Mapping[str, Tensor]) -> None:
    theirs, first_names = dict(tensors_of(module)), dict[int, str]()
    problems = [f"{name} is only in the PyTorch module" for name in theirs if name not in ours]
    for name, tensor in ours.items():
        if (target := theirs.get(name)) is None:
            problems.append(f"{name} is only in this model")
        elif (kind_of(tensor.dtype), tensor.shape) != (
            kind_of(OUR_DTYPES[target.dtype]),
            target.shape,
        ):
            there = f"{OUR_DTYPES[target.dtype]} {tuple(target.shape)}"
            problems.append(f"{name} is {tensor.dtype} {tensor.shape} here, but {there} there")
        elif (first := first_names.setdefault(id(target), name)) != name and not (
            ours[first] is tensor or np.array_equal(ours[first], tensor)
        ):
            problems.append(f"{first} and {name} differ here, but are tied there")
    if problems:
        lines = ["The PyTorch module does not fit, so nothing was copied.", *problems]
        raise ArgumentError(
            "\n  ".join(lines[:_MOST_LISTED] + ["..."] * bool(lines[_MOST_LISTED:]))
        )
    arrays = {name: np.asarray(ours[name]) for name in first_names.values()}
    with torch.no_grad():
        for name, array in arrays.items():
            flat = torch.from_numpy(array.flatten().view(np.uint8))
            if array.size:
                theirs[name].copy_(flat.view(TORCH_DTYPES[array.dtype]).view(array.shape))
