"""The model that `mlflow.pyfunc.load_model` gives."""

import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from runner.errors import JobError
from runner.inputs import frames
from runner.runtime import config, engine
from runner.runtime.exported import SETTINGS, ExportedEngine, Setup
from runner.runtime.process import EngineProcess
from runner.system import forks


class ModelError(MlflowException):
    """A server sends its message, and its status: 400 for INVALID_PARAMETER_VALUE."""

    def serialize_as_json(self) -> str:
        self.message = str(self)  # MLflow's server has put the whole input before it
        return str(super().serialize_as_json())


class ExportedModel:
    """Takes one call at a time.

    An engine's threads do not survive a fork, nor does CUDA. So a forked child leaves the copy
    that it has inherited alone, and its first call loads the model in a fresh process.
    """

    def __init__(self, folder: Path, model_config: dict[str, Any]) -> None:
        self._limits = config.limits(model_config)
        settings = json.loads((folder / SETTINGS).read_bytes())
        self._setup = Setup(**settings["setup"])
        job = config.job(settings["job"], self._setup.threads, model_config)
        self._arguments = (folder, job, self._setup, self._limits.max_prompt_tokens)
        loaded = ExportedEngine(*self._arguments)
        self._signature, self._lock = loaded.signature, threading.Lock()
        self._engine: ExportedEngine | None = loaded
        self._process: EngineProcess | None = None
        forks.notify(self)

    def after_fork(self) -> None:
        self._lock, self._engine, self._process = threading.Lock(), None, None

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Any]:
        """Takes what `runner.load`'s function does, or a DataFrame of it."""
        with forks.TemporaryFolder() as scratch:
            try:
                return self._answer(model_input, params or {}, scratch)
            except (TypeError, FileNotFoundError, JobError) as error:
                reason = str(error).replace(f"{scratch}{os.sep}", "")
                raise ModelError.invalid_parameter_value(reason) from None
            except Exception:
                if not is_served():
                    raise
                # For any other kind of error, the server would send its stack trace.
                logging.getLogger(__name__).exception("The model failed on a request.")
                raise ModelError("The model failed. The server's log says why.") from None

    def _answer(self, model_input: Any, params: dict[str, Any], scratch: Path) -> list[Any]:
        signature, limits = self._signature, self._limits
        new_tokens, role = params.get("new_tokens"), params.get("role")
        if (signature.checked_length(new_tokens) or 0) > limits.max_new_tokens:
            raise TypeError(
                f"new_tokens is over this model's max_new_tokens of {limits.max_new_tokens:,}. "
                "Lower it."
            )
        values = frames.listed(model_input, self._setup.frame_kinds)
        return engine.answer(
            self._run, signature, values, new_tokens, scratch, limits, is_served(), role
        )

    def _run(self, inputs: list[Any], new_tokens: int | None) -> engine.Reply:
        with self._lock:
            if self._engine:
                return self._engine.predict(inputs, new_tokens)
            if not (self._process and self._process.is_alive):
                self._process = EngineProcess(*self._arguments)
            return self._process.predict(inputs, new_tokens)


def is_served() -> bool:
    """Whether this process is MLflow's server, which says so only after loading, or MLServer."""
    is_mlflows = os.environ.get("_MLFLOW_IS_IN_SERVING_ENVIRONMENT", "").lower() in ("true", "1")
    return is_mlflows or "mlserver" in sys.modules


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> ExportedModel:
    """MLflow calls this."""
    return ExportedModel(Path(path).absolute(), model_config or {})
