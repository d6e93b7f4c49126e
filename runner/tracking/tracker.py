"""Logs results to MLflow. They are on disk first, so a failure here costs no measurement."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from runner.config.options import job_yaml
from runner.errors import RefusedError, one_line
from runner.job import Tracking
from runner.reporting import markdown, stored
from runner.reporting.groups import grouped
from runner.result import Result, flatten
from runner.schema import build
from runner.system import cache, redact
from runner.system.progress import say
from runner.tracking import entries, store

NAMED_STORES = "named-stores"  # the kind under which the cache keeps their addresses
_MAX_REPORT_COPIES = 50
_STAMP = "%Y-%m-%d_%H-%M-%S"


def tracking_of(result: Result) -> Tracking:
    try:
        return build(Tracking, result.config.get("tracking"))
    except RefusedError:
        return Tracking()


class Tracker:
    """Logs each result once. A run is complete when it is FINISHED or FAILED, which is set last."""

    def __init__(self, tracking: Tracking, output_dir: Path, is_named: bool = True) -> None:
        """`is_named` tells that the address comes from the user, and not from a stored result."""
        self._uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._tracking = dataclasses.replace(tracking, uri=self._uri)
        self._output_dir = output_dir
        self._client: Any = None
        self._tried = self.has_failed = False
        self._is_named = is_named and bool(self._uri)
        redact.remember_address(self._uri or "")
        self.location: str = redact.redact(self._uri or str(store.database(output_dir)))

    def connect(self) -> None:
        """Tries only once, so that a sweep waits only once for a server that is down."""
        if not self._tried:
            self._tried = True
            if self._is_named:
                cache.approve(NAMED_STORES, str(self._uri).rstrip("/"))
            with self._warn_on_error("is not available, so this command's results stay out of it"):
                opened = store.open_experiment(self._tracking, self._output_dir)
                self._client, self._experiment = opened
                self._check_parent()

    def _check_parent(self) -> None:
        if parent := os.environ.get("MLFLOW_RUN_ID"):
            with contextlib.suppress(Exception):  # the runs are logged all the same
                if (number := self._client.get_run(parent).info.experiment_id) != self._experiment:
                    say(
                        "Warning: MLFLOW_RUN_ID is a run of another experiment, so the UI will not "
                        f"nest these under it. Set tracking.experiment_id={number}."
                    )

    def log(self, result: Result, folder: Path, varied: str) -> bool:
        """Returns whether the result was missing and is now logged."""
        self.connect()
        if self._client:
            with self._warn_on_error("did not take this result"), self._lock():
                tracking = tracking_of(result)
                name = tracking.run_name or entries.run_name(result, varied)
                tags = entries.tags(result, entries.context_tags() | tracking.tags)
                return self._log(result, name, tags | {"folder": str(folder.absolute())}, folder)
        return False

    def _lock(self) -> FileLock:
        if os.access(self._output_dir, os.W_OK):
            return FileLock(self._output_dir / ".tracking.lock")
        digest = hashlib.sha256(bytes(self._output_dir.resolve())).hexdigest()
        return FileLock(cache.root() / "tracking" / f"{digest[:24]}.lock")

    def log_missing(self, results: Sequence[Result], folders: dict[str, Path]) -> int:
        complete: set[str] = set()
        self.connect()
        if self._client and results:
            with self._warn_on_error("did not list its runs"):
                complete = {r.data.tags.get("result_id") for r in self._runs("") if _is_complete(r)}
        logged = 0
        for group in grouped(results, lambda result: folders[result.id].parent).values():
            labels = entries.varied_settings([result.config for result in group])
            for result, label in zip(group, labels, strict=True):
                if result.id not in complete:
                    logged += self.log(result, folders[result.id], label)
        return logged

    def attach_report(self, folder: Path, results: Sequence[Result]) -> None:
        """Adds a command's report to its runs under sweep/, so that every run stays a job."""
        files = [folder / name for name in ("report.html", "results.csv")]
        if not (self._client and all(file.exists() for file in files)):
            return
        name = folder.name
        if not re.match(r"\d{4}-\d\d-\d\d_", name):  # from hydra.run.dir
            name = f"{time.strftime(_STAMP, time.localtime(files[0].stat().st_mtime))} {name}"
        with self._warn_on_error("did not take the report"):
            for result in results if len(results) <= _MAX_REPORT_COPIES else results[-1:]:
                run = self._run_of(result)
                if not run or run.info.lifecycle_stage != "active":
                    continue
                # A run that several commands have resumed keeps the latest one's page.
                attached = run.data.tags.get("report", "")
                if attached != name and attached[:19] <= name[:19]:
                    self._check_artifacts(run)
                    self._upload(run.info.run_id, folder, files, "sweep")
                    self._client.set_tag(run.info.run_id, "report", name)

    @property
    def is_connected(self) -> bool:
        return bool(self._client)

    def register(self, name: str, result: Result, folder: Path, model: Path) -> str:
        """Adds a model to the run of the result in `folder`, and returns its registered version."""
        from mlflow.exceptions import MlflowException

        self.log(result, folder, "")
        if not (run := self._run_of(result)) or run.info.lifecycle_stage != "active":
            raise ValueError("the tune's run is missing or deleted")
        self._check_artifacts(run)
        path = f"export/{time.strftime(_STAMP)}_{secrets.token_hex(4)}"
        self._client.log_artifacts(run.info.run_id, str(model), path)
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{run.info.artifact_uri}/{path}"
        return str(self._client.create_model_version(name, source, run.info.run_id).version)

    def _upload(self, run_id: str, folder: Path, files: list[Path], under: str = "") -> None:
        """The folder may be someone else's, and a link in it could lead to any file of ours."""
        for file in filter(Path.is_file, files):
            if file.resolve().is_relative_to(folder.resolve()):
                place = Path(under, file.parent.relative_to(folder))
                self._client.log_artifact(run_id, str(file), "/".join(place.parts) or None)
            else:
                say(f"Warning: Skipped {file}: it is a link that leads out of its folder.")

    def _check_artifacts(self, run: Any) -> None:
        """A SQLite store may be someone else's file, and an upload carries credentials too."""
        is_file = not self._uri or self._uri.startswith("sqlite:")
        if is_file and not self._is_named and not run.info.artifact_uri.startswith(("file:/", "/")):
            raise ValueError(
                f"it keeps artifacts at {run.info.artifact_uri}; to allow that, name this store "
                "with tracking.uri or --uri"
            )

    @contextlib.contextmanager
    def _warn_on_error(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.has_failed = True
            cause = one_line(Exception(redact.scrub(str(error))), 600)
            fix = f"'python -m runner sync' logs them later. ({cause})"
            is_refused = getattr(error, "error_code", None) == "INVALID_PARAMETER_VALUE"
            if isinstance(error, store.SettingError) or (is_refused and not self._client):
                problem = f"cannot be used: {cause.rstrip('.')}"
                fix = "'python -m runner sync' logs them, given another --uri or --experiment."
            say(
                f"Warning: MLflow at {self.location} {problem}. Results are kept in "
                f"{self._output_dir}; {fix}"
            )

    def _runs(self, condition: str) -> Iterator[Any]:
        """Includes deleted runs, so that one the user has deleted is not logged again."""
        from mlflow.entities import ViewType

        token = None
        while True:
            page = self._client.search_runs(
                [self._experiment], condition, ViewType.ALL, page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def _run_of(self, result: Result) -> Any:
        return next(self._runs_of(result), None)

    def _runs_of(self, result: Result) -> Iterator[Any]:
        if not re.fullmatch(r"[\w-]+", result.id):
            raise ValueError(f"{result.id!r} is no result's id")
        return self._runs(f"tags.result_id = '{result.id}'")

    def _create(self, result: Result, start_ms: int, tags: dict[str, str], name: str) -> Any:
        name = redact.redact(name)[:250]
        run = store.create_once(
            lambda: self._client.create_run(self._experiment, start_ms, tags, name),
            lambda: self._run_of(result),
        )
        if not self._uri:
            return run
        # Databricks' client and some of MLflow's send it again, which may have made a second run.
        for other in self._runs_of(result):
            if other.info.run_id != run.info.run_id:
                self._client.delete_tag(other.info.run_id, "result_id")
                self._client.delete_run(other.info.run_id)
        return run

    def _log(self, result: Result, name: str, tags: dict[str, str], folder: Path | None) -> bool:
        from mlflow.entities import Metric, Param

        if (run := self._run_of(result)) and _is_complete(run):
            return False
        start_ms = int(datetime.fromisoformat(result.started_at).timestamp() * 1000)
        end_ms = start_ms + int(result.duration_s * 1000)
        # A run that a crash left open is completed, so each step below is safe to repeat.
        run = run or self._create(result, start_ms, tags, name)
        run_id, status = run.info.run_id, "KILLED"
        try:
            metrics = entries.keyed(result.metrics)
            params = entries.texts(flatten(result.config))
            self._client.log_batch(
                run_id,
                [Metric(k, v, end_ms, 0) for k, v in metrics.items() if k not in run.data.metrics],
                [Param(key, text) for key, text in params.items() if key not in run.data.params],
            )
            self._check_artifacts(run)
            self._log_artifacts(run_id, result)
            if folder:
                self._log_files(run_id, result, folder)
            status = "FINISHED" if result.status == "ok" else "FAILED"
        finally:
            self._client.set_terminated(run_id, status, end_ms)
        return True

    def _log_artifacts(self, run_id: str, result: Result) -> None:
        files = {
            "config.yaml": job_yaml(result.config),
            "report.md": markdown.report([result]),
            "environment.json": json.dumps(result.environment, indent=1),
            "samples.json": json.dumps(result.samples),
        }
        # In `log_table`'s format. Calling it would append to a table that a crash has left.
        tables = {"outputs.json": result.outputs, "trials.json": result.trials}
        tables["regressions.json"] = result.regressions
        for name, rows in tables.items():
            if keys := list(dict.fromkeys(key for row in rows for key in row)):
                data = [[row.get(key) for key in keys] for row in rows]
                files[name] = json.dumps({"columns": keys, "data": data})
        with tempfile.TemporaryDirectory() as staging:
            for name, text in files.items():
                Path(staging, name).write_text(text, encoding="utf-8", errors="replace")
            self._client.log_artifacts(run_id, staging)
        if listed := [{"path": name, "type": "table"} for name in tables if name in files]:
            self._client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(listed))

    def _log_files(self, run_id: str, result: Result, folder: Path) -> None:
        """Logs a job's own files, and its inner results as nested runs."""
        names = ("worker.log", "server.log", "baseline-server.log", "best.yaml")
        files = [folder / name for name in names]
        self._upload(run_id, folder, [*files, *folder.glob("profile/**/*")])
        tags = entries.context_tags() | tracking_of(result).tags | {"mlflow.parentRunId": run_id}
        for path in sorted(folder.glob("inner/*.json")):
            try:
                inner = stored.load(path)
            except ValueError as error:
                say(f"Warning: Skipped {path}: {error}.")
            else:
                self._log(inner, path.stem, entries.tags(inner, tags), None)


def _is_complete(run: Any) -> bool:
    return run.info.status in ("FINISHED", "FAILED") or run.info.lifecycle_stage != "active"
