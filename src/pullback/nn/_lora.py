"""Low-rank adapters (Hu et al., 2021) on the `Linear` layers of any model."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from pullback import random
from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._graph.types import HALVES, float32
from pullback._runtime import pending
from pullback._tensor.applying import assign, beside
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import asarray, astype, zeros
from pullback._tensor.leaves import in_role_of, leaves
from pullback._tensor.precision import precision
from pullback._tensor.tensor import Tensor
from pullback.nn._arguments import as_number
from pullback.nn._buffer import Buffer
from pullback.nn._deferred import Deferred
from pullback.nn._linear import Linear
from pullback.nn._module import Module, set_frozen
from pullback.nn._occurrences import occurrences

Model = TypeVar("Model")

ADAPTER = ("lora_A", "lora_B", "lora_scale", "lora_dropout")


def add_lora(
    model: Model,
    rank: int = 8,
    layers: str | Iterable[str] = "*",
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    unfrozen: str | Iterable[str] = (),
) -> Model:
    """Give `Linear` layers an adapter each, freeze the rest of the model, and return it.

    Such a layer adds `x @ lora_A @ lora_B * alpha / rank` to its result, where `lora_A` is
    `(in_features, rank)`. `lora_B` starts as zeros, so the model computes what it did before.

    A pattern that matches nothing is an error that lists the layers. Code that reads a layer's
    `weight` without calling the layer does not see its adapter.

    Args:
        layers: Patterns for the paths of the layers, such as `["*q_proj", "*v_proj"]`.
        alpha: It is `rank` unless given.
        dropout: The share of an adapter's input to drop in training.
        unfrozen: Patterns for modules that are trained whole, such as a new head.
    """
    rank = as_integer(rank, "rank", least=1)
    scale = 1.0 if alpha is None else as_number(alpha, "alpha") / rank
    dropout = as_number(dropout, "dropout", 0, 1)
    chosen = _matching(model, Linear, layers, "layers")
    whole = _matching(model, Module, unfrozen, "unfrozen")
    if not chosen:
        raise ArgumentError("layers needs at least one pattern.")
    for path, layer in chosen.items():
        if layer._has_adapter:
            raise ArgumentError(f"{path} has an adapter.", hint="Call nn.merge_lora first.")
        if isinstance(layer.weight, Deferred):
            raise ArgumentError(
                f"{path or 'The layer'} has no size yet.", hint="Call the model once first."
            )
    new = [_adapter(layer, rank, scale) for layer in chosen.values()]

    set_frozen(model, True)
    for layer, tensors in zip(chosen.values(), new, strict=True):
        vars(layer).update(zip(ADAPTER, (*tensors, dropout), strict=True))
    for layer in adapted_layers(model).values():
        layer.lora_A._frozen = layer.lora_B._frozen = False
    for module in whole.values():
        module.unfreeze()
    return model


def merge_lora(model: Model) -> Model:
    """Add each adapter into its layer's weight and remove it. Return the model, still frozen.

    A weight that is tied to another tensor becomes the layer's own.
    """
    if not (layers := adapted_layers(model).values()):
        raise ArgumentError("This model has no adapters to merge.")
    holders: dict[int, set[tuple[int, Any]]] = {}
    for owner, key, value in occurrences(model).values():
        holders.setdefault(id(value), set()).add((id(owner), key))
    for layer in layers:
        weight: Any = layer.weight
        merged = merged_weight(layer)
        pending.read(merged)  # One at a time, so that memory holds no second copy of the model.
        if len(holders[id(weight)]) > 1:
            layer.weight = in_role_of(weight, merged)
        else:
            assign(weight, merged)
        for name in ADAPTER:
            delattr(layer, name)
    return model


def adapters(model: Any) -> dict[str, Tensor]:
    """Return, by path, the tensors of a LoRA model that its base checkpoint does not provide.

    These are the adapters, the buffers, a new head, and anything else that is not frozen. They are
    the model's own tensors, so you can pass the result to `save_weights` and `load_weights` in
    place of the model.
    """
    if not (layers := adapted_layers(model).values()):
        raise ArgumentError("This model has no adapters.", hint="Call nn.add_lora first.")
    new = [layer for layer in trees.walk(model, Linear).values() if vars(layer).get("_is_new")]
    kept = set(map(id, leaves([new, [(x.lora_A, x.lora_B) for x in layers]]).values()))
    return {
        path: x
        for path, x in leaves(model).items()
        if id(x) in kept or isinstance(x, Buffer) or not x._frozen
    }


def adapted_layers(model: Any) -> dict[str, Linear]:
    return {path: x for path, x in trees.walk(model, Linear).items() if x._has_adapter}


def merged_weight(layer: Linear) -> Tensor:
    weight: Any = layer.weight
    with precision("float32"):
        change = layer.lora_A * layer.lora_scale @ layer.lora_B
        return astype(weight + layer._as_stored(change), weight.dtype)


def _adapter(layer: Any, rank: int, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Small updates are lost in 16 bits, so an adapter has at least 32."""
    inputs, outputs, weight = layer.in_features, layer.out_features, layer.weight
    dtype = float32 if weight.dtype in HALVES else weight.dtype
    bound = 1 / math.sqrt(max(inputs, 1))
    a = random.uniform((inputs, rank), -bound, bound, dtype=dtype)
    tensors = a, zeros((rank, outputs), dtype=dtype), asarray(scale, dtype=dtype)
    a, b, factor = (beside(x, weight) for x in tensors)
    for tensor in (a, b, factor):
        pending.read(tensor)
    return a, b, Buffer(factor)


def _matching(model: Any, kind: type[Any], patterns: Any, name: str) -> Mapping[str, Any]:
    """Return each module once, if any of its paths matches. Every pattern must match one."""
    is_list = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    patterns = list(patterns) if is_list else [patterns]
    if not all(isinstance(each, str) for each in patterns):
        raise ArgumentTypeError(f'{name} takes patterns such as ["*q_proj"], not {patterns!r:.80}.')
    every = {path: occurrence.value for path, occurrence in occurrences(model, kind).items()}
    found: dict[int, str] = {}
    for pattern in patterns:
        if not (paths := [path for path in every if fnmatchcase(path, pattern)]):
            names = dict.fromkeys(
                f"*.{path.rpartition('.')[2]}" if "." in path else path for path in every if path
            )
            raise ArgumentError(
                f"No {kind.__name__} of this {type(model).__name__} matches {pattern!r}.",
                hint=f"It has {', '.join(names):.400}." if names else "",
            )
        for path in paths:
            found.setdefault(id(every[path]), path)
    return {path: every[path] for path in found.values()}
