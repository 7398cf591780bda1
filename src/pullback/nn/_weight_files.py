"""The files that hold weights: one of safetensors, an index of shards, or a plan's workspace."""

import json
import os
from collections.abc import Mapping
from typing import Any

from pullback._base.errors import ArgumentError, DamagedFileError
from pullback._base.trees import joined
from pullback._graph.types import Array
from pullback._storage.container import (
    LARGEST_HEADER,
    Format,
    Location,
    MissingFileError,
    kind_of_file,
    split_url,
)
from pullback.nn._entries import Rename, renamed

WEIGHTS = Format("file of weights", 1, accepts_plain=True)
WORKSPACE = Format("workspace", version=1, accepts_plain=True)
_INDEX = Format("index of shards", 1)


def read_weights(path: Location) -> tuple[Mapping[str, Array], dict[str, Any]]:
    """Return views of the arrays and, where the file says, their layout and what was unsized."""
    if kind_of_file(path) == WORKSPACE.kind:
        return WORKSPACE.map(path)[1], {"layout": "pullback", "unsized": {}, "is_workspace": True}
    return _read_shards(path) if os.fspath(path).endswith(".json") else _read_file(path)


def model_in_workspace(
    stored: Mapping[str, Array], rename: Rename, paths: list[str]
) -> dict[str, Array]:
    """Pick a model's tensors from all that a job had. Unless `rename` says, find its name there."""
    if rename is None and paths:
        ends = [name for name in stored if f".{name}".endswith(f".{paths[0]}")]
        prefixes = [name.removesuffix(paths[0]).rstrip(".") for name in ends]
        found = [x for x in prefixes if all(joined(x, path) in stored for path in paths)]
        if len(found) > 1:
            raise ArgumentError(
                f"The workspace has this model's tensors under each of {found}.",
                hint=f'Choose one, as in rename={{"{found[-1]}": ""}}.',
            )
        rename = {prefix: "" for prefix in (found or prefixes)[:1] if prefix}
    own = {path.partition(".")[0] for path in paths}
    sources = renamed({name: name for name in stored}, rename).items()
    return {new: stored[old] for new, old in sources if new != old or new.partition(".")[0] in own}


def _read_file(path: Location) -> tuple[Mapping[str, Array], dict[str, Any]]:
    try:
        content, arrays = WEIGHTS.map(path)
    except DamagedFileError as error:
        if os.fspath(path).endswith((".pt", ".pth", ".bin", ".ckpt")):
            error.hint = (
                "Convert a PyTorch pickle with safetensors.torch.save_file(state_dict, path), "
                'and load it with layout="torch".'
            )
        raise
    match content:
        case None:
            return arrays, {"layout": None, "unsized": {}}
        case {"layout": "pullback" | "torch", "unsized": dict()}:
            return arrays, content
    raise DamagedFileError(f"{os.fspath(path)} is damaged: it does not say what its layout is.")


def shards_in(index: Location) -> dict[str, list[str]]:
    """Return the names of the tensors in each shard, which is a file beside the index."""
    folder, name = split_url(index)
    if (text := folder.read(name, limit=LARGEST_HEADER)) is None:
        raise MissingFileError(f"There is no file {os.fspath(index)}.")
    shards: dict[str, list[str]] = {}
    with _INDEX.reading(os.fspath(index)):
        for tensor, shard in dict(json.loads(text)["weight_map"]).items():
            if not shard or shard != os.path.basename(shard) or "\\" in shard:
                raise ValueError(f"the shard {shard!r} is not the name of a file beside it.")
            shards.setdefault(shard, []).append(tensor)
        if not shards:
            raise ValueError("it lists no tensors.")
    return shards


def _read_shards(index: Location) -> tuple[Mapping[str, Array], dict[str, Any]]:
    start = os.fspath(index).removesuffix(os.path.basename(index))
    arrays, layouts = dict[str, Array](), set()
    for shard, names in shards_in(index).items():
        stored, content = _read_file(start + shard)
        if missing := [name for name in names if name not in stored]:
            raise DamagedFileError(f"{start}{shard} lacks {missing[0]}, which its index lists.")
        arrays |= {name: stored[name] for name in names}
        layouts.add(content["layout"])
    if len(layouts) > 1:
        raise DamagedFileError(f"The shards of {os.fspath(index)} differ in their layout.")
    return arrays, {"layout": layouts.pop(), "unsized": {}}
