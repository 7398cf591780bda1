"""A model that reads a few tokens of its last layer makes only those."""

import copy

import numpy as np
import pytest
import torch

import pullback as pb
from pullback import data, nn, optim, train
from tests.helpers import values_of
from tests.importing.test_pushdown import rows_of_products
from tests.peers.from_torch.comparing import assert_alike, assert_near, tokens
from tests.peers.from_torch.test_architectures import small, text


@pytest.mark.parametrize(
    ("name", "arguments", "whole", "narrowed"),
    [
        ("GPT2ForSequenceClassification", {}, 1, 4),
        ("LlamaForCausalLM", {"logits_to_keep": 1, "use_cache": False}, 2, 6),
    ],
)
def test_values_and_gradients_are_those_of_transformers(name, arguments, whole, narrowed):
    module, example = small(name).eval(), text() | arguments
    model = assert_alike(module, example)
    assert rows_of_products([model(**example).logits]) == [14] * whole + [2] * narrowed


def test_adapters_and_dropout_train_as_on_all_tokens_and_resume_to_the_bit(tmp_path):
    module = small("DistilBertForSequenceClassification", dropout=0.2, attention_dropout=0.2)
    converted = pb.from_torch(module.train(), {"input_ids": tokens(2, 7)})
    samples = [{"input_ids": tokens(n).numpy(), "label": n % 2} for n in range(4, 12)]
    loader = data.Loader(samples, batch_size=2, shuffle=False, collate=data.pad())

    def fitted(folder, epochs):
        pb.random.seed(1)
        model = nn.add_lora(copy.deepcopy(converted), rank=2, layers="*q_lin", dropout=0.1)
        learner = train.Learner(
            model,
            optim.SGD(lr=0.1),
            lambda outputs, labels: nn.cross_entropy(outputs.logits, labels),
            loader,
            run_dir=folder and tmp_path / folder,
            progress=False,
        )
        learner.fit(epochs=epochs)
        return model

    fitted("broken", 1)
    model = fitted(None, 2)
    assert values_of(fitted("broken", 2)) == values_of(model)
    with pb.eager():
        expected = pb.leaves(fitted(None, 2))
    for name, x in pb.leaves(model).items():
        np.testing.assert_allclose(x, expected[name], atol=1e-5, err_msg=name)
    assert rows_of_products([model(input_ids=tokens(2, 7)).logits]).count(14) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_model_gains_too(tmp_path):
    layers = torch.nn.Linear(4, 6), torch.nn.LayerNorm(6), torch.nn.GELU(), torch.nn.Linear(6, 3)
    module, x = torch.nn.Sequential(*layers), torch.randn(2, 7, 4)
    module.register_forward_hook(lambda _, inputs, y: y[:, 0])
    torch.onnx.export(module, (x,), tmp_path / "model.onnx", dynamo=False)
    y = pb.onnx.load(tmp_path / "model.onnx")(x.numpy())
    assert rows_of_products([y]) == [2, 2]
    assert_near(y, module(x))
