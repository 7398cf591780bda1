import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from tests.helpers import assert_close, assert_equal, values_of

X = np.random.default_rng(0).normal(size=(8, 3, 4)).astype(np.float32)


def network():
    return nn.Sequential(nn.TransformerBlock(4, 2, 8, dropout=0), nn.Linear(4, 2))


def disturbed(model):
    for path, x in pb.leaves(model).items():
        if path.endswith("lora_B"):
            x += pb.random.normal(x.shape, dtype=x.dtype)
    return model


def test_an_adapter_adds_its_scaled_product_and_merges_into_the_weight():
    layer = disturbed(nn.add_lora(nn.Linear(4, 5), rank=2, alpha=6))
    w, b, down, up = map(np.asarray, (layer.weight, layer.bias, layer.lora_A, layer.lora_B))
    expected = X @ w + b + 3 * X @ down @ up
    compiled = pb.compile(layer)
    for _ in range(3):
        assert_close(compiled(X), expected)
    nn.merge_lora(layer)
    assert list(pb.leaves(layer)) == ["weight", "bias"]
    assert_close(layer.weight, w + 3 * down @ up)
    assert_close(compiled(X), expected)


def test_only_adapters_and_unfrozen_modules_train_and_they_save_alone(tmp_path):
    model = network()
    nn.save_weights(model, tmp_path / "base")
    before, outputs = values_of(model), np.asarray(model(X))
    nn.add_lora(model, rank=2, layers=["*query", "*value"], alpha=4, unfrozen="1")
    assert_close(model(X), outputs)
    loader = data.Loader((X, np.ones((8, 3, 2), np.float32)), 4)
    train.Learner(model, optim.AdamW(0.05), nn.mse_loss, loader).fit(epochs=2)
    after = values_of(model)
    assert {path for path in before if after[path] != before[path]} == {"1.weight", "1.bias"}
    assert all(np.any(x) for path, x in after.items() if "lora_B" in path)
    assert len(nn.adapters(model)) == 2 * 3 + 2

    nn.save_weights(nn.adapters(model), tmp_path / "adapters")
    other = network()
    nn.load_weights(other, tmp_path / "base")
    nn.add_lora(other, rank=2, layers=["*query", "*value"], unfrozen="1")  # With another scale.
    nn.load_weights(nn.adapters(other), tmp_path / "adapters")
    assert_equal(other(X), model(X))


def test_a_replayed_function_sees_a_new_adapter_and_its_dropout():
    layer = nn.Linear(4, 5)
    compiled = pb.compile(layer)
    plain = [np.asarray(compiled(X)) for _ in range(3)][-1]
    disturbed(nn.add_lora(layer))
    adapted = [np.asarray(compiled(X)) for _ in range(3)][-1]
    assert abs(adapted - plain).max() > 0.1
    layer.lora_dropout = 1.0
    assert_close(compiled(X), plain)
    layer.eval()
    assert_close(compiled(X), adapted)


def test_merging_unties_a_weight_but_not_a_shared_layer():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    model = disturbed(nn.add_lora(nn.Sequential(first, second, first), layers="2"))
    expected = np.asarray(model(X))
    assert_close(nn.merge_lora(model)(X), expected, 1e-4)
    assert model[0] is model[2] and first.weight is not second.weight and first.weight._frozen


def test_a_half_precision_layer_has_a_float32_adapter_and_keeps_its_dtype():
    layer = pb.map_leaves(lambda x: x.astype(pb.bfloat16), nn.Linear(4, 5))
    nn.add_lora(layer)
    assert layer.lora_A.dtype == pb.float32
    assert layer(pb.asarray(X, dtype=pb.bfloat16)).dtype == pb.bfloat16
    assert nn.merge_lora(layer).weight.dtype == pb.bfloat16


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"layers": ["*query", "q_proj"]}, r"(?s)matches 'q_proj'.*\*\.query"),
        ({"layers": []}, "at least one"),
        ({"layers": 3}, "takes patterns"),
        ({"unfrozen": "head"}, "matches 'head'"),
        ({"rank": 0}, "rank"),
    ],
)
def test_a_bad_argument_changes_nothing(options, text):
    model = network()
    with pytest.raises(pb.PullbackError, match=text):
        nn.add_lora(model, **options)
    assert not any(x._frozen or "lora" in path for path, x in pb.leaves(model).items())


def test_adapters_need_a_sized_layer_that_has_none():
    with pytest.raises(pb.PullbackError, match="no size yet"):
        nn.add_lora(nn.Linear(None, 2))
    with pytest.raises(pb.PullbackError, match="no adapters"):
        nn.merge_lora(network())
    model = nn.add_lora(network(), layers="1")
    with pytest.raises(pb.PullbackError, match="1 has an adapter"):
        nn.add_lora(model)
    assert not nn.add_lora(model, layers="*query")[1].lora_A._frozen
