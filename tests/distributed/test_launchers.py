"""Launchers' variables, and `pullback launch` on scripts that never meet."""

import os
import signal
import sys
import time

import pytest
from typer.testing import CliRunner

import pullback as pb
from pullback._base.system import machine
from pullback._cli import app
from pullback._cluster import gpus, waiting
from pullback._cluster.errors import RankError
from pullback._cluster.launchers import Address, Membership, membership
from tests.distributed.jobs import LAUNCH, finished, start


def variables(text):
    return dict(pair.split("=") for pair in text.split())


TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=1234"
SLURM = (
    "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=6 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=3 SLURM_JOB_ID=7"
)
OPEN_MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"


@pytest.mark.parametrize(
    ("text", "numbers", "host"),
    [
        (TORCHRUN, (5, 8, 1, 4), "node1"),
        (f"{SLURM} {TORCHRUN}", (5, 8, 1, 4), "node1"),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=8", (5, 8, 1, 8), "127.0.0.1"),
        (f"{SLURM} SLURM_STEP_NODELIST=gpu[03-04,09]-ib,cpu7", (3, 6, 1, 2), "gpu03-ib"),
        (f"{SLURM} SLURM_STEP_NODELIST=a,b[1,2]", (3, 6, 1, 2), "a"),
        (f"{SLURM} SLURM_STEP_NODELIST=a SLURM_STEP_NUM_NODES=1", (3, 6, 1, 6), "127.0.0.1"),
        (f"{SLURM} SLURM_STEP_NODELIST=a WORLD_SIZE=6 MASTER_ADDR=a", (3, 6, 1, 2), "a"),
        (f"{SLURM} RANK=3 WORLD_SIZE=6 MASTER_ADDR=b", (3, 6, 1, 2), "b"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2 WORLD_SIZE=4", (1, 4, 1, 2), None),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", (1, 4, 1, 4), "127.0.0.1"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2", (1, 4, 1, 2), None),
        (f"{OPEN_MPI} PULLBACK_COORDINATOR=[2001:db8::1]:80", (1, 4, 1, 1), "2001:db8::1"),
    ],
)
def test_a_rank_finds_its_place(text, numbers, host):
    found = membership(variables(text))
    assert found[:4] == numbers
    assert (found.coordinator and found.coordinator.host) == host


def test_the_port_is_not_torchruns_own_and_differs_between_slurm_jobs():
    assert membership(variables(TORCHRUN)).coordinator == Address("node1", 1235)
    jobs = [membership(variables(f"{SLURM} SLURM_JOB_ID={job}")) for job in range(5)]
    assert len({job.coordinator.port for job in jobs}) == 5


@pytest.mark.parametrize(
    "text",
    ["", "WORLD_SIZE=4", "SLURM_NTASKS=4 SLURM_PROCID=0", f"{SLURM} PULLBACK_WORLD_SIZE=1"],
)
def test_a_process_is_alone(text):
    assert membership(variables(text)) == Membership()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("RANK=8", "rank 8 of 8"),
        ("RANK=x", "RANK must be a whole number"),
        ("WORLD_SIZE=0", "WORLD_SIZE must be a whole number from 1"),
        ("PULLBACK_COORDINATOR=node1", "a host and a port"),
        ("PULLBACK_COORDINATOR=node1:70000", "a host and a port"),
    ],
)
def test_bad_variables_are_named(change, message):
    with pytest.raises(pb.PullbackError, match=message):
        membership(variables(f"{TORCHRUN} {change}"))


@pytest.mark.parametrize(
    ("allowed", "ranks", "pinned", "share"),
    [(16, 4, False, 4), (8, 4, False, 2), (2, 4, False, 1), (4, 4, True, 4), (16, 4, True, 4)],
)
def test_ranks_share_out_the_cores(monkeypatch, allowed, ranks, pinned, share):
    monkeypatch.setattr("pullback._base.system.machine.cores", lambda: allowed)
    monkeypatch.setattr("pullback._base.system.machine.host_cores", lambda: 16)
    assert Membership(local_size=ranks, is_pinned=pinned).cores() == share


@pytest.mark.parametrize(
    ("binding", "allowed", "cpuset", "share"),
    [
        ("", 16, "", 4),
        ("SLURM_CPU_BIND_LIST=0xFFFF,0xFFFF,0xFFFF,0xFFFF", 16, "", 4),
        ("SLURM_CPU_BIND_LIST=0x000F,0x00F0,0x0F00,0xF000", 4, "0-15", 4),
        ("SLURM_CPU_BIND_LIST=0x00FF,0x00FF,0xFF00,0xFF00", 8, "0-7,8-15", 4),
    ],
)
def test_four_ranks_share_16_of_128_cores(monkeypatch, tmp_path, binding, allowed, cpuset, share):
    (tmp_path / "cpuset.cpus.effective").write_text(cpuset)
    for name in ("_PROCESSORS", "_CGROUP"):
        monkeypatch.setattr(machine, name, tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    job = variables(f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 {binding}")
    assert membership(job).cores() == share


@pytest.mark.parametrize(
    ("has_terminal", "task", "size"),
    [(True, 1, 1), (False, 1, 4), (True, os.getpid(), 4)],
    ids=["shell", "no terminal", "the script is the task"],
)
def test_a_script_in_sruns_interactive_shell_works_alone(monkeypatch, has_terminal, task, size):
    monkeypatch.setattr("pullback._base.system.terminal.is_attached", lambda: has_terminal)
    job = f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=40000 SLURM_TASK_PID={task}"
    assert membership(variables(job)).size == size


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("", 1),
        ("CUDA_VISIBLE_DEVICES=4,5", 1),
        ("CUDA_VISIBLE_DEVICES=5", 0),
        ("CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_PER_TASK=1", 0),
        ("CUDA_VISIBLE_DEVICES=0", None),
        ("CUDA_VISIBLE_DEVICES=0,1 SLURM_LOCALID=2", None),
        ("SLURM_LOCALID=2", None),
    ],
)
def test_each_rank_has_its_own_gpu_or_an_error(monkeypatch, tmp_path, text, number):
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / name).touch()
    monkeypatch.setattr("pullback._base.system.machine._DEVICES", tmp_path)
    own = membership(job := variables(f"{SLURM} RANK=3 WORLD_SIZE=6 MASTER_ADDR=a {text}"))
    if number is None:
        with pytest.raises(RankError, match="each rank needs its own"):
            gpus.require_one(own, job)
    else:
        gpus.require_one(own, job)
        assert gpus.number_for(own, job) == number


def test_a_long_wait_says_so_once_and_a_short_one_does_not(monkeypatch, capsys):
    monkeypatch.setattr(waiting, "_TICK_SECONDS", 0.01)
    with waiting.Wait("short", 1000):
        time.sleep(0.05)
    with waiting.Wait("long", 0):
        while not (said := capsys.readouterr().err):
            time.sleep(0.01)
        time.sleep(0.05)
    assert said.strip() + capsys.readouterr().err.strip() == "long"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n 0 a.py", "--processes"),
        ("-n 2 missing.py", "no script 'missing.py'"),
        ("-n 2 --hosts 2 a.py", "need --host-rank"),
        ("-n 2 --host-rank 1 a.py", "must be below"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    result = CliRunner().invoke(app, ["launch", *arguments.split()], env={"COLUMNS": "200"})
    assert result.exit_code == 2
    assert message in result.output


def test_a_rank_that_will_not_stop_is_killed_and_arguments_pass_untouched(tmp_path):
    (script := tmp_path / "stubborn.py").write_text(
        "import os, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "if os.environ['PULLBACK_RANK'] == '1':\n"
        "    sys.exit(f'rank one got {sys.argv[1:]}')\n"
        "time.sleep(1000)\n"
    )
    process = finished(start(*LAUNCH, "-n", 2, script, "-n", "a b", "--help"))
    assert process.returncode == 1
    assert "rank one got ['-n', 'a b', '--help']" in process.stderr
    assert "rank 1 failed with exit code 1" in process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux ends children with their parent.")
def test_ranks_end_with_a_launcher_that_is_killed(tmp_path):
    (script := tmp_path / "idle.py").write_text("import time\nprint('up')\ntime.sleep(1000)\n")
    process = start(*LAUNCH, "-n", 1, script)
    assert process.stdout.readline() == "up\n"
    process.kill()
    assert finished(process).returncode == -signal.SIGKILL  # It returns when the pipes close.
