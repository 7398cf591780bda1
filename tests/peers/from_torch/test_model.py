"""A converted model is an ordinary module."""

import copy
import gc
import pickle
import threading
import weakref
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers

import pullback as pb
from pullback import data, nn, optim, train
from pullback._pytorch.export import substitutes
from tests.helpers import counting, values_of
from tests.peers.from_torch.comparing import Applying, assert_alike, assert_near, floats, tokens
from tests.peers.from_torch.test_architectures import small, text
from tests.test_docs import ROOT, code_of


class Tagger(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(40, 8), torch.nn.BatchNorm1d(8)
        self.blocks = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(dropout))
        self.head = torch.nn.Linear(8, 40, bias=False)
        self.head.weight = self.table.weight
        self.blocks[0].bias.requires_grad_(False)

    def forward(self, ids, scale=1):
        x = self.norm(self.table(ids).mT).mT
        return self.head(self.blocks(x).tanh()).mean(1) * scale


@pytest.fixture
def exports(monkeypatch):
    """The shapes of each export."""
    seen, export = [], torch.export.export

    def noting(module, args, **options):
        seen.append([tuple(x.shape) for x in args[0]])
        return export(module, args, **options)

    monkeypatch.setattr(torch.export, "export", noting)
    return seen


def test_names_ties_buffers_and_frozen_flags_are_kept(tmp_path):
    module = Tagger()
    model = assert_alike(module, (tokens(3, 5),))
    theirs = dict(module.named_parameters()) | dict(module.named_buffers())
    assert {k: x.shape for k, x in pb.leaves(model).items()} == {
        k: x.shape for k, x in theirs.items()
    }
    assert model.head.weight is model.table.weight and len(model.blocks) == 2
    assert isinstance(model.norm.running_mean, nn.Buffer)
    before = values_of(model)
    optim.SGD(lr=1.0).update(model, pb.gradient(lambda m: m(tokens(3, 5)).var(), model))
    assert [name for name, x in values_of(model).items() if x == before[name]] == ["blocks.0.bias"]

    nn.save_weights(model, tmp_path / "weights", layout="torch")
    module.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    model.copy_to(other := Tagger())
    for each in (module, other):
        assert {name: each.state_dict()[name].tolist() for name in theirs} == values_of(model)
    assert other.head.weight is other.table.weight


def test_buffers_that_are_not_persistent_stay_out_of_pytorchs_files(tmp_path):
    def made():
        module = Applying(lambda self, x: self.layer(x) * self.table, layer=torch.nn.Linear(2, 2))
        module.register_buffer("table", torch.arange(2.0), persistent=False)
        return module

    model, other = pb.from_torch(made(), (floats(3, 2),)), made()
    nn.save_weights(model, tmp_path / "ours", layout="torch")
    made().load_state_dict(safetensors.torch.load_file(tmp_path / "ours"))
    safetensors.torch.save_file(other.state_dict(), tmp_path / "theirs")
    nn.load_weights(model, tmp_path / "theirs", layout="torch")
    assert values_of(model) == {k: x.tolist() for k, x in other.state_dict().items()} | {
        "table": [0, 1]
    }


@pytest.mark.usefixtures("eagerly")
def test_a_batch_norm_may_have_two_names():
    norm = torch.nn.BatchNorm1d(4)
    assert_alike(torch.nn.Sequential(norm, torch.nn.Tanh(), norm), (floats(3, 4),))


def test_two_parameters_in_the_same_memory_are_refused():
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 2))
    module[1].weight = torch.nn.Parameter(module[0].weight.T)
    with pytest.raises(NotImplementedError, match=r"0\.weight and 1\.weight are two parameters"):
        pb.from_torch(module, (floats(3, 2),))
    module[0].bias.data, module[1].weight.data = (both := floats(3, 3))[2], both[:2]
    pb.from_torch(module, (floats(3, 2),))  # Side by side, they are apart.


def test_copy_to_lists_what_does_not_fit_and_changes_nothing():
    model, other = pb.from_torch(Tagger().eval(), (tokens(3, 5),)), Tagger()
    other.norm, other.extra = torch.nn.LayerNorm(7), torch.nn.Linear(1, 1)
    before = other.table.weight.tolist()
    with pytest.raises(ValueError, match=r"(?s)extra.weight is only.*\(8,\) here.*running_mean"):
        model.copy_to(other)
    assert other.table.weight.tolist() == before


def test_modes_switch_dropout_and_statistics_for_each_part(exports):
    module, ids = Tagger(dropout=0.5).eval(), tokens(3, 5)
    model = pb.from_torch(module, (ids,))
    compiled = pb.compile(model)
    for _ in range(3):
        assert_near(compiled(ids.numpy()), module(ids))
    model.train()
    assert compiled(ids.numpy()).tolist() != compiled(ids.numpy()).tolist()
    module.train()(ids), module(ids)
    assert_near(model.norm.running_var, module.norm.running_var)
    model.norm.eval()
    assert model(ids).tolist() != model(ids).tolist()
    assert int(model.norm.num_batches_tracked) == 2
    assert_near(model.eval()(ids), module.eval()(ids))
    assert len(exports) == 3


@pytest.mark.usefixtures("eagerly")
def test_other_sizes_are_exported_only_if_they_break_a_condition(exports):
    def forward(self, x):
        x = self.layer(x) / x.shape[1]
        return x.flip(1) if x.shape[1] > 6 else x[:, 1:] if x.shape[0] > 1 else -x

    module = Applying(forward, layer=torch.nn.Linear(4, 4))
    model = pb.from_torch(module, (floats(3, 5, 4),))
    for shape in [(2, 4, 4), (9, 6, 4), (2, 7, 4), (5, 9, 4), (1, 4, 4), (1, 5, 4), (7, 3, 4)]:
        assert_alike(module, (floats(*shape),), model)
    assert exports == [[(3, 5, 4)], [(2, 7, 4)], [(1, 4, 4)]]
    squeezing = Applying(lambda _, x: x.squeeze(1)[:, -1])
    assert_alike(squeezing, (floats(2, 1, 4),), pb.from_torch(squeezing, (floats(2, 3, 4),)))
    with pytest.raises(pb.ShapeError, match=r"float32 \(2, 5, 3\)"):
        model(floats(2, 5, 3))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_takes_any_length_with_one_export(kind, exports):
    module = kind(3, 4, batch_first=True)
    assert_alike(module, (floats(1, 9, 3),), pb.from_torch(module, (floats(2, 5, 3),)))
    assert len(exports) == 1


@pytest.mark.usefixtures("eagerly")
def test_an_export_that_is_too_slow_with_free_sizes_fixes_them(exports, monkeypatch):
    monkeypatch.setattr(substitutes, "_ALLOWED", -1.0)
    module = torch.nn.Linear(3, 4)
    assert_alike(module, (floats(5, 3),), pb.from_torch(module, (floats(2, 3),)))
    assert exports == [[(2, 3)], [(2, 3)], [(5, 3)], [(5, 3)]]


@pytest.mark.usefixtures("eagerly")
def test_arguments_go_by_position_or_name_and_follow_the_example(exports):
    module, ids = Tagger().eval(), tokens(3, 5)
    model = pb.from_torch(module, {"ids": ids, "scale": 2})
    for y in (model(ids), model(ids=ids.tolist()), model(ids.int().numpy(), 2)):
        assert_near(y, module(ids, 2))
    assert len(exports) == 1
    assert_near(model(ids, scale=3), module(ids, 3))
    with pytest.raises(TypeError, match=r"takes \(ids, scale=None\).*'mask'"):
        model(ids, mask=ids)
    with pytest.raises(TypeError, match="scale is a object"):
        model(ids, object())
    with pytest.raises(IndexError, match=r"(?s)Token 40.*in model.table"):
        model([[1, 2, 40], [1, 2, 3]])


class Pair(NamedTuple):
    first: object
    second: object


def test_outputs_keep_their_structure():
    module = Applying(
        lambda _, x: {"y": x, "none": None, "pair": Pair([x + 1], 3), "top": x.max(0)}
    )
    outputs = pb.from_torch(module, (floats(2),))(np.float64([1, 2]))
    assert outputs.y is outputs["y"] is outputs[0] and outputs.y.dtype == pb.float32
    assert list(outputs) == ["y", "pair", "top"] and outputs.none is None
    assert (outputs[1].first[0].tolist(), outputs.pair.second) == ([2, 3], 3)
    assert int(outputs.top.indices) == 1


def test_the_module_may_change_or_go_and_the_model_may_be_copied():
    module, ids = Tagger().eval(), tokens(1, 5)
    model, expected = pb.from_torch(module, (tokens(3, 5),)), module(ids)
    weight = weakref.ref(module.table.weight)
    module.norm.eps = 1.0
    expected = expected.detach()
    del module
    gc.collect()
    assert weight() is None
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(each(ids), expected)


def test_a_closure_over_the_module_reads_the_converted_weights():
    module = Applying(None, layer=torch.nn.Linear(2, 2), lock=threading.Lock())
    module.function = lambda _, x: module.layer(x)
    assert_alike(module, (floats(3, 2),))


def test_bfloat16_crosses_both_ways():
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)).bfloat16()
    model = pb.from_torch(module, (x := floats(3, 4).bfloat16(),))
    assert model(x).dtype == model[0].weight.dtype == pb.bfloat16
    assert_near(model(x).astype(pb.float32), module(x).float(), tolerance=0.03)
    model[0].weight *= 2
    model.copy_to(module)
    assert module[0].weight.tolist() == model[0].weight.tolist()


def test_a_learner_follows_pytorch_is_replayed_and_resumes_to_the_bit(tmp_path, followed_calls):
    ids, labels = tokens(22, 5), tokens(22)
    loader = data.Loader((ids.numpy(), labels.numpy()), batch_size=4, shuffle=False)

    def fitted(dropout, folder, epochs):
        torch.manual_seed(1), pb.random.seed(1)
        model = pb.from_torch(module := Tagger(dropout), (ids[:4],))
        options = {"run_dir": folder and tmp_path / folder, "progress": False}
        learner = train.Learner(model, optim.SGD(lr=0.1), nn.cross_entropy, loader, **options)
        learner.fit(epochs=epochs)
        return learner, module

    learner, module = fitted(0.0, None, 4)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for x, y in [*zip(ids.split(4), labels.split(4), strict=True)] * 4:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()
    assert_near(learner.model.table.weight, module.table.weight)
    followed_calls.clear()
    with counting() as counted:
        learner.fit(more_epochs=1)
    assert not followed_calls and counted.compilations == 0
    learner.model.copy_to(module)
    assert_near(learner.predict(loader), module.eval()(ids))

    fitted(0.3, "broken", 1)
    assert values_of(fitted(0.3, "broken", 2)[0].model) == values_of(fitted(0.3, None, 2)[0].model)


def test_a_learner_shows_how_to_convert_a_pytorch_module():
    with pytest.raises(TypeError, match=r"pb\.from_torch\(module, example\)"):
        train.Learner(Tagger(), torch.optim.SGD(Tagger().parameters()))


def test_a_transformer_compiles_exports_to_onnx_and_saves_as_a_graph(tmp_path, followed_calls):
    module = small("BertForSequenceClassification").eval()
    model = assert_alike(module, example := text())
    arrays = {name: x.numpy() for name, x in example.items()}
    compiled, tensors = pb.compile(model), {name: pb.asarray(x) for name, x in arrays.items()}
    for _ in range(4):
        compiled(**tensors)
    followed_calls.clear()
    assert_near(compiled(**tensors).logits, expected := module(**example).logits)
    assert not followed_calls

    pb.graph.trace(model, **pb.graph.free(arrays, batch=0, time=1)).save(tmp_path / "graph")
    smaller = {name: x[:1, :5] for name, x in example.items()}
    logits = pb.graph.load(tmp_path / "graph")(**{k: x.numpy() for k, x in smaller.items()}).logits
    assert_near(logits, module(**smaller).logits)
    pb.onnx.export(model, arrays, tmp_path / "model.onnx")
    larger = {name: np.concatenate([x, x, x[:1]]) for name, x in arrays.items()}
    [logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], larger)
    assert_near(logits, torch.cat([expected, expected, expected[:1]]))


def test_a_transformer_exports_at_one_size_for_others(tmp_path):
    module, path = small("GPT2LMHeadModel").eval(), tmp_path / "model.onnx"
    model = pb.from_torch(module, (ids := tokens(1, 7),))
    pb.onnx.export(model, (pb.graph.free(ids.numpy(), time=1),), path)
    session = onnxruntime.InferenceSession(path)
    for ids in (tokens(1, 2), tokens(3, 32)):
        assert_near(session.run(None, {"input_ids": ids.numpy()})[0], module(ids).logits)


@pytest.mark.usefixtures("eagerly")
def test_free_axes_take_size_one_unless_the_module_branches_there():
    def function(self, x):
        y = self.convolution(x) + x[:, :1, ::2]
        return y if x.shape[2] > 1 else -y

    module = Applying(function, convolution=torch.nn.Conv1d(2, 3, 3, 2, 1))
    model = pb.from_torch(module, (x := floats(1, 2, 8),))
    graph = pb.graph.trace(model, pb.graph.free(x.numpy(), batch=0, time=2))
    for y in (floats(1, 2, 2), floats(3, 2, 11)):
        assert_near(graph(y.numpy()), module(y))
    with pytest.raises(pb.ShapeError, match="needs time >= 2"):
        graph(floats(1, 2, 1).numpy())
    with pytest.raises(pb.PullbackError, match="cannot stay free"):
        pb.graph.trace(model, pb.graph.free(floats(1, 2, 1).numpy(), time=2))


def test_an_example_of_one_image_exports_to_onnx_with_a_free_batch(tmp_path):
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten()
    module, one, three = torch.nn.Sequential(*layers).eval(), floats(1, 3, 4, 4), floats(3, 3, 4, 4)
    pb.onnx.export(pb.from_torch(module, (one,)), (one.numpy(),), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for x in (one, three):
        assert_near(session.run(None, {"input": x.numpy()})[0], module(x))


@pytest.mark.usefixtures("eagerly")
def test_adapters_train_merge_and_go_back_to_pytorch():
    module, example = small("GPT2LMHeadModel", tie_word_embeddings=False).eval(), text()
    model = nn.add_lora(pb.from_torch(module, example), rank=2)
    assert_near(model(**example).logits, module(**example).logits)
    before = values_of(model)
    optim.SGD(lr=1.0).update(model, pb.gradient(lambda m: m(**example).logits.var(), model))
    changed = [name for name, x in values_of(model).items() if x != before[name]]
    assert len(changed) == 5 and all(name.endswith("lora_B") for name in changed)
    adapted = model(**example).logits
    model.copy_to(module)
    assert_near(adapted, expected := module(**example).logits)
    assert_near(nn.merge_lora(model)(**example).logits, expected)


@pytest.mark.usefixtures("eagerly")
def test_a_tied_layer_with_an_adapter_is_untied_by_merging():
    model, ids = pb.from_torch(Tagger().eval(), (tokens(3, 5),)), tokens(3, 5)
    nn.add_lora(model, rank=2, layers="head")
    plain = model(ids)
    model.head.lora_B += 1
    adapted = model(ids)
    assert abs(adapted - plain).max() > 0.1
    np.testing.assert_allclose(nn.merge_lora(model)(ids), adapted, atol=1e-5)
    with pytest.raises(ValueError, match="differ here, but are tied there"):
        model.copy_to(Tagger())


@pytest.mark.usefixtures("eagerly")
def test_a_linear_layer_may_be_replaced_and_no_other_part():
    model, ids = pb.from_torch(Tagger().eval(), (tokens(3, 5),)), tokens(3, 5)
    model.head = nn.Linear(8, 3)
    assert model(ids).shape == (3, 3)
    with pytest.raises(TypeError, match="runs only as a whole"):
        model.norm(floats(2, 8))
    model.norm = nn.BatchNorm(8)
    with pytest.raises(ValueError, match="norm of this converted model has been replaced"):
        model(ids)


def test_all_unsupported_operators_are_listed_with_their_modules():
    module = torch.nn.Sequential(
        Applying(lambda _, x: torch.special.airy_ai(x)),
        torch.nn.Sequential(Applying(lambda _, x: torch.special.bessel_y1(x).relu_())),
    )
    lines = r"(?s)aten.special_airy_ai, in 0 \(Applying\).*aten.special_bessel_y1, in 1.0 "
    with pytest.raises(NotImplementedError, match=lines):
        pb.from_torch(module, (floats(3),))


@pytest.mark.parametrize(
    ("module", "example", "error", "message"),
    [
        (torch.tanh, (), TypeError, "takes a torch.nn.Module"),
        (torch.nn.ReLU(), floats(2), TypeError, r"pass \(x,\)"),
        (torch.nn.LazyLinear(2), (floats(2),), ValueError, "weight has no size yet"),
        (torch.nn.Linear(2, 2, device="meta"), (floats(2),), ValueError, "meta device"),
        (torch.nn.Linear(2, 2), (floats(3),), RuntimeError, r"input of float32 \(3,\)"),
        (Applying(lambda _, x: x if x.sum() else -x), (floats(2),), RuntimeError, "x if x.sum"),
        (Applying(lambda _, x: x * np.random.rand()), (floats(2),), RuntimeError, "draws random"),
    ],
)
def test_what_cannot_be_converted_is_explained(module, example, error, message, capfd):
    with pytest.raises(error, match=message):
        pb.from_torch(module, example)
    assert capfd.readouterr() == ("", "")


def test_layerdrop_that_is_off_does_not_stop_training():
    module = small("OPTModel").train()
    with pb.eager():
        assert_alike(module, text())


@pytest.mark.usefixtures("eagerly")
def test_the_code_of_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(ROOT / "docs/pytorch.md"), "pytorch.md", "exec"), {"__name__": "page"})


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai/whisper-tiny"])
def test_real_models_match_transformers(name):
    is_text = "t5" in name
    kind = transformers.AutoModelForSeq2SeqLM if is_text else transformers.AutoModelForSpeechSeq2Seq
    module = kind.from_pretrained(name)
    example = (
        {"input_ids": tokens(1, 9, below=9000)}
        if is_text
        else {"input_features": floats(1, 80, 3000)}
    )
    example["decoder_input_ids"] = tokens(1, 6, below=9000)
    with torch.no_grad():
        logits = pb.from_torch(module, example)(**example).logits
        assert abs(np.asarray(logits) - module(**example).logits.numpy()).max() < 1e-3
