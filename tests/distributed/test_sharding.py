"""Sharded jobs of real processes on `xla-cpu`, against one process on the native back end."""

import os
import re
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._backends.buffer import Buffer
from pullback._backends.sharded import Partition
from pullback._cli.inspect import inspect
from pullback._graph.types import TensorType
from pullback.train._resume.store import FORMAT
from tests.distributed import sharded
from tests.distributed.jobs import LAUNCH, assert_alike, finished, results_in, start
from tests.models.tiny import checkpoint

ROUNDING = 2e-5
NAMES = {
    2: ["everything", "paused", "pretrained", "noisy", "mistakes", "data_parallel"],
    3: ["everything", "paused"],
}


def launch(count, folder, *names, options=(), **variables):
    folder.mkdir(exist_ok=True)
    command = *LAUNCH, "-n", count, *options, "-m", sharded.__name__, folder, *names
    process = finished(start(*command, PULLBACK_DEVICE="xla-cpu", **variables))
    assert process.returncode == 0, process.stderr
    return types.SimpleNamespace(folder=folder, ranks=results_in(folder), process=process)


def each(job, name):
    return [results[name] for results in job.ranks]


def test_sharded_jobs_of_two_and_three_ranks(tmp_path, subtests):
    sharded.paused(tmp_path / "1", steps=1)
    sizes = {"vocab_size": 67, "hidden_size": 64, "intermediate_size": 65}
    pb.random.seed(0)
    checkpoint(tmp_path / "checkpoint", "llama", tie_word_embeddings=True, **sizes)
    jobs = {count: launch(count, tmp_path / str(count), *names) for count, names in NAMES.items()}
    for name, check in globals().items():
        if name.startswith("check_that_"):
            with subtests.test(name):
                (folder := tmp_path / name / "job").mkdir(parents=True)
                check(jobs, folder)


def check_that_callbacks_metrics_files_and_uneven_sizes_equal_one_process(jobs, folder):
    alone = sharded.everything(folder)
    for job in jobs.values():
        assert job.process.stderr == ""
        first, *others = each(job, "everything")
        assert_alike(first, alone, ROUNDING)
        assert_alike(others, [first] * len(others), 0)


def check_that_a_snapshot_resumes_on_another_number_of_ranks_and_on_one(jobs, folder):
    """One process began the run, and two ranks and then three went on with it."""
    for step, job in enumerate(jobs.values()):
        assert re.search(rf"/paused.* at epoch {step}, step {step}\.", job.process.stdout)
    assert [len(each(job, "paused")[0]["history"]) for job in jobs.values()] == [1, 2]
    unbroken = sharded.paused(folder, steps=100)
    assert_alike(sharded.paused(jobs[3].folder, steps=100), unbroken, ROUNDING)


def check_that_a_checkpoint_is_tuned_and_saved_as_in_one_process(jobs, folder):
    alone = sharded.pretrained(folder, jobs[2].folder.parent / "checkpoint")
    assert_alike(each(jobs[2], "pretrained"), [alone] * 2, ROUNDING)
    (snapshot,) = (jobs[2].folder / "lora/snapshots").glob("run-*")
    listed = FORMAT.load(snapshot)[0]["parts"]["tensors"]
    assert any("KeepBest" in name for name in listed)
    assert {group for _, _, group in listed.values()} == {"frozen"}  # So they are written once.


def check_that_a_killed_ranks_job_ends_at_the_unbroken_result(jobs, folder):
    job = launch(2, folder, "noisy", options=["--max-restarts", 1], ACCIDENTS="SIGKILL@5")
    assert "rank 1 was ended by signal 9" in job.process.stderr
    assert "at epoch 1, step 4." in job.process.stdout
    assert_alike(each(job, "noisy"), each(jobs[2], "noisy"), 0)
    ours, theirs = (
        sorted(x.name for x in (y.folder / "noisy/snapshots").iterdir()) for y in (job, jobs[2])
    )
    assert ours == theirs
    # For each rank, a file for each snapshot that is kept, and one of frozen weights.
    parts = [name for name in ours if name.startswith("part-")]
    steps = {name.rpartition("-")[2] for name in ours if name.startswith("run-")}
    assert len(parts) == 2 * (len(steps) + 1)


def check_that_a_snapshot_which_lacks_a_part_does_not_count(jobs, folder):
    shutil.copytree(jobs[2].folder / "noisy", folder / "noisy")
    files = sorted((folder / "noisy/snapshots").iterdir(), key=lambda x: x.stat().st_mtime_ns)
    [x for x in files if x.name.startswith("part-")][-1].unlink()
    with pytest.warns(pb.PullbackWarning, match=r"lacks a part.*Going back to .*step-6"):
        alone = sharded.noisy(folder)
    assert_alike(alone["history"], each(jobs[2], "noisy")[0]["history"], 1e-3)


def check_that_mistakes_are_errors_that_say_what_to_do(jobs, folder):
    for found in each(jobs[2], "mistakes"):
        assert "the model is on 'cpu'" in found["native"]
        assert "PULLBACK_DEVICE=xla-cpu" in found["native"]
        assert "must get the same batches" in found["own batches"]
        assert "Rank 1 does not see what rank 0 writes" in found["own folders"]
        assert "rank 0 is at a read of sharded tensor" in found["alone"]
        assert "must run on all ranks" in found["alone"]
        for message in found["own inputs"]:
            assert "the same inputs, but a float32 (2, 63) differs" in message
        np.testing.assert_array_equal(found["same inputs"], [(sharded.SAMPLE - 1).sum(0)] * 2)


def check_that_a_data_parallel_step_is_one_launch_if_the_parts_are_alike(jobs, folder):
    alone = sharded.data_parallel(folder)
    for found in each(jobs[2], "data_parallel"):
        assert_alike(found["outcome"], alone["outcome"], ROUNDING)
        assert found["launches"][0] == ["Fused"]
        assert set(found["launches"][1]) == {"Executable"}  # The parts have 2 samples and 1.


def test_each_of_four_ranks_holds_a_quarter_of_the_state_and_never_the_whole_model(tmp_path):
    weights = 16 * (512 * 512 + 512) * 4
    for found in each(launch(4, tmp_path, "held"), "held"):
        # One process holds at least the weights and Adam's two moments. Ours has gradients too.
        assert 0.25 * 3 * weights <= found["state"] <= 0.35 * 3 * weights
        assert found["most on the host"] < 0.3 * weights
        for how in ("created", "loaded", "resumed"):
            assert found[f"{how} on the device"] < 0.1 * weights, how
            assert found[how] < weights, how  # On xla-cpu this includes the rank's own parts.


@pytest.mark.parametrize("shape", [(4096,), (67, 65), (3, 3, 32, 32), (5, 1001), (2,) * 13])
@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_parts_of_a_tensor_make_up_the_whole(monkeypatch, shape, count):
    whole = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 1
    partition, parts = Partition.of(TensorType(shape, whole.dtype), count), []
    for rank in range(count):
        monkeypatch.setattr("pullback._cluster.rank", rank)
        parts.append((part := partition.own_part(Buffer.copy_of(whole))).view().copy())
        assert part.type == partition.part_type
    joined, padding = np.split(
        np.concatenate(parts, partition.axis), [shape[partition.axis]], partition.axis
    )
    np.testing.assert_array_equal(joined, whole)
    assert not padding.any()


def test_the_stored_sample_resumes_in_one_process(tmp_path):
    shutil.copytree(Path(__file__).with_name("sharded-version-1"), tmp_path / "snapshots")
    learner = sharded.sample_learner(tmp_path, np.zeros_like(sharded.SAMPLE))
    learner.fit(steps=2)
    np.testing.assert_array_equal(learner.model.weight, sharded.SAMPLE - 2)  # Each gradient is 1.
    np.testing.assert_array_equal(learner.model.kept.weight, -sharded.SAMPLE)


def test_inspect_names_a_snapshots_parts_and_takes_none_for_a_snapshot(tmp_path, capsys):
    shutil.copytree(Path(__file__).with_name("sharded-version-1"), tmp_path / "snapshots")
    *parts, snapshot = sorted((tmp_path / "snapshots").iterdir())
    inspect(str(tmp_path))
    assert "part-" not in capsys.readouterr().out
    inspect(str(snapshot))
    assert sorted(re.findall(r"part-\w+", capsys.readouterr().out)) == [x.stem for x in parts]
    inspect(str(parts[0]))
    assert "part of a snapshot" in capsys.readouterr().out


def test_weights_that_wait_to_be_read_never_come_from_a_newer_file(tmp_path, monkeypatch):
    monkeypatch.setattr("pullback._cluster.size", 2)
    first, second = (nn.Linear(63, 67, bias=False) for _ in range(2))
    path, other = tmp_path / "weights.safetensors", tmp_path / "other.safetensors"
    nn.save_weights(first, other)
    first.weight = pb.asarray(sharded.SAMPLE)
    nn.save_weights(first, path)
    nn.load_weights(first, path)
    nn.save_weights(second, path)  # This makes a new file, and the old one stays readable.
    np.testing.assert_array_equal(first.weight, sharded.SAMPLE)
    os.utime(path, (0, 0))  # The clock may not tick before the copy.
    nn.load_weights(second, path)
    shutil.copyfile(other, path)
    with pytest.raises(OSError, match=r"weights\.safetensors was overwritten"):
        np.asarray(second.weight)


def test_shard_is_a_switch():
    with pytest.raises(TypeError, match="shard must be True or False"):
        sharded.learner_of(sharded.loader(), shard="zero3")
