"""Finds the schemes that a job may use, and the keys that they add to `precision`."""

import dataclasses
from typing import Any

from runner.backends import scheme_choice
from runner.config import options
from runner.inputs import calibration
from runner.job import Job


def precision_keys() -> dict[str, None]:
    """Every scheme's keys, each null, so that Hydra takes an override of one."""
    keys = [key for path in options.files("scheme").values() for key in options.read(path)]
    return {str(key): None for key in keys if key not in ("_target_", "name", "defaults")}


def with_schemes(job: Job, installed: list[dict[str, Any]]) -> Job:
    """Returns the job with its `scheme_options`. Raises RefusedError for a key that none has.

    A scheme in ./conf, or one that shares its class with another, counts only where it is named.
    The job also gets its `calibrations`, so that a bad file is refused before any job starts.
    """
    sides = [job, job.as_baseline()] if job.reference else [job]
    by_name = {option["name"]: option for option in installed}
    for name in {side.precision.recipe for side in sides}:
        if name and name not in by_name and name in options.files("scheme"):
            by_name[name] = options.load("scheme", name) | {"name": name}
    job = dataclasses.replace(job, scheme_options=list(by_name.values()))
    for side in sides:
        scheme_choice.check_keys(dataclasses.replace(job, precision=side.precision))
    sources = filter(None, (side.get(calibration.KEY) for side in sides))
    return dataclasses.replace(job, calibrations={one: calibration.read(one) for one in sources})
