"""Snapshots share one file of the weights that are frozen."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import pullback as pb
from pullback import nn, train
from pullback._storage import uploads
from pullback._storage.folder import Folder
from pullback.train._resume import frozen
from pullback.train._resume.store import FORMAT
from tests.train.toy import at, at_step, classifier, fitted, outcome, scalar_learner, snapshots_in

WIDTH = 192
BODY = 4 * WIDTH * WIDTH


def adapted():
    layers = nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH), nn.relu, nn.Linear(WIDTH, 3)
    return nn.add_lora(nn.Sequential(*layers), rank=2, dropout=0.1)


def learner_in(run_dir, *callbacks, **options):
    return classifier(run_dir, *callbacks, model=adapted, **options)


def frozen_in(run_dir):
    return [name for name in Folder(run_dir).names("snapshots") if name.startswith("frozen-")]


def test_every_kind_of_snapshot_shares_one_file_and_resumes_to_the_bit(tmp_path):
    def callbacks():
        series = [
            train.Snapshots(train.Every(steps=4), keep=None, only=x) for x in (None, ["model"])
        ]
        return train.KeepBest(restore=False), *series

    learner_in(tmp_path, *callbacks()).fit(steps=14)
    (shared,) = tmp_path.glob("snapshots/frozen-*")
    written = shared.stat().st_ino
    resumed = fitted(learner_in(tmp_path, *callbacks()), epochs=2)
    unbroken = fitted(learner_in(tmp_path / "unbroken", *callbacks()), epochs=2)
    assert outcome(resumed) == outcome(unbroken)
    best = [each.callbacks[0].weights["1.weight"].tolist() for each in (resumed, unbroken)]
    assert best[0] == best[1]
    others = set(tmp_path.glob("snapshots/*")) - {shared}
    assert len(others) > 10 and max(path.stat().st_size for path in others) < BODY / 2
    assert shared.stat().st_ino == written
    stored = safetensors.numpy.load_file(shared)
    np.testing.assert_array_equal(stored["model.1.weight"], resumed.model[1].weight)


def drifting(run_dir):
    """Its frozen weights change twice, and are then trained."""

    def change(learner):
        learner.model[1].weight *= 0.5

    callbacks = [
        at("after_step", change, lambda learner: learner.step in (2, 4)),
        at("after_step", lambda learner: learner.model.unfreeze(), at_step(6)),
        train.Snapshots(train.Every(steps=1), keep=2),
    ]
    return learner_in(run_dir, *callbacks)


def test_a_file_lasts_as_long_as_a_snapshot_needs_it_wherever_the_run_stops(tmp_path, monkeypatch):
    """The folder is copied after each change to it, as a kill would leave it."""
    numbers = itertools.count()

    def copying(change):
        def changed(folder, name, *arguments):
            change(folder, name, *arguments)
            if name.startswith("snapshots/"):
                copy = tmp_path / f"killed-{next(numbers)}"
                shutil.copytree(tmp_path / "run/snapshots", copy / "snapshots")

        return changed

    with monkeypatch.context() as patch:
        for name in ("write_with", "remove"):
            patch.setattr(Folder, name, copying(getattr(Folder, name)))
        expected = outcome(fitted(drifting(tmp_path / "run"), steps=8))
    copies = list(tmp_path.glob("killed-*"))
    assert {len(frozen_in(copy)) for copy in copies} == {0, 1, 2}
    for copy in copies:
        for path in snapshots_in(copy):
            frozen.SnapshotFile(Folder(copy), f"snapshots/{path.name}", FORMAT, verify=True)
        assert outcome(fitted(drifting(copy), steps=8)) == expected
        assert frozen_in(copy) == []


def test_the_end_of_a_stage_keeps_its_frozen_weights(tmp_path):
    def script():
        learner = fitted(learner_in(tmp_path, train.Snapshots(keep=1)), epochs=1)
        first = outcome(learner)[0]
        nn.merge_lora(learner.model)[3].unfreeze()
        return first, outcome(fitted(learner, epochs=3))

    assert script() == script()
    assert len(frozen_in(tmp_path)) == 2


@pytest.mark.parametrize("fault", ["missing", "damaged", "another"])
def test_a_bad_file_is_an_error_that_names_it(tmp_path, fault):
    learner_in(tmp_path).fit(steps=1)
    (path,) = tmp_path.glob("snapshots/frozen-*")
    content = path.read_bytes()
    path.unlink()
    if fault == "damaged":
        path.write_bytes(content[:-4] + b"oops")
    elif fault == "another":
        frozen.FROZEN.write(path, None, {"model.1.weight": np.ones(3)})
    with pytest.raises(pb.PullbackError, match=f"No snapshot can be read.*{path.name}"):
        learner_in(tmp_path).fit(steps=2)
    learner_in(tmp_path, resume=False).fit(steps=1)
    assert path.read_bytes() == content


@pytest.mark.filterwarnings("ignore:.*unreachable.*tried again")
def test_a_remote_folder_gets_the_file_after_an_outage_and_loses_it_when_done(
    put_only_url, outage, tmp_path
):
    is_on, was_met = outage
    learner = drifting(put_only_url)
    learner.callbacks.append(
        at("after_step", lambda _: was_met.wait(60) and is_on.clear(), at_step(5))
    )
    learner.fit(steps=5)
    assert len(frozen_in(put_only_url)) == 1
    resumed = fitted(drifting(put_only_url), steps=10)
    assert outcome(resumed)[0] == outcome(fitted(drifting(tmp_path), steps=10))[0]


@pytest.mark.filterwarnings("ignore:.*unreachable.*tried again")
def test_a_store_that_stays_away_names_the_frozen_file_too(
    put_only_url, outage, monkeypatch, tmp_path
):
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(OSError, match=r"(?s)kept at .*run-.*Also copy .*frozen-"):
        learner_in(put_only_url).fit(steps=1)


def sample_learner(run_dir):
    """`frozen-version-1/` has its snapshots after `fit(steps=1)`, split though they are small."""
    learner = scalar_learner([1], run_dir=run_dir)
    learner.model.kept = nn.Linear(1, 1, bias=False).freeze()
    return learner


def test_the_stored_sample_resumes(tmp_path):
    shutil.copytree(Path(__file__).with_name("frozen-version-1"), tmp_path / "snapshots")
    model = fitted(sample_learner(tmp_path), steps=2).model
    assert (float(model.w), float(model.kept.weight)) == (1 - 2, 7)
