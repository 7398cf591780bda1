"""A model's tensors in a safetensors file."""

import functools
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, warn
from pullback._graph.types import Array, is_complex, is_float, is_inexact, kind_of
from pullback._storage.container import Location, metadata_of
from pullback._storage.mapping import are_identical, copy_into, pieces
from pullback._tensor.applying import assign
from pullback._tensor.dtypes import default_float
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.structs import parameters_of
from pullback.distributed._whole import write_whole
from pullback.nn._arguments import as_choice, fits
from pullback.nn._deferred import Deferred, lazily_filled, may_be_sharded
from pullback.nn._entries import Rename, entries_of, packed, renamed, unpacked
from pullback.nn._flattening import Flattened, reorder
from pullback.nn._layouts import TorchTensor
from pullback.nn._occurrences import Occurrence, occurrences
from pullback.nn._weight_files import WEIGHTS, model_in_workspace, read_weights

BEST_FILE = "best.safetensors"
_LAYOUTS = ("pullback", "torch")
_MOST_LISTED = 20

_loaded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Unmatched(NamedTuple):
    """The names that only the model has, and those that only the file has."""

    missing: list[str]
    unexpected: list[str]


class MismatchError(ArgumentError):
    """A file of weights that does not fit a model."""


def save_weights(
    model: Any,
    path: Location,
    *,
    layout: Literal["pullback", "torch"] = "pullback",
    flattened: Flattened = None,
) -> None:
    """Write every tensor of a model, buffers included, to a safetensors file at a path or a URL.

    The file appears whole or not at all. With the layout "torch" it holds the `state_dict` of the
    same model in PyTorch, and `flattened` is as for `load_weights`. If the model is sharded, all
    ranks must call this, and they wait while rank 0 writes.
    """
    parameters_of(model)  # This makes tensors of the float fields of structs.
    _check(model, layout, flattened)
    # A tie is stored once, but PyTorch wants it under each of its names.
    every = occurrences(model)
    paths = every if layout == "torch" else leaves(model) | trees.walk(model, Deferred)
    values = {name: every[name].value for name in paths}
    unsized = {name: x.key for name, x in values.items() if isinstance(x, Deferred)}
    if layout == "torch" and unsized:
        raise ArgumentError(
            f"PyTorch's layout needs every size, but {next(iter(unsized))} has none yet.",
            hint="Call the model once first.",
        )

    def write(arrays: dict[str, Array]) -> None:
        if layout == "torch":
            reorder(model, arrays, flattened, to_torch=True)
            entries = entries_of(model, layout).values()
            arrays = {entry.name: packed(entry, arrays) for entry in entries if entry.paths}
        content: dict[str, Any] = {"layout": layout, "unsized": unsized}
        if computed := _computed_in(model):  # A new model may hold placeholders there.
            content["computed"] = computed
        WEIGHTS.save(path, content, arrays)

    write_whole({name: x for name, x in values.items() if isinstance(x, Tensor)}, write)


def load_weights(
    model: Any,
    path: Location,
    *,
    layout: Literal["pullback", "torch"] | None = None,
    rename: Rename = None,
    strict: bool = True,
    flattened: Flattened = None,
) -> Unmatched:
    """Set a model's tensors from a safetensors file. If anything does not fit, nothing changes.

    Tensors keep their dtypes, devices and ties, and lazy layers take their sizes from the file.
    `path` may also be the `.index.json` of a file in shards, or a plan's saved workspace.

    - `layout` is "torch" for a PyTorch `state_dict`. A file from `save_weights` knows its own.
    - `rename` turns the file's names into the model's: a function, or a dict of dotted prefixes.
      A new name of None leaves the tensor out.
    - Unless `strict`, names that only one side has are returned, and are no error.
    - `flattened` gives, by path, the channels of the flattened image that a `Linear` takes, or a
      pair for what it takes and makes. Only the layout "torch" needs it, and says when.

    In a `rename` dict, the longest matching prefix is replaced, and "" matches every name. If a
    workspace holds the model under several names, choose one with `rename={"average": ""}`.

    Floats are converted to the model's dtype, and a value outside its range is an error. Integers
    and floats are never converted to each other, and float8 is not read. A wrong shape is always an
    error. A tied tensor loads by any of its names, but two different values for it are an error. A
    layer that was saved before it had a size stays lazy, and will draw the weights that the saved
    one would have drawn. Frozen flags are kept, and a compiled model stays compiled.

    The whole file is checked first, including its checksum if Pullback wrote it. It is then read in
    pieces, so loading needs little memory beyond the model's. A remote file passes through a
    temporary one.

    **PyTorch's layout.** The weights of linear layers and convolutions are transposed, and those of
    recurrent layers and attention are also renamed and split. `num_batches_tracked` is skipped
    unless `momentum` is None. Without `layout`, a file from elsewhere that fits both layouts is an
    error, except that a `best.safetensors` with no metadata is read in Pullback's layout.

    `flattened={"fc": 16}` says that `fc`, a `Linear` or a norm, takes a flattened image with 16
    channels. `{"expand": (1, 64)}` says that the output of the `Linear` at `expand` becomes an
    image with 64 channels. Only what you name is reordered, so `{}` reorders nothing. Loading asks
    for this option when a `Linear` is next to a convolution among the attributes and differs in
    width, or has a unique width that is a multiple of a convolution's channels. To feed a flattened
    image to any other layer, first move its channels with `pb.moveaxis(x, -1, 1)`.
    """
    parameters_of(model)  # This makes tensors of the float fields of structs.
    _check(model, layout or "pullback", None)
    stored, content = read_weights(path)
    known_layout, unsized = content["layout"], content["unsized"]
    if layout and known_layout not in (None, layout):
        raise ArgumentError(f"{os.fspath(path)} has the layout {known_layout!r}, not {layout!r}.")
    chosen = layout or known_layout or "pullback"
    _check(model, chosen, flattened)
    every, entries = occurrences(model), entries_of(model, chosen)
    if content.get("is_workspace"):
        stored = model_in_workspace(
            stored, rename, list(leaves(model) | trees.walk(model, Deferred))
        )
    else:
        stored, unsized = renamed(stored, rename), renamed(unsized, rename)
    arrays, misshapen = _arranged(stored, entries, every)
    # A parameter that had no size when it was saved will draw what it would have drawn then.
    still_lazy = {
        name: x.value for name, x in occurrences(model, Deferred).items() if name in unsized
    }
    met = {
        id(every[each].value) for name in stored.keys() & entries for each in entries[name].paths
    }
    met |= set(map(id, still_lazy.values()))
    missing = [n for n, x in entries.items() if {id(every[p].value) for p in x.paths} - met]
    unmatched = Unmatched(
        _outside(missing, renamed(dict.fromkeys(content.get("computed", ())), rename)),
        _outside(sorted(stored.keys() - entries.keys()), _computed_in(model)),
    )
    if misshapen or (strict and any(unmatched)):
        raise _mismatch(path, unmatched if strict else Unmatched([], []), misshapen, chosen)
    # KeepBest's file of version 1 of run folders is in our layout, but does not say so.
    is_best = os.path.basename(path) == BEST_FILE and not metadata_of(path)
    if not (layout or known_layout or is_best):
        _require_one_reading(path, model, stored, arrays)
    if stored and not met:
        warn(f"No name in {os.fspath(path)} is one of the model's, so nothing was loaded.")
    if chosen == "torch":
        reorder(model, arrays, flattened, to_torch=False)
    _put(arrays, every)
    _loaded.update(
        {id(x.value): x.value for path, x in occurrences(model).items() if path in arrays}
    )
    for name, deferred in still_lazy.items():
        deferred.key = unsized[name]
    return unmatched


def _computed_in(model: Any) -> list[str]:
    modules = trees.walk(model, trees.Struct).items()
    return [trees.joined(path, name) for path, each in modules for name in each._computed or ()]


def _outside(names: list[str], paths: Iterable[str]) -> list[str]:
    prefixes = tuple(f"{path}." for path in paths)
    return [name for name in names if not f"{name}.".startswith(prefixes)]


def was_loaded(tensor: Tensor) -> bool:
    return id(tensor) in _loaded


def _check(model: Any, layout: str, flattened: Flattened) -> None:
    if not trees.readers[type(model)]:
        raise ArgumentTypeError(
            f"The first argument must be a module or a tree of tensors, not {type(model).__name__}."
        )
    # In a module an array is a setting, but elsewhere it is surely meant to be stored.
    if not trees.walk(model, trees.Struct) and (arrays := occurrences(model, np.ndarray)):
        raise ArgumentTypeError(f"{next(iter(arrays))} is a NumPy array.", hint="Use pb.asarray.")
    if as_choice(layout, "layout", _LAYOUTS) != "torch" and flattened is not None:
        raise ArgumentError('flattened has a meaning only with layout="torch".')


def _arranged(
    stored: Mapping[str, Array], entries: Mapping[str, TorchTensor], every: Mapping[str, Occurrence]
) -> tuple[dict[str, Array], list[str]]:
    """Return the arrays that fit, by path and in our layout, and what is wrong with the others."""
    arrays: dict[str, Array] = {}
    first_paths: dict[int, str] = {}
    problems = []
    for name, entry in entries.items():
        if name not in stored:
            continue
        try:
            parts = unpacked(entry, stored[name])
        except ValueError:
            parts = {}
        if not all(path in parts and _fits(parts[path], every[path].value) for path in entry.paths):
            found, wanted = f"{stored[name].dtype} {stored[name].shape}", _wanted(entry, every)
            problems.append(f"{name} is {found} in the file, but {wanted} in the model")
            continue
        arrays |= parts
        for path, array in parts.items():
            if _overflows(array, every[path].value):
                problems.append(f"{name} has values beyond {every[path].value.dtype}")
            first = first_paths.setdefault(id(every[path].value), path)
            if first != path and not are_identical(arrays[first], array):
                problems.append(f"{first} and {path} differ in the file, but are tied in the model")
    return arrays, problems


def _require_one_reading(
    path: Location, model: Any, stored: Mapping[str, Array], ours: Mapping[str, Array]
) -> None:
    """PyTorch also writes matrices as we do, as for GPT-2. Shapes may not tell the two apart."""
    theirs, misshapen = _arranged(stored, entries_of(model, "torch"), occurrences(model))
    for name in () if misshapen else sorted(theirs.keys() & ours.keys()):
        if not are_identical(theirs[name], ours[name]):
            raise ArgumentError(
                f"{os.fspath(path)} does not say what its layout is, and {name} fits either.",
                hint='Pass layout="torch" for PyTorch\'s weights, or else layout="pullback".',
            )


def _fits(array: Array, target: Tensor | Deferred) -> bool:
    if isinstance(target, Deferred):
        return is_float(array.dtype) and (target.shape is None or fits(array.shape, target.shape))
    if is_float(target.dtype):
        return array.shape == target.shape and is_float(array.dtype)
    if is_complex(target.dtype):
        return array.shape == target.shape and is_complex(array.dtype)
    is_whole = kind_of(array.dtype) in "biu"
    return (
        array.shape == target.shape
        and is_whole
        and np.array_equal(array.astype(target.dtype), array)
    )


def _overflows(array: Array, target: Tensor | Deferred) -> bool:
    if isinstance(target, Deferred) or array.dtype == target.dtype or not is_inexact(target.dtype):
        return False
    if array.dtype.itemsize < target.dtype.itemsize:
        return False
    with np.errstate(over="ignore"):
        return any(
            (np.isinf(x.astype(target.dtype)) & ~np.isinf(x)).any() for (x,) in pieces(array)
        )


def _wanted(entry: TorchTensor, every: Mapping[str, Occurrence]) -> str:
    targets = {path: every[path].value for path in entry.paths}
    first = targets[entry.paths[0]]
    if any(isinstance(x, Deferred) for x in targets.values()):
        return f"floats of {first.shape or 'any shape'}"
    blanks = {path: np.broadcast_to(False, x.shape) for path, x in targets.items()}
    return f"{first.dtype} {packed(entry, blanks).shape}"


def _mismatch(
    path: Location, unmatched: Unmatched, misshapen: Sequence[str], layout: str
) -> MismatchError:
    lines = [f"{os.fspath(path)} does not fit this model, so nothing was loaded."]
    headings = "Missing from the file", "Unexpected in the file", "Misshapen"
    for heading, names in zip(headings, (*unmatched, misshapen), strict=True):
        if names:
            lines += [f"{heading} ({len(names)}):", *(f"  {name}" for name in names[:_MOST_LISTED])]
            lines += ["  ..."] * (len(names) > _MOST_LISTED)
    hints = [
        'For PyTorch\'s weights, pass layout="torch".' * (layout != "torch"),
        "rename= changes names or drops them, and strict=False allows unmatched ones.",
    ]
    return MismatchError("\n  ".join(lines), hint=" ".join(filter(None, hints)))


def _put(arrays: Mapping[str, Array], every: Mapping[str, Occurrence]) -> None:
    """Let go of all the old values, and only then read the new ones, so memory never has both.

    If the reading is interrupted, each tensor reads its value when it is first used.
    """
    values, buffers = {}, []
    for path, array in arrays.items():
        target = every[path].value
        dtype = default_float() if isinstance(target, Deferred) else target.dtype
        value = lazily_filled(array.shape, dtype, functools.partial(copy_into, source=array))
        values[id(target)] = every[path], value
    for (owner, key, target), value in values.values():
        buffers += [] if may_be_sharded(value) else [value._node.value]
        if isinstance(target, Deferred):
            trees.set_child(owner, key, target.initialised(lambda value=value: value))  # type: ignore[misc]
        else:
            assign(target, value)
    for buffer in buffers:
        buffer.view()
