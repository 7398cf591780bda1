"""`pullback.models` against transformers, on small models with random weights."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import pullback as pb
from pullback import models, nn
from tests.helpers import assert_close

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 40, "intermediate_size": 24, "max_position_embeddings": 64}
DISTILLED = {"vocab_size": 40, "dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24}
GPT = SIZES | {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = TEXT | {"num_key_value_heads": 2}
VIT = SIZES | {"intermediate_size": 24, "image_size": [8, 12], "patch_size": 4}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1]}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CASES = [
    ("BertModel", TEXT),
    ("BertForMaskedLM", TEXT | {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    ("BertForSequenceClassification", TEXT | {"num_labels": 3}),
    ("BertForTokenClassification", TEXT),
    ("BertForQuestionAnswering", TEXT),
    ("RobertaForMaskedLM", TEXT),
    ("XLMRobertaForSequenceClassification", TEXT),
    ("DistilBertForMaskedLM", DISTILLED),
    ("DistilBertForSequenceClassification", DISTILLED | {"activation": "relu"}),
    ("DistilBertForQuestionAnswering", DISTILLED),
    ("GPT2LMHeadModel", GPT | {"n_inner": 24, "scale_attn_by_inverse_layer_idx": True}),
    ("GPT2LMHeadModel", GPT | {"tie_word_embeddings": False, "scale_attn_weights": False}),
    ("GPT2ForSequenceClassification", GPT | {"pad_token_id": 1}),
    ("LlamaForCausalLM", LLAMA | {"rope_parameters": LLAMA3, "head_dim": 12}),
    ("LlamaModel", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    ("MistralForCausalLM", LLAMA | {"sliding_window": None}),
    ("Qwen2ForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    ("Qwen3Model", LLAMA | {"head_dim": 8, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("ViTModel", VIT | {"qkv_bias": False}),
    ("ViTForImageClassification", VIT),
    ("ResNetModel", RESNET | {"layer_type": "basic", "hidden_act": "silu"}),
    ("ResNetForImageClassification", RESNET | {"downsample_in_bottleneck": True}),
]
MASK = np.array([[1] * 7, [1] * 4 + [0] * 3])
TOKENS = np.where(MASK, np.random.default_rng(0).integers(3, 40, MASK.shape), 1)
IMAGES = np.random.default_rng(0).normal(size=(2, 8, 12, 3)).astype(np.float32)


def reference(name, options):
    """Biases, norms and running statistics all differ from their usual starts."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**options)).eval()
    for path, x in model.state_dict().items():
        if x.is_floating_point():
            x.uniform_(0.5, 1.5) if "running_var" in path else x.add_(0.2 * torch.randn_like(x))
    return model


def inputs_of(theirs):
    if theirs.main_input_name == "pixel_values":
        return {"pixel_values": IMAGES}
    types = {"token_type_ids": TOKENS % 2} if theirs.config.model_type == "bert" else {}
    return {"input_ids": TOKENS, "attention_mask": MASK, **types}


def result_of(theirs):
    inputs = {name: torch.tensor(x) for name, x in inputs_of(theirs).items()}
    result = theirs(**{name: x.movedim(-1, 1) if x.ndim == 4 else x for name, x in inputs.items()})
    if "start_logits" in result:
        return torch.stack([result.start_logits, result.end_logits], -1)
    return result[0].movedim(1, -1) if result[0].ndim == 4 else result[0]


def loaded_whole(name, folder):
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(("name", "options"), CASES, ids=[name for name, _ in CASES])
def test_a_model_has_the_same_results_and_gradients_and_goes_back(name, options, tmp_path):
    (theirs := reference(name, options)).save_pretrained(tmp_path / "theirs")
    ours, expected = models.from_pretrained(tmp_path / "theirs"), result_of(theirs)
    inputs, weights = inputs_of(theirs), torch.randn_like(expected)
    (expected * weights).sum().backward()
    with pb.eager():
        assert_close(ours(**inputs), expected.detach(), 5e-4)
        grads = pb.gradient(lambda model: (model(**inputs) * weights.numpy()).sum(), ours)
        # Saved as weights, the gradients come back under transformers' own names.
        stepped = pb.map_leaves(lambda x, grad: x + grad, ours, grads)
        models.save_pretrained(stepped, tmp_path / "ours")
    again = dict(loaded_whole(name, tmp_path / "ours").named_parameters())
    for path, x in theirs.named_parameters():
        wanted = x if x.grad is None else x + x.grad
        assert (again[path] - wanted).abs().max() < 1e-3 * wanted.abs().max(), path


@pytest.mark.parametrize(
    ("name", "options", "new", "per_token"),
    [
        ("BertForMaskedLM", TEXT, "BertForSequenceClassification", False),
        ("RobertaModel", TEXT, "RobertaForTokenClassification", True),
        ("DistilBertForMaskedLM", DISTILLED, "DistilBertForSequenceClassification", False),
        ("LlamaForCausalLM", LLAMA | {"pad_token_id": 1}, "LlamaForSequenceClassification", False),
        ("ViTModel", VIT, "ViTForImageClassification", False),
        ("ResNetForImageClassification", RESNET, "ResNetForImageClassification", False),
    ],
)
def test_a_new_head_and_adapters_are_saved_for_transformers(
    name, options, new, per_token, tmp_path
):
    reference(name, options).save_pretrained(tmp_path / "theirs")
    ours = models.from_pretrained(tmp_path / "theirs", ["a", "b", "c"], per_token=per_token)
    with pb.eager():
        for path, x in nn.adapters(nn.add_lora(ours, rank=2)).items():
            if path.endswith("lora_B"):
                x += pb.random.normal(x.shape, std=0.1)
        models.save_pretrained(ours, tmp_path / "ours")
        theirs = loaded_whole(new, tmp_path / "ours")
        assert theirs.config.id2label == {0: "a", 1: "b", 2: "c"}
        assert_close(ours(**inputs_of(theirs)), result_of(theirs).detach(), 5e-4)


def test_a_classifier_of_two_has_the_names_that_transformers_leaves_out(tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_head=1, n_layer=1)
    transformers.GPT2ForSequenceClassification(config).save_pretrained(tmp_path)
    assert models.from_pretrained(tmp_path).classes == list(config.id2label.values())


def test_shards_of_bfloat16_load_as_float32_or_as_they_are(tmp_path):
    theirs = reference("Qwen2ForCausalLM", LLAMA).bfloat16()
    theirs.save_pretrained(tmp_path, max_shard_size="3KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    expected = result_of(transformers.Qwen2ForCausalLM.from_pretrained(tmp_path, dtype="float32"))
    assert_close(models.from_pretrained(tmp_path)(TOKENS, MASK), expected.detach(), 5e-4)
    narrow = models.from_pretrained(tmp_path, dtype=pb.bfloat16)
    logits = narrow(TOKENS, MASK)
    assert logits.dtype == pb.bfloat16
    assert abs(logits.astype(pb.float32) - expected.detach().numpy()).max() < 0.15
    assert len(models.generate(narrow, [3, 4], 3, stop=())) == 5
    models.save_pretrained(narrow, tmp_path)
    assert loaded_whole("Qwen2ForCausalLM", tmp_path).dtype == torch.bfloat16


def test_the_names_and_options_of_older_checkpoints_are_read(tmp_path):
    theirs = reference("BertForMaskedLM", TEXT)
    theirs.config.architectures = ["BertForMaskedLM"]
    theirs.config.save_pretrained(tmp_path)
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x.clone()
        for name, x in theirs.state_dict().items()
    }
    old |= {
        "bert.embeddings.position_ids": torch.arange(64),
        "cls.seq_relationship.bias": torch.ones(2),
    }
    del old["bert.embeddings.word_embeddings.weight"]  # Only its twin is left.
    safetensors.torch.save_file(old, tmp_path / "model.safetensors")
    ours = models.from_pretrained(tmp_path)
    assert_close(ours(**inputs_of(theirs)), result_of(theirs).detach(), 5e-4)

    (theirs := reference("LlamaModel", LLAMA | {"rope_parameters": LLAMA3})).save_pretrained(
        tmp_path
    )
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_close(models.from_pretrained(tmp_path)(TOKENS, MASK), result_of(theirs).detach(), 5e-4)


@pytest.mark.parametrize(("name", "options"), [CASES[10], CASES[13]], ids=["gpt2", "llama"])
def test_a_padded_batch_is_continued_as_transformers_does(name, options, tmp_path):
    theirs = reference(name, options)
    theirs.generation_config.pad_token_id = 0
    tokens, mask = torch.tensor(TOKENS[:, ::-1].copy()), torch.tensor(MASK[:, ::-1].copy())
    free = theirs.generate(tokens, attention_mask=mask, max_new_tokens=12, eos_token_id=None)
    theirs.generation_config.eos_token_id = int(free[0, 9])
    theirs.save_pretrained(tmp_path)
    expected = theirs.generate(tokens, attention_mask=mask, max_new_tokens=12)
    ours = models.from_pretrained(tmp_path)
    assert models.generate(ours, tokens, 12, attention_mask=mask).tolist() == expected.tolist()
    assert models.generate(ours, tokens, 12, attention_mask=mask, stop=()).tolist() == free.tolist()
