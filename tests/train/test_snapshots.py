import contextlib
import errno
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import pullback as pb
from pullback import nn, optim, train
from pullback._storage.container import Format
from pullback._storage.folder import Folder
from pullback.train._resume import store, values
from pullback.train._resume.store import FORMAT
from tests.train.toy import at, at_step, classifier, fitted, outcome, scalar_learner, snapshots_in


def steps_in(run_dir):
    return [int(path.stem.rpartition("-")[2]) for path in snapshots_in(run_dir)]


def resumed_step(run_dir):
    learner = classifier(run_dir)
    learner.fit(epochs=0)
    return learner.step


@pytest.mark.parametrize(
    ("callbacks", "kept"),
    [
        ([], [20, 30, 33]),
        ([train.Snapshots(train.Every(steps=8), keep=2)], [32, 33]),
        ([train.Snapshots(train.Every(steps=8), keep=None)], [8, 16, 24, 32, 33]),
    ],
)
def test_retention_keeps_the_newest(tmp_path, callbacks, kept):
    classifier(tmp_path, *callbacks).fit(steps=33)
    assert steps_in(tmp_path) == kept


def with_losses(*losses):
    """Set the column `cost` of each epoch."""
    return at("after_epoch", lambda x: x.history[-1].update(cost=losses[x.epoch - 1]))


@pytest.mark.parametrize("stops", [[5], [2, 4, 5]])
@pytest.mark.parametrize(
    ("series", "kept"),
    [
        ([(train.Best("cost"), 1)], [2, 5]),
        ([(train.Best("cost"), 1), (train.Every(epochs=1), 2)], [2, 4, 5]),
        ([(train.Every(epochs=1), 2), (train.At(epochs=[1, 2]), None)], [1, 2, 4, 5]),
        ([(train.Every(epochs=1), 1), (train.Every(epochs=3), None)], [3, 5]),
    ],
)
def test_each_series_prunes_only_its_own(tmp_path, series, kept, stops):
    for epochs in stops:
        callbacks = [with_losses(3, 1, 2, 2, 2), *(train.Snapshots(*each) for each in series)]
        scalar_learner([1], callbacks=callbacks, run_dir=tmp_path).fit(epochs)
    assert steps_in(tmp_path) == kept


def test_two_series_of_the_same_objects_keep_their_own(tmp_path):
    triggers = train.Best("cost"), train.Every(epochs=1)
    series = [train.Snapshots(trigger, keep=1, only=["model"]) for trigger in triggers]
    scalar_learner([1], callbacks=[with_losses(3, 1, 2, 2), *series], run_dir=tmp_path).fit(4)
    assert [path.stem[-6:] for path in sorted(tmp_path.glob("*/model-*"))] == ["step-2", "step-4"]


def test_what_a_script_kept_outlasts_a_script_that_keeps_less(tmp_path):
    scalar_learner([1], callbacks=[train.Snapshots(keep=None)], run_dir=tmp_path).fit(2)
    scalar_learner([1], callbacks=[train.Snapshots(keep=1)], run_dir=tmp_path).fit(5)
    assert steps_in(tmp_path) == [1, 2, 5]


def test_a_large_snapshot_is_waited_for_and_then_holds_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MOST_HELD", 0)
    monkeypatch.setattr(values, "MOST_HELD", 0)
    holders, write = [], Format.write
    monkeypatch.setattr(Format, "write", lambda *arguments: (time.sleep(0.05), write(*arguments)))

    def count(learner):
        value = learner.model[0].weight._node.value
        holders.append(sys.getrefcount(value) + sys.getrefcount(learner.model[0].weight._node))

    def counts(run_dir, *callbacks, in_a_trial=False):
        holders.clear()
        learner = fitted(classifier(run_dir, *callbacks), steps=1)
        learner.callbacks.append(at("before_batch", count))
        with learner.isolated() if in_a_trial else contextlib.nullcontext():
            learner.fit(steps=4)
        return holders.copy(), outcome(learner)

    plain = counts(None)
    assert counts(tmp_path, train.Snapshots(train.Every(steps=1))) == plain
    assert counts(None, in_a_trial=True) == (plain[0], outcome(fitted(classifier(), steps=1)))


def test_chosen_objects_are_a_series_of_their_own_that_safetensors_reads(tmp_path):
    learner = classifier(tmp_path, train.Snapshots(train.At(steps=[5, 20]), only=["model"]))
    learner.fit(epochs=2)
    assert steps_in(tmp_path) == [10, 20]
    _, last = sorted(tmp_path.glob("snapshots/model-*"))
    weights = {name: x.tolist() for name, x in safetensors.numpy.load_file(last).items()}
    assert weights == {f"model.{path}": x.tolist() for path, x in pb.leaves(learner.model).items()}
    with pytest.raises(ValueError, match="no object 'net'"):
        classifier(tmp_path, train.Snapshots(only=["net"])).fit(epochs=3)


def test_training_goes_on_during_a_write_and_the_file_holds_one_step(tmp_path, monkeypatch):
    moved_on, write = threading.Event(), Format.write

    def late_write(*arguments):
        assert moved_on.wait(60)
        write(*arguments)

    monkeypatch.setattr(Format, "write", late_write)
    release = at("after_batch", lambda _: moved_on.set(), at_step(19))
    classifier(tmp_path, release, train.Snapshots(train.At(steps=3))).fit(epochs=2)
    snapshots_in(tmp_path)[-1].unlink()
    assert outcome(fitted(classifier(tmp_path), steps=3)) == outcome(fitted(classifier(), steps=3))


def flipped(position):
    def damage(content):
        at = position(content)
        return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        flipped(lambda content: 1),
        flipped(lambda content: content.index(b"epoch") + 9),
        flipped(lambda content: len(content) - 5),
    ],
)
def test_a_damaged_snapshot_gives_a_warning_and_the_one_before(tmp_path, damage):
    classifier(tmp_path).fit(epochs=2)
    older, newest = snapshots_in(tmp_path)
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(pb.PullbackWarning, match="step-20.safetensors is damaged"):
        assert resumed_step(tmp_path) == 10
    older.write_bytes(damage(older.read_bytes()))
    with pytest.raises(pb.PullbackError, match="No snapshot can be read"):
        resumed_step(tmp_path)


@pytest.mark.posix
def test_a_full_disk_surfaces_from_the_writer_and_the_old_snapshot_loads(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    classifier().fit(epochs=1)  # Compile first, so that only the snapshot meets the limit.
    classifier(tmp_path, train.Snapshots(keep=1)).fit(epochs=1)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot write .*step-20") as raised:
            classifier(tmp_path, train.Snapshots(keep=1)).fit(epochs=50)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert [path.name[-19:] for path in (tmp_path / "snapshots").iterdir()] == [
        "step-10.safetensors"
    ]
    assert resumed_step(tmp_path) == 10


def test_a_second_process_is_refused_but_only_during_fit(tmp_path):
    script = "import sys; from tests.train import toy; toy.classifier(sys.argv[1]).fit(epochs=0)"
    results = []

    def second_process(_=None):
        command, root = [sys.executable, "-c", script, tmp_path], Path(__file__).parents[2]
        results.append(subprocess.run(command, cwd=root, capture_output=True, text=True))

    classifier(tmp_path, at("after_epoch", second_process)).fit(epochs=1)
    second_process()
    assert [result.returncode for result in results] == [1, 0]
    assert "another run is using it" in results[0].stderr


def test_a_finished_run_removes_what_a_kill_kept_it_from_pruning(tmp_path, monkeypatch):
    def names(folder):
        scalar_learner([1], callbacks=[train.Snapshots(keep=1)], run_dir=folder).fit(epochs=2)
        return [path.name for path in snapshots_in(folder)]

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "remove", lambda folder, name: None)
        assert len(names(tmp_path / "killed")) == 2
    assert names(tmp_path / "killed") == ["run-000002-step-2.safetensors"]


def test_a_run_folder_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pb.PullbackError, match=r"Cannot use .*file"):
        classifier(tmp_path / "file").fit(epochs=1)
    with pytest.raises(pb.PullbackError, match="Cannot open nonsense://run"):
        classifier("nonsense://run").fit(epochs=1)


class Tally(train.Callback):
    def __init__(self):
        self.batches = 0

    def after_batch(self, learner):
        self.batches += 1


def sample_learner(run_dir):
    """The stored sample is this learner's snapshot after `fit(steps=3)`, in its second epoch."""
    learner = scalar_learner([1], [2], callbacks=[Tally()], run_dir=run_dir)
    learner.optimizer = optim.SGD(lr=0.5, momentum=0.5)
    return learner


@pytest.mark.parametrize("version", range(1, FORMAT.version + 1))
def test_the_stored_sample_of_each_version_resumes(tmp_path, version):
    (tmp_path / "snapshots").mkdir()
    sample = Path(__file__).with_name(f"snapshot-version-{version}.safetensors")
    shutil.copy(sample, tmp_path / "snapshots/run-000001-step-3.safetensors")
    learner, steps = sample_learner(tmp_path), []
    learner.callbacks.append(at("after_step", lambda _: steps.append(learner.step)))
    learner.fit(epochs=2)
    # The velocities are 1, 2.5, 2.25 and 3.125, so the weights are 1, 0.5, -0.75, -1.875, -3.4375.
    assert (steps, float(learner.model.w), learner.callbacks[0].batches) == ([4], -3.4375, 4)
    assert [row["train/loss"] for row in learner.history] == [(1 + 1) / 2, (-0.75 - 3.75) / 2]


def two_stages(run_dir, *callbacks):
    """`run-version-1/` is this script's folder, stopped by an error in step 15."""
    only = train.Snapshots(train.Every(epochs=1), keep=1, only=["model"])
    learner = classifier(run_dir, train.KeepBest(restore=False), only, *callbacks, model=small)
    learner.fit(epochs=1)
    learner.optimizer.lr /= 2
    learner.fit(epochs=3)
    return learner


def small():
    return nn.Sequential(nn.Dropout(0.25), nn.Linear(4, 3))


def test_a_run_folder_of_version_1_resumes_and_goes_on_in_the_newest(tmp_path):
    shutil.copytree(Path(__file__).with_name("run-version-1"), tmp_path, dirs_exist_ok=True)
    steps = []
    resumed = two_stages(tmp_path, at("after_step", lambda learner: steps.append(learner.step)))
    unbroken = two_stages(tmp_path / "unbroken")
    assert (steps, resumed.optimizer.lr) == (list(range(15, 31)), 0.005)
    np.testing.assert_allclose(resumed.model[1].weight, unbroken.model[1].weight, atol=1e-5)
    assert resumed.history == [pytest.approx(row, abs=1e-5) for row in unbroken.history]
    assert len(list(tmp_path.glob("snapshots/model-*"))) == 1
    assert outcome(two_stages(tmp_path)) == outcome(resumed)


def test_a_newer_version_is_refused_and_no_older_snapshot_is_used_instead(tmp_path):
    classifier(tmp_path).fit(epochs=2)
    newer = Format("snapshot", FORMAT.version + 1)
    newer.write(snapshots_in(tmp_path)[-1], {}, {"x": np.zeros(1)})
    with pytest.raises(ValueError, match=rf"(?s)version {newer.version}.*Upgrade Pullback"):
        resumed_step(tmp_path)
