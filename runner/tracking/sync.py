"""`sync`: logs the stored results that MLflow lacks."""

import os
from pathlib import Path

from runner.job import Tracking
from runner.reporting import ranking, stored
from runner.result import Result
from runner.tracking.tracker import Tracker


def sync(local: stored.Stored, output_dir: Path, uri: str | None, experiment: str | None) -> bool:
    """Prints what it did for each store, and returns whether all of them are complete."""

    def destination(result: Result) -> Tracking:
        config = result.config.get("tracking") or {}
        address = uri or os.environ.get("MLFLOW_TRACKING_URI") or config.get("uri")
        return Tracking(address, experiment or config.get("experiment") or Tracking.experiment)

    is_complete = True
    for tracking, results in ranking.grouped(local.results, destination).items():
        tracker = Tracker(tracking, output_dir)
        if "***" in (tracking.uri or ""):
            print(f"{tracking.uri}: its password was not stored. Give the address with --uri.")
            is_complete = False
            continue
        tracker.connect()
        logged = tracker.log_missing(results, local.folders)
        for folder, group in ranking.grouped(results, lambda r: local.folders[r.id].parent).items():
            tracker.attach_report(folder, group)
        is_complete &= not tracker.has_failed
        state = "the rest are missing" if tracker.has_failed else "none is missing"
        target = f"{tracker.location} ({tracking.experiment})"
        print(f"{target}: logged {logged} of {len(results)}; {state}.")
    return is_complete
