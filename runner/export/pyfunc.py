"""The model that `mlflow.pyfunc.load_model` gives. It is copied into each export."""

import dataclasses
import json
import logging
import os
import threading
from pathlib import Path
from typing import Any

from runner.errors import JobError, RefusedError, suggest
from runner.export.engine import SETTINGS, Engine, EngineProcess
from runner.export.intake import Intake, is_served
from runner.inputs import frames, requests
from runner.job import Job
from runner.schema import build
from runner.system import forks, machine

# What `model_config` may change in the job, where it has that key. The rest is `Intake`'s.
JOB_KEYS = {"threads": "hardware", "new_tokens": "workload", "do_sample": "workload"}
_INTAKE_KEYS = [field.name for field in dataclasses.fields(Intake)]


class ExportedModel:
    """Takes one call at a time.

    An engine's threads do not survive a fork, nor does CUDA. So a forked child leaves the copy
    that it has inherited alone, and its first call loads the model in a fresh process.
    """

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        for key in config.keys() - {*JOB_KEYS, *_INTAKE_KEYS}:
            hint = suggest(key, [*JOB_KEYS, *_INTAKE_KEYS])
            raise RefusedError(f"model_config has no '{key}'. {hint}")
        given = {key: value for key, value in config.items() if value is not None}
        self._intake = build(Intake, {k: given[k] for k in _INTAKE_KEYS if k in given})
        self._job, self._lock = _job(folder, given), threading.Lock()
        self._arguments = (folder, self._job, self._intake.max_prompt_tokens)
        engine = Engine(*self._arguments)
        self._takes, self._was_trained_on_pairs = engine.takes, engine.was_trained_on_pairs
        self._engine: Engine | None = engine
        self._process: EngineProcess | None = None
        forks.notify(self)

    def after_fork(self) -> None:
        self._lock, self._engine, self._process = threading.Lock(), None, None

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Any]:
        """Takes what `runner.load`'s function does, a DataFrame of it, or files as bytes."""
        from mlflow.exceptions import MlflowException

        with forks.TemporaryFolder() as scratch:
            try:
                return self._predict(model_input, (params or {}).get("new_tokens"), scratch)
            except (TypeError, FileNotFoundError, JobError) as error:
                # A server answers this with 400 and the message.
                reason = str(error).replace(f"{scratch}{os.sep}", "")
                raise MlflowException.invalid_parameter_value(reason) from None
            except Exception:
                if not is_served():
                    raise
                # For any other kind of error, the server would send its stack trace.
                logging.getLogger(__name__).exception("The model failed on a request.")
                raise MlflowException("The model failed. The server's log says why.") from None

    def _predict(self, model_input: Any, new_tokens: Any, scratch: Path) -> list[Any]:
        new_tokens = requests.checked_length(new_tokens, self._job, self._takes)
        self._intake.check_length(new_tokens)
        if self._was_trained_on_pairs:  # so one column of several is never read alone
            model_input = frames.listed(model_input, ("pair",))
        answers = []
        with self._lock:
            for chunk in self._intake.chunks(model_input, self._takes, scratch):
                answers += self._running().predict(chunk, new_tokens)
        return answers

    def _running(self) -> Engine | EngineProcess:
        if self._engine:
            return self._engine
        if not (self._process and self._process.is_alive):
            self._process = EngineProcess(*self._arguments)
        return self._process


def _job(folder: Path, config: dict[str, Any]) -> Job:
    settings = json.loads((folder / SETTINGS).read_bytes())
    values = settings["job"]
    values["hardware"]["threads"] = min(settings["facts"]["threads"], machine.usable_cores())
    for key in config.keys() & JOB_KEYS:
        values[JOB_KEYS[key]][key] = config[key]
    return build(Job, values)


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> ExportedModel:
    """MLflow calls this."""
    return ExportedModel(Path(path).absolute(), model_config or {})
