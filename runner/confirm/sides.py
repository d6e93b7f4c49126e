"""Turns a stored result back into the job that made it."""

import copy
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from runner.config.compose import compose_jobs
from runner.config.options import job_yaml
from runner.errors import RefusedError, UnsupportedError
from runner.job import Job
from runner.reporting.confirmation import Key
from runner.result import Measurement, Result
from runner.sweep.resume import Matcher

# What must read back as it did in the stored job.
_OBSERVED = ("device", "dtype", "threads", "quantization", "revision", "served_model")


@dataclass
class Side:
    label: str
    result: Result
    is_baseline: bool = False

    @property
    def key(self) -> Key:
        return Key(self.result.id, self.is_baseline)

    @property
    def stored(self) -> Measurement:
        if "speedup" not in self.result.metrics:
            return self.result
        return self.result.side("baseline" if self.is_baseline else "candidate")

    @property
    def run_s(self) -> float | None:
        runs = [ms for process in self.stored.samples.get("run_ms", ()) for ms in process]
        return median(runs) / 1000 if runs else None

    def job(self, matcher: Matcher) -> Job:
        """Raises UnsupportedError unless it would run here as it did then."""
        try:
            job = self._composed()
            changes = matcher.changes(job, self.result)
        except RefusedError as error:
            raise UnsupportedError(
                f"{self.label} cannot run here. Confirm from the folder where it ran. ({error})"
            ) from None
        changes.pop("runner_version", None)  # today's runs every side
        if changes:
            raise UnsupportedError(
                f"{self.label} would not run as it did: {'; '.join(changes.values())}. "
                "Run the jobs again here."
            )
        return job

    def _composed(self) -> Job:
        config = copy.deepcopy(self.result.config)
        config["profile"] = False
        if "save_to" in config["workload"]:
            config["workload"]["save_to"] = None
        python = self.result.environment.get("python_executable")
        if python != sys.executable and python and Path(python).exists():
            config["hardware"]["python"] = python
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.yaml")).write_text(job_yaml(config), encoding="utf-8")
            return compose_jobs([f"+experiment={path}"])[0]

    def check(self, measurement: Measurement) -> None:
        """A variable such as OMP_NUM_THREADS may have changed what runs."""
        for key in _OBSERVED:
            then, now = self.stored.observed.get(key), measurement.observed.get(key)
            if then is not None and then != now:
                raise UnsupportedError(
                    f"{self.label} ran with the {key} {then}, and now has {now}. "
                    "Run the jobs again here."
                )
