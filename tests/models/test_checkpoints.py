import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import pullback as pb
from pullback import data, models, nn, optim, train
from tests.helpers import assert_close, assert_equal, values_of
from tests.models.tiny import CONFIGS, checkpoint, edit_config
from tests.train.toy import fitted, outcome

TOKENS = np.random.default_rng(0).integers(2, 12, (8, 5))
MASK = (np.arange(5) < np.arange(8)[:, None] % 3 + 3).astype(np.int64)
IMAGES = np.random.default_rng(0).normal(size=(8, 8, 8, 3)).astype(np.float32)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_model_is_replayed_and_gives_what_it_does_eagerly(kind, tmp_path, followed_calls):
    model = nn.add_lora(models.from_pretrained(checkpoint(tmp_path, kind), classes=3), rank=2)
    inputs = [IMAGES] if kind in ("vit", "resnet") else [TOKENS, MASK]
    with pb.eager():
        expected = np.asarray(model(*inputs))
    compiled, inputs = pb.compile(model), list(map(pb.asarray, inputs))
    for _ in range(2):
        compiled(*inputs)
    followed_calls.clear()
    assert_close(compiled(*inputs), expected, 1e-4)
    assert followed_calls == [] and expected.shape == (8, 3)


def test_a_classifier_gives_every_tokens_state_to_a_record(tmp_path):
    model = models.from_pretrained(checkpoint(tmp_path, "bert"), classes=2)
    with pb.eager():
        with nn.record(model, "bert") as outputs:
            logits = model(TOKENS, MASK)
        assert_close(outputs["bert"], model.bert(TOKENS, MASK))
        assert_close(logits, model(TOKENS, MASK), 1e-4)


def test_an_adapted_model_resumes_to_the_bit_and_its_adapters_bring_the_new_head(tmp_path):
    checkpoint(tmp_path, "distilbert")

    def learner(run_dir, seed=0):
        pb.random.seed(seed)
        model = nn.add_lora(models.from_pretrained(tmp_path, classes=2), 2, "*q_lin")
        loader = data.Loader((TOKENS, MASK, TOKENS[:, 0] % 2), 4, shuffle=True)
        options = {"run_dir": run_dir, "progress": False}
        return train.Learner(model, optim.Adam(0.01), nn.cross_entropy, loader, **options)

    learner(tmp_path / "run").fit(steps=3)
    resumed = fitted(learner(tmp_path / "run"), epochs=3)
    assert outcome(resumed) == outcome(fitted(learner(None), epochs=3))
    nn.save_weights(nn.adapters(resumed.model), tmp_path / "adapters")
    other = learner(None, seed=1).model
    nn.load_weights(nn.adapters(other), tmp_path / "adapters")
    assert values_of(other) == values_of(resumed.model)


def test_classes_replaces_or_removes_only_the_head(tmp_path):
    original = models.from_pretrained(checkpoint(tmp_path / "first", "bert"))
    assert not original.training and not original.bert.encoder.layer[0].output.dropout.training
    models.save_pretrained(
        first := models.from_pretrained(tmp_path / "first", [3, 5]), "memory://two"
    )
    again, anew = (models.from_pretrained("memory://two", classes) for classes in (None, 2))
    assert (again.classes, anew.classes) == (["3", "5"], ["LABEL_0", "LABEL_1"])
    assert values_of(again) == values_of(first)
    changed = [path for path, x in values_of(anew).items() if x != values_of(first)[path]]
    assert changed == ["classifier.weight"] and 0.005 < anew.classifier.weight.std() < 0.05
    with pb.eager():
        assert_equal(models.from_pretrained("memory://two", 0)(TOKENS), original.bert(TOKENS))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {"model_type": "t5"}),
        ("bert", {"architectures": ["BertForMultipleChoice"]}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("bert", {"is_decoder": True}),
        ("bert", {"hidden_act": "quick_gelu"}),
        ("bert", {"tie_word_embeddings": False}),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt2", {"is_causal": False}),
        ("llama", {"is_causal": False}),
        ("gpt2", {"pruned_heads": {"0": [1]}}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"use_sliding_window": True, "model_type": "qwen2"}),
        ("llama", {"model_type": "mistral"}),
        ("llama", {"quantization_config": {"bits": 4}}),
        ("resnet", {"layer_type": "wide"}),
    ],
)
def test_what_would_change_the_result_is_refused_before_the_weights_are_read(
    kind, options, tmp_path
):
    (tmp_path / "config.json").write_text("{}")
    ending, sizes = CONFIGS[kind]
    usual = {"model_type": kind, "architectures": ["Bert" + ending] if kind == "bert" else None}
    edit_config(tmp_path, **usual | sizes | options)
    with pytest.raises(pb.PullbackError, match=r"(?s)does not have.*pb\.from_torch"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"n_layer": 2}, "lacks transformer.h.1"),
        ({"n_layer": 0}, "has the tensor transformer.h.0"),
        ({"n_inner": 5}, "(?s)c_fc.weight is float32.*does not describe"),
        ({"n_head": 3}, "does not divide"),
        ({"n_embd": "8"}, "'8' for n_embd"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_an_error(options, text, tmp_path):
    edit_config(checkpoint(tmp_path, "gpt2"), **options)
    with pytest.raises(pb.PullbackError, match=text):
        models.from_pretrained(tmp_path)


def test_a_head_that_differs_from_its_table_is_not_tied(tmp_path):
    path = checkpoint(tmp_path, "gpt2") / "model.safetensors"
    arrays = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(arrays | {"lm_head.weight": np.zeros((12, 8), np.float32)}, path)
    model = models.from_pretrained(tmp_path)
    assert not model(TOKENS).any() and model.config["tie_word_embeddings"] is False


def test_missing_files_and_bad_arguments_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        models.from_pretrained(tmp_path / "nothing")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        models.from_pretrained(tmp_path)
    checkpoint(tmp_path, "gpt2")
    for options in [{"classes": -1}, {"classes": ["a", "a"]}, {"per_token": True}, {"dtype": int}]:
        with pytest.raises(pb.PullbackError, match=r"classes|floats"):
            models.from_pretrained(tmp_path, **options)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        models.from_pretrained(tmp_path)


def test_bad_inputs_are_named(tmp_path):
    text, image = (models.from_pretrained(checkpoint(tmp_path / x, x)) for x in ("roberta", "vit"))
    for call, message in [
        (lambda: text([1, 2]), r"pass \[ids\]"),
        (lambda: text(np.ones((1, 19), int)), "at most 18 tokens"),
        (lambda: text(TOKENS / 2), "integers"),
        (lambda: text(TOKENS, MASK[:, :3]), "attention_mask must"),
        (lambda: image(np.moveaxis(IMAGES, -1, 1)), "channels-last"),
        (lambda: image(IMAGES.astype(np.uint8)), "normalised floats"),
    ]:
        with pytest.raises(pb.PullbackError, match=message):
            call()


def test_a_model_that_its_config_does_not_describe_is_not_saved(tmp_path):
    model = models.from_pretrained(checkpoint(tmp_path, "vit"), classes=2)
    model.classifier = nn.Linear(8, 5)
    for each, text in [(model, "classifier.weight is not as"), (model.vit, "nn.save_weights")]:
        with pytest.raises(pb.PullbackError, match=text):
            models.save_pretrained(each, tmp_path / "new")
    assert not (tmp_path / "new").exists()


MEASURE = """
import sys
import pullback as pb
from benchmarks.contest import peak_bytes
from pullback import models, nn
before = peak_bytes()
model = models.from_pretrained(sys.argv[1])
nn.load_weights(model, sys.argv[1] + "/model.safetensors", layout="torch")
print((peak_bytes() - before) / sum(4 * x.size for x in pb.leaves(model).values()))
assert not {"torch", "transformers", "huggingface_hub"} & set(sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
def test_loading_holds_no_second_copy_even_of_the_largest_tensor(tmp_path):
    path = checkpoint(tmp_path, "llama") / "model.safetensors"
    shapes = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (2**20, 8))
    arrays = safetensors.numpy.load_file(path) | {
        k: np.ones(x, np.float16) for k, x in shapes.items()
    }
    safetensors.numpy.save_file(arrays, path)
    edit_config(tmp_path, vocab_size=2**20)
    assert 1 <= float(subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path])) < 1.2
