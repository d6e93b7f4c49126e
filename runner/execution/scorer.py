"""The parent's handle on the user's scorer, which may import anything, crash or hang."""

import contextlib
import hashlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from runner.errors import JobError
from runner.job import Job
from runner.system.redact import scrub

CALL_LIMIT_S, IMPORT_LIMIT_S = 60, 600


class ScoringError(Exception):
    """Its message follows the scorer's name, as "raised KeyError: 'a'"."""


class UserScorer:
    """Calls `module:function` in a process of its own, which ends with the `with` block."""

    def __init__(self, name: str, log: Path, left_s: Callable[[], float]) -> None:
        """`left_s` gives the time until the job's deadline."""
        self._name, self._log, self._left_s = name, log, left_s
        self._output = tempfile.TemporaryFile(dir=log.parent)  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        script = Path(__file__).with_name("scorer_main.py")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", str(script), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def __enter__(self) -> "UserScorer":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._connection, self._output:
            self._output.seek(0)
            if text := self._output.read().decode(errors="replace"):
                with self._log.open("a", encoding="utf-8") as file:
                    file.write(scrub(text))

    def load(self) -> None:
        self._ask((self._name, _import_path()), IMPORT_LIMIT_S)

    def __call__(self, given: Any, answer: Any, reference: Any) -> float:
        return float(self._ask((given, answer, reference), CALL_LIMIT_S))

    def _ask(self, arguments: tuple[Any, ...], limit_s: float) -> Any:
        left_s = self._left_s()
        try:
            self._connection.send((arguments, limit_s))
            if left_s > 0 and self._connection.poll(min(limit_s, left_s)):
                reply = self._connection.recv()
            elif left_s < limit_s:
                raise JobError("timing.timeout ran out (scoring). Raise or unset it.", "timeout")
            else:
                reply = f"did not return within {limit_s:g} s"
        except (EOFError, ConnectionError):
            reply = "ended its process"
        if isinstance(reply, str):
            raise ScoringError(reply)
        return reply


def _import_path() -> list[str]:
    return [str(Path.cwd()), *sys.path]


def digest(job: Job) -> str | None:
    """Of the file of the scorer's module, so that `resume` notices an edit. It imports nothing."""
    module, colon, _ = (job.task.get("scorer") or "").partition(":")
    if not colon:
        return None
    *packages, name = module.split(".")
    spec = PathFinder.find_spec(name, [str(Path(root, *packages)) for root in _import_path()])
    if not (spec and spec.origin and Path(spec.origin).is_file()):
        return None
    return hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest()
