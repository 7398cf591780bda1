import io
import json
import math
import subprocess
import sys

import fsspec
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pullback as pb
from pullback import train
from pullback.train._reporters import curves, history, plots
from tests.train.callbacks.toy import Crash, Scores, crash_at, learner_with


def read(url, name):
    with fsspec.open(f"{url}/{name}") as file:
        return file.read()


def logged(url):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in read(url, "log.jsonl").splitlines()]


def scalars(reader, name):
    return [(event.step, event.value) for event in reader.Reload().Scalars(name)]


def expected_scalars(learner, name):
    return [(row["step"], pytest.approx(row[name])) for row in learner.history]


@pytest.fixture(params=["disk", "memory"])
def url(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"memory://{tmp_path.name}"


@pytest.fixture
def outage(monkeypatch):
    """The next so many writes of a reporter's file to a store in memory fail."""
    store, left = type(fsspec.filesystem("memory")), [0]
    pipe_file = store.pipe_file

    def flaky(self, path, *args, **options):
        if left[0] and path.endswith(("log.jsonl", ".pullback")):
            left[0] -= 1
            raise RuntimeError("Could not connect")  # botocore's errors are no OSError either.
        return pipe_file(self, path, *args, **options)

    monkeypatch.setattr(store, "pipe_file", flaky)
    return left


@pytest.mark.parametrize("failures", [3, 10], ids=["within the fit", "past its end"])
def test_reporters_outlast_an_unreachable_store_and_lose_no_row(outage, failures, tmp_path):
    url, outage[0] = f"memory://{tmp_path.name}", failures
    learner = learner_with(train.TensorBoard(), run_dir=url)
    learner.fit(epochs=3)
    assert logged(url) == learner.history and learner.epoch == 3
    assert read(url, "tensorboard/events.out.tfevents.pullback").count(b"train/loss") == 3


def test_a_store_that_stays_away_is_warned_of_and_the_next_fit_makes_up(
    outage, tmp_path, monkeypatch
):
    monkeypatch.setattr(history, "_PATIENCE", 0)
    url, outage[0] = f"memory://{tmp_path.name}", 100
    with pytest.warns(pb.PullbackWarning, match="Could not connect") as caught:
        learner_with(run_dir=url).fit(epochs=3)
    assert len(caught) == 2
    outage[0] = 0
    learner_with(run_dir=url).fit(epochs=4)
    assert len(logged(url)) == 4


@pytest.mark.draws
def test_the_files_continue_after_a_resume_with_no_row_lost_or_doubled(url, tmp_path):
    def script(step):
        snapshots = train.Snapshots(train.Every(epochs=1), keep=9)
        learner = learner_with(train.TensorBoard(), snapshots, crash_at(step), run_dir=url)
        learner.fit(epochs=5)
        return learner

    with pytest.raises(Crash):
        script(14)
    # Without its newest snapshots, the run is as after a kill: the log is ahead of them.
    store, folder = fsspec.url_to_fs(url)
    for path in sorted(store.ls(f"{folder}/snapshots", detail=False))[2:]:
        store.rm(path)
    assert len(logged(url)) == 3
    with pytest.raises(Crash):
        script(9)
    assert len(logged(url)) == 2

    learner, unbroken = script(None), learner_with()
    unbroken.fit(epochs=5)
    assert logged(url) == unbroken.history
    drawn = curves.draw(unbroken.history, ["train/loss", "valid/loss"])
    assert read(url, "curves.png") == plots.as_png(drawn)
    store.get(f"{folder}/tensorboard", str(tmp_path / "copy"), recursive=True)
    reader = EventAccumulator(str(tmp_path / "copy"), purge_orphaned_data=False)
    assert scalars(reader, "valid/loss") == expected_scalars(learner, "valid/loss")


def test_a_running_tensorboard_sees_new_rows(tmp_path):
    learner = learner_with(train.TensorBoard(), run_dir=tmp_path)
    learner.fit(epochs=1)
    reader = EventAccumulator(str(tmp_path / "tensorboard"))
    assert len(scalars(reader, "train/loss")) == 1
    (path,) = (tmp_path / "tensorboard").iterdir()
    with path.open("rb") as held_open:
        learner.fit(epochs=3)
        assert held_open.read() == path.read_bytes()
    assert scalars(reader, "train/loss") == expected_scalars(learner, "train/loss")


def test_values_that_are_not_finite_are_logged_as_null(tmp_path):
    learner_with(Scores(math.nan, math.inf, 1.5), run_dir=tmp_path).fit(epochs=3)
    assert [row["cost"] for row in logged(tmp_path)] == [None, None, 1.5]


def test_the_log_is_current_when_the_next_epoch_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "monotonic", lambda: 1.0)
    counts = []

    def count(event, learner):
        if event == train.Event.BEFORE_EPOCH:
            counts.append(len(logged(tmp_path)))

    learner_with(count, run_dir=tmp_path).fit(epochs=3)
    assert counts == [0, 1, 2]


def test_a_slow_file_skips_epochs_but_not_the_last(tmp_path, monkeypatch):
    written = []

    class Slow(history.HistoryFile):
        def _write(self, run):
            written.append(run.epoch)

    monkeypatch.setattr(history, "monotonic", lambda: float(len(written)))
    learner_with(Slow(), run_dir=tmp_path).fit(epochs=5)
    assert written == [1, 5]


def test_curves_pair_training_with_validation_and_show_names_as_text():
    odd = r"_$\frac{$"
    rows = [
        {"epoch": 1, "step": 4, "train/loss": 3.0, "valid/loss": 4.0},
        {"epoch": 2, "step": 8, "train/loss": 2.0, "valid/loss": 2.5, odd: 7.0},
    ]
    figure = curves.draw(rows, history.chosen_names(rows, None))
    loss, other = figure.axes
    assert [line.get_xydata().tolist() for line in loss.lines] == [
        [[1, 3], [2, 2]],
        [[1, 4], [2, 2.5]],
    ]
    assert [other.get_title(), other.get_legend().get_texts()[0].get_text()] == [odd, odd]
    assert Image.open(io.BytesIO(plots.as_png(figure))).format == "PNG"


@pytest.mark.draws
def test_given_curves_replace_the_default(tmp_path):
    learner = learner_with(train.Curves(["valid/loss"]), run_dir=tmp_path)
    learner.fit(epochs=2)
    drawn = curves.draw(learner.history, ["valid/loss"])
    assert read(tmp_path, "curves.png") == plots.as_png(drawn)


@pytest.mark.parametrize("kind", [train.Curves, train.TensorBoard])
def test_a_file_needs_a_run_folder(kind):
    with pytest.raises(pb.PullbackError, match=r"(?s)has none.*run_dir"):
        learner_with(kind())


@pytest.mark.parametrize("kind", [train.Curves, train.PrintedTable])
def test_a_misspelt_name_gives_a_warning(kind, tmp_path):
    with pytest.warns(pb.PullbackWarning, match="'val/loss'.*valid/loss"):
        learner_with(kind(["val/loss"]), run_dir=tmp_path).fit(epochs=1)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match='pip install "tensorboardx>'):
        train.TensorBoard()


def test_importing_loads_no_library_of_a_reporter():
    heavy = {"matplotlib", "rich", "tensorboardX", "IPython", "urllib.request"}
    code = f"import sys, pullback.train; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_callback_may_put_notes_and_tensors_in_a_row(tmp_path, capsys):
    class Notes(train.Callback):
        def after_epoch(self, learner):
            learner.history[-1].update(note="warm", scale=pb.asarray(0.5))

    learner_with(Notes(), train.TensorBoard(), train.PrintedTable(), run_dir=tmp_path).fit(epochs=1)
    assert capsys.readouterr().out.split()[-3:-1] == ["warm", "0.5000"]
    assert [(row["note"], row["scale"]) for row in logged(tmp_path)] == [("warm", 0.5)]
    reader = EventAccumulator(str(tmp_path / "tensorboard"))
    assert [value for _, value in scalars(reader, "scale")] == [0.5]
