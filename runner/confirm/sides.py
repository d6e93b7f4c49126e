"""Turns a stored result back into the job that made it."""

import contextlib
import copy
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from runner.config import trust
from runner.config.compose import command_of
from runner.config.composer import Composer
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
            with self._composer(self._interpreter) as composer:
                job = command_of(composer).jobs[0]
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

    def check_trust(self, folder: Path) -> None:
        """Raises RefusedError if the result in `folder` would run code that the user has not."""
        with self._composer(None) as composer:
            trust.check(composer, f"The result in '{folder}'", self._interpreter)

    @property
    def _interpreter(self) -> str | None:
        """The one that it ran in, if that is another than ours and still exists."""
        python = self.result.environment.get("python_executable")
        if python and python != sys.executable and Path(str(python)).exists():
            return str(python)
        return None

    @contextlib.contextmanager
    def _composer(self, interpreter: str | None) -> Iterator[Composer]:
        config = copy.deepcopy(self.result.config)
        config["profile"] = False
        if "save_to" in config["workload"]:
            config["workload"]["save_to"] = None
        if interpreter:
            config["hardware"]["python"] = interpreter
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.yaml")).write_text(job_yaml(config), encoding="utf-8")
            yield Composer([f"+experiment={path}"], multirun=True)

    def check(self, measurement: Measurement) -> None:
        """A variable such as OMP_NUM_THREADS may have changed what runs."""
        for key in _OBSERVED:
            then, now = self.stored.observed.get(key), measurement.observed.get(key)
            if then is not None and then != now:
                raise UnsupportedError(
                    f"{self.label} ran with the {key} {then}, and now has {now}. "
                    "Run the jobs again here."
                )
