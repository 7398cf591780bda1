"""A fit that a resumed script passes over leaves the model as that fit did."""

import contextlib
import copy
import subprocess
import sys

import pytest

import pullback as pb
from pullback import nn, train
from pullback._storage.reading import StoredFile
from pullback.train._resume import stages
from tests.train.toy import at, classifier, outcome, raising, scalar_learner, snapshots_in


def distilling(run_dir, *callbacks):
    def distil(learner):
        wanted = pb.without_derivative(teacher(learner.inputs))
        learner.loss = learner.loss + pb.mean((learner.outputs - wanted) ** 2)

    learner = classifier(run_dir, train.Snapshots(keep=1), *callbacks)
    learner.fit(epochs=1)
    nn.save_weights(learner.model, run_dir / "first.safetensors")
    teacher, first = copy.deepcopy(learner.model).eval(), (learner.evaluate(), learner.history[:])
    learner.callbacks.append(at("after_loss", distil))
    learner.fit(epochs=3)
    return outcome(learner), first, (run_dir / "first.safetensors").read_bytes()


def test_the_lines_between_two_fits_do_what_they_did_in_the_unbroken_run(tmp_path):
    unbroken = distilling(tmp_path / "unbroken")
    assert distilling(tmp_path / "unbroken") == unbroken
    with pytest.raises(KeyError):
        distilling(tmp_path / "broken", raising(KeyError(), "after_step", lambda x: x.step == 25))
    assert distilling(tmp_path / "broken") == unbroken


TWO_FITS = """
import os, sys
from pullback import train
from tests.train.toy import scalar_learner

learner = scalar_learner([1], callbacks=[train.Curves([])], run_dir=sys.argv[1])
learner.fit(more_epochs=2)
exec(sys.argv[2])
learner.fit(more_epochs=2)
print(learner.epoch, float(learner.model.w))
"""


def test_a_script_that_is_stopped_between_two_relative_goals_adds_each_once(tmp_path):
    def last_line(between):
        command = [sys.executable, "-c", TWO_FITS, tmp_path, between]
        return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1:]

    assert last_line("os.kill(os.getpid(), 9)") == []
    assert "already finished (epoch 2" in last_line("1 / 0")[0]
    assert last_line("") == ["4 -3.0"]
    assert last_line("") == ["6 -5.0"]  # It has ended, so its last call asks for more.


def many_fits(run_dir, reads, **options):
    """Each step takes 1 from the weight."""
    learner = scalar_learner([1], callbacks=[train.Snapshots(keep=1)], run_dir=run_dir, **options)
    weights = []
    for epochs in range(1, 8):
        learner.fit(epochs)
        assert (learner.step, len(learner.history)) == (epochs, epochs)
        weights += [float(learner.model.w)] if epochs in reads else []
    return weights


def test_an_end_is_loaded_only_if_it_is_read(tmp_path, monkeypatch):
    many_fits(tmp_path, ())
    read, read_into = set(), StoredFile.read_into
    spy = lambda file, *rest: (read.add(file.content["step"]), read_into(file, *rest))  # noqa: E731
    monkeypatch.setattr(StoredFile, "read_into", spy)
    assert many_fits(tmp_path, [4]) == [-3]
    assert read == {1, 4, 7}  # The first and the last are probed.


@pytest.mark.parametrize("cause", ["pruned", "deleted"])
def test_reading_an_end_that_is_no_longer_kept_is_an_error(tmp_path, monkeypatch, cause):
    if cause == "pruned":
        monkeypatch.setattr(stages, "_SPACE_FOR_ENDS", 0)
        monkeypatch.setattr(stages, "_FEWEST_ENDS", 6)
    many_fits(tmp_path, ())
    if cause == "deleted":
        snapshots_in(tmp_path)[3].unlink()
    assert len(snapshots_in(tmp_path)) == 6
    assert many_fits(tmp_path, [3, 5, 7]) == [-2, -4, -6]
    with pytest.raises(pb.PullbackError, match=r"(?s)as fit number 4 left it.*strict=False"):
        many_fits(tmp_path, [4])
    assert many_fits(tmp_path, [4], strict=False) == [-6]


def test_a_damaged_end_is_an_error_when_it_is_read(tmp_path):
    many_fits(tmp_path, ())
    path = snapshots_in(tmp_path)[3]
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert many_fits(tmp_path, [5]) == [-4]
    with pytest.raises(pb.PullbackError, match="as fit number 4 left it"):
        many_fits(tmp_path, [4])


def test_a_stage_that_the_script_interrupts_or_that_has_no_work_is_passed_over_alike(tmp_path):
    def script():
        stop = raising(KeyError(), "after_batch", lambda x: x.step == 2)
        learner, weights = scalar_learner([1], callbacks=[stop], run_dir=tmp_path), []
        for epochs in (9, 1, 4):
            with contextlib.suppress(KeyError):
                learner.fit(epochs)
            learner.optimizer.lr *= 2
            learner.model.w += 100
            weights.append(float(learner.model.w))
        return weights

    assert script() == script() == [1 - 2 + 100, 199, 199 - 2 * 4 + 100]
