"""Small checkpoints with random weights. tests/peers compares the models with transformers'."""

import json

import pullback as pb
from pullback import models
from pullback.models._checkpoints import FAMILIES
from pullback.models._config import ModelConfig

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
CONFIGS = {
    "bert": ("ForMaskedLM", SIZES | {"vocab_size": 12, "max_position_embeddings": 20}),
    "roberta": ("Model", SIZES | {"vocab_size": 12, "max_position_embeddings": 20}),
    "distilbert": (
        "Model",
        {"vocab_size": 12, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8},
    ),
    "gpt2": ("LMHeadModel", {"vocab_size": 12, "n_embd": 8, "n_layer": 1, "n_head": 2}),
    "llama": ("ForCausalLM", SIZES | {"vocab_size": 12, "num_key_value_heads": 1}),
    "vit": ("Model", SIZES | {"image_size": 8, "patch_size": 4}),
    "resnet": ("Model", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
}


def checkpoint(folder, kind, **options):
    (ending, sizes), family = CONFIGS[kind], FAMILIES[kind]
    values = {"model_type": kind, "architectures": [family.name + ending], **sizes, **options}
    model = family.architectures[ending](ModelConfig(kind, values, family.defaults))
    model._config = json.dumps(values)
    with pb.eager():
        for x in pb.leaves(model).values():
            x *= 3 if x.ndim == 2 and kind == "llama" else 1  # So that the context matters.
    models.save_pretrained(model, folder)
    return folder


def edit_config(folder, **options):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
