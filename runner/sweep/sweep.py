"""Runs a command's jobs, and keeps its files and MLflow up to date."""

import contextlib
import json
import os
import platform
import tempfile
import threading
from pathlib import Path
from typing import Any

from runner.config.compose import Command
from runner.config.launcher import Launcher
from runner.config.options import job_yaml
from runner.errors import one_line
from runner.execution import scratch, workers
from runner.job import Tracking
from runner.reporting import decisions, frame, grids, markdown, naming, page, stored
from runner.reporting.groups import grouped, groups_of, is_in_decision
from runner.result import Result, write_whole
from runner.session import run_job
from runner.sweep import folders, launchers, resume
from runner.system import cache
from runner.system.progress import Progress, say
from runner.system.redact import redact, scrub
from runner.tracking import entries
from runner.tracking.tracker import Tracker, tracking_of

# Past this many jobs, rewriting the report after each would add to every job's cost.
_SMALL_SWEEP = 50
_POLL_S = 2.0


class Sweep:
    def __init__(self, command: Command) -> None:
        self.jobs, self.launcher, self.folder = command.jobs, command.launcher, command.folder
        self._roots = _roots(command)
        configs = [redact(job.config()) for job in self.jobs]
        self._varied = entries.varied_settings(configs)
        self._labels = naming.labels(configs)
        destinations = dict.fromkeys(job.tracking.destination for job in self.jobs)
        self._trackers = {place: Tracker(place, self._roots[0]) for place in destinations}
        self._done: dict[int, Result] = {}
        self._folders: dict[int, Path] = {}
        self._unpublished: list[int] = []

    @property
    def results(self) -> list[Result]:
        """The finished results, including resumed ones, in job order."""
        return [self._done[index] for index in sorted(self._done)]

    def winners(self) -> list[Path]:
        """The best.yaml of each tune. Of a decision between models, only the chosen ones'."""
        chosen = [job for decision in decisions.of(self.results) for job in decision.winners]
        chosen += [result for result in self.results if not is_in_decision(result)]
        folders = {result.id: self._folders[index] for index, result in self._done.items()}
        paths = (folders[result.id] / "best.yaml" for result in chosen)
        return [path for path in paths if path.exists()]

    def unsure_folders(self) -> list[Path]:
        """Where the results lie, if they leave open which setting is the fastest."""
        if not any(group.is_unsure for group in groups_of(self.results)):
            return []
        # A resumed job lies in an earlier command's folder, among jobs that are not of this one.
        folders = self._folders.values()
        return list(dict.fromkeys(self.folder if f.parent == self.folder else f for f in folders))

    def run(self) -> None:
        """On an interrupt, finished results stay in `results` and on disk."""
        with cache.bounded(), folders.reserved(self.folder, self.jobs) as self._job_folders:
            try:
                self._run_and_report()
            except (KeyboardInterrupt, OSError) as error:
                error.add_note(self._what_is_kept())
                raise

    def _run_and_report(self) -> None:
        try:
            earlier = self._recover()
            if self.launcher:
                self._run_with_launcher(self.launcher, earlier)
            elif len(self.jobs) > 1:
                with scratch.within(self.folder) as shared_scratch:
                    self._run_locally(earlier, shared_scratch)
            else:
                self._run_locally(earlier, None)
        finally:
            self._write_views(with_reports=True)
            self._link_winner()
            for tracker, indices in grouped(sorted(self._done), self._tracker).items():
                tracker.attach_report(self.folder, [self._done[index] for index in indices])

    def _what_is_kept(self) -> str:
        kept = []
        if self._done:
            kept.append(f"Finished results are kept: {len(self._done)} of {len(self.jobs)}.")
        for index, folder in enumerate(self._job_folders):
            if index not in self._done and any(folder.glob(f"{resume.UNFINISHED}/*.json")):
                kept.append(f"What job {index + 1} has measured so far is kept.")
                if (folder / "best.yaml").exists():
                    kept.append(f"Its best setting so far is {folder / 'best.yaml'}.")
        return " ".join([*kept, "To go on, add resume=true."]) if kept else "No job had finished."

    def _tracker(self, index: int) -> Tracker:
        return self._trackers[self.jobs[index].tracking.destination]

    def _recover(self) -> list[resume.Earlier]:
        """On resume, cleans up after a crash, and returns what each job has from earlier."""
        if not any(job.resume for job in self.jobs):
            return [resume.Earlier() for _ in self.jobs]
        folders.remove_leftovers(self._roots)
        earlier = stored.read_and_warn(self._roots)
        by_place = grouped(earlier.results, lambda result: tracking_of(result).destination)
        for place, tracker in self._trackers.items():
            results = by_place.get(Tracking(**redact(vars(place))), [])
            tracker.log_missing(results, earlier.folders)
        return resume.find(self.jobs, self._roots, earlier)

    def _save_config(self, index: int) -> Path:
        """Returns the job's folder."""
        folder = self._job_folders[index]
        write_whole(folder / "config.yaml", job_yaml(redact(self.jobs[index].config())))
        return folder

    def _run_locally(self, earlier: list[resume.Earlier], shared_scratch: Path | None) -> None:
        matcher, memo = resume.Matcher(), dict[str, Any]()
        for index, job in enumerate(self.jobs):
            self._tracker(index).connect()  # so that a warning comes before the job's wait
            say(f"[{index + 1}/{len(self.jobs)}] {self._labels[index]}")
            if path := matcher.match(job, earlier[index].results):
                self._record(index, stored.load(path), path.parent)
            else:
                folder = self._save_config(index)
                earlier[index].move_unfinished_work(folder)
                with cache.running_job():
                    result = run_job(job, folder, memo=memo, shared_scratch=shared_scratch)
                    self._record(index, result, folder)
            self._publish()

    def _run_with_launcher(self, launcher: Launcher, earlier: list[resume.Earlier]) -> None:
        paths = [self._save_config(index) for index in range(len(self.jobs))]
        for tracker in self._trackers.values():
            tracker.connect()
        say(f"Handing {len(paths)} jobs to {launcher.name}. Logs: {self.folder / 'launcher'}")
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
            jobs = zip(self.jobs, paths, earlier, strict=True)
            submissions = [launchers.Submission.of(*job, launcher.name) for job in jobs]
            launchers.launch(launcher, submissions, self.folder)
        except Exception as error:
            reason = one_line(error, 200)
        finally:
            ended.set()
            follower.join()
            self._collect()
            self._publish()
        for index in sorted(set(range(len(paths))) - set(self._done)):
            lost = f"{launcher.name} lost this job. Run again with resume=true. ({reason})"
            result = Result(status="failed", error=scrub(lost))
            result.config = redact(self.jobs[index].config())
            result.save(paths[index] / stored.NAME)
        self._collect()
        self._publish()

    def _collect(self) -> None:
        for index in sorted(set(range(len(self.jobs))) - set(self._done)):
            path = self._job_folders[index] / stored.NAME
            if (note := path.with_name(launchers.RESUMED)).exists():
                path = Path(note.read_text(encoding="utf-8"))
            if path.exists():
                say(f"[{index + 1}/{len(self.jobs)}] {self._labels[index]}")
                self._record(index, stored.load(path), path.parent)

    def _record(self, index: int, result: Result, folder: Path) -> None:
        self._done[index], self._folders[index] = result, folder
        self._unpublished.append(index)
        is_new = folder == self._job_folders[index]
        when = f"after {result.duration_s:.0f} s" if is_new else f"resumed from {result.started_at}"
        where = f" on {host}" if self.launcher and (host := result.environment.get("host")) else ""
        if line := naming.what_was_read(result):
            say(f"  {line}")
        say(f"  {result.status} {when}{where}{f': {result.error}' if result.error else ''}")

    def _publish(self) -> None:
        """Updates the reports and MLflow with the newly recorded results."""
        count, waiting, self._unpublished = len(self._done), self._unpublished, []
        if any(self._folders[index] == self._job_folders[index] for index in waiting):
            self._write_views(with_reports=count <= _SMALL_SWEEP or count % _SMALL_SWEEP == 0)
        for index in waiting:
            self._tracker(index).log(self._done[index], self._folders[index], self._varied[index])

    def _write_views(self, with_reports: bool) -> None:
        results = self.results
        if results and with_reports:
            write_whole(self.folder / "results.csv", frame.to_csv(results))
            write_whole(self.folder / "report.md", markdown.report(results))
            write_whole(self.folder / "report.html", page.render(results))
        if sizes := grids.batch_sizes(results):
            write_whole(self.folder / "batch_sizes.json", json.dumps(sizes, indent=1) + "\n")

    def _link_winner(self) -> None:
        """Gives the folder of the model that was chosen a name that a script can know."""
        if not any(map(is_in_decision, self.results)):
            return
        link = self.folder / "winner"
        with contextlib.suppress(OSError):  # the command prints the folder's own path too
            if link.is_symlink():
                link.unlink()
            if len(self._done) == len(self.jobs) and (winners := self.winners()):
                link.symlink_to(os.path.relpath(winners[0].parent, self.folder))

    @property
    def succeeded(self) -> bool:
        results = self.results
        statuses = {result.status for result in results}
        gates = [r.metrics.get("gate_passed", 1) for r in results if not is_in_decision(r)]
        gates += [decision.passed for decision in decisions.of(results)]
        return "ok" in statuses and not statuses & {"failed", "timeout"} and all(gates)


def plan(command: Command) -> list[Result]:
    """A dry run: what each job can report without weights. Nothing is stored or tracked."""
    jobs, progress = command.jobs, Progress()
    resumes = any(job.resume for job in jobs)
    roots = [root for root in _roots(command) if resumes and root.is_dir()]
    earlier = resume.find(jobs, roots, stored.read_and_warn(roots))
    results, matcher, memo = [], resume.Matcher(), dict[str, Any]()
    with tempfile.TemporaryDirectory() as folder, workers.Pool() as pool:
        for index, job in enumerate(jobs):
            progress.show(f"planning job {index + 1:,} of {len(jobs):,}")
            if matcher.match(job, earlier[index].results):
                results.append(Result(status="done", config=redact(job.config())))
                continue
            result = run_job(job, Path(folder, str(index)), pool=pool, memo=memo)
            if not result.error:
                result.status = "planned"
            results.append(result)
    return results


def _roots(command: Command) -> list[Path]:
    """Where earlier results may be: output_dir, and the command's folder if that is outside."""
    output_dir = Path(command.jobs[0].output_dir).expanduser()
    is_inside = command.folder.resolve().is_relative_to(output_dir.resolve())
    return [output_dir] if is_inside else [output_dir, command.folder]
