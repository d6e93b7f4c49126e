"""The model that `mlflow.pyfunc.load_model` gives. It is copied into each export."""

import base64
import binascii
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

from runner.errors import JobError, RefusedError, suggest
from runner.inputs import requests
from runner.inputs.columns import PAIR_NAMES
from runner.job import Job
from runner.schema import build
from runner.system import machine

MODEL, SETTINGS = "model", "settings.json"
# What `model_config` may change, where the workload has that key.
CONFIG_KEYS = {"threads": "hardware"} | dict.fromkeys(
    ("new_tokens", "fixed_length", "do_sample"), "workload"
)


class ExportedModel:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        from runner.export import harness
        from runner.workloads import inference

        values, facts = harness.read_settings(folder / SETTINGS)
        values["hardware"]["threads"] = min(facts.threads, machine.usable_cores())
        for key, value in config.items():
            if key not in CONFIG_KEYS:
                raise RefusedError(f"model_config has no '{key}'. {suggest(key, CONFIG_KEYS)}")
            if value is not None:
                values[CONFIG_KEYS[key]][key] = value
        self._scratch, self._lock = tempfile.TemporaryDirectory(), threading.Lock()
        self._harness = harness.ExportedHarness(
            build(Job, values), folder / MODEL, facts, Path(self._scratch.name)
        )
        inference.running(self._harness).load_task(self._harness)
        self._harness.load()

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Any]:
        """Takes what `runner.load`'s function does, a DataFrame of it, or files as bytes."""
        from mlflow.exceptions import MlflowException

        from runner.workloads import inference

        answers, task = [], self._harness.task
        with self._lock, tempfile.TemporaryDirectory() as name:
            try:
                values = _listed(model_input)
                if task.medium and isinstance(values, list):
                    values = [_as_file(v, Path(name, f"item {i}")) for i, v in enumerate(values)]
                for chunk in requests.in_chunks(requests.checked(values, task.takes), Path(name)):
                    own = inference.predict(self._harness, chunk)
                    answers += [own[index] for index in range(len(chunk))]
            except (TypeError, FileNotFoundError, JobError) as error:
                # A server answers this with 400 and the message.
                reason = str(error).replace(f"{name}{os.sep}", "")
                raise MlflowException.invalid_parameter_value(reason) from None
        return answers


def _listed(values: Any) -> Any:
    """A table has one column of inputs, or two of pairs: by their usual names, or else in order."""
    if getattr(values, "ndim", 0) == 2:
        if tuple(str(name).lower() for name in getattr(values, "columns", ()))[::-1] in PAIR_NAMES:
            values = values.iloc[:, ::-1]
        rows = getattr(values, "values", values).tolist()
        return [row[0] if len(row) == 1 else row for row in rows]
    if isinstance(values, dict):
        raise TypeError("Pass a list of inputs, and no mapping.")
    return values.tolist() if hasattr(values, "tolist") else values


def _as_file(value: Any, path: Path) -> Any:
    """Saves bytes, or a data URL, which is how a client sends a file to a server."""
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition("base64,")[2], validate=True)
        except binascii.Error:
            raise TypeError(f"The data URL of {path.name} holds no valid base64.") from None
    if not isinstance(value, bytes):
        return value
    path.write_bytes(value)
    return path


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> ExportedModel:
    """MLflow calls this."""
    return ExportedModel(Path(path).absolute(), model_config or {})
