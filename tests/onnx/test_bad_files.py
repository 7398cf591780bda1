import numpy as np
import onnx
import pytest

import pullback as pb
from pullback import nn
from tests.onnx.runtime import normal, parsed

PLAIN = "model (float[2] x) => (float[2] y) { y = Neg(x) }"


@pytest.fixture
def path(tmp_path):
    """A model with control flow, whose largest weight is in a second file."""
    layers = nn.Conv1d(2, 3, 2), nn.BatchNorm(3), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(6, 50)
    model, path = nn.Sequential(*layers), tmp_path / "inside" / "model.onnx"

    def function(x):
        return pb.cond(x.sum() > 0, lambda y: nn.softmax(y[:, :4]), lambda y: y[:, 4:8], model(x))

    pb.onnx.export(function, (normal(2, 5, 2),), path, external_data=True)
    return path


def edit_external_data(path, **entries):
    model = onnx.load(path, load_external_data=False)
    [tensor] = [each for each in model.graph.initializer if each.external_data]
    for entry in tensor.external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04" + bytes(30), b'{"graph": 1}'])
def test_a_foreign_file_is_refused(content, tmp_path):
    (tmp_path / "a.onnx").write_bytes(content)
    with pytest.raises(ValueError, match="not an ONNX model"):
        pb.onnx.load(tmp_path / "a.onnx")


def test_a_missing_file_a_folder_and_a_wrong_argument_are_refused(tmp_path):
    for source, error in [(tmp_path / "none", OSError), (tmp_path, OSError), (b"a", TypeError)]:
        with pytest.raises(pb.PullbackError) as raised:
            pb.onnx.load(source)
        assert isinstance(raised.value, error)


def test_a_file_cut_short_anywhere_is_refused(path):
    content = path.read_bytes()
    for length in [*range(0, len(content), 37), *range(len(content) - 8, len(content))]:
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="cut short"):
            pb.onnx.load(path)


def test_a_file_that_is_too_new_is_refused():
    with pytest.raises(ValueError, match=r"(?s)opset 999.*Upgrade onnx"):
        pb.onnx.load(parsed(PLAIN, opset=999))
    model = parsed(PLAIN)
    model.ir_version = 99
    with pytest.raises(ValueError, match=r"(?s)IR version 99.*Upgrade onnx"):
        pb.onnx.load(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(z)", "reads 'z', which nothing before it defines"),
        ("z = Neg(x)", "returns 'y'"),
        ("y = Add(x)", "has 1 inputs"),
        ("y = Concat(x, x)", "lacks axis"),
        ('y = Softmax <axis = "last"> (x)', "bad attribute 'axis'"),
    ],
)
def test_a_node_that_breaks_its_schema_is_refused_at_load(nodes, message):
    with pytest.raises(ValueError, match=message):
        pb.onnx.load(parsed(PLAIN.replace("y = Neg(x)", nodes)))


def test_a_declared_size_is_not_believed():
    model = parsed(PLAIN)
    model.graph.initializer.add(name="w", data_type=1, dims=[2**40, 2**20], raw_data=bytes(8))
    with pytest.raises(ValueError, match="data of the tensor 'w'"):
        pb.onnx.load(model)
    huge = "s = Constant <value_ints = [1000000000000000]> () y = ConstantOfShape(s)"
    with pytest.raises(MemoryError):
        pb.onnx.load(parsed(PLAIN.replace("y = Neg(x)", huge)))([1, 2])


@pytest.mark.parametrize("following", [lambda level: 0, lambda level: level + 1])
def test_functions_that_recurse_or_multiply_are_refused(following):
    header = '<domain: "my", opset_import: ["": 21, "my": 1]>'
    text = PLAIN.replace("Neg", "my.F0") + f"{header} F12 (x) => (y) {{ y = Neg(x) }}"
    for level in range(12):
        calls = " ".join(f"{name} = my.F{following(level)}(x)" for name in "abcdefghiy")
        text += f"{header} F{level} (x) => (y) {{ {calls} }}"
    with pytest.raises(ValueError, match="may have 1,000,000 nodes, nested 24 deep"):
        pb.onnx.load(parsed(text))


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_stays_inside_the_folder(way, path, tmp_path):
    outside = path.with_name("model.onnx.data").rename(tmp_path / "outside")
    path.with_name("link").symlink_to(outside)
    location = {"relative": "../outside", "absolute": str(outside), "link": "link"}[way]
    edit_external_data(path, location=location)
    with pytest.raises(ValueError, match="outside the model's folder"):
        pb.onnx.load(path)


@pytest.mark.parametrize(
    "entries",
    [{"offset": "4"}, {"offset": "-1"}, {"offset": "x"}, {"length": "8"}, {"location": "."}],
)
def test_external_data_must_be_where_it_is_said_to_be(entries, path):
    edit_external_data(path, **entries)
    with pytest.raises(pb.PullbackError, match=r"\.weight"):
        pb.onnx.load(path)


def test_a_model_in_memory_reads_no_file(path):
    with pytest.raises(ValueError, match="Load the model by path"):
        pb.onnx.load(onnx.load(path, load_external_data=False))


def test_a_damaged_file_runs_or_gives_one_of_our_errors(path):
    """ONNX has no checksum, so some damage is just another model."""
    content, random, refused = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for _ in range(400):
        damaged = content.copy()
        damaged[random.integers(len(content))] ^= 1 << random.integers(8)
        damaged.tofile(path)
        try:
            with pb.eager():
                pb.onnx.load(path)(normal(2, 5, 2))
        except pb.PullbackError:
            refused += 1
    assert 100 < refused < 400
