import copy
import inspect
import json
import random
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._base.errors import FormatError
from pullback._graph import ops
from pullback._graph.node import OPS
from pullback._storage.container import Format
from pullback._tensor.applying import apply
from pullback.graph import load, trace
from tests.graph.files import edit, mutated
from tests.helpers import assert_close, assert_equal
from tests.samples import COMPUTING, SAMPLES

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def rich_graph():
    """Convolution, pooling, slices, gathers, a loop, a branch, state and random numbers."""
    pb.random.seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm(2), nn.MaxPool2d(2), nn.Dropout(0.5))

    def function(x, rows):
        y = model(x.reshape(1, 4, 3, 1)).sum()
        total, _ = pb.scan(lambda total, row: (total + row[::-2], None), pb.zeros(2), x[rows])
        return {"y": pb.cond(y > 0, lambda: total * y, lambda: total), "mask": x > 0}

    return trace(function, X, np.array([0, 2]))


@pytest.fixture
def path(tmp_path):
    rich_graph().save(tmp_path / "graph")
    return tmp_path / "graph"


def test_the_same_program_gives_the_same_bytes(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rich_graph().save("again")
    load(path).save("resaved")
    assert Path("again").read_bytes() == Path("resaved").read_bytes() == path.read_bytes()
    layer = nn.Linear(3, 2)
    trace(layer, X).save("one")
    trace(layer, 2 * X).save("two")
    assert Path("one").read_bytes() == Path("two").read_bytes()


def test_source_lines_are_apart_from_the_structure(tmp_path):
    trace(lambda x: x + 1, X).save(tmp_path / "one")
    trace(lambda x: x + 1, X).save(tmp_path / "two")
    one, two = (Format("graph", 1).load(tmp_path / name)[0] for name in ("one", "two"))
    assert [key for key in one if one[key] != two[key]] == ["places"]


def test_a_file_of_version_1_still_opens():
    graph = load(Path(__file__).with_name("version-1.pullback"))
    image = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
    # Sums of 2 x 2 windows plus 0.5; rows 1 and 0; their running total; negated if `flip`.
    with pb.eager():
        result = graph({"image": image, "rows": [1, 0]}, flip=True)
    assert result["totals"].tolist() == [[-20.5, -24.5], [-29, -37]]
    assert (int(result["calls"]), int(graph.weights["calls"])) == (1, 1)


@pytest.mark.parametrize("op", COMPUTING, ids=str)
def test_every_op_survives_a_file(op, tmp_path):
    samples = [sample for sample in SAMPLES[op] if sample.attributes][:12] or SAMPLES[op][:1]
    inputs = [sample.inputs for sample in samples]
    graph = trace(lambda inputs: [f(*x) for f, x in zip(samples, inputs, strict=True)], inputs)
    graph.save(url := f"memory://{tmp_path.name}/graph")
    loaded = load(url)
    assert loaded._program.body == graph._program.body


def test_the_attributes_of_every_op_are_annotated():
    for op in OPS.values():
        for parameter in inspect.signature(op.schema).parameters.values():
            assert parameter.annotation is not parameter.empty, op


def test_every_dtype_and_kind_of_weight_is_kept(tmp_path):
    weights = {name: pb.ones(2, dtype=getattr(pb, name)) for name in ("bfloat16", "bool", "uint64")}
    weights |= {
        "buffer": nn.Buffer(pb.ones(2)),
        "empty": pb.ones((0, 2)),
        "nan": pb.asarray(np.nan),
    }
    trace(lambda: weights).save(tmp_path / "graph")
    for name, tensor in load(tmp_path / "graph").weights.items():
        assert type(tensor) is type(weights[name.removeprefix("weights.")])
        assert_equal(tensor, weights[name.removeprefix("weights.")])


def test_a_cut_or_flipped_file_is_refused(path):
    content, generator = path.read_bytes(), random.Random(0)
    for _ in range(100):
        position = generator.randrange(len(content))
        flipped = bytearray(content)
        flipped[position] ^= 1 << generator.randrange(8)
        for damaged in (content[:position], flipped):
            path.write_bytes(damaged)
            with pytest.raises(FormatError, match="damaged"):
                load(path)


def test_a_file_has_version_2_if_it_holds_an_op_that_version_1_lacks(path):
    trace(pb.compile(lambda x: x.std(-1)), X).save(path)
    assert_close(load(path)(X), X.std(-1))
    with pytest.raises(FormatError, match="version 2"):
        Format("graph", 1).load(path)
    trace(pb.sin, X).save(path)
    Format("graph", 1).load(path)


def test_a_file_of_another_kind_or_a_later_version_is_refused(path):
    with pytest.raises(FormatError, match="holds a graph, not a plan"):
        pb.plan.load(path)
    Format("graph", 3).write(path, None, {})
    with pytest.raises(FormatError, match=r"version 3(.|\n)*Upgrade"):
        load(path)


def test_an_edited_file_is_refused_or_runs_as_the_reference_does(path):
    original, arrays = Format("graph", 1).load(path)
    generator, loaded = random.Random(0), []
    for _ in range(400):
        Format("graph", 1).write(path, mutated(original, generator), arrays)
        try:
            graph = load(path)
        except FormatError:
            continue
        assert str(graph) and graph.to_dot()
        loaded.append(graph)
    body = rich_graph()._program.body
    changed = [graph for graph in loaded if graph._program.body != body]
    assert len(changed) >= 6
    for graph in changed[:6]:
        with pb.eager():
            expected = outcome(copy.deepcopy(graph))
        actual = outcome(graph)
        assert actual.keys() == expected.keys()
        for name in actual:
            assert_close(actual[name], expected[name], 1e-3)


def outcome(graph):
    pb.random.seed(0)
    try:
        return {name: np.asarray(x, float) for name, x in pb.leaves(graph(X, [0, 2])).items()}
    except pb.PullbackError as error:
        return {type(error).__name__: 0}


def with_nodes(path, *nodes):
    """Save `x -> x`, with other nodes. `x` is value 0, a float32 (4, 3)."""
    trace(lambda x: x, X).save(path)
    with edit(path) as (content, _):
        content["bodies"][0].update(nodes=nodes, outputs=[len(nodes)])
        content.update(lines=[[0] * len(nodes)], places=[["file.py", 1, ""]])


def constant(bits, dtype, shape=()):
    return ["constant", [], {"bits": {"bytes": bits}, "dtype": {"dtype": dtype}, "shape": shape}]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (["system", [0], {}], "v1 = system: this release has no such op"),
        (["result", [0], {"index": 9, "type": None}], "no such op"),
        (["parameter", [], {}], "no such op"),
        (["exp", [1], {}], "there is no value 1"),
        (["exp", [-1], {}], "there is no value -1"),
        (["add", [0], {"y": 1}], "no attribute 'y'"),
        (["reshape", [0], {"shape": [5]}], "Cannot reshape"),
        (["reshape", [0], {"shape": [12, True]}], "its shape cannot be"),
        (["reshape", [0], {"shape": [{"float": "12.0"}]}], "its shape cannot be"),
        (["reshape", [0], {"shape": [12] + [1] * 32}], "32 axes"),
        (["broadcast", [0], {"shape": [2**40, 4, 3]}], "1 TiB"),
        (["iota", [], {"shape": [0, 2**62, 2**62]}], "1 TiB"),
        (["slice", [0], {"ranges": [{"range": [0, 5, 1]}, {"range": [0, 3, 1]}]}], "within shape"),
        (["convert", [0], {"dtype": {"dtype": "object"}}], "malformed or unknown"),
        (["call", [0], {"graph": {"graph": 0}}], "no earlier graph 0"),
        (constant("00", "float32"), "not one float32"),
        (constant("02", "bool"), "not one bool"),
    ],
)
def test_a_node_that_native_code_could_not_trust_is_refused(node, message, path):
    with_nodes(path, node)
    with pytest.raises(FormatError, match=message):
        load(path)


def test_an_index_without_its_check_stays_within_the_array():
    def unchecked(x, rows):
        return apply(ops.gather, x, rows), apply(ops.scatter_add, x, rows, x[:2])

    gathered, scattered = trace(unchecked, X, np.array([0, 0]))(X, [2**62, -(2**62)])
    assert_equal(gathered, X[[3, 0]])
    assert_equal(scattered, X + np.stack([X[1], 0 * X[0], 0 * X[0], X[0]]))


def test_weights_must_be_what_the_graph_takes(path):
    mask = pb.asarray([True, False])
    for array, message in [
        (np.array([True]), r"mask is bool \(1,\), not bool \(2,\)"),
        (np.array([2, 0], np.uint8).view(bool), "not boolean"),
    ]:
        trace(lambda: ~mask).save(path)
        with edit(path) as (_, arrays):
            arrays["0"] = array
        with pytest.raises(FormatError, match=message):
            load(path)


@pytest.mark.parametrize(("calls", "message"), [(1, "nest 32 deep"), (2, "1,000,000 ops")])
def test_deep_or_exploding_calls_are_refused_at_once(calls, message, path):
    trace(lambda x: x, X).save(path)
    with edit(path) as (content, _):
        content["places"] = [["file.py", 1, ""]]
        for number in range(40):
            nodes = [["call", [n], {"graph": {"graph": number}}] for n in range(calls)]
            content["bodies"].append(content["bodies"][0] | {"nodes": nodes, "outputs": [calls]})
            content["lines"].append([0] * calls)
    with pytest.raises(FormatError, match=message):
        load(path)


def test_deep_json_is_refused(path):
    with edit(path) as (content, _):
        content["more"] = json.loads("[" * 200 + "]" * 200)
    with pytest.raises(FormatError, match="nest 128 deep"):
        load(path)


def test_a_graph_that_this_machine_cannot_hold_is_refused_when_called(path):
    with_nodes(path, ["broadcast", [0], {"shape": [2**34, 4, 3]}], ["sum", [1], {"axes": [0]}])
    with pytest.raises(MemoryError, match="GiB"):
        load(path)(X)
