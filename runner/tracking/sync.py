"""`sync`: logs the stored results that MLflow lacks."""

import dataclasses
import os
from pathlib import Path

from runner.job import DEFAULT_EXPERIMENT, Tracking
from runner.reporting import ranking, stored
from runner.result import Result
from runner.system.progress import show
from runner.tracking import addresses
from runner.tracking.tracker import Tracker, tracking_of


def sync(local: stored.Stored, output_dir: Path, uri: str | None, experiment: str | None) -> bool:
    """Prints what it did for each store, and returns whether all of them are complete."""
    named = uri or os.environ.get("MLFLOW_TRACKING_URI")

    def destination(result: Result) -> Tracking:
        own = tracking_of(result).destination
        if experiment or own == Tracking(own.uri, DEFAULT_EXPERIMENT):
            own = Tracking(own.uri, experiment).with_experiment()
        return dataclasses.replace(own, uri=named or own.uri)

    is_complete = True
    for tracking, results in ranking.grouped(local.results, destination).items():
        if not named and (problem := _why_not(tracking.uri)):
            show(f"{tracking.uri!r}: {problem} To log there, give the address with --uri.")
            is_complete = False
            continue
        tracker = Tracker(tracking, output_dir, is_named=bool(named))
        tracker.connect()
        logged = tracker.log_missing(results, local.folders)
        for folder, group in ranking.grouped(results, lambda r: local.folders[r.id].parent).items():
            tracker.attach_report(folder, group)
        is_complete &= not tracker.has_failed
        state = "the rest are missing" if tracker.has_failed else "none is missing"
        target = f"{tracker.location} ({tracking.experiment or tracking.experiment_id})"
        show(f"{target}: logged {logged} of {len(results)}; {state}.")
    return is_complete


def _why_not(uri: str | None) -> str | None:
    if uri and "***" in uri:
        return "its password was not stored."
    if uri and not addresses.may_contact(uri):
        return "you have not used this store here, and it would get your credentials."
    return None
