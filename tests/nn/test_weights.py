import copy
import json
import pickle
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import pullback as pb
from pullback import data, nn, optim, train
from pullback._storage.container import Format
from tests.helpers import assert_close, assert_equal, counting, values_of

IMAGES = np.random.default_rng(0).normal(size=(4, 5, 5, 3)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def network(is_lazy=False):
    channels, hidden, features = (None, None, None) if is_lazy else (3, 2, 18)
    convolution = nn.Conv2d(channels, 2, 3)
    return nn.Sequential(convolution, nn.BatchNorm(hidden), nn.Flatten(), nn.Linear(features, 3))


def write(path, **shapes):
    """Write a plain safetensors file, whose tensors count up from zero."""
    arrays = {
        name.replace("__", "."): np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(arrays, path)
    return arrays


@pytest.mark.parametrize("layout", ["pullback", "torch"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_weights_and_buffers_come_back(path, layout, is_lazy):
    saved, loaded = network(), network(is_lazy).freeze()
    saved(IMAGES)
    nn.save_weights(saved, path, layout=layout)
    assert nn.load_weights(loaded, path) == ([], [])
    assert (values_of(loaded), repr(loaded)) == (values_of(saved), repr(saved))
    assert type(loaded[1].running_var) is nn.Buffer
    assert pb.leaves(pb.gradient(lambda both: both[1] * 2, [loaded, 1.0])[0]) == {}
    assert_equal(loaded.eval()(IMAGES), saved.eval()(IMAGES))


def test_the_file_is_ordinary_safetensors(path):
    nn.save_weights(model := network(), path)
    stored = safetensors.numpy.load_file(path)
    assert {name: x.tolist() for name, x in stored.items()} == values_of(model)


def test_a_url_and_a_tree_work_too():
    nn.save_weights({"a": [pb.arange(3), pb.asarray(True)]}, "memory://weights/tree.safetensors")
    tree = {"a": [pb.zeros(3, dtype=pb.int32), pb.asarray(False)]}
    nn.load_weights(tree, "memory://weights/tree.safetensors")
    assert values_of(tree) == {"a.0": [0, 1, 2], "a.1": True}


def test_a_model_saved_before_its_first_use_draws_the_same_weights(path):
    saved, loaded = network(is_lazy=True), network(is_lazy=True)
    nn.save_weights(saved, path)
    nn.load_weights(loaded, path)
    assert_equal(loaded(IMAGES), saved(IMAGES))
    with pytest.raises(ValueError, match=r"Missing from the file \(8\)"):
        nn.load_weights(loaded, path)


def test_a_compiled_model_sees_loaded_weights_without_compiling(path):
    saved, loaded = nn.Linear(3, 2), nn.Linear(3, 2)
    nn.save_weights(saved, path)
    (compiled := pb.compile(loaded))(pb.asarray(IMAGES))
    nn.load_weights(loaded, path)
    with counting() as added:
        y = np.asarray(compiled(pb.asarray(IMAGES)))
    assert (added.traces, added.compilations) == (0, 0)
    assert_close(y, np.asarray(saved(IMAGES)))


def test_a_mismatch_lists_every_name_and_changes_nothing(path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(None, 2), nn.Linear(None, 2))
    before = values_of(model), repr(model)
    write(path, **{"0.weight": (2, 3), "0.bias": 4, "1.weight": (3, 2), "2.weight": (2, 5), "x": 1})
    with pytest.raises(pb.PullbackError) as error:
        nn.load_weights(model, path)
    assert [line.strip() for line in str(error.value).splitlines()[1:9]] == [
        "Missing from the file (2):",
        "1.bias",
        "2.bias",
        "Unexpected in the file (1):",
        "x",
        "Misshapen (2):",
        "0.bias is float32 (4,) in the file, but float32 (3,) in the model",
        "2.weight is float32 (2, 5) in the file, but floats of (None, 2) in the model",
    ]
    with pytest.raises(ValueError, match="Misshapen"):
        nn.load_weights(model, path, strict=False)
    assert (values_of(model), repr(model)) == before


@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 3), (3, 2, 3, 3), (2, 3, 3, 3, 1)])
@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_any_wrong_shape_in_pytorchs_layout_is_listed(path, layer, shape):
    write(path, weight=shape)
    with pytest.raises(ValueError, match=r"Misshapen \(1\)"):
        nn.load_weights(layer(4, 4, 3, groups=2, bias=False), path, layout="torch")


def test_partial_loading_reports_what_is_left(path):
    model, arrays = nn.Linear(2, 3), write(path, weight=(2, 3), other=1)
    bias = model.bias.tolist()
    left = nn.load_weights(model, path, strict=False)
    assert (left.missing, left.unexpected) == (["bias"], ["other"])
    assert values_of(model) == {"weight": arrays["weight"].tolist(), "bias": bias}
    with pytest.warns(UserWarning, match="nothing was loaded"):
        nn.load_weights(nn.Sequential(model), path, strict=False)


@pytest.mark.parametrize(
    "rename",
    [
        {"net.fc": "0", "net.fc2": None},
        {"net.": None, "net.fc.": "0."},
        {"": None, "net.fc.weight": "0.weight"},
        lambda name: None if "fc2" in name else name.replace("net.fc", "0"),
    ],
)
def test_renaming_goes_by_whole_parts(path, rename):
    arrays = write(path, net__fc__weight=(2, 3), net__fc2__weight=(3, 3))
    nn.load_weights(model := nn.Sequential(nn.Linear(2, 3, bias=False)), path, rename=rename)
    assert_equal(model[0].weight, arrays["net.fc.weight"])


def test_two_names_cannot_become_one(path):
    write(path, a=1, b=1)
    with pytest.raises(ValueError, match=r"both '[ab]' and '[ab]'"):
        nn.load_weights({"c": pb.zeros(1)}, path, rename=lambda name: "c")


def test_a_tie_is_stored_once_and_loads_by_either_name(path):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        model[1].weight = model[0].weight
        return model

    nn.save_weights(saved := tied(), path)
    assert list(safetensors.numpy.load_file(path)) == ["0.weight"]
    for rename in (None, {"0": "1"}):
        nn.load_weights(loaded := tied(), path, rename=rename)
        assert loaded[0].weight is loaded[1].weight
        assert values_of(loaded) == values_of(saved)
    nn.save_weights(saved, path, layout="torch")
    assert sorted(safetensors.numpy.load_file(path)) == ["0.weight", "1.weight"]
    nn.load_weights(tied(), path)
    nn.save_weights(nn.Sequential(nn.Linear(2, 2, bias=False)).repeat(2), path)
    with pytest.raises(ValueError, match="differ in the file, but are tied"):
        nn.load_weights(tied(), path)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("features", [2, None])
def test_other_floats_become_the_models(path, dtype, features):
    safetensors.numpy.save_file({"weight": np.array([[1.5], [-0.25]], dtype)}, path)
    nn.load_weights(model := nn.Linear(features, 1, bias=False), path)
    assert_equal(model.weight, np.float32([[1.5], [-0.25]]))


def test_a_bfloat16_model_comes_back(path):
    nn.save_weights([saved := pb.asarray([1.5, 1e30], dtype=pb.bfloat16)], path)
    nn.load_weights([loaded := pb.zeros_like(saved)], path)
    assert_equal(loaded, saved)


@pytest.mark.parametrize(("stored", "dtype"), [(np.int8(1), pb.float32), (np.int64(300), pb.int8)])
def test_numbers_of_another_kind_or_range_are_refused(path, stored, dtype):
    safetensors.numpy.save_file({"0": np.array([stored])}, path)
    with pytest.raises(ValueError, match=f"{stored.dtype} .* but {dtype}"):
        nn.load_weights([pb.zeros(1, dtype=dtype)], path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: pickle.dumps({"weight": [1.0]}),
        lambda data: json.dumps({"weight": [1.0]}).encode(),
    ],
)
def test_a_damaged_or_foreign_file_is_named_and_changes_nothing(path, spoil):
    nn.save_weights(network(), path)
    path.write_bytes(spoil(path.read_bytes()))
    before = values_of(model := network())
    with pytest.raises(pb.PullbackError, match=r"weights\.safetensors is damaged"):
        nn.load_weights(model, path)
    assert values_of(model) == before


def test_other_mistakes_are_clear(path):
    with pytest.raises(FileNotFoundError, match=r"weights\.safetensors"):
        nn.load_weights(network(), path)
    with pytest.raises(TypeError, match="first argument"):
        nn.save_weights(path, network())
    with pytest.raises(ValueError, match="Call the model once"):
        nn.save_weights(network(is_lazy=True), path, layout="torch")
    with pytest.raises(TypeError, match="NumPy array"):
        nn.save_weights({"a": IMAGES}, path)
    path.with_suffix(".pt").write_bytes(pickle.dumps({}))
    with pytest.raises(ValueError, match="Convert a PyTorch pickle"):
        nn.load_weights(network(), path.with_suffix(".pt"))
    nn.save_weights(network(), path)
    with pytest.raises(ValueError, match="has the layout 'pullback'"):
        nn.load_weights(network(), path, layout="torch")
    Format("snapshot", 1).write(path, {}, {})
    with pytest.raises(ValueError, match="holds a snapshot"):
        nn.load_weights(network(), path)


def test_pytorchs_rows_are_reordered_after_a_flatten(path):
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.relu, nn.Flatten(), nn.Linear(6, 1))
    write(path, **{"0.weight": (2, 1, 1), "0.bias": 2, "3.weight": (1, 6), "3.bias": 1})
    nn.load_weights(model, path, layout="torch")
    assert model[3].weight.reshape(6).tolist() == [0, 3, 1, 4, 2, 5]
    model[1], before = lambda x: x, values_of(model)
    with pytest.raises(ValueError, match=r"flattened=\{'3': 2\}"):
        nn.load_weights(model, path, layout="torch")
    with pytest.raises(ValueError, match="6 features are not 4 channels"):
        nn.load_weights(model, path, layout="torch", flattened={"3": 4})
    assert values_of(model) == before
    nn.load_weights(model, path, layout="torch", flattened={})
    assert model[3].weight.reshape(6).tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("code", "guess"),
    [
        ("[Linear(6, 5), Conv1d(1, 2, 1)]", "{'0': 2}"),
        ("[Conv1d(1, 2, 1), Linear(2, 2), Linear(6, 5)]", "{'2': 2}"),
        ("[Sequential(Conv1d(1, 2, 1), Flatten(), Linear(6, 5)), Linear(6, 7)]", "{'1': 2}"),
        ("[ConvTranspose1d(4, 1, 1), Linear(5, 12)]", "{'1': (1, 4)}"),
    ],
)
def test_a_flattened_image_is_noticed_in_any_order_of_attributes(path, code, guess):
    with pytest.raises(ValueError, match=re.escape(f"flattened={guess}")):
        nn.save_weights(eval(code, dict(vars(nn))), path, layout="torch")


def test_widths_that_other_layers_explain_need_no_word(path):
    model = [nn.Conv1d(3, 4, 1), nn.Linear(4, 16), nn.Linear(16, 12)]
    nn.save_weights(model, path, layout="torch")
    assert nn.load_weights(model, path) == ([], [])


def test_every_linear_that_may_hold_an_image_is_named(path):
    encoder = {"conv": nn.Conv1d(1, 2, 1), "mean": nn.Linear(6, 1), "spread": nn.Linear(6, 1)}
    encoder["norm"] = nn.BatchNorm(6, affine=False)
    model = {**encoder, "expand": nn.Linear(1, 12), "up": nn.ConvTranspose1d(4, 1, 1)}
    with pytest.raises(
        ValueError, match=r"\{'mean': 2, 'spread': 2, 'norm': 2, 'expand': \(1, 4\)\}"
    ):
        nn.save_weights(model, path, layout="torch")
    nn.save_weights(model, path, layout="torch", flattened={"expand": (1, 4)})
    stored = safetensors.numpy.load_file(path)["expand.bias"]
    assert_equal(stored.reshape(4, 3), model["expand"].bias.reshape(3, 4).T)


def test_the_best_weights_of_a_run_load(tmp_path):
    model, loader = nn.Linear(None, 3), data.Loader((IMAGES[:, 0, 0], np.arange(4) % 3), 4)
    other = copy.deepcopy(model)
    options = {"callbacks": [train.KeepBest()], "run_dir": tmp_path, "progress": False}
    learner = train.Learner(
        model, optim.SGD(0.1), loss=nn.cross_entropy, train=loader, valid=loader, **options
    )
    learner.fit(epochs=2)
    nn.load_weights(other, tmp_path / "best.safetensors")
    assert values_of(other) == values_of(model)


def test_a_file_of_version_1_still_loads():
    model = nn.Sequential(nn.Linear(None, 1), nn.BatchNorm(eps=0)).eval()
    nn.load_weights(model, Path(__file__).with_name("weights-version-1.safetensors"))
    # The weights are 1 and 2, the bias 3, the running mean 4 and the running variance 1.
    assert model(pb.asarray([[10.0, 100.0]])).tolist() == [[209]]


def test_a_weight_beyond_the_models_float_is_not_loaded_as_infinity(tmp_path):
    model = {"w": pb.zeros(2, dtype=pb.float16)}
    nn.save_weights({"w": pb.asarray([1e6, 1.0])}, tmp_path / "large")
    with pytest.raises(pb.PullbackError, match="w has values beyond float16"):
        nn.load_weights(model, tmp_path / "large")
    nn.save_weights({"w": pb.asarray([-np.inf, 1.0])}, tmp_path / "mask")
    nn.load_weights(model, tmp_path / "mask")
    assert model["w"].tolist() == [-np.inf, 1]


@pytest.mark.parametrize("metadata", [{"format": "pt"}, None])
def test_pytorchs_file_that_fits_both_layouts_needs_to_be_told_which(tmp_path, metadata):
    from safetensors.numpy import save_file

    weight, layer = np.float32([[1, 2], [3, 4]]), nn.Linear(2, 2, bias=False)
    save_file({"weight": weight}, path := tmp_path / "weights", metadata)
    with pytest.raises(pb.PullbackError, match='layout="torch"'):
        nn.load_weights(layer, path)
    for layout, expected in [("torch", weight.T), ("pullback", weight)]:
        nn.load_weights(layer, path, layout=layout)
        assert layer.weight.tolist() == expected.tolist()

    save_file({"weight": weight}, tmp_path / "best.safetensors")  # As version 1 of a run has it.
    nn.load_weights(layer, tmp_path / "best.safetensors")
    assert layer.weight.tolist() == weight.tolist()

    # A layer that is not square tells the layout.
    save_file({"0.weight": weight.T.copy(), "1.weight": weight[:, :1].copy()}, path, metadata)
    nn.load_weights([layer, nn.Linear(2, 1, bias=False)], path)
    assert layer.weight.tolist() == weight.T.tolist()
