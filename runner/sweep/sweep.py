"""Runs a command's jobs, and keeps its files and MLflow up to date."""

import json
import platform
import re
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.config.launcher import Launcher
from runner.errors import RefusedError, one_line
from runner.execution import scratch, workers
from runner.job import Job
from runner.reporting import frame, grids, markdown, naming, page, stored
from runner.result import Result, write_whole
from runner.session import run_job
from runner.sweep import launchers, resume
from runner.system.progress import say
from runner.system.redact import redact
from runner.tracking.tracker import Tracker

# Past this many jobs, rewriting the report after each would add to every job's cost.
_SMALL_SWEEP = 50
_POLL_S = 2.0


class Sweep:
    def __init__(self, jobs: Sequence[Job], launcher: Launcher | None = None) -> None:
        self.jobs, self.launcher = jobs, launcher
        self.folder = _new_folder(Path(jobs[0].output_dir).expanduser())
        self._labels = naming.labels([job.config() for job in jobs])
        self._trackers = {job.tracking: Tracker(job.tracking, self.folder.parent) for job in jobs}
        self._done: dict[int, Result] = {}
        self._folders: dict[int, Path] = {}
        self._unpublished: list[int] = []

    @property
    def results(self) -> list[Result]:
        """The finished results, including resumed ones, in job order."""
        return [self._done[index] for index in sorted(self._done)]

    def files(self, name: str) -> list[Path]:
        """Returns the path of this file in each finished job that has it."""
        return [folder / name for folder in self._folders.values() if (folder / name).exists()]

    def run(self) -> None:
        """On an interrupt, finished results stay in `results` and on disk."""
        earlier = self._recover()
        try:
            if self.launcher:
                self._run_with_launcher(self.launcher, earlier)
            else:
                self._run_locally(earlier)
        finally:
            self._write_views(with_reports=True)
            for tracking, tracker in self._trackers.items():
                indices = (i for i in sorted(self._done) if self.jobs[i].tracking == tracking)
                tracker.attach_report(self.folder, [self._done[index] for index in indices])

    def _recover(self) -> list[list[Path]]:
        """On resume, cleans up after a crash, and returns each job's earlier results."""
        if not any(job.resume for job in self.jobs):
            return [[] for _ in self.jobs]
        scratch.remove_abandoned(self.folder.parent)
        earlier = stored.read_and_warn([self.folder.parent])
        for tracking, tracker in self._trackers.items():
            config = redact(vars(tracking))
            results = [r for r in earlier.results if r.config.get("tracking") == config]
            tracker.connect()
            tracker.log_missing(results, earlier.folders)
        return resume.candidates(self.jobs, earlier)

    def _job_folder(self, index: int) -> Path:
        return self.folder / f"{index + 1:03}-{_slug(self.jobs[index])}"

    def _run_locally(self, earlier: list[list[Path]]) -> None:
        matcher, memo = resume.Matcher(), dict[str, Any]()
        for index, job in enumerate(self.jobs):
            self._trackers[job.tracking].connect()
            say(f"[{index + 1}/{len(self.jobs)}] {self._labels[index]}")
            if path := matcher.match(job, earlier[index]):
                self._record(index, stored.load(path), path.parent)
            else:
                folder = self._job_folder(index)
                self._record(index, run_job(job, folder, memo=memo), folder)
            self._publish()

    def _run_with_launcher(self, launcher: Launcher, earlier: list[list[Path]]) -> None:
        folders = [self._job_folder(index) for index in range(len(self.jobs))]
        for tracker in self._trackers.values():
            tracker.connect()
        say(f"Handing {len(folders)} jobs to {launcher.name}. Logs: {self.folder / 'launcher'}")
        ended, reason = threading.Event(), "it ended with no result"

        def follow() -> None:
            while not ended.wait(_POLL_S):
                try:
                    self._collect()
                    # Publishing would disturb the jobs that are being timed on this machine.
                    if all(r.environment.get("host") != platform.node() for r in self.results):
                        self._publish()
                except OSError:
                    return  # the final collection hits the same error, and raises it

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            tasks = list(map(launchers.submission_of, self.jobs, folders, earlier))
            launchers.launch(launcher, tasks, self.folder)
        except Exception as error:
            reason = one_line(error, 200)
        finally:
            ended.set()
            follower.join()
            self._collect()
            self._publish()
        for index in sorted(set(range(len(folders))) - set(self._done)):
            lost = f"{launcher.name} lost this job. Run again with resume=true. ({reason})"
            result = Result(status="failed", error=redact(lost))
            result.config = redact(self.jobs[index].config())
            result.save(folders[index] / stored.NAME)
        self._collect()
        self._publish()

    def _collect(self) -> None:
        for index in sorted(set(range(len(self.jobs))) - set(self._done)):
            path = self._job_folder(index) / stored.NAME
            if (note := path.with_name(launchers.RESUMED)).exists():
                path = Path(note.read_text(encoding="utf-8"))
            if path.exists():
                say(f"[{index + 1}/{len(self.jobs)}] {self._labels[index]}")
                self._record(index, stored.load(path), path.parent)

    def _record(self, index: int, result: Result, folder: Path) -> None:
        self._done[index], self._folders[index] = result, folder
        self._unpublished.append(index)
        is_new = folder == self._job_folder(index)
        when = f"after {result.duration_s:.0f} s" if is_new else f"resumed from {result.started_at}"
        where = f" on {host}" if self.launcher and (host := result.environment.get("host")) else ""
        say(f"  {result.status} {when}{where}{f': {result.error}' if result.error else ''}")

    def _publish(self) -> None:
        """Updates the reports and MLflow with the newly recorded results."""
        count, waiting, self._unpublished = len(self._done), self._unpublished, []
        if any(self._folders[index] == self._job_folder(index) for index in waiting):
            self._write_views(with_reports=count <= _SMALL_SWEEP or count % _SMALL_SWEEP == 0)
        for index in waiting:
            tracker = self._trackers[self.jobs[index].tracking]
            tracker.log(self._done[index], self._folders[index], self._labels[index])

    def _write_views(self, with_reports: bool) -> None:
        results = self.results
        if results and with_reports:
            write_whole(self.folder / "results.csv", frame.to_csv(results))
            write_whole(self.folder / "report.md", markdown.report(results))
            write_whole(self.folder / "report.html", page.render(results))
        if sizes := grids.batch_sizes(results):
            write_whole(self.folder / "batch_sizes.json", json.dumps(sizes, indent=1) + "\n")

    @property
    def succeeded(self) -> bool:
        statuses = {result.status for result in self.results}
        gates_passed = all(result.metrics.get("gate_passed", 1) for result in self.results)
        return "ok" in statuses and not statuses & {"failed", "timeout"} and gates_passed


def plan(jobs: Sequence[Job]) -> list[Result]:
    """A dry run: what each job can report without weights. Nothing is stored or tracked."""
    output_dir = Path(jobs[0].output_dir).expanduser()
    resumes = any(job.resume for job in jobs) and output_dir.is_dir()
    earlier = resume.candidates(jobs, stored.read_and_warn([output_dir] if resumes else []))
    results, matcher = [], resume.Matcher()
    with tempfile.TemporaryDirectory() as folder, workers.Pool() as pool:
        for number, (job, paths) in enumerate(zip(jobs, earlier, strict=True), 1):
            if matcher.match(job, paths):
                results.append(Result(status="done", config=redact(job.config())))
                continue
            results.append(result := run_job(job, Path(folder, str(number)), pool=pool))
            result.status = result.status if result.error else "planned"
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
