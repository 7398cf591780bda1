"""Files with free axes, run in onnxruntime at sizes that they were not exported at."""

import numpy as np
import onnx
import pytest

import pullback as pb
from pullback import models, nn
from pullback.graph import free
from tests.graph.sized_programs import NAMES, TABLE, program, sample, with_gradient
from tests.helpers import place
from tests.models.tiny import checkpoint
from tests.onnx.runtime import assert_runs_alike, normal, ops_in, run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def dimensions(value):
    return [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("name", NAMES)
def test_a_function_and_its_gradient_match_at_other_sizes(name, path):
    function = with_gradient(program(name))
    pb.onnx.export(function, (free(sample(4, 4), batch=0, time=1),), path)
    for shape in [(1, 1), (2, 6)]:
        assert_runs_alike(function, path, sample(*shape))


class Transformer(nn.Module):
    def __init__(self):
        self.tokens, self.positions = nn.Embedding(20, 16), pb.random.normal((32, 16))
        self.blocks = [nn.TransformerBlock(16, 2, 32, activation="gelu") for _ in range(2)]

    def __call__(self, ids, mask):
        x = self.tokens(ids) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, mask=mask[:, None, None], causal=True)
        return self.tokens.attend(x)


def test_a_transformer_takes_any_length_that_its_positions_reach(path):
    def inputs(batch, length):
        ids = np.random.default_rng(0).integers(0, 20, (batch, length))
        return ids, ids > 2

    model = Transformer().eval()
    pb.onnx.export(model, free(inputs(2, 16), batch=0, time=1), path)
    graph = onnx.load(path).graph
    assert list(map(dimensions, graph.input)) == [["batch", "time"]] * 2
    assert dimensions(graph.output[0]) == ["batch", "time", 20]
    assert (ops_in(path)["LayerNormalization"], ops_in(path)["Gemm"]) == (4, 0)
    for shape in [(1, 1), (3, 5), (1, 32)]:
        assert_runs_alike(model, path, *inputs(*shape))
    pb.onnx.export(pb.onnx.load(path), free(inputs(1, 3), batch=0, time=1), path)
    assert_runs_alike(model, path, *inputs(3, 5))
    with pytest.raises(Exception, match="This model needs time <= 32"):
        run(path, *inputs(1, 33))


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "gpt2", "llama", "resnet"])
def test_a_pretrained_model_takes_other_sizes(kind, path, tmp_path):
    def inputs(batch, length):
        if kind == "resnet":
            return (normal(batch, length, length + 3, 3),)
        ids = np.random.default_rng(0).integers(2, 12, (batch, length))
        return ids, (np.arange(length) <= np.arange(batch)[:, None] * 4).astype(int)

    model = models.from_pretrained(checkpoint(tmp_path / kind, kind)).eval()
    axes = {"height": 1, "width": 2} if kind == "resnet" else {"time": 1}
    pb.onnx.export(model, free(inputs(1, 8), batch=0, **axes), path)
    for shape in [(1, 1), (3, 13)]:
        assert_runs_alike(model, path, *inputs(*shape))


def test_strided_layers_stay_whole_layers(path):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm(4), nn.MaxPool2d(3, 2, 1), nn.GlobalAvgPool()
    ).eval()
    pb.onnx.export(model, (free(normal(1, 8, 8, 3), height=1, width=2),), path)
    assert dimensions(onnx.load(path).graph.input[0]) == ["batch", "height", "width", 3]
    assert set(ops_in(path)) == {"Transpose", "Conv", "BatchNormalization", "MaxPool", "ReduceMean"}
    assert_runs_alike(model, path, normal(2, 13, 1, 3))


def test_a_file_fails_where_it_would_be_wrong(path):
    pb.onnx.export(lambda x: x.squeeze(), (normal(4, 1),), path)
    assert run(path, normal(2, 1))[0].shape == (2,)
    with pytest.raises(Exception, match="This model needs batch != 1"):
        run(path, normal(1, 1))


def test_a_branch_on_the_batch_size_is_an_error_at_its_line(path):
    lines = []

    def function(x):
        return (lines.append(place()), -x if x.shape[0] > 5000 else x)[1]

    with pytest.raises(pb.PullbackError, match="branches on `batch > 5000`") as caught:
        pb.onnx.export(function, (normal(2, 3),), path)
    assert lines[0] in str(caught.value) and "free_batch=False" in str(caught.value)
    assert not path.exists()


def test_a_marked_first_axis_replaces_the_batch(path):
    pb.onnx.export(lambda x, w: x @ w, (free(normal(3, 3), rows=0), normal(3, 2)), path)
    assert list(map(dimensions, onnx.load(path).graph.input)) == [["rows", 3], [3, 2]]


def test_a_saved_graph_exports_with_its_free_axes(path, tmp_path):
    x = free(sample(2, 5), batch=0, time=1)
    pb.graph.trace(lambda x: x + pb.asarray(TABLE)[: x.shape[1]], x).save(tmp_path / "graph")
    graph = pb.graph.load(tmp_path / "graph")
    pb.onnx.export(graph, (x,), path, free_batch=["x"], test_data=True)
    assert_runs_alike(graph, path, sample(3, 9))
