"""The logs as a run in MLflow."""

import contextlib
import importlib.util
import os
import re
import time
from collections.abc import Iterator
from typing import Any

from pullback._base.errors import ArgumentError, MissingExtraError, StorageError
from pullback._base.extras import install_command
from pullback._base.redaction import raise_from, redacted
from pullback.train._reporters.scalars import ReadPosition, Scalars
from pullback.train._reporters.tracker import Tracker

_TAG = "pullback.run"
_MOST_METRICS, _LONGEST_NAME, _LONGEST_VALUE = 1000, 250, 500  # What MLflow takes in one request.
# By default, one request to a server that is down would hold up training for four minutes.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class MLflow(Tracker):
    """Log a run's settings and rows to MLflow. A resumed run continues the same MLflow run.

    `tracking_uri` and `experiment` default to MLflow's own, and `name` to the run folder's.
    MLflow's telemetry is off, unless its variable `MLFLOW_DISABLE_TELEMETRY` says otherwise.

    The attribute `run_id` lets you log anything else. Only the steps that the server lacks are
    sent, and `resume=False` starts a new MLflow run. Characters that MLflow refuses in a name
    become `_`. Telemetry is also left alone if you imported `mlflow` earlier.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
    ) -> None:
        if importlib.util.find_spec("mlflow") is None:
            raise MissingExtraError(
                "MLflow is not installed.", hint=f"Run: {install_command('mlflow')}"
            )
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._uri, self._name = tracking_uri, name
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        self._folder_name: str | None = None
        self._latest: dict[str, int] | None = None  # The last step that the store has of each name.
        self.run_id: str | None = None  # MLflow's, for logging anything else.

    def before_fit(self, run: Any) -> None:
        self._folder_name = run.folder and run.folder.url.partition("?")[0].rpartition("/")[2]
        super().before_fit(run)

    def start(self, run_id: str, settings: dict[str, Any]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        with self._requests():
            client = self._client = MlflowClient(self._uri)
            known = client.get_experiment_by_name(self._experiment)
            number = known.experiment_id if known else client.create_experiment(self._experiment)
            if earlier := client.search_runs([number], f"tags.`{_TAG}` = '{run_id}'"):
                client.update_run((run := earlier[0]).info.run_id, status="RUNNING")
            else:
                name = self._name or self._folder_name
                run = client.create_run(number, tags={_TAG: run_id}, run_name=name)
            self.run_id, self._latest = run.info.run_id, None
            if not run.data.metrics:
                self._cursor = ReadPosition()  # It may be another store than the last time.
            if not run.data.params:
                texts = {_key(name): str(x)[:_LONGEST_VALUE] for name, x in settings.items()}
                client.log_batch(run.info.run_id, params=[Param(*x) for x in texts.items()])

    def log(self, values: dict[str, float], step: int) -> None:
        self._log_all([(step, values)])

    def finish(self, failed: bool) -> None:
        with self._requests():
            self._client.set_terminated(str(self.run_id), "FAILED" if failed else "FINISHED")

    def _send(self, rows: list[Scalars]) -> None:
        self._log_all(rows)
        for row in rows:
            self._cursor.advance(*row)

    def _log_all(self, rows: list[Scalars]) -> None:
        """The store says what it has, since a kill or a lost answer may come after it took rows."""
        from mlflow.entities import Metric

        with self._requests():
            latest, self._latest, run_id = self._latest, None, str(self.run_id)
            if latest is None:
                stored = self._client.get_run(run_id).data.to_proto().metrics
                latest = {x.key: x.step for x in stored}
            now = round(time.time() * 1000)
            metrics = [
                Metric(key, float(value), now, step)
                for step, values in rows
                for name, value in values.items()
                if step > latest.get(key := _key(name), -1)
            ]
            for start in range(0, len(metrics), _MOST_METRICS):
                self._client.log_batch(run_id, metrics[start : start + _MOST_METRICS])
            self._latest = latest

    @contextlib.contextmanager
    def _requests(self) -> Iterator[None]:
        """A server that is away is worth another try. Anything else is a mistake to mend."""
        from mlflow.exceptions import MlflowException

        os.environ.update(added := {k: x for k, x in _IMPATIENT.items() if k not in os.environ})
        try:
            yield
        except MlflowException as error:
            status = error.get_http_status_code()  # type: ignore[no-untyped-call]
            is_away = status >= 500 or status == 429
            text = redacted(f"Cannot log to MLflow: {error.message}", self._uri or "")
            raise_from((StorageError if is_away else ArgumentError)(text), error, self._uri or "")
        finally:
            for name in added:
                del os.environ[name]


def _key(name: str) -> str:
    """MLflow refuses other characters, and a name that is not a normal relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:_LONGEST_NAME].split("/")
    return "/".join(part.strip(". ") or "_" for part in parts)
