import subprocess
import sys

import pytest

import pullback as pb
from examples import digits_plan
from pullback.plan import Plan, Workspace
from tests.graph import python_ops


@pytest.fixture
def command(command):
    table = pb.asarray([1.0, 2.0])
    Plan(pb.graph.trace(lambda row, scale: {"y": table[row] * scale}, 0, 0.0)).save("job.plan")
    return command


def test_values_come_from_arguments_and_files_and_go_to_a_file(command):
    assert command("run", "job.plan", "row=1", "scale=3", "--output", "out") == (0, "y=6.0\n")
    assert command("run", "job.plan", "row=0", "--workspace", "out") == (0, "y=3.0\n")
    assert float(Workspace.load("out")["y"]) == 6


@pytest.mark.filterwarnings("always::pullback.PullbackWarning")
def test_a_workspace_of_which_nothing_is_read_gets_a_warning(command):
    Workspace(factor=5.0).save("other")
    code, printed = command("run", "job.plan", "row=1", "scale=3", "--workspace", "other")
    assert code == 0 and "reads nothing from other, which has names like 'factor'" in printed


def test_a_free_axis_takes_a_value_of_any_size(command):
    Plan(pb.graph.trace(lambda x: {"y": x.mean()}, pb.graph.free(pb.ones(2), n=0))).save("job.plan")
    assert command("run", "job.plan", "x=[1,2,6]") == (0, "y=3.0\n")


def test_python_ops_need_permission(command):
    Plan(pb.graph.trace(lambda: {"y": python_ops.scaled_sine(2)(0.0)})).save("job.plan")
    assert command("run", "job.plan")[0] == 1
    assert command("run", "job.plan", "--allow", python_ops.__name__) == (0, "y=0.0\n")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["missing.plan"], 1, "Error: There is no file missing.plan.\n"),
        ([__file__], 1, "is no plan"),
        (["job.plan", "row=1"], 1, "reads 'scale'"),
        (["job.plan", "row=5", "scale=1"], 1, "from -2 to 1.\n  at test_run.py:"),
        (["job.plan", "--output", "job.plan/out"], 1, "Cannot write"),  # Before anything runs.
        (["job.plan", "rwo=1"], 2, "reads no rwo"),
        (["job.plan", "row"], 2, "is not like lr=0.1"),
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code(command, arguments, code, message):
    found, printed = command("run", *arguments)
    assert (found, message in printed, "typer" in printed) == (code, True, False), printed


def test_a_saved_plan_trains_digits_in_a_process_without_its_source(tmp_path):
    digits_plan.make_plan().save(tmp_path / "digits.plan")
    arguments = [sys.executable, "-X", "importtime", "-m", "pullback", "run", "digits.plan"]
    result = subprocess.run([*arguments, "--seed=0"], cwd=tmp_path, capture_output=True, text=True)
    assert "pullback.plan" in result.stderr
    assert "digits" not in result.stderr and "sklearn" not in result.stderr
    assert float(result.stdout.partition("accuracy=")[2]) >= 0.97
