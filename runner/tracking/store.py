"""Opens an MLflow store: the embedded SQLite one, or the user's."""

import os
import re
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from runner.job import Tracking
from runner.tracking import relocate

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
ARTIFACTS = "mlartifacts"
CONNECT_S = 7
# By default, a server that is down blocks a call for minutes. The user's own values win.
_PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "6"}
_DEFAULTS = _PATIENCE | {
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_RESPECT_RETRY_AFTER_HEADER": "false",
    # A notebook's kept connection would write to a database that has been deleted since.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class SettingError(ValueError):
    """The store cannot be used as it was named, and waiting will not help."""


def database(output_dir: Path, uri: str | None = None) -> Path:
    """The file of a SQLite URI, or else of the embedded store."""
    if uri and uri.startswith("sqlite:"):
        return Path(uri.removeprefix("sqlite:///")).absolute()
    return output_dir.absolute() / "mlflow.db"


def sqlite_uri(path: Path) -> str:
    # No more than needed: older MLflow makes a folder of the quoted name.
    return "sqlite:///" + re.sub("[%?]", lambda match: quote(match[0]), str(path))


def import_mlflow() -> Any:
    os.environ.update(_DEFAULTS | dict(os.environ) | NO_TELEMETRY)
    import mlflow

    return mlflow


def client(uri: str) -> Any:
    return import_mlflow().MlflowClient(uri)


def open_experiment(tracking: Tracking, output_dir: Path) -> tuple[Any, str]:
    """Returns a client and the experiment's id, creating the store and experiment if needed."""
    uri, name, artifacts = tracking.uri, tracking.experiment, output_dir.absolute() / ARTIFACTS
    if uri and "***" in uri:
        raise SettingError("its password was not stored; give the whole address again")
    if uri and uri.startswith("databricks") and name and not name.startswith("/"):
        raise SettingError(
            f"Databricks needs an absolute experiment name, not '{name}'; set "
            f"tracking.experiment=/Users/<your login>/{name}"
        )
    if uri and not uri.startswith("sqlite:"):
        is_server = uri.startswith(("http", "databricks"))
        return _within_deadline(tracking, None if is_server else artifacts.as_uri())
    path = database(output_dir, uri)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise SettingError(f"{path.parent} is read-only")
    if not os.access(output_dir, os.W_OK):
        artifacts = path.with_name(ARTIFACTS)
    # Two processes that create a database at once corrupt it, and so does an interrupt.
    with FileLock(path.with_name(f".{path.name}.lock")):
        for leftover in path.parent.glob(".*.partial*"):
            if leftover.name.startswith(f".{path.name}."):
                leftover.unlink()
        if not path.exists():
            partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
            try:
                client(sqlite_uri(partial)).search_experiments()
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        relocate.follow(path, artifacts)
        opened, number = _experiment(client(sqlite_uri(path)), tracking, artifacts.as_uri())
        if number == "0" and not uri:
            relocate.adopt_default(path, artifacts)
        return opened, number


def create_once(create: Callable[[], Any], find: Callable[[], Any]) -> Any:
    """Retries a creation, which MLflow does not: a request that fails may have taken effect.

    `find` tells whether it has, or whether another command was quicker.
    """
    from mlflow.exceptions import MlflowException

    retries, tried = int(os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"]), 0
    while True:
        try:
            return create()
        except MlflowException as error:
            if found := find():
                return found
            if error.get_http_status_code() < 500 or tried >= retries:
                raise
        time.sleep(tried)
        tried += 1


def _experiment(store: Any, tracking: Tracking, artifacts: str | None) -> tuple[Any, str]:
    name, number = tracking.experiment, tracking.experiment_id
    if number is not None:
        try:
            experiment = store.get_experiment(str(number))
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            raise SettingError(f"it has no experiment with the id {number}") from None
        if name not in (None, experiment.name):
            raise SettingError(f"the experiment {number} is '{experiment.name}', not '{name}'")
    elif not (experiment := store.get_experiment_by_name(name)):
        # The tag makes the UI open on the runs, and not on its pages for traces.
        kind = {"mlflow.experimentKind": "custom_model_development"}
        experiment = create_once(
            lambda: store.get_experiment(store.create_experiment(name, artifacts, kind)),
            lambda: store.get_experiment_by_name(name),
        )
    if experiment.lifecycle_stage != "active":
        raise SettingError(f"the experiment '{experiment.name}' was deleted")
    return store, experiment.experiment_id


def _within_deadline(tracking: Tracking, artifacts: str | None) -> tuple[Any, str]:
    """Connects in a thread, since a database driver has no timeout of its own."""
    outcome: Future[tuple[Any, str]] = Future()

    def connect() -> None:
        try:
            outcome.set_result(_experiment(client(str(tracking.uri)), tracking, artifacts))
        except Exception as error:
            outcome.set_exception(error)

    import_mlflow()
    seconds = CONNECT_S
    if any(os.environ[name] != default for name, default in _PATIENCE.items()):
        retries, timeout = (int(os.environ[name]) for name in _PATIENCE)
        seconds += (retries + 1) * timeout
    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds} s")
    return outcome.result()
