"""Tests of the cpu back end, which are run again here with xla-cpu as the current device."""

# ruff: noqa: F401
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import pullback as pb
from pullback._backends.xla import settings as xla_settings
from tests.backends import test_halves, test_random_graphs
from tests.helpers import assert_close, assert_equal
from tests.train.test_learner import (
    test_evaluate_and_predict_agree_with_numpy_and_leave_the_mode,
    test_fits_in_pieces_equal_one_fit,
)
from tests.train.test_resume import (
    test_an_error_leaves_a_snapshot_of_the_last_whole_step,
    test_the_built_in_callbacks_resume_together,
    test_tied_weights_stay_one_tensor,
)
from tests.train.test_signals import test_a_second_ctrl_c_stops_at_once
from tests.transforms.control.test_branches import (
    test_checkpoint_nests_and_differentiates_twice,
    test_only_the_chosen_branch_changes_state,
    test_the_other_branch_poisons_nothing_and_fails_no_check,
)
from tests.transforms.control.test_loops import (
    test_a_bad_index_stops_a_loop_that_would_not_end,
    test_a_loop_carries_randomness_statistics_and_lazy_layers,
    test_max_steps_raises_only_if_it_cuts_the_loop_short,
    test_nested_loops_and_branches_differentiate,
    test_scan_equals_its_unrolled_form_to_second_order,
    test_while_loop_differentiates_twice,
)


@pytest.fixture
def mode():
    return "xla"


@pytest.fixture(autouse=True)
def quick_xla_for_training(request):
    if request.function.__module__.startswith("tests.train."):
        request.getfixturevalue("quick_xla")


@pytest.mark.filterwarnings("ignore:This line has compiled")
@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(test_random_graphs.programs())
def test_random_graphs_agree_with_the_reference(program):
    test_random_graphs.test_random_graphs_agree_with_the_reference.hypothesis.inner_test(
        None, program
    )


@test_halves.both_halves
def test_halves_round_after_every_op_and_accumulate_in_float32(half):
    test_halves.test_a_fused_chain_rounds_after_every_op(half, pb.compile)
    test_halves.test_sums_and_means_accumulate_in_float32(half, pb.compile)
    test_halves.test_conversions_to_and_from_every_dtype(half, pb.compile)


def test_no_processor_can_fuse_a_product_of_halves_with_a_sum(tmp_path, monkeypatch):
    """One with half arithmetic would, wherever LLVM's code gives the one straight to the other."""
    options = xla_settings.compiler_options("xla-cpu") | {"xla_dump_to": str(tmp_path)}
    monkeypatch.setattr(xla_settings, "compiler_options", lambda kind: options)
    x = pb.asarray(np.ones((5, 19)), dtype=pb.float16)
    np.asarray(pb.compile(lambda x: (x * x + x) ** 2 - x)(x))
    code = "".join(path.read_text() for path in tmp_path.glob("*ir-with-opt*.ll"))
    products = set(re.findall(r"(%\w+) = fmul ", code))
    sums = re.findall(r"= f(?:add|sub) .*", code)
    assert products and sums
    assert products.isdisjoint(re.findall(r"%\w+", " ".join(sums)))


def test_a_rounding_stays_when_the_value_is_widened_again():
    x = np.float32([1 / 3, 1e-3, 101])
    for half in (pb.float16, pb.bfloat16):
        wide = pb.compile(lambda x, half: (x * x).astype(half).astype(pb.float32))(x, half)
        assert_equal(wide, (x * x).astype(half).astype(np.float32))


def test_random_numbers_are_those_of_cpu():
    @pb.compile
    def draw():
        exact = pb.random.uniform((50,)), pb.random.integers(0, 9, (50,)), pb.random.permutation(9)
        return exact, pb.random.normal((50,))

    pb.random.seed(1)
    ours = draw()
    pb.random.seed(1)
    with pb.device("cpu"):
        theirs = draw()
    for actual, expected in zip(ours[0], theirs[0], strict=True):
        assert_equal(actual, expected)
    assert_close(ours[1], theirs[1])
