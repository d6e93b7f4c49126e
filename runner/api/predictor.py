"""`runner.load`: turns a measured setting into a function that predicts."""

import contextlib
import dataclasses
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.api import predict_worker
from runner.config import options
from runner.config.compose import command_of
from runner.config.composer import Composer
from runner.config.trust import unsafe_keys
from runner.errors import RefusedError
from runner.execution import workers
from runner.inputs import requests, synthetic
from runner.inputs.records import MEDIA, Input
from runner.job import Data, Job
from runner.workloads import inference, predictions

_EXAMPLE = "Hello there."


def load(path: str | os.PathLike[str], *, trust: bool = True) -> "Predictor":
    """Starts the workers of a tune's best.yaml, or of any experiment with one such job.

    A config file is code. With `trust=False`, one that would run any of its own is refused.
    """
    return Predictor(job_of(path, trust))


def job_of(path: str | os.PathLike[str], trust: bool = True) -> Job:
    file = Path(path).expanduser().absolute()
    if not file.is_file() or not options.is_yaml(file.name):
        problem = "is no YAML file" if file.exists() else "does not exist"
        raise RefusedError(f"'{path}' {problem}. Name the best.yaml in a tune's folder.")
    # The texts that it was tuned on may be gone.
    no_data = [f"data.{field.name}=null" for field in dataclasses.fields(Data)]
    composer = Composer([f"+experiment={file}", *no_data], multirun=True)
    if not trust and (unsafe := next(unsafe_keys(composer.unresolved()), None)):
        raise RefusedError(
            f"'{path}' sets {unsafe[:200]}, which can run its author's code. Read the file, and if "
            "you trust it, pass trust=True."
        )
    job, *others = command_of(composer).jobs
    if others or not isinstance(job.workload, inference.Inference):
        raise RefusedError(
            f"'{path}' must hold one encoder or generation job, as a best.yaml does."
        )
    saved = options.read(file)
    # int8 is calibrated, and task=auto chosen, as for the inputs that it was measured on.
    job = dataclasses.replace(job, has_pairs=_names_pairs(saved))
    if "task" not in saved and "_target_" in saved.get("optimization", {}):
        # A best.yaml of release 0.2.0, whose manual promised vectors that are not normalized.
        tasks = [t | {"normalize": False} if "normalize" in t else t for t in job.task_options]
        job = dataclasses.replace(job, task_options=tasks)
    return dataclasses.replace(job, profile=False, dry_run=False)


def _names_pairs(saved: Any) -> bool:
    column = (saved.get("data") or {}).get("pair_column")
    return column is not None and column is not False


class Predictor:
    """Call it with a list of inputs. Its workers end with `close`, a `with` block or the program.

    The model runs in processes of its own, as it did when it was measured: with those threads,
    workers and that interpreter, and with no effect on this process's settings.
    """

    def __init__(self, job: Job) -> None:
        self.job, self._lock, stack = job, threading.Lock(), contextlib.ExitStack()
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runner-")))
        self._pool = stack.enter_context(workers.Pool())
        self._closer = weakref.finalize(self, _close, stack, os.getpid())
        try:
            # Pays for loading, and any export or compile, now.
            self._takes = self.call(predict_worker.load)[0]["takes"]
            self._medium = next((medium for medium in MEDIA if medium in self._takes), None)
            example: Any = _EXAMPLE if "text" in self._takes else (_EXAMPLE, _EXAMPLE)
            if self._medium:
                is_image = self._medium == "image"
                example = synthetic.image(0) if is_image else synthetic.files("audio")[0]
            rows = getattr(job.workload, "batch_size", None) or 2
            for count in {rows, 1}:  # a single row compiles separately
                self([example] * count * job.workload.worker_count)
        except BaseException:
            self.close()
            raise

    def __call__(self, texts: Iterable[Any]) -> list[Any]:
        """Returns the task's answer for each text, pair, list of messages, path or image."""
        texts = requests.checked(texts, self._takes)
        if not self._closer.alive:
            raise RuntimeError("This predictor is closed. Call runner.load again.")
        with self._lock:
            chunks = requests.in_chunks(texts, self._folder)
            return [answer for chunk in chunks for answer in self._predict(chunk)]

    def call(self, function: Any, **arguments: Any) -> list[dict[str, Any]]:
        """Runs a function in each worker, and returns what they observed."""
        watch, jobs = workers.Watch(self._folder / "worker.log", lambda _: None), {"": self.job}
        replies = workers.run(jobs, function, arguments, self._folder, watch, pool=self._pool)
        return [reply["observed"] for reply in replies[""]]

    def _predict(self, texts: list[Input]) -> list[Any]:
        answers: dict[int, Any] = {}
        for reply in self.call(predict_worker.predict, texts=texts):
            answers.update(predictions.loads(reply["answers"]))
        return [answers[index] for index in range(len(texts))]

    def close(self) -> None:
        self._closer()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(stack: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not end its parent's workers
        stack.close()
