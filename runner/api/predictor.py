"""`runner.load`: turns a measured setting into a function that predicts."""

import os
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.api import predict_worker
from runner.api.job_file import job_of
from runner.execution import workers
from runner.inputs import requests, synthetic
from runner.inputs.records import Input
from runner.job import Job
from runner.system import forks
from runner.workloads import predictions

_EXAMPLE = "Hello there."
_WARM_UP_TOKENS = 2


def load(path: str | os.PathLike[str], *, trust: bool = False) -> "Predictor":
    """Starts the workers of a tune's best.yaml, or of any experiment with one such job.

    A config file is code. Without `trust`, one that would run any that your own jobs have not is
    refused.
    """
    return Predictor(job_of(path, trust))


class _Workers:
    """The workers of one process, which take one call at a time. A forked child gets its own."""

    def __init__(self) -> None:
        self.lock, self._pool = threading.RLock(), workers.Pool()
        self._folder: Path | None = None
        self._inherited_folder: Path | None = None
        forks.notify(self)

    def after_fork(self) -> None:
        self._pool.disown()
        self.lock, self._pool = threading.RLock(), workers.Pool()
        self._folder, self._inherited_folder = None, self._folder or self._inherited_folder

    def folder(self) -> Path:
        if not self._folder or not self._folder.is_dir():
            # A forked child often ends with no clean-up, so its folder goes with its parent's.
            parent = self._inherited_folder
            inside = parent if parent and parent.is_dir() else None
            self._folder = Path(tempfile.mkdtemp(prefix="runner-", dir=inside))
        return self._folder

    def call(self, job: Job, function: Any, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        with self.lock:
            folder = self.folder()
            watch = workers.Watch(folder / "worker.log", lambda _: None)
            replies = workers.run({"": job}, function, arguments, folder, watch, pool=self._pool)
        return [reply["observed"] for reply in replies[""]]

    def close(self) -> None:
        try:
            self._pool.close()
        finally:
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)


class Predictor:
    """Call it with a list of inputs. Its workers end with `close`, a `with` block or the program.

    The model runs in processes of its own, as it did when it was measured: with those threads,
    workers and that interpreter, and with no effect on this process's settings.
    """

    def __init__(self, job: Job) -> None:
        self.job, self._workers = job, _Workers()
        self._closer = weakref.finalize(self, self._workers.close)
        try:
            # Pays for loading, and any export or compile, now.
            self._takes = self.call(predict_worker.load)[0]["takes"]
            self._warm_up()
        except BaseException:
            self.close()
            raise

    def _warm_up(self) -> None:
        example: Any = _EXAMPLE if "text" in self._takes else (_EXAMPLE, _EXAMPLE)
        if "image" in self._takes:
            example = synthetic.image(0)
        elif "audio" in self._takes:
            example = synthetic.files("audio")[0]
        new_tokens = None
        if requests.has_length(self.job, self._takes):  # a saved limit may be thousands
            new_tokens = self.job.get("workload.new_tokens") or _WARM_UP_TOKENS
        rows = getattr(self.job.workload, "batch_size", None) or 2
        for count in {rows, 1}:  # a single row compiles separately
            self([example] * count * self.job.workload.worker_count, new_tokens)

    def __call__(self, texts: Iterable[Any], new_tokens: int | None = None) -> list[Any]:
        """Returns the task's answer for each text, pair, chat, path or image.

        `new_tokens` is the most that a text generator may add, in place of its own limit.
        """
        texts = requests.checked(texts, self._takes)
        new_tokens = requests.checked_length(new_tokens, self.job, self._takes)
        answers = []
        with self._workers.lock:
            if not self._closer.alive:
                raise RuntimeError("This predictor is closed. Call runner.load again.")
            for chunk in requests.in_chunks(texts, self._workers.folder()):
                answers += self._predict(chunk, new_tokens)
        return answers

    def call(self, function: Any, **arguments: Any) -> list[dict[str, Any]]:
        """Runs a function in each worker, and returns what they observed."""
        return self._workers.call(self.job, function, arguments)

    def _predict(self, texts: list[Input], new_tokens: int | None) -> list[Any]:
        answers: dict[int, Any] = {}
        for reply in self.call(predict_worker.predict, texts=texts, new_tokens=new_tokens):
            answers.update(predictions.loads(reply["answers"]))
            for warning in reply["warnings"]:  # such as of tools that the template has no use for
                warnings.warn(warning, stacklevel=3)
        return [answers[index] for index in range(len(texts))]

    def close(self) -> None:
        """Waits for any call that another thread is in."""
        with self._workers.lock:
            self._closer()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
