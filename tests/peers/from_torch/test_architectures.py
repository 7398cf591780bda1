"""Small random models from transformers. `FROM_TORCH_ALL=1` adds many more, in both modes."""

import os

import pytest
import torch
import transformers

from tests.peers.from_torch.comparing import assert_alike, floats, tokens

pytestmark = pytest.mark.usefixtures("eagerly")

# A configuration takes those of these that it has.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size"], 16),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size", "embed_dim", "n_inner"], 16),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner"], 24),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 24),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 1),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "rotary_dim", "num_mel_bins"], 8),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    "vocab_size": 40,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "image_size": 16,
    "patch_size": 4,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "out_features": None}
STAGES |= {"out_indices": None}
WAVES = {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [4, 3]}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WAVES |= {"apply_spec_augment": False}


def text():
    return {
        "input_ids": tokens(2, 7),
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [4]])).long(),
    }


def labelled():
    return text() | {"labels": tokens(2, 7)}


def pair():
    return text() | {"decoder_input_ids": tokens(2, 5)}


def image(size=16):
    return {"pixel_values": floats(2, 3, size, size)}


def large_image():
    return image(64)


def wave():
    return {"input_values": floats(2, 60)}


def speech():
    return {"input_features": floats(2, 8, 12), "decoder_input_ids": tokens(2, 5)}


ARCHITECTURES = {
    "BertForMaskedLM": (labelled, {}),
    "DistilBertForSequenceClassification": (text, {}),
    "AlbertModel": (text, {}),
    "DebertaV2Model": (text, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "MPNetModel": (text, {}),
    "GPT2LMHeadModel": (labelled, {}),
    "LlamaForCausalLM": (text, {}),
    "GPTNeoXForCausalLM": (text, {}),
    "OPTForCausalLM": (text, {}),
    "BloomForCausalLM": (text, {}),
    "MixtralForCausalLM": (text, {}),
    "T5ForConditionalGeneration": (labelled, {"decoder_start_token_id": 1}),
    "BartModel": (pair, {}),
    "WhisperModel": (speech, {"max_source_positions": 6}),
    "Wav2Vec2Model": (wave, WAVES),
    "ViTForImageClassification": (image, {}),
    "SwinModel": (image, STAGES | {"depths": [2], "num_heads": [2], "window_size": 2}),
    "ResNetForImageClassification": (image, STAGES),
    "ConvNextModel": (image, STAGES),
    "Dinov2Model": (image, {"image_size": 24}),
}
OTHERS = {
    **dict.fromkeys(
        """ElectraModel ModernBertModel RoFormerModel ConvBertModel FNetModel MobileBertModel
        NystromformerModel Qwen2ForCausalLM Qwen3ForCausalLM Qwen3MoeForCausalLM MistralModel
        Gemma2Model Gemma3TextModel Phi3Model PhiModel GPTJModel FalconModel GPTBigCodeModel
        StableLmModel Olmo2Model OlmoeModel GraniteMoeModel CohereModel MambaModel MptModel
        XGLMModel GptOssModel Llama4TextModel CLIPTextModel T5EncoderModel LayoutLMModel""".split(),  # noqa: SIM905
        (text, {}),
    ),
    **dict.fromkeys(
        ["MT5Model", "MarianModel", "PegasusModel", "M2M100Model", "LongT5Model"], (pair, {})
    ),
    **dict.fromkeys(
        ["DeiTModel", "BeitModel", "SiglipVisionModel", "Data2VecVisionModel"], (image, {})
    ),
    **dict.fromkeys(["HubertModel", "WavLMModel", "Wav2Vec2ConformerModel"], (wave, WAVES)),
    "RobertaModel": (text, {}),
    "CLIPVisionModel": (image, {}),
    "XLNetModel": (text, {"d_head": 8}),
    "GPTNeoModel": (text, {"attention_types": [[["local"], 1]], "window_size": 3}),
    "RwkvModel": (text, {"num_hidden_layers": 2, "attention_hidden_size": 16}),
    "YolosModel": (image, {"image_size": [24, 24]}),
    "ConvNextV2Model": (image, STAGES),
    "RegNetModel": (image, STAGES | {"groups_width": 4}),
    "BitModel": (image, STAGES | {"num_groups": 2, "hidden_sizes": [32, 32]}),
    "Swinv2Model": (image, STAGES | {"depths": [2], "num_heads": [2], "window_size": 2}),
    "MobileNetV2Model": (large_image, {"depth_multiplier": 0.25}),
    "PoolFormerModel": (large_image, {"hidden_sizes": [8] * 4, "depths": [1] * 4}),
    "SegformerForSemanticSegmentation": (
        large_image,
        {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [2] * 4},
    ),
}
IS_ALL = bool(os.environ.get("FROM_TORCH_ALL"))
CHOSEN = ARCHITECTURES | (OTHERS if IS_ALL else {})


def small(name, **settings):
    kind = getattr(transformers, name)
    defaults = kind.config_class().to_dict()
    noise = [k for k, x in defaults.items() if "drop" in k and isinstance(x, float)]
    chosen = {key: x for key, x in SMALL.items() if key in defaults} | dict.fromkeys(noise, 0.0)
    return kind(kind.config_class(**chosen | settings))


@pytest.mark.parametrize(
    ("name", "training"),
    [(x, mode) for n, x in enumerate(CHOSEN) for mode in (False, True) if IS_ALL or mode != n % 2],
)
def test_values_and_gradients_are_those_of_transformers(name, training):
    example, settings = CHOSEN[name]
    module = small(name, **settings).train(training)
    if encoder := getattr(module, "feature_extractor", None):
        encoder._requires_grad = False  # Or PyTorch refuses a wave that has a gradient.
    assert_alike(module, example(), tolerance=1e-3)
