"""ONNX's own operator cases, from the installed package."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import pullback as pb
from pullback._graph.types import is_float

PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"


@pytest.fixture(scope="module")
def cases():
    """Each case with its module, or with None if it is refused at load or cannot be compared."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # Of making the expected values.
        found = load_model_tests(kind="node")

    def loaded(case):
        try:
            return pb.onnx.load(case.model)
        except NotImplementedError:
            return None

    # Bernoulli's cases expect NumPy's own draws. test_signals.py checks the distribution.
    return [(case, None if "bernoulli" in case.name else loaded(case)) for case in found]


def as_array(value):
    is_stored = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_stored else np.asarray(value)


def is_right(case, run):
    for inputs, outputs in case.data_sets:
        results = run(*map(as_array, inputs))
        results = results if isinstance(results, tuple) else [results]
        for actual, expected in zip(map(np.asarray, results), map(as_array, outputs), strict=True):
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                return False
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if actual.dtype == pb.bfloat16 else case.rtol
            # A Fourier transform rounds by its largest term, even where the answer is zero.
            is_fourier = re.match("test_(dft|stft)", case.name)
            atol = 2**-22 * abs(expected).max() if is_fourier else case.atol
            if not (
                np.allclose(actual.astype(float), expected.astype(float), rtol, atol, True)
                if is_float(actual.dtype)
                else np.array_equal(actual, expected)
            ):
                return False
    return True


def test_every_case_passes_or_is_refused_at_load(cases):
    supported = [(case, model) for case, model in cases if model is not None]
    with pb.eager():
        assert [case.name for case, model in supported if not is_right(case, model)] == []
    assert len(supported) >= 1500
    claim = re.search(r"([\d,]+) of the ([\d,]+) node cases\s+of onnx (\d+\.\d+)", PAGE.read_text())
    if onnx.__version__.startswith(f"{claim[3]}."):
        assert claim.group(1, 2) == (f"{len(supported):,}", f"{len(cases):,}")


# Cases pass shapes as inputs, which are read, and one line here compiles them all.
@pytest.mark.filterwarnings("ignore:.*(reads a tensor's value|has compiled)")
def test_a_sample_of_the_cases_and_all_control_flow_pass_compiled(cases):
    supported = [(case, model) for case, model in cases if model is not None]
    chosen = [supported[n] for n in np.random.default_rng(0).permutation(len(supported))[:40]]
    chosen += [each for each in supported if re.match("test_(if|loop|scan)", each[0].name)]
    assert [case.name for case, model in chosen if not is_right(case, pb.compile(model))] == []
