"""`sync`: logs the stored results that MLflow lacks."""

import dataclasses
import os
from pathlib import Path

from runner.errors import RefusedError
from runner.job import DEFAULT_EXPERIMENT, Tracking
from runner.reporting import stored
from runner.reporting.groups import grouped
from runner.result import Result
from runner.system import cache
from runner.system.progress import printable, say, show
from runner.tracking import store
from runner.tracking.tracker import NAMED_STORES, Tracker, tracking_of

_CREDENTIALS = ("TOKEN", "USERNAME", "PASSWORD", "AUTH", "AWS_SIGV4", "CLIENT_CERT_PATH")


def sync(local: stored.Stored, output_dir: Path, uri: str | None, experiment: str | None) -> bool:
    """Prints what it did for each store, and returns whether all of them are complete."""
    named = uri or os.environ.get("MLFLOW_TRACKING_URI")
    by_store = grouped(local.results, lambda r: _destination(r, named, experiment))
    is_complete = True
    for tracking, results in by_store.items():
        if not named and (problem := _why_not(tracking.uri)):
            show(f"{tracking.uri!r}: {problem} To log there, give the address with --uri.")
            is_complete = False
            continue
        tracker = Tracker(tracking, output_dir, is_named=bool(named))
        logged = tracker.log_missing(results, local.folders)
        for folder, group in grouped(results, lambda r: local.folders[r.id].parent).items():
            tracker.attach_report(folder, group)
        is_complete &= not tracker.has_failed
        state = "the rest are missing" if tracker.has_failed else "none is missing"
        target = f"{tracker.location} ({tracking.experiment or tracking.experiment_id})"
        show(printable(f"{target}: logged {logged} of {len(results)}; {state}."))
    return is_complete


def tracker_of(result: Result, folder: Path) -> Tracker:
    """For the store that holds the result in `folder`. Raises RefusedError where that is unsafe."""
    named = os.environ.get("MLFLOW_TRACKING_URI")
    stored_uri = tracking_of(result).uri
    is_usable = stored_uri and not _why_not(stored_uri)
    tracking = _destination(result, None if is_usable else named, None)
    if tracking.uri != named and (problem := _why_not(tracking.uri)):
        raise RefusedError(f"{tracking.uri!r}: {problem} Name it in MLFLOW_TRACKING_URI.")
    return Tracker(tracking, _output_dir(result, folder), is_named=tracking.uri == named)


def log(result: Result, folder: Path) -> None:
    """Logs a result that was made from stored ones, to their store."""
    try:
        tracker_of(result, folder).log(result, folder, "")
    except RefusedError as error:
        say(f"Warning: This result is not in MLflow. {error} 'python -m runner sync' logs it.")


def _output_dir(result: Result, folder: Path) -> Path:
    """The folder with the embedded store. The results may have been moved since they were made."""
    around = (path for path in folder.absolute().parents if store.database(path).exists())
    return next(around, Path(str(result.config.get("output_dir", "outputs"))).expanduser())


def _destination(result: Result, uri: str | None, experiment: str | None) -> Tracking:
    place = tracking_of(result).destination
    if experiment or place == Tracking(place.uri, DEFAULT_EXPERIMENT):
        place = Tracking(place.uri, experiment).with_experiment()
    return dataclasses.replace(place, uri=uri or place.uri)


def _why_not(uri: str | None) -> str | None:
    """Why a store that a result names may not be contacted. The result may be someone else's."""
    if uri and "***" in uri:
        return "its password was not stored."
    if not uri or uri.startswith("sqlite:") or cache.is_approved(NAMED_STORES, uri.rstrip("/")):
        return None
    in_variables = any(os.environ.get(f"MLFLOW_TRACKING_{name}") for name in _CREDENTIALS)
    in_files = any((Path.home() / name).exists() for name in (".mlflow/credentials", ".netrc"))
    # Database drivers and Databricks find credentials in many more places.
    if in_variables or in_files or not uri.startswith(("http://", "https://")):
        return "you have not used this store here, and it would get your credentials."
    return None
