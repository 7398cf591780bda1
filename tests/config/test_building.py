import math
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import config, nn
from pullback.config import ConfigError

MODEL = """\
width = 3
[model]
type = "nn.Sequential"
args = [
  { type = "nn.Linear", args = [2, "${width}"] },
  { import = "nn.relu" },
  { type = "nn.Linear", in_features = "${none}", out_features = 1, bias = false },
]
"""


def test_a_config_builds_what_the_same_script_would(written):
    built = written("seed = 7\n" + MODEL)["model"]
    pb.random.seed(7)
    expected = nn.Sequential(nn.Linear(2, 3), nn.relu, nn.Linear(None, 1, bias=False))
    x = pb.asarray([[1.0, -2.0], [3.0, 4.0]])
    np.testing.assert_array_equal(built(x), expected(x))


def test_references_share_one_object_and_reach_into_it(written):
    loaded = written("""
        tied = ["${layer}", "${layer}"]
        layer = { type = "nn.Linear", args = [2, 5] }
        name = "runs/w${layer.weight.shape.-1}-$${kept}"
        half = { type = "fractions.Fraction", args = [1, 2] }
        ratio = { type = "${half.as_integer_ratio}" }
    """)
    assert loaded["tied"][0] is loaded["tied.1"] is loaded["layer"]
    assert (loaded["name"], loaded["ratio"]) == ("runs/w5-${kept}", (1, 2))
    assert "layer.args.1" in loaded and "layer.bias" not in loaded


def test_import_gives_a_value_or_a_function_with_some_arguments_fixed(written):
    loaded = written("""
        dtype = { import = "pb.float16" }
        leaky = { import = "nn.leaky_relu", negative_slope = 0.5 }
        deep = { import = "xml.dom.minidom.parseString" }
    """)
    assert loaded["dtype"] == pb.float16
    assert float(loaded["leaky"](pb.asarray(-2.0))) == -1
    assert loaded["deep"].__module__ == "xml.dom.minidom"


def test_a_module_beside_the_config_is_imported_only_when_it_is_needed(written, monkeypatch):
    monkeypatch.delitem(sys.modules, "beside_a_config", raising=False)
    loaded = written('x = { type = "beside_a_config.inverse", n = 4 }', "sub/run.toml")
    Path("sub/beside_a_config.py").write_text("def inverse(n):\n    return 1 / n\n")
    assert "beside_a_config" not in sys.modules
    assert written(str(loaded), "saved.toml")["x"] == 0.25
    with pytest.raises(ConfigError, match=r"(?s)ZeroDivisionError.*beside_a_config\.py:2"):
        loaded.override({"x.n": 0})["x"]


def test_overrides_make_a_new_config_whose_references_follow(written):
    base = written(MODEL)
    wide = base.override({"width": np.int64(8), "model.args.0.bias": False})
    assert wide["model"][0].weight.shape == (2, 8) and wide["model"][0].bias is None
    assert base["model"][0].weight.shape == (2, 3) and base["model"][0].bias is not None


def test_overridden_values_survive_saving(written):
    values = {"a": None, "b": Path("x/${y}"), "c": (np.float32(0.5), math.inf), "d": 'q"\n\\'}
    saved = written(str(written("a = 1\nb = 1\nc = 1\nd = 1").override(values)))
    assert [saved[key] for key in "abcd"] == [None, "x/${y}", [0.5, math.inf], 'q"\n\\']


def test_a_reference_may_be_left_for_an_override_to_fill(written):
    written('half = { type = "fractions.Fraction", args = [1, "${n}"] }')
    assert config.load("run.toml", {"n": 2})["half"] == Fraction(1, 2)


@pytest.mark.parametrize(
    ("old", "new", "place", "said"),
    [
        ('"nn.Sequential"', '"nn.Sequental"', "3, in model.type", "mean 'nn.Sequential'?"),
        ('"nn.Sequential"', '"sequential"', "3, in model.type", "mean 'nn.Sequential'?"),
        ('"nn.relu"', '"optim.relu"', "6, in model.args.1.import", "mean 'nn.relu'?"),
        ('"nn.relu"', '"absent.f"', "6, in model.args.1.import", "no module 'absent'"),
        ('"nn.relu"', '"nn.relu()"', "6, in model.args.1.import", "is not a name"),
        ("out_features", "out_featurs", "7, in model.args.2.out_featurs", "mean 'out_features'?"),
        ("out_features = 1,", "", "4, in model.args.2", "argument: 'out_features'"),
        ("false", '"false"', "7, in model.args.2.bias", "true or false"),
        ("${width}", "${widht}", "5, in model.args.0.args.1", "mean 'width'?"),
        ("${width}", "${width", "5, in model.args.0.args.1", "not closed"),
        ("${width}", "${width.x}", "5, in model.args.0.args.1", "no entry 'width.x'"),
        ("width = 3", "width = -3", "4, in model.args.0", "-3"),
        ('{ import = "nn.relu" }', '"relu"', "4, in model.args.1", '{ import = "nn.relu" }'),
        ("{ import", "{ improt", "4, in model.args.1", "meant to be 'import'"),
    ],
)
def test_a_mistake_names_its_place_and_its_repair(written, old, new, place, said):
    with pytest.raises(ConfigError) as raised:
        written(MODEL.replace(old, new))["model"]
    assert raised.value.place == f"run.toml:{place}"
    assert said in str(raised.value)


@pytest.mark.parametrize(
    ("text", "cycle"),
    [
        ('a = "${a}"', "a -> a"),
        ('a = "${b}"\nb = "x${c}"\nc = "${a}"', "a -> b -> c -> a"),
        ('a = { type = "len", args = ["${a}"] }', "a -> a.args -> a.args.0 -> a"),
    ],
)
def test_a_cycle_is_an_error_that_lists_it(written, text, cycle):
    with pytest.raises(ConfigError, match=cycle):
        written(text)["a"]


def test_an_entry_may_refer_to_its_neighbour(written):
    assert written('a = { x = 1, y = "${a.x}" }')["a"] == {"x": 1, "y": 1}


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"widht": 1}, "Did you mean 'width'"),
        ({"modle.type": "x"}, "Did you mean 'model'"),
        ({"sizes.smal": 1}, "Did you mean 'small'"),
        ({"small": 1}, "Did you mean 'sizes.small'"),
        ({"model.args.3": 1}, "The choices are 0, 1, 2"),
        ({"model.args.0.bais": False}, "Did you mean 'bias'"),
        ({"same.small": 1}, "is the reference"),
        ({"width": object()}, "not a object"),
    ],
)
def test_a_misspelt_override_is_an_error(written, overrides, said):
    base = written('sizes = { small = 1 }\nsame = "${sizes}"\n' + MODEL)
    with pytest.raises(ConfigError, match=said) as raised:
        base.override(overrides)["model"]
    assert raised.value.place == f"the override of {next(iter(overrides))}"


def test_a_missing_extra_names_its_install_command(written, monkeypatch):
    loaded = written('digits = { type = "sklearn.datasets.load_digits" }')
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ImportError, match=r'pip install .*"scikit-learn>'):
        loaded["digits"]


def test_models_is_ours_unless_the_project_has_such_a_module(written, monkeypatch):
    text = 'it = { import = "models.generate" }'
    Path("models").mkdir()  # Such as one of saved weights.
    assert written(text)["it"] is pb.models.generate
    Path("models.py").write_text("generate = 7")
    monkeypatch.setitem(sys.modules, "models", None)  # So that the import is undone.
    del sys.modules["models"]
    assert written(text)["it"] == 7
