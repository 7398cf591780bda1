"""Complex models go out as real ones, and ONNX's random ops come in."""

import numpy as np
import onnx.parser
import pytest
from scipy import stats

import pullback as pb
from tests.helpers import assert_close
from tests.onnx.runtime import run


def test_a_complex_model_is_exported_with_its_parts_on_a_last_axis(tmp_path):
    gains, x = pb.random.normal(5, dtype=pb.complex64), pb.random.normal((3, 8))

    def model(x):
        spectrum = pb.fft.rfft(x) * pb.exp(gains)
        return spectrum, pb.fft.irfft(spectrum)

    pb.onnx.export(model, (x[:2],), tmp_path / "a.onnx")
    spectrum = np.fft.rfft(np.asarray(x)) * np.exp(np.asarray(gains))
    for parts, signal in (
        run(tmp_path / "a.onnx", np.asarray(x)),
        pb.onnx.load(tmp_path / "a.onnx")(x),
    ):
        assert_close(parts, np.stack([spectrum.real, spectrum.imag], axis=-1), 1e-4)
        assert_close(signal, np.fft.irfft(spectrum), 1e-4)
    with pytest.raises(NotImplementedError, match="det"):
        pb.onnx.export(
            lambda x: pb.linalg.det(x * 1j), (pb.eye(2),), tmp_path / "b.onnx", free_batch=False
        )


def model_of(nodes, outputs):
    header = '<ir_version: 10, opset_import: ["" : 22]> model (float[n, 2] x)'
    return pb.onnx.load(onnx.parser.parse_model(f"{header} => ({outputs}) {{ {nodes} }}"))


def test_random_ops_draw_afresh_from_their_distributions():
    nodes = """
        a = RandomNormal <shape = [4000], mean = 1.0, scale = 2.0> ()
        b = RandomNormalLike <dtype = 11> (x)
        c = RandomUniform <shape = [4000], low = 2.0, high = 5.0> ()
        d = RandomUniformLike (x)
        e = Bernoulli (x)
        f = Multinomial <sample_size = 3> (x)
    """
    outputs = "float[n] a, double[n, 2] b, float[n] c, float[n, 2] d, float[n, 2] e, int32[n, 3] f"
    model, x = pb.compile(model_of(nodes, outputs)), pb.asarray([[0.1, 0.8]] * 2000)
    *_, before, draws = (list(map(np.asarray, model(x))) for _ in range(4))
    assert all((one != other).any() for one, other in zip(before, draws, strict=True))
    assert [y.dtype.name[-2:] for y in draws] == ["32", "64", "32", "32", "32", "32"]
    laws = stats.norm(1, 2), stats.norm, stats.uniform(2, 3), stats.uniform
    for y, law in zip(draws, laws, strict=False):
        assert stats.kstest(y.ravel(), law.cdf).pvalue > 1e-3
    assert abs(draws[4].mean(0) - [0.1, 0.8]).max() < 0.03
    assert abs(draws[5].mean() - 1 / (1 + np.exp(-0.7))) < 0.03


def test_another_generators_seed_is_refused():
    with pytest.raises(NotImplementedError, match="seed"):
        model_of("y = RandomNormalLike <seed = 1.0> (x)", "float[n, 2] y")


def test_the_phase_of_silence_is_zero():
    nodes = "a, b = Split <axis = 1, num_outputs = 2> (x) \n q = Div (a, b) \n y = Atan (q)"
    angles = model_of(nodes, "float[n, 1] y")([[0.0, 0], [1, 0], [1, -1]])
    assert_close(angles[:, 0], [0, np.pi / 2, -np.pi / 4])
