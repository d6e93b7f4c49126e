"""Logs results to MLflow. They are on disk first, so a failure here costs no measurement."""

import json
import os
import re
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from runner import redact
from runner.errors import one_line
from runner.job import Tracking
from runner.progress import say
from runner.reporting import markdown, store
from runner.result import Result, flatten

_MAX_VALUE = 6000
_MAX_KEY = 250


class Tracker:
    def __init__(self, tracking: Tracking, output_dir: Path) -> None:
        self._uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._name, self._output_dir = tracking.experiment, output_dir
        self._client: Any = None
        self._tried = False
        redact.remember(self._uri or "")

    def connect(self) -> None:
        """Tries once, so that a server that is down costs a sweep one wait."""
        if not self._tried:
            self._tried = True
            try:
                opened = store.open_experiment(self._uri, self._name, self._output_dir)
                self._client, self._experiment = opened
            except Exception as error:
                self._warn("is not available, so this command's results stay out of it", error)

    def log(self, result: Result, folder: Path, label: str) -> None:
        if self._client:
            try:
                self._log(result, label, {"folder": str(folder.absolute())}, folder)
            except Exception as error:
                self._warn("did not take this result", error)

    def _warn(self, what: str, error: Exception) -> None:
        place = self._uri or store.database(self._output_dir)
        cause = one_line(Exception(redact.redact(str(error))), 200)
        say(f"Warning: MLflow at {place} {what}. Results are kept in {self._output_dir}. ({cause})")

    def _log(self, result: Result, name: str, tags: dict[str, str], folder: Path | None) -> None:
        from mlflow.entities import Metric, Param

        start_ms = int(datetime.fromisoformat(result.started_at).timestamp() * 1000)
        end_ms = start_ms + int(result.duration_s * 1000)
        facts = {"status": result.status, "result_id": result.id, "error": result.error}
        facts |= {"warnings": " ".join(result.warnings)}
        facts |= flatten(result.observed, "observed.") | flatten(result.environment, "environment.")
        tags = tags | _entries({key: fact for key, fact in facts.items() if fact not in (None, "")})
        run = self._client.create_run(self._experiment, start_ms, tags, redact.redact(name)[:250])
        run_id, status = run.info.run_id, "KILLED"
        try:
            self._client.log_batch(
                run_id,
                metrics=[Metric(_key(k), value, end_ms, 0) for k, value in result.metrics.items()],
                params=[Param(*entry) for entry in _entries(flatten(result.config)).items()],
            )
            status = "FINISHED" if result.status == "ok" else "FAILED"
            self._log_artifacts(run_id, result, folder)
            for path in sorted(folder.glob("inner/*.json")) if folder else ():
                self._log(Result.load(path), path.stem, {"mlflow.parentRunId": run_id}, None)
        finally:
            self._client.set_terminated(run_id, status, end_ms)

    def _log_artifacts(self, run_id: str, result: Result, folder: Path | None) -> None:
        files = {
            "config.yaml": OmegaConf.to_yaml(_as_text(result.config)),
            "report.md": markdown.report([result]),
            "environment.json": json.dumps(result.environment, indent=1),
            "samples.json": json.dumps(result.samples),
        }
        if folder and (folder / "worker.log").exists():
            files["worker.log"] = (folder / "worker.log").read_text(encoding="utf-8")
        with tempfile.TemporaryDirectory() as staging:
            for name, text in files.items():
                Path(staging, name).write_text(text, encoding="utf-8", errors="replace")
            self._client.log_artifacts(run_id, staging)
        for name, rows in (("outputs.json", result.outputs), ("trials.json", result.trials)):
            if keys := dict.fromkeys(key for row in rows for key in row):
                table = {key: [row.get(key) for row in rows] for key in keys}
                self._client.log_table(run_id, table, name)


def _key(key: str) -> str:
    return re.sub(r"[^/\w.\- :]", "_", key)[:_MAX_KEY]


def _entries(values: dict[str, Any]) -> dict[str, str]:
    """As MLflow takes them. A value that is cut here is whole in config.yaml."""
    texts = {key: "null" if value is None else str(value) for key, value in values.items()}
    return {_key(key): text[:_MAX_VALUE] for key, text in texts.items()}


def _as_text(value: Any) -> Any:
    """Escapes ${...}, so that the config reads back as it ran."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
