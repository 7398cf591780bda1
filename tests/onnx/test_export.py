import dataclasses
import math

import numpy as np
import onnx
import pytest

import pullback as pb
from benchmarks.with_pullback import build
from benchmarks.workloads import STANDARD
from pullback import nn
from pullback.onnx._export import files
from tests.helpers import assert_close, assert_equal, place
from tests.onnx.runtime import assert_runs_alike, normal, ops_in, run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def disturbed(model):
    """Make statistics, scales and biases differ from their tidy first values."""
    with pb.eager():
        for tensor in pb.leaves(model).values():
            tensor += 0.05 * normal(*tensor.shape)
    return model


def assert_exports(function, path, *shapes):
    """Traced on a batch of 4, it runs on others, in onnxruntime and imported again."""
    pb.onnx.export(function, tuple(normal(4, *shape) for shape in shapes), path)
    onnx.checker.check_model(path, full_check=True)
    for batch in (1, 5):
        inputs = [normal(batch, *shape) for shape in shapes]
        assert_runs_alike(function, path, *inputs)
        assert_runs_alike(pb.onnx.load(path), path, *inputs)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("mlp", {"Gemm": 3, "Relu": 2, "Transpose": 0, "Add": 0}),
        ("cnn", {"Conv": 2, "MaxPool": 2, "Transpose": 2, "Add": 0}),
        ("resnet", {"Conv": 9, "BatchNormalization": 9, "Transpose": 1, "ReduceMean": 1}),
        ("gpt", {"LayerNormalization": 9, "Softmax": 4, "Gelu": 4, "Shape": 0}),
        ("lstm", {"LSTM": 1, "Scan": 0, "Gather": 1}),
    ],
)
def test_a_benchmark_model_exports_as_whole_layers_for_any_batch(name, counts, path):
    workload = STANDARD[name]
    model = disturbed(build(workload))
    pb.onnx.export(model, (workload.data(1)[0],), path)
    onnx.checker.check_model(path, full_check=True)
    assert {op: ops_in(path)[op] for op in counts} == counts
    assert path.stat().st_size < 1.02 * sum(4 * x.size for x in pb.leaves(model).values())
    for batch in (1, 3):
        inputs, _ = workload.with_batch(batch).data(1)
        assert_runs_alike(model.eval(), path, inputs, tolerance=2e-4)


LAYERS = {
    "strided groups": (lambda: nn.Conv2d(4, 6, 3, 2, "same", groups=2), (6, 7, 4), "Conv"),
    "one dimension": (lambda: nn.Conv1d(4, 2, 3, dilation=2), (9, 4), "Conv"),
    "transposed": (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), (3, 3, 4), "ConvTranspose"),
    "average": (lambda: nn.AvgPool2d(3, 2, 1), (6, 6, 2), "AveragePool"),
    "ragged": (lambda: nn.AvgPool2d(3, 2, ceil_mode=True), (6, 6, 2), "AveragePool"),
    "peaks": (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), (6, 6, 2), "MaxPool"),
    "groups": (lambda: nn.GroupNorm(2, 4), (3, 3, 4), "Sqrt"),
    "rms": (lambda: nn.RMSNorm(4), (3, 4), "Sqrt"),
    "bare norm": (lambda: nn.LayerNorm((3, 4), elementwise_affine=False), (3, 4), "Expand"),
    "statistics": (lambda: nn.BatchNorm(4), (4,), "BatchNormalization"),
    "leaky": (lambda: nn.Sequential(nn.leaky_relu, nn.elu, nn.silu), (4,), "LeakyRelu"),
    "upsample": (lambda: nn.Upsample(scale_factor=2), (2, 2, 3), "Reshape"),
    "block": (lambda: nn.TransformerBlock(8, 2), (3, 8), "Softmax"),
    "two ways": (lambda: nn.LSTM(3, 4, 2, bidirectional=True), (5, 3), "LSTM"),
    "gru": (lambda: nn.GRU(3, 4), (5, 3), "GRU"),
    "rnn": (lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False), (5, 3), "RNN"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_exports(name, path):
    make, shape, op = LAYERS[name]
    assert_exports(disturbed(make()).eval(), path, shape)
    assert op in ops_in(path)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_keep_their_lengths_and_first_states(kind, path):
    layer = kind(3, 4, bidirectional=True)

    def function(x, lengths):
        return layer(x, layer(x[:, :2])[1], lengths=lengths)

    pb.onnx.export(function, (normal(2, 5, 3), np.array([5, 5])), path)
    inputs = normal(3, 5, 3), np.array([5, 0, 2])
    assert_runs_alike(function, path, *inputs)
    assert_runs_alike(pb.onnx.load(path), path, *inputs)


FOLLOWING_THE_BATCH = {
    "mean": lambda x: x - x.mean(0),
    "python number": lambda x: x.sum(0) * (1 / len(x)) + len(x),
    "pairs": lambda x: (x @ x.T).reshape(-1),
    "joined": lambda x: pb.concat([x, x[::-1], x[:1]]).reshape(-1)[1:],
    "positions": lambda x: x[pb.arange(len(x)), x.argmax(1)] + pb.ones(len(x)),
    "written": lambda x: pb.pad(x, 1) * pb.eye(len(x) + 2, 5),
    "sorted": lambda x: pb.cumulative_sum(pb.sort(x, axis=0), axis=0),
    "sliced": lambda x: pb.concat([x[:3], x[:500], x[::2]]) * len(x) ** 0.5,
    "gradient": lambda x: pb.gradient(lambda x: (pb.tanh(x[:, ::2]) ** 2).mean(), x),
}


@pytest.mark.parametrize("name", FOLLOWING_THE_BATCH)
def test_sizes_and_numbers_follow_the_batch(name, path):
    assert_exports(FOLLOWING_THE_BATCH[name], path, (3,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * math.sqrt(len(x)),
        lambda x: x + np.ones(x.shape, np.float32),
        lambda x: x.reshape(12),
        lambda x: pb.stack([row.sum() for row in x]),
        lambda x: x if len(x) > 3 else -x,
        lambda x: x if len(x) < 10**6 else -x,
    ],
)
def test_what_does_not_follow_the_batch_is_refused_unless_that_is_fixed(function, path):
    with pytest.raises(NotImplementedError, match=r"(?s)cannot stay free.*free_batch=False"):
        pb.onnx.export(function, (normal(4, 3),), path)
    pb.onnx.export(function, (normal(4, 3),), path, free_batch=False)
    assert_runs_alike(function, path, normal(4, 3))


def test_only_the_listed_inputs_have_a_batch_axis(path):
    pb.onnx.export(lambda x, w: x @ w, (normal(3, 3), normal(3, 2)), path, free_batch=["x"])
    assert_close(run(path, normal(7, 3), normal(3, 2))[0], normal(7, 3) @ normal(3, 2))


def test_an_example_keeps_its_classes_and_a_module_in_it_is_evaluated(path):
    @dataclasses.dataclass
    class Batch:
        pixels: pb.Tensor

        def scaled(self):
            return self.pixels / 255

    head = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 2))
    pb.onnx.export(lambda batch, head: head(batch.scaled()), (Batch(normal(4, 3)), head), path)
    x, weight, bias = normal(5, 3), normal(3, 2), normal(2)
    assert_close(run(path, x, weight, bias)[0], x / 255 @ weight + bias)
    assert head.training


def test_a_refusal_names_a_real_line(path):
    def unrolled(x):
        return pb.scan(lambda total, row: (total / 2 + row, None), x[0], x, unroll=True)[0]

    for function in (pb.linalg.inv, unrolled):
        with pytest.raises(NotImplementedError, match=r"at \S*test_export.py:[1-9]"):
            pb.onnx.export(function, (normal(4, 2, 2),), path)


def _branch(x):
    weight = pb.asarray(normal(3, 3))
    return pb.cond(x.sum() > 0, lambda x: (x @ weight, x), lambda x: (-x, -x), x)


def _loop(x):
    def halve(state):
        return state[0] / 2, state[1] + 1

    return pb.while_loop(lambda state: abs(state[0]).max() > 0.1, halve, (x, pb.asarray(0)), 50)


def _nested(x):
    def step(total, column):
        total = pb.cond(column.sum() > 0, lambda: total + column, lambda: total * x[:, 0])
        return total, total

    return pb.scan(step, pb.zeros(len(x)), x.T, reverse=True)


CONTROL = [
    (_branch, "If"),
    (_loop, "Loop"),
    (_nested, "Scan"),
    (lambda x: pb.scan(lambda y, _: (y * x, y.sum()), x, length=3), "Scan"),
    (lambda x: pb.scan(lambda y, row: (y + row, y), pb.zeros(3), x), "Scan"),
    (lambda x: pb.gradient(lambda x: _nested(x)[1].sum(), x), "Scan"),
]


@pytest.mark.parametrize(("function", "op"), CONTROL)
def test_control_flow_stays_in_the_graph(function, op, path):
    assert_exports(function, path, (3,))
    assert op in ops_in(path)
    for x in (abs(normal(2, 3)), -abs(normal(2, 3))):
        assert_runs_alike(function, path, x)


def test_a_loop_fails_past_its_limit_instead_of_running_on(path):
    pb.onnx.export(_loop, (normal(2, 3),), path)
    with pytest.raises(Exception, match="out of data bounds"):
        run(path, np.full((2, 3), np.inf, np.float32))


def test_the_file_is_in_evaluation_mode_and_the_model_is_left_as_it_was(path):
    model = nn.Sequential(nn.Linear(None, 4), nn.BatchNorm(4), nn.Dropout(0.5).eval(), nn.Dropout())
    pb.onnx.export(lambda x: model(x), (normal(2, 3),), path)
    assert [layer.training for layer in model] == [True, True, False, True]
    assert_equal(model[1].running_mean, np.zeros(4, np.float32))
    assert_runs_alike(model.eval(), path, normal(5, 3))


def test_inputs_outputs_nodes_and_weights_have_names(path):
    class Model(nn.Module):
        def __init__(self):
            self.head = nn.Linear(3, 2)

        def __call__(self, batch, scale):
            return {"logits": self.head(batch["image"]), "scale": scale}, place()

    model = Model()
    line = model({"image": normal(2, 3)}, 1.0)[1]
    example = {"batch": {"image": normal(2, 3)}, "scale": 2.0}
    pb.onnx.export(lambda batch, scale: model(batch, scale)[0], example, path)
    graph = onnx.load(path).graph
    assert [each.name for each in graph.input] == ["batch.image", "scale"]
    assert [each.name for each in graph.output] == ["logits", "output.scale"]
    assert [
        size.dim_param or size.dim_value for size in graph.output[0].type.tensor_type.shape.dim
    ] == ["batch", 2]
    assert [each.name for each in graph.initializer] == ["model.head.weight", "model.head.bias"]
    assert graph.node[0].name == "model.head/Gemm"
    assert {x.key: x.value for x in graph.node[0].metadata_props} == {
        "module": "model.head",
        "source": line,
    }


def test_a_built_in_layer_with_no_line_of_the_users_has_only_its_path(path):
    pb.onnx.export(nn.Sequential(nn.Linear(3, 2)), (normal(2, 3),), path)
    [node] = onnx.load(path).graph.node
    assert {x.key: x.value for x in node.metadata_props} == {"module": "model.0"}


def test_chosen_names_may_be_those_of_weights(path):
    model = nn.Linear(3, 2)
    pb.onnx.export(model, (normal(2, 3),), path, input_names=["weight"], output_names=["bias"])
    imported = pb.onnx.load(path)
    assert (imported.input_names, imported.output_names) == (["weight"], ["bias"])
    assert_runs_alike(model, path, normal(5, 3))


def test_a_tied_weight_is_stored_once(path):
    table = nn.Embedding(500, 16)
    pb.onnx.export(lambda x: table.attend(table(x)), (np.zeros((2, 3), int),), path)
    assert path.stat().st_size < 1.1 * 4 * table.weight.size
    assert_runs_alike(lambda x: table.attend(table(x)), path, np.array([[1, 499, 7]]))


def test_the_same_model_gives_the_same_bytes(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm(3))
    for name in "ab":
        pb.onnx.export(model, (normal(2, 4, 4, 2),), tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_a_traced_graph_exports_with_its_fixed_shapes(path):
    graph = pb.graph.trace(nn.Linear(3, 2), normal(4, 3))
    pb.onnx.export(graph, (normal(4, 3),), path)
    assert_runs_alike(graph, path, normal(4, 3))
    with pytest.raises(ValueError, match="no batch axis to leave free"):
        pb.onnx.export(graph, (normal(4, 3),), path, free_batch=["x"])


@pytest.mark.parametrize("is_asked", [True, False])
def test_weights_go_to_a_second_file_if_asked_or_too_large(is_asked, path, monkeypatch):
    if not is_asked:
        monkeypatch.setattr(files, "MOST_INSIDE", 10_000)
    model = nn.Sequential(nn.Conv2d(7, 33, 3), nn.Flatten(), nn.Linear(None, 50))
    pb.onnx.export(model, (normal(2, 4, 4, 7),), path, external_data=is_asked)
    assert path.stat().st_size < 3000 < path.with_name("model.onnx.data").stat().st_size
    assert_runs_alike(model, path, normal(3, 4, 4, 7))
    assert_runs_alike(pb.onnx.load(path), path, normal(3, 4, 4, 7))


def test_test_data_is_written_in_the_layout_of_onnx(path):
    pb.onnx.export(lambda x, y: (x + y, x > y), (normal(2, 3), 0.5), path, test_data=True)

    def stored(name):
        return onnx.numpy_helper.to_array(onnx.load_tensor(path.parent / "test_data_set_0" / name))

    assert_equal(stored("input_0.pb"), normal(2, 3))
    for number, result in enumerate(run(path, stored("input_0.pb"), stored("input_1.pb"))):
        assert_equal(stored(f"output_{number}.pb"), result)


def test_a_python_op_is_refused_by_name(path):
    function = pb.graph.PythonOp(np.sinc)
    with pytest.raises(NotImplementedError, match=r"python \(it is a Python function"):
        pb.onnx.export(function, (normal(2, 3),), path)


def test_state_that_feeds_the_outputs_gets_a_warning(path):
    total = nn.Buffer(pb.zeros(3))

    def function(x):
        total[:] = total + x.sum(0)
        return total + 0

    with pytest.warns(pb.PullbackWarning, match="changes total"):
        pb.onnx.export(function, (normal(2, 3),), path)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (abs, {"example": normal(2, 3)}, TypeError, r"pass \(x,\)"),
        (abs, {"input_names": "x"}, TypeError, "list of names"),
        (abs, {"input_names": ["x", "y"]}, ValueError, "a name of its own"),
        (abs, {"input_names": ["x"], "output_names": ["x"]}, ValueError, "a name of its own"),
        (abs, {"free_batch": ["images"]}, ValueError, "list some of"),
        (abs, {"path": None}, TypeError, "a path or a URL"),
        (lambda x: None, {}, ValueError, "returns no tensor"),
        (lambda x: x if x.sum() > 0 else -x, {}, pb.PullbackError, "reads a tensor's value"),
        (lambda x: x + pb.random.normal(x.shape), {}, NotImplementedError, "random numbers"),
        (
            lambda x: pb.linalg.inv(x.T @ x) + pb.linalg.cholesky(x.T @ x),
            {},
            NotImplementedError,
            "solve .*cholesky",
        ),
    ],
)
def test_a_bad_export_says_why_and_leaves_the_old_file(function, options, error, message, path):
    path.write_text("old")
    with pytest.raises(error, match=message):
        pb.onnx.export(function, **{"example": (normal(2, 3),), "path": path, **options})
    assert path.read_text() == "old"
