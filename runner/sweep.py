"""Runs a command's jobs in order, and keeps its files and MLflow up to date."""

import json
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from runner.errors import RefusedError
from runner.job import Job
from runner.progress import say
from runner.reporting import frame, grids, markdown, naming
from runner.reporting.tracking import Tracker
from runner.result import Result, write_whole
from runner.session import run_job

# Past this many jobs, rewriting the report after each would add to every job's cost.
_SMALL_SWEEP = 50


class Sweep:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.results: list[Result] = []
        self.folder = _new_folder(Path(jobs[0].output_dir).expanduser())

    def run(self) -> None:
        """An interrupt passes through, and leaves what is finished in `results` and on disk."""
        labels = naming.labels([job.config() for job in self.jobs])
        trackers = {job.tracking: Tracker(job.tracking, self.folder.parent) for job in self.jobs}
        try:
            for number, (job, label) in enumerate(zip(self.jobs, labels, strict=True), 1):
                trackers[job.tracking].connect()
                say(f"[{number}/{len(self.jobs)}] {label}")
                folder = self.folder / f"{number:03}-{_slug(job)}"
                result = run_job(job, folder)
                self.results.append(result)
                reason = f": {result.error}" if result.error else ""
                say(f"  {result.status} after {result.duration_s:.0f} s{reason}")
                self._write_views(all_of_them=number <= _SMALL_SWEEP or number % _SMALL_SWEEP == 0)
                trackers[job.tracking].log(result, folder, label)
        finally:
            self._write_views(all_of_them=True)

    def _write_views(self, all_of_them: bool) -> None:
        if self.results and all_of_them:
            write_whole(self.folder / "results.csv", frame.to_csv(self.results))
            write_whole(self.folder / "report.md", markdown.report(self.results))
        if sizes := grids.batch_sizes(self.results):
            write_whole(self.folder / "batch_sizes.json", json.dumps(sizes, indent=1) + "\n")

    @property
    def succeeded(self) -> bool:
        statuses = {result.status for result in self.results}
        gates_hold = all(result.metrics.get("gate_passed", 1) for result in self.results)
        return "ok" in statuses and not statuses & {"failed", "timeout"} and gates_hold


def plan(jobs: Sequence[Job]) -> list[Result]:
    """A dry run: what each job can tell with no weights. It keeps and tracks nothing."""
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for number, job in enumerate(jobs, 1):
            results.append(result := run_job(job, Path(folder, str(number))))
            if result.error:
                say(f"Job {number} is {result.status}: {result.error}")
            else:
                result.status = "planned"
    return results


def _new_folder(output_dir: Path) -> Path:
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir=output_dir))
        folder.chmod(output_dir.stat().st_mode)
    except OSError as error:
        raise RefusedError(
            f"Cannot write to '{output_dir}': {error.strerror}. Set output_dir to another folder."
        ) from None
    return output_dir / folder.name


def _slug(job: Job) -> str:
    name = f"{Path(job.model.name or job.workload.name).name[:60]}-{job.precision.name}"
    return re.sub(r"[^\w.-]+", "_", name)
