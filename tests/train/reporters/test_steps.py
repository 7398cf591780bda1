"""Rows within an epoch, and all that follows them."""

import http.server
import json
import math
import shutil
import threading

import fsspec
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pullback as pb
from pullback import optim, train
from pullback.train._reporters import curves, history, plots
from tests.helpers import counting
from tests.train.callbacks.toy import BATCHES, Crash, Line, crash_at, descent, learner_with
from tests.train.reporters.test_files import read, scalars, url  # noqa: F401
from tests.train.toy import at, classifier, fitted, outcome, scalar_learner


def rows_in(folder):
    return list(map(json.loads, read(folder, "steps.jsonl").splitlines()))


def every(steps):
    return train.Log(train.Every(steps=steps))


def losses(steps):
    weights = [np.zeros((3, 1)), *descent(steps)]
    return [np.mean((x @ w - y) ** 2) for w, (x, y) in zip(weights[:-1], BATCHES * 9, strict=False)]


@pytest.fixture
def no_lag(monkeypatch):
    monkeypatch.setattr(history, "_SHORTEST_LAG", 0)
    monkeypatch.setattr(history, "_PAUSE_FACTOR", 0)


def kill(folder, step):
    """Leave a folder as if the snapshots after a step had not been taken."""
    store, root = fsspec.url_to_fs(str(folder))
    for path in store.ls(f"{root}/snapshots", detail=False):
        if int(path.rpartition("-")[2].partition(".")[0]) > step:
            store.rm(path)


def test_a_row_has_the_means_since_the_last_even_across_epochs_and_fits(tmp_path):
    learner = learner_with(every(3), run_dir=tmp_path)
    learner.fit(steps=5)
    learner.fit(epochs=3)
    means = np.reshape(losses(12), (4, 3)).mean(1)
    assert rows_in(tmp_path) == [
        {"step": 3 * n, "lr": 0.05, "train/loss": pytest.approx(x, rel=1e-5)}
        for n, x in enumerate(means, 1)
    ]
    assert learner.history == fitted(learner_with(), epochs=3).history


def test_the_rate_is_the_one_that_the_last_update_used(tmp_path):
    def halve(learner):
        learner.optimizer.lr /= 2

    scalar_learner([1], [1], callbacks=[at("after_step", halve), every(1)], run_dir=tmp_path).fit(2)
    assert [row["lr"] for row in rows_in(tmp_path)] == [1, 0.5, 0.25, 0.125]

    groups = {"weight": {"lr": 0.5}}
    learner = learner_with(every(2), run_dir=tmp_path / "scheduled", accumulate=2)
    learner.optimizer = optim.SGD(lambda updates: updates / 8, groups=groups)
    learner.fit(epochs=2)
    found = [(x["step"], x["lr"], x["lr/weight"]) for x in rows_in(tmp_path / "scheduled")]
    assert found == [(2, 1 / 8, 0.5), (4, 3 / 8, 0.5)]


def test_a_spike_or_a_nan_spoils_only_its_own_row(tmp_path):
    learner = scalar_learner([1e30], [1], [math.nan], [2], callbacks=[every(1)], run_dir=tmp_path)
    learner.model.freeze()
    learner.fit(epochs=1)
    assert [row["train/loss"] for row in rows_in(tmp_path)] == [pytest.approx(1e30), 1, None, 2]


def test_a_hand_written_loop_logs_its_reports_and_each_optimizers_rate(tmp_path):
    model, first, second = Line(), optim.SGD(0.5), optim.SGD(0.25)
    objects = {"model": model, "first": first, "second": second}
    run = train.Run(objects, tmp_path, callbacks=[every(2)], progress=False)
    for _ in run.batches(BATCHES, epochs=1):
        for each in (first, second):
            each.update(model, pb.gradient(lambda m: m.weight.sum(), model))
        train.report(count=run.step)
    rates = {"lr/first": 0.5, "lr/second": 0.25}
    assert rows_in(tmp_path) == [{"step": n, **rates, "train/count": n - 1.5} for n in (2, 4)]


def test_rows_cost_no_program_and_a_trial_writes_none(tmp_path, followed_calls):
    learner = classifier(tmp_path, every(3), valid=None, metrics=[train.accuracy, train.F1()])
    learner.fit(epochs=1)
    with learner.isolated():
        learner.fit(epochs=2)
    followed_calls.clear()
    with counting() as counts:
        learner.fit(epochs=2)
    assert (counts.compiled_runs, counts.compilations, followed_calls) == (10, 0, [])
    assert [row["step"] for row in rows_in(tmp_path)] == [3, 6, 9, 12, 15, 18]
    assert list(rows_in(tmp_path)[0]) == ["step", "lr", "train/loss", "train/accuracy", "train/f1"]


class Notes(train.Tracker):
    def __init__(self, heard, failures=()):
        self.heard, self.failures, self.handle = heard, list(failures), threading.Lock()

    def start(self, run_id, settings):
        self.heard.setdefault("starts", []).append((run_id, settings["optimizer.lr"]))

    def log(self, values, step):
        if step in self.failures:
            self.failures.remove(step)
            raise ConnectionError("The tracker is away.")
        self.heard.setdefault("rows", []).append((step, values))

    def finish(self, failed):
        self.heard.setdefault("ends", []).append(failed)


@pytest.mark.parametrize("is_prompt", [True, False], ids=["written", "unwritten"])
def test_a_kill_between_rows_loses_and_repeats_none(url, tmp_path, is_prompt, request):  # noqa: F811
    if is_prompt:
        request.getfixturevalue("no_lag")

    def script(folder, heard, *more):
        snapshots = train.Snapshots(train.Every(steps=1), keep=None)
        callbacks = every(3), train.TensorBoard(), Notes(heard), snapshots, *more
        return outcome(fitted(learner_with(*callbacks, run_dir=folder), epochs=4))

    heard, unbroken = {}, {}
    for crash, survivor in [(11, 7), (14, 10)]:
        with pytest.raises(Crash):
            script(f"{url}/run", heard, crash_at(crash))
        kill(f"{url}/run", survivor)
        with fsspec.open(f"{url}/run/steps.jsonl", "ab") as file:
            file.write(b'{"step": 1')
    assert script(f"{url}/run", heard) == script(tmp_path / "unbroken", unbroken)
    assert read(f"{url}/run", "steps.jsonl") == read(tmp_path / "unbroken", "steps.jsonl")
    assert heard["rows"] == unbroken["rows"]
    assert [step for step, _ in heard["rows"]] == [3, 4, 6, 8, 9, 12, 12, 15, 16]
    assert (len(set(heard["starts"])), heard["ends"]) == (1, [True, True, False])

    store, root = fsspec.url_to_fs(f"{url}/run")
    store.get(f"{root}/tensorboard", str(tmp_path / "copy"), recursive=True)
    reader = EventAccumulator(str(tmp_path / "copy"), purge_orphaned_data=False)
    expected = [(x["step"], pytest.approx(x["train/loss"])) for x in rows_in(f"{url}/run")]
    assert scalars(reader, "train/loss") == expected
    assert [step for step, _ in scalars(reader, "train_epoch/loss")] == [4, 8, 12, 16]


def test_followers_are_current_within_an_epoch(tmp_path, no_lag):
    heard, counts = {}, []
    look = at("before_batch", lambda x: counts.append(len(heard.get("rows", ()))))
    learner_with(Notes(heard), every(1), look, run_dir=tmp_path).fit(steps=3)
    assert counts == [0, 1, 2]


def test_a_tracker_that_is_away_gets_its_rows_later_and_needs_no_folder():
    heard = {}
    learner = fitted(learner_with(Notes(heard, failures=[8, 8, 12])), epochs=3)
    assert [{"step": step, **values} for step, values in heard["rows"]] == learner.history


def test_a_new_start_is_a_new_run_and_another_interval_keeps_the_earlier_rows(tmp_path):
    heard = {}
    learner = fitted(learner_with(every(2), Notes(heard), run_dir=tmp_path), epochs=1)
    learner.callbacks[0] = every(1)
    learner.fit(steps=6)
    assert [row["step"] for row in rows_in(tmp_path)] == [2, 4, 5, 6]
    learner_with(every(4), Notes(heard), run_dir=tmp_path, resume=False).fit(epochs=1)
    assert (len(rows_in(tmp_path)), len(rows_in(tmp_path / "earlier-1"))) == (1, 4)
    first, second, third = (run_id for run_id, _ in heard["starts"])
    assert first == second != third


def test_mistakes_are_named(tmp_path):
    with pytest.raises(pb.PullbackError, match="Log writes into the run folder"):
        learner_with(every(1))
    with pytest.raises(pb.PullbackError, match="Expected a trigger"):
        train.Log(50)
    with pytest.raises(pb.PullbackError, match="only one Log"):
        learner_with(every(1), every(2), run_dir=tmp_path).fit(epochs=1)
    learner_with(run_dir=tmp_path).fit(epochs=1)
    with pytest.raises(pb.PullbackError, match="a Log of steps was added"):
        learner_with(every(1), run_dir=tmp_path).fit(epochs=1)


@pytest.mark.draws
def test_curves_show_the_rows_before_any_epoch_ends_and_a_confusion_matrix_after(tmp_path):
    learner = classifier(tmp_path, every(2), metrics=[metric := train.ConfusionMatrix()])
    learner.fit(steps=6)
    names, rows = ["lr", "train/loss"], rows_in(tmp_path)
    series = {name: np.array([(x["step"], x[name]) for x in rows]) for name in names}
    assert read(tmp_path, "curves.png") == plots.as_png(curves.draw([], names, series))
    learner.fit(epochs=1)
    drawn = metric.plot(learner.history[0][name := "valid/confusion_matrix"], f"{name}, epoch 1")
    assert read(tmp_path, "confusion_matrix.png") == plots.as_png(drawn)


def test_a_million_rows_are_drawn_as_a_few_hundred_means_and_no_spike_is_lost():
    pairs = np.stack([np.arange(1e6), np.ones(10**6)], axis=1)
    pairs[123_456, 1] = 51
    (axes,) = curves.draw([], ["train/loss"], {"train/loss": pairs}).axes
    assert len(means := axes.lines[0].get_ydata()) == 400 and means.max() == 1.02
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == 51


@pytest.mark.filterwarnings("ignore:::(mlflow|sqlalchemy|alembic)", "ignore::DeprecationWarning")
def test_mlflow_continues_one_run_in_a_real_store(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    uri, folder = f"sqlite:///{tmp_path}/mlflow.db", tmp_path / "first"

    def script(*more):
        odd = at("after_loss", lambda learner: train.report(**{"a (b)": math.nan}))
        snapshots = train.Snapshots(train.Every(steps=1), keep=None)
        callbacks = every(3), train.MLflow(uri, "lines"), odd, snapshots, *more
        return fitted(learner_with(*callbacks, run_dir=folder), epochs=3)

    with pytest.raises(Crash):
        script(crash_at(2))
    shutil.copy(note := folder / "trackers/MLflow.json", tmp_path / "note")
    with pytest.raises(Crash):
        script(crash_at(10))
    client = mlflow.MlflowClient(uri)
    experiment = client.get_experiment_by_name("lines").experiment_id
    assert [run.info.status for run in client.search_runs([experiment])] == ["FAILED"]
    kill(folder, 5)
    shutil.copy(tmp_path / "note", note)  # As if killed before it could note what it had sent.
    learner = script()

    (run,) = client.search_runs([experiment])
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    assert (run.data.params["optimizer.lr"], run.data.params["batch_size"]) == ("0.05", "8")
    for name, rows in [("train/loss", rows_in(folder)), ("valid/loss", learner.history)]:
        stored = sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, name))
        assert stored == [(row["step"], row[name]) for row in rows]
    assert math.isnan(run.data.metrics["train/a _b_"])
    assert mlflow.telemetry.get_telemetry_client() is None


@pytest.mark.filterwarnings("ignore:::mlflow", "ignore::DeprecationWarning")
def test_training_outlasts_an_mlflow_server_that_fails(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(history, "_PATIENCE", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        tracker = train.MLflow(f"http://me:hunter2secret@127.0.0.1:{server.server_port}")
        with pytest.warns(pb.PullbackWarning, match="Cannot log to MLflow") as caught:
            assert fitted(learner_with(tracker), epochs=2).epoch == 2
        server.shutdown()
    assert not any("hunter2secret" in str(each.message) for each in caught)
