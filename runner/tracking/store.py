"""Opens an MLflow store: the embedded SQLite one, or the user's."""

import os
import threading
import uuid
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
CONNECT_S = 7
# By default, a server that is down blocks a call for minutes.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "6",
    # A notebook's kept connection would write to a database that has been deleted since.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def database(output_dir: Path) -> Path:
    return output_dir.absolute() / "mlflow.db"


def sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def _import_mlflow() -> Any:
    os.environ.update(_DEFAULTS | dict(os.environ) | NO_TELEMETRY)
    import mlflow

    return mlflow


def client(uri: str) -> Any:
    return _import_mlflow().MlflowClient(uri)


def open_experiment(uri: str | None, name: str, output_dir: Path) -> tuple[Any, str]:
    """Returns a client and the experiment's id, creating the store and experiment if needed."""
    artifacts = (output_dir.absolute() / "mlartifacts").as_uri()
    if uri and not uri.startswith("sqlite:"):
        is_server = uri.startswith(("http", "databricks"))
        return _within_deadline(uri, name, None if is_server else artifacts)
    path = Path(uri.removeprefix("sqlite:///")).absolute() if uri else database(output_dir)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Two processes that create a database at once corrupt it, and so does an interrupt.
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
            try:
                client(sqlite_uri(partial)).search_experiments()
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        return _experiment(client(sqlite_uri(path)), name, artifacts)


def _experiment(store: Any, name: str, artifacts: str | None) -> tuple[Any, str]:
    if not store.get_experiment_by_name(name):
        try:
            # The tag makes the UI open on the runs, and not on its pages for traces.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            store.create_experiment(name, artifact_location=artifacts, tags=kind)
        except Exception:
            if not store.get_experiment_by_name(name):  # otherwise another command created it
                raise
    experiment = store.get_experiment_by_name(name)
    if experiment.lifecycle_stage != "active":
        raise ValueError(f"the experiment '{name}' was deleted; set tracking.experiment")
    return store, experiment.experiment_id


def _within_deadline(uri: str, name: str, artifacts: str | None) -> tuple[Any, str]:
    """Connects in a thread, since a database driver has no timeout of its own."""
    outcome: Future[tuple[Any, str]] = Future()

    def connect() -> None:
        try:
            outcome.set_result(_experiment(client(uri), name, artifacts))
        except Exception as error:
            outcome.set_exception(error)

    _import_mlflow()
    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(CONNECT_S)
    if not outcome.done():
        raise TimeoutError(f"no answer within {CONNECT_S} s")
    return outcome.result()
