"""Loading and saving models as the folders that transformers reads and writes."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pullback import nn
from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, DamagedFileError, DtypeError
from pullback._graph.types import Array, is_float
from pullback._storage.container import Location, MissingFileError, write_safetensors
from pullback._storage.folder import Folder
from pullback._storage.mapping import are_identical
from pullback._tensor import dtypes, generator
from pullback._tensor.applying import assign, from_array
from pullback._tensor.arguments import as_integer
from pullback._tensor.leaves import leaves
from pullback.distributed._whole import write_whole
from pullback.models import _bert, _distilbert, _gpt2, _llama, _resnet, _roberta, _source, _vit
from pullback.models._config import ModelConfig, unsupported
from pullback.models._pretrained import ModelFamily, Pretrained
from pullback.nn._deferred import left_blank
from pullback.nn._entries import entries_of, packed
from pullback.nn._lora import ADAPTER, adapted_layers, merged_weight
from pullback.nn._weight_files import read_weights
from pullback.nn._weights import MismatchError

FAMILIES = {
    "bert": _bert.BERT,
    "roberta": _roberta.ROBERTA,
    "xlm-roberta": _roberta.XLM_ROBERTA,
    "distilbert": _distilbert.DISTILBERT,
    "gpt2": _gpt2.GPT2,
    "llama": _llama.LLAMA,
    "mistral": _llama.MISTRAL,
    "qwen2": _llama.QWEN2,
    "qwen3": _llama.QWEN3,
    "vit": _vit.VIT,
    "resnet": _resnet.RESNET,
}
_PER_TOKEN = "ForTokenClassification"
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification")
# These would change the result in any family, unless they are empty or false.
_REFUSED = ("add_cross_attention", "auto_map", "pruned_heads", "quantization_config")
_OF_THE_OLD_HEAD = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


def from_pretrained(
    name_or_folder: Location,
    classes: int | Sequence[Any] | None = None,
    *,
    per_token: bool = False,
    dtype: Any = None,
    revision: str | None = None,
) -> Pretrained:
    """Return a model from Hugging Face or from a folder, in evaluation mode.

    It returns the logits of the checkpoint's head, or the hidden states if it has none.

    It reads safetensors, whole or in shards, and needs little more memory than the weights.
    Downloads use `huggingface_hub`, with its cache, token and `HF_` variables. A new head is
    initialised from `pb.random`. Encoders also take `token_type_ids`, and a question-answering head
    returns `(batch, time, 2)`.

    Sliding windows, relative positions, cross-attention, decoders that are not causal,
    quantisation, custom code, and rotary scaling other than "linear" and "llama3" are errors.
    Convert such a model with `pb.from_torch`. A tensor that the checkpoint lacks is an error too,
    unless it belongs to a new head.

    Args:
        classes: How many outputs a new classifier has, or a list of their names. 0 gives no head.
        per_token: Have the new head classify each token, and not the whole text.
        dtype: That of the weights. It is the default float, whatever the checkpoint has.
        revision: A branch, tag or commit on Hugging Face.
    """
    names = None if classes is None else _class_names(classes)
    if not is_float(dtype := dtypes.as_dtype(float if dtype is None else dtype)):
        raise DtypeError(f"A model's weights are floats, not {dtype}.")
    if per_token and not names:
        raise ArgumentError("per_token describes a new head, so it needs classes.")
    source = _source.Repository(name_or_folder, revision)
    if (values := source.settings(_source.CONFIG)) is None:
        raise MissingFileError(f"{source.name} has no {_source.CONFIG}.")
    family = _family(source.name, values)
    config = ModelConfig(source.name, values, family.defaults)
    for option in _REFUSED:
        config.require(option, False, {})
    architecture = _architecture(family, config, names, per_token)
    config.values["architectures"] = [family.name + architecture]
    if names is not None:
        config.values = {k: x for k, x in config.values.items() if k not in _OF_THE_OLD_HEAD}
    # transformers leaves the names out of a config if there are two, and they are its defaults.
    lacks_names = architecture in (*_CLASSIFIERS, _PER_TOKEN) and not config.get("id2label")
    if labels := names or (lacks_names and _class_names(config.classes)):
        config.values["id2label"] = dict(enumerate(labels))
        config.values["label2id"] = {name: number for number, name in enumerate(labels)}

    with left_blank(dtype):
        family.architectures[architecture](config)  # A refusal comes before a long download.
        stored = read_weights(path := source.weights())[0]
        renames = _renames(family, config, stored, has_head=architecture != "Model")
        config.tensors = frozenset(x.removeprefix(f"{family.body}.") for x in renames.values())
        model = family.architectures[architecture](config)
    if names:
        old = re.compile(rf"{family.new_layer}\.(weight|bias)")
        renames = {name: new for name, new in renames.items() if not old.fullmatch(new)}
    _load(model, family, config, path, renames, has_new_head=bool(names))
    model._config = json.dumps(config.values)
    if architecture.endswith(("CausalLM", "LMHeadModel")):
        model._generation_config = json.dumps(source.settings(_source.GENERATION_CONFIG) or {})
    return model.eval()


def save_pretrained(model: Pretrained, folder: Location) -> None:
    """Write a folder that `from_pretrained` reads, and transformers too. It may be a URL.

    Adapters are added into the weights that are written, and the model stays as it is. If it is
    sharded, all ranks must call this, and they wait while rank 0 writes.

    The folder gets `model.safetensors` and `config.json`. Saving needs memory for a second copy of
    the matrices.
    """
    if not isinstance(model, Pretrained) or "model_type" not in model.config:
        raise ArgumentTypeError(
            f"save_pretrained takes a model from from_pretrained, not a {type(model).__name__}.",
            hint="Save any other with nn.save_weights. For one from pb.from_torch, call "
            "model.copy_to(module), and then the module's own save_pretrained.",
        )
    tensors = leaves(model)
    for path, layer in adapted_layers(model).items():
        tensors[f"{path}.weight"] = merged_weight(layer)
    write_whole(tensors, lambda views: _write_folder(model, views, folder))


def _write_folder(model: Pretrained, views: dict[str, Array], folder: Location) -> None:
    entries = entries_of(model, "torch").items()
    arrays = {
        name: packed(entry, views)
        for name, entry in entries
        if entry.paths and name.rpartition(".")[2] not in ADAPTER and entry.paths[0] in views
    }
    _require_as_configured(model, arrays)
    # PyTorch's batch norms count their batches, though no result depends on it.
    arrays |= {name: np.zeros((), np.int64) for name, entry in entries if not entry.paths}
    # transformers takes the config's word for the dtype, under either name.
    dtype = next(x.dtype.name for x in arrays.values() if is_float(x.dtype))
    config = {**model.config, "dtype": dtype, "torch_dtype": dtype}

    def write(path: Path) -> None:
        write_safetensors(path, arrays, {"format": "pt"})

    target = Folder(folder)
    target.write_with(_source.WEIGHTS, write)
    target.write(_source.CONFIG, json.dumps(config, indent=2).encode())
    if json.loads(model._generation_config):
        target.write(_source.GENERATION_CONFIG, model._generation_config.encode())


def _class_names(classes: Any) -> list[str]:
    if isinstance(classes, str) or not np.ndim(classes):
        return [f"LABEL_{n}" for n in range(as_integer(classes, "classes", least=0))]
    names = [str(name) for name in classes]
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"classes needs names that all differ, not {names!r:.200}.")
    return names


def _family(name: str, values: Mapping[str, Any]) -> ModelFamily:
    if (kind := values.get("model_type")) not in list(FAMILIES):
        error = unsupported(f"{name} is a model of the type {kind!r}")
        error.hint += f" The types here are {', '.join(FAMILIES)}."
        raise error
    return FAMILIES[kind]


def _architecture(
    family: ModelFamily, config: ModelConfig, names: list[str] | None, per_token: bool
) -> str:
    if names:
        for wanted in [_PER_TOKEN] if per_token else _CLASSIFIERS:
            if wanted in family.architectures:
                return wanted
        raise unsupported(f"This asks for a {family.name}{_PER_TOKEN}")
    if names is not None or not config.get("architectures"):
        return "Model"
    given = str(config.get("architectures")[0])
    # A checkpoint may have the class of a close relative, as a BertModel has in XLM-RoBERTa's.
    for architecture in family.architectures:
        if given in [each.name + architecture for each in FAMILIES.values()]:
            return architecture
    error = unsupported(f"{config.name} is a {given}")
    error.hint += " To leave its head out, pass classes=0, or a number of classes for a new one."
    raise error


def _renames(
    family: ModelFamily, config: ModelConfig, stored: Mapping[str, Array], has_head: bool
) -> dict[str, str]:
    """Return the model's name for each tensor of the body or of a head. This settles the ties."""
    body = f"{family.body}."
    is_bare = not any(name.startswith(body) for name in stored)
    sources = {}
    for name in stored:
        new = name.replace("LayerNorm.gamma", "LayerNorm.weight")
        new = new.replace("LayerNorm.beta", "LayerNorm.bias")
        sources[body + new if is_bare and name not in family.tied else new] = name
    if not has_head:
        return {old: new.removeprefix(body) for new, old in sources.items() if new.startswith(body)}
    for second, first in family.tied.items() if config["tie_word_embeddings"] else ():
        if second in sources and first not in sources:
            sources[first] = sources.pop(second)
        elif second in sources and not are_identical(
            stored[sources[first]], stored[sources[second]]
        ):
            config.values["tie_word_embeddings"] = False  # As transformers does.
    return {old: new for new, old in sources.items()}


def _load(
    model: Pretrained,
    family: ModelFamily,
    config: ModelConfig,
    path: str,
    renames: Mapping[str, str],
    has_new_head: bool,
) -> None:
    """The tensors of another head may be left over, and those of a new one may be missing."""
    body = f"{family.body}." if hasattr(model, family.body) else ""
    entries, given = entries_of(model, "torch"), set(renames.values())
    for name in sorted(given - entries.keys()):
        if name.startswith(body) and not re.fullmatch(family.ignored, name.removeprefix(body)):
            raise unsupported(f"{config.name} has the tensor {name}")
    missing = [name for name, entry in entries.items() if entry.paths and name not in given]
    for name in missing:
        is_in_head = not name.startswith(body) or name.startswith(f"{body}pooler.")
        if not (has_new_head and is_in_head):
            raise DamagedFileError(
                f"{config.name} lacks {name}, which its config calls for.",
                hint="Pass classes= for a new head, or classes=0 for none." * is_in_head,
            )
    try:
        nn.load_weights(model, path, layout="torch", rename=renames.get, strict=False, flattened={})
    except MismatchError as error:
        error.hint = "The checkpoint's config does not describe its weights."
        raise
    for name, layer in trees.walk(model, nn.Linear).items():
        if f"{name}.weight" in missing:
            _start_afresh(layer, config.get("initializer_range", 0.02))


def _start_afresh(layer: Any, deviation: float) -> None:
    """As transformers does. NumPy draws the weight, since compiling would take far more memory."""
    numbers = np.random.RandomState(int(generator.current.generator.next_key()) % 2**32)
    draws = numbers.normal(0, deviation, layer.weight.shape)
    assign(layer.weight, from_array(draws, layer.weight.dtype))
    layer._is_new = True  # No checkpoint has it, so it is saved with the adapters.


def _require_as_configured(model: Pretrained, arrays: Mapping[str, Array]) -> None:
    """A layer that the user has replaced would make a folder that nothing can load."""
    family = FAMILIES[model.config["model_type"]]
    config = ModelConfig("the model", model.config, family.defaults)
    config.tensors = frozenset(name.removeprefix(f"{family.body}.") for name in arrays)
    with left_blank(dtypes.default_float()), generator.keyed(0):
        blank = family.architectures[_architecture(family, config, None, False)](config)
    blanks = {path: np.broadcast_to(False, x.shape) for path, x in leaves(blank).items()}
    entries = entries_of(blank, "torch").items()
    wanted = {name: packed(entry, blanks).shape for name, entry in entries if entry.paths}
    for name in wanted | dict(arrays):
        if name not in arrays or arrays[name].shape != wanted.get(name):
            raise ArgumentError(
                f"The model's {name} is not as its config describes, so the folder would not load.",
                hint="For a new head, pass classes= to from_pretrained. nn.save_weights saves a "
                "model of any form.",
            )
