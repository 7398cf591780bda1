import errno
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem

import pullback as pb
from pullback import optim, train
from pullback._storage.container import Format
from pullback._storage.folder import Folder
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


def test_a_full_disk_surfaces_from_the_writer_and_the_old_snapshot_loads(tmp_path):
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


def test_a_run_folder_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pb.PullbackError, match=r"Cannot use .*file"):
        classifier(tmp_path / "file").fit(epochs=1)
    with pytest.raises(pb.PullbackError, match="Cannot open nonsense://run"):
        classifier("nonsense://run").fit(epochs=1)


class PutOnly(MemoryFileSystem):
    """A store with no append, no copy and no rename."""

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        return super()._open(path, mode, **options)

    mv = cp_file = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("putonly://"))


@pytest.fixture
def put_only_url():
    fsspec.register_implementation("putonly", PutOnly, clobber=True)
    yield "putonly://runs/a"
    PutOnly().rm("/runs", recursive=True)


@pytest.fixture
def s3_url(monkeypatch):
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    options = {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": "http://{}:{}".format(*server.get_host_and_port()),
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    try:
        fsspec.filesystem("s3").mkdir("bucket")
        yield "s3://bucket/runs/a"
    finally:
        server.stop()


@pytest.mark.parametrize("store", ["put_only_url", "s3_url"])
@pytest.mark.draws
def test_logs_snapshots_and_resume_work_in_an_object_store(request, store):
    url = request.getfixturevalue(store)
    snapshots = train.Snapshots(train.Every(steps=4), keep=2)
    classifier(url, snapshots).fit(steps=14)
    steps = []
    spy = at("after_step", lambda learner: steps.append(learner.step))
    resumed = fitted(classifier(url, snapshots, spy), epochs=2)
    assert (steps[0], outcome(resumed)) == (15, outcome(fitted(classifier(), epochs=2)))
    folder = Folder(url)
    assert folder.names() == ["curves.png", "log.jsonl", "snapshots"]
    assert (len(folder.names("snapshots")), len(folder.read("log.jsonl").splitlines())) == (2, 2)

    classifier(url, resume=False).fit(steps=1)
    assert (resumed_step(url), resumed_step(f"{url}/earlier-1")) == (1, 20)


SAMPLE = Path(__file__).with_name("snapshot-version-1.safetensors")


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


def test_the_stored_sample_of_version_1_resumes(tmp_path):
    (tmp_path / "snapshots").mkdir()
    shutil.copy(SAMPLE, tmp_path / "snapshots/run-000001-step-3.safetensors")
    learner, steps = sample_learner(tmp_path), []
    learner.callbacks.append(at("after_step", lambda _: steps.append(learner.step)))
    learner.fit(epochs=2)
    # The velocities are 1, 2.5, 2.25 and 3.125, so the weights are 1, 0.5, -0.75, -1.875, -3.4375.
    assert (steps, float(learner.model.w), learner.callbacks[0].batches) == ([4], -3.4375, 4)
    assert [row["train/loss"] for row in learner.history] == [(1 + 1) / 2, (-0.75 - 3.75) / 2]


def test_a_newer_version_is_refused_and_no_older_snapshot_is_used_instead(tmp_path):
    classifier(tmp_path).fit(epochs=2)
    newer = Format("snapshot", FORMAT.version + 1)
    newer.write(snapshots_in(tmp_path)[-1], {}, {"x": np.zeros(1)})
    with pytest.raises(ValueError, match=rf"(?s)version {newer.version}.*Upgrade Pullback"):
        resumed_step(tmp_path)
