import copy

import numpy as np
import onnx
import pytest
from onnx import helper

import pullback as pb
from pullback import data, nn, optim, train
from tests.helpers import assert_close, assert_equal, counting, place, values_of
from tests.onnx.runtime import assert_runs_alike, normal, parsed, run

TWO_INPUTS = """
    model (float[N, 3] x, int32[N] n) => (float[N, 3] y, int32[N] m) {
        y = Neg(x)
        m = Add(n, n)
    }"""


def with_weights(model, **arrays):
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()
    )
    return model


def test_inputs_go_by_position_or_name_and_take_their_declared_dtypes():
    model = pb.onnx.load(parsed(TWO_INPUTS))
    assert repr(model) == "Model(x, n -> y, m)"
    for y, m in (model([[1, 2, 3]], [4]), model(n=[4], x=np.array([[1.0, 2, 3]]))):
        assert_equal(y, np.float32([[-1, -2, -3]]))
        assert_equal(m, np.int32([8]))


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ([normal(1, 3)], {}, TypeError, r"takes the inputs \['x', 'n'\]"),
        ([normal(1, 3), [1]], {"n": [1]}, TypeError, "2 by position"),
        ([normal(1, 4), [1]], {}, ValueError, r"'x' has the shape \('N', 3\), not \(1, 4\)"),
        ([normal(1, 3), [0.5]], {}, TypeError, "'n' is int32, not float32"),
    ],
)
def test_a_wrong_input_is_named(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        pb.onnx.load(parsed(TWO_INPUTS))(*args, **kwargs)


def test_all_that_is_unsupported_is_listed_at_once():
    model = parsed("""
        model (float[2] x, bool c, string[1] s) => (float[2] y) {
            a = StringNormalizer(x)
            b = my.Magic(a)
            d = Cast <to = 17> (b)
            e = Pad <mode = "mirror"> (x, x)
            y = If (c) <
                then_branch = yes () => (float[2] p) { p = RegexFullMatch(x) },
                else_branch = no () => (float[2] q) { q = Dropout <seed = 1> (x) }
            >
        }""")
    with pytest.raises(NotImplementedError) as raised:
        pb.onnx.load(model)
    assert raised.value.args[0].partition(": ")[2].split(", ") == [
        *["Dropout with the attribute seed", "Pad with mode='mirror'", "RegexFullMatch"],
        *[
            "StringNormalizer",
            "my.Magic",
            "the element type float8e4m3fn",
            "the element type string.",
        ],
    ]


def test_shape_arithmetic_leaves_nothing_in_the_graph():
    model = pb.onnx.load(
        parsed("""
        model (float[A, B, C] x) => (float[A, D] y) <int64 zero = {0}, int64[1] axes = {0}> {
            shape = Shape(x)
            rows = Gather(shape, zero)
            size = Size(x)
            columns = Div(size, rows)
            first = Unsqueeze(rows, axes)
            second = Unsqueeze(columns, axes)
            wanted = Concat <axis = 0> (first, second)
            y = Reshape(x, wanted)
        }""")
    )
    body = pb.graph.trace(model, normal(2, 3, 4))._program.body
    assert [node.op.name for node in body.nodes] == ["reshape"]
    compiled = pb.compile(model)
    with counting() as counted:
        for shape in [(2, 3, 4), (5, 1, 2)] * 3:
            assert_equal(compiled(normal(*shape)), normal(*shape).reshape(shape[0], -1))
    assert counted.traces == 2


def small_network():
    text = """
        model (float[N, 2, 4, 4] x) => (float[N, 3] y) {
            c = Conv <pads = [1, 1, 1, 1]> (x, kernel)
            alias = Identity(variance)
            n = BatchNormalization(c, scale, shift, mean, alias)
            r = Relu(n)
            l = Mul(r, gate)
            u = Resize(l, "", scales)
            j = Concat <axis = 1> (u, u)
            p = GlobalAveragePool(j)
            f = Flatten(p)
            g = Gemm <transB = 1> (f, head)
            y = Div(g, temperature)
        }"""
    return with_weights(
        parsed(text),
        kernel=normal(4, 2, 3, 3),
        gate=normal(4, 1, 1),
        head=normal(3, 8),
        **{
            name: abs(normal(4)) + n
            for n, name in enumerate(["scale", "shift", "mean", "variance"])
        },
        scales=np.float32([1, 1, 2, 2]),
        temperature=np.array(2, np.float32),
    )


def test_weights_are_trained_statistics_are_buffers_and_settings_are_neither():
    model = pb.onnx.load(small_network())
    kinds = {name: type(x) for name, x in model.weights.items()}
    assert kinds == {
        **dict.fromkeys(["kernel", "gate", "head", "scale", "shift"], pb.Tensor),
        **dict.fromkeys(["mean", "variance"], nn.Buffer),
    }
    assert_runs_alike(model, small_network(), normal(3, 2, 4, 4))


def test_images_stay_channels_last_between_layers():
    body = pb.graph.trace(pb.onnx.load(small_network()), normal(3, 2, 4, 4))._program.body
    transposes = [node for node in body.nodes if node.op.name == "transpose"]
    # Only the pooled features go back to ONNX's layout.
    assert [node.shape for node in transposes if node["axes"] == (0, 3, 1, 2)] == [(3, 8, 1, 1)]


def test_a_gradient_matches_differences_of_onnxruntime():
    x, direction = normal(3, 2, 4, 4), normal(4, 2, 3, 3)[::-1]

    def total(step):
        proto = small_network()
        kernel = normal(4, 2, 3, 3) + np.float32(step) * direction
        proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(kernel, "kernel"))
        return run(proto, x)[0].sum()

    grads = pb.gradient(lambda model: model(x).sum(), pb.onnx.load(small_network()))
    slope = (np.asarray(grads.weights["kernel"]) * direction).sum()
    assert_close(slope, (total(1e-3) - total(-1e-3)) / 2e-3, 2e-2)


def test_eval_turns_off_a_dropout_that_was_exported_in_training_mode():
    text = """
        model (float[N] x, bool chosen) => (float[N] y) <float half = {0.5}, bool on = {1}> {
            first = Dropout(x, half, on)
            y = If(chosen) <
                then_branch = yes () => (float[N] p) { p = Dropout(first, half, on) },
                else_branch = no () => (float[N] q) { q = Identity(first) }>
        }"""
    model, x = pb.onnx.load(parsed(text)), pb.ones(400)
    compiled = pb.compile(model)
    for mode, values in [(True, {0, 4}), (False, {1}), (True, {0, 4})]:
        model.train(mode)
        for _ in range(4):
            assert set(compiled(x, pb.asarray(True)).tolist()) == values


def test_an_imported_model_trains_resumes_and_exports_again(tmp_path):
    inputs = normal(32, 2)
    loader = data.Loader((inputs, (inputs[:, 0] > inputs[:, 1]).astype(int)), batch_size=16)
    original = nn.Linear(2, 2)
    pb.onnx.export(original, (inputs,), tmp_path / "first.onnx")

    def trained():
        model = pb.onnx.load(tmp_path / "first.onnx")
        options = {"loss": nn.cross_entropy, "train": loader, "run_dir": tmp_path / "run"}
        learner = train.Learner(model, optim.SGD(lr=1.0), progress=False, **options)
        learner.fit(epochs=5)
        return learner

    learner = trained()
    assert learner.history[-1]["train/loss"] < 0.6 * learner.history[0]["train/loss"]
    assert values_of(trained().model) == values_of(learner.model)
    pb.onnx.export(copy.deepcopy(learner.model), (inputs,), tmp_path / "second.onnx")
    assert_runs_alike(learner.model, tmp_path / "second.onnx", normal(5, 2))


def test_an_error_names_the_node_and_the_line():
    proto = parsed("model (float[3] x, int64 i) => (float y) { y = Gather(x, i) }")
    proto.graph.node[0].name = "lookup"
    with pytest.raises(IndexError, match=f"(?s)Index 7 .*{place(1)}, in model.lookup"):
        float(pb.onnx.load(proto)(normal(3), 7))


def test_local_functions_take_attributes_and_defaults():
    proto = parsed("""
        model (float[N] x) => (float[N] y) {
            a = my.Leak <slope = 0.5> (x)
            y = my.Leak(a)
        }
        <domain: "my", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }""")
    assert_close(pb.onnx.load(proto)([-8, 3]), [-1, 3])


LOOP = """
    model (float[N] x, int64 most) => (float[M] y)
    <int64 three = {3}, int64 endless = {9223372036854775807}, bool yes = {1}> {
        y = Loop (%s, yes, x) <body = turn (int64 i, bool c, float[K] v) => (bool d, float[L] w) {
            %s
        }>
    }"""
SMALL = "s = ReduceMax <keepdims = 0> (w) l = Constant <value_float = 20.0> () d = Less(s, l)"


@pytest.mark.parametrize(
    ("count", "body", "op"),
    [
        ("three", "w = Mul(v, x) d = Identity(c)", "scan"),
        ("most", "w = Mul(v, x) d = Identity(c)", "while_loop"),
        ('""', f"w = Mul(v, x) {SMALL}", "while_loop"),
        ("endless", f"w = Mul(v, x) {SMALL}", "while_loop"),
        ("three", "w = Concat <axis = 0> (v, x) d = Identity(c)", "concatenate"),
        ("three", "w = CumSum(v, a) d = Identity(c)", "cumulative_sum"),
    ],
)
def test_a_loop_is_one_op_unless_its_shapes_depend_on_the_turn(count, body, op):
    proto = parsed(LOOP % (count, f"a = Sub(i, i) {body}"))
    model, x = pb.onnx.load(proto), np.float32([1.5, 2])
    assert op in [node.op.name for node in pb.graph.trace(model, x, 4)._program.body.nodes]
    assert_close(model(x, 4), run(proto, x, 4)[0])
    slope = (run(proto, x + np.float32(0.01), 4)[0] - run(proto, x - np.float32(0.01), 4)[0]) / 0.02
    assert_close(pb.gradient(lambda x: model(x, 4).sum(), pb.asarray(x)).sum(), slope.sum(), 1e-2)


def test_branches_of_different_shapes_read_their_condition():
    model = pb.onnx.load(
        parsed("""
        model (float[N] x, bool c) => (float[M] y) {
            y = If (c) <
                then_branch = yes () => (float[M] p) { p = Concat <axis = 0> (x, x) },
                else_branch = no () => (float[M] q) { q = Neg(x) }
            >
        }""")
    )
    assert (model([1], True).tolist(), model([1], False).tolist()) == ([1, 1], [-1])


def one_node(op, opset, inputs, outputs=1, **attributes):
    names = [f"x{number}" for number in range(len(inputs))]
    node = helper.make_node(op, names, [f"y{number}" for number in range(outputs)], **attributes)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(names, inputs, strict=True)
    ]
    graph = helper.make_graph(
        [node], op, declared, [onnx.ValueInfoProto(name=y) for y in node.output]
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


IMAGE, STEPS = normal(2, 4, 5, 6), normal(5, 3, 2)
LENGTHS, WINDOW = np.int32([5, 2, 3]), {"kernel_shape": [3, 2], "strides": [2, 3]}


def recurrent(gates):
    return [STEPS, normal(2, gates * 4, 2), normal(2, gates * 4, 4), normal(2, gates * 8), LENGTHS]


# Old opsets and uses that ONNX's own cases leave out.
@pytest.mark.parametrize(
    ("op", "opset", "inputs", "options"),
    [
        ("Softmax", 11, [IMAGE], {}),
        ("LogSoftmax", 11, [IMAGE], {"axis": 2}),
        ("Slice", 9, [IMAGE], {"starts": [1], "ends": [-1], "axes": [2]}),
        ("Pad", 10, [IMAGE], {"pads": [0, 0, 1, -1, 0, 0, 0, 2], "value": 3.0}),
        ("Clip", 10, [IMAGE], {"min": 0.0}),
        ("Split", 11, [IMAGE], {"split": [1, 3], "axis": 1, "outputs": 2}),
        ("TopK", 9, [IMAGE], {"k": 2, "outputs": 2}),
        ("Unsqueeze", 11, [IMAGE], {"axes": [0, -1]}),
        ("Dropout", 10, [IMAGE], {"ratio": 0.3}),
        ("Upsample", 7, [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
        ("Resize", 10, [IMAGE, np.float32([1, 1, 0.6, 1.7])], {}),
        ("Resize", 10, [IMAGE, np.float32([1, 1, 0.7, 0.9])], {"mode": "linear"}),
        ("Selu", 7, [IMAGE], {}),
        ("Softsign", 7, [IMAGE], {}),
        ("Div", 14, [np.int32([-7, 7, -7, 6]), np.int32([2, -2, -2, -3])], {}),
        ("AveragePool", 11, [IMAGE], {**WINDOW, "pads": [1, 0, 0, 1], "ceil_mode": 1}),
        ("AveragePool", 19, [IMAGE], {**WINDOW, "ceil_mode": 1, "count_include_pad": 1}),
        ("MaxPool", 12, [IMAGE], {**WINDOW, "storage_order": 1, "outputs": 2}),
        ("Conv", 11, [IMAGE, normal(6, 2, 2, 3)], {"group": 2, "auto_pad": "SAME_LOWER"}),
        ("ConvTranspose", 11, [IMAGE, normal(4, 3, 3, 2)], {**WINDOW, "group": 2}),
        ("LSTM", 14, recurrent(4), {"direction": "bidirectional", "hidden_size": 4, "outputs": 3}),
        ("GRU", 14, recurrent(3), {"direction": "bidirectional", "hidden_size": 4, "clip": 0.5}),
    ],
)
def test_a_node_agrees_with_onnxruntime(op, opset, inputs, options):
    proto = one_node(op, opset, inputs, **options)
    assert_runs_alike(pb.onnx.load(proto), proto, *inputs)
