"""`runner.load`: a measured setting as a function of texts."""

import base64
import contextlib
import dataclasses
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from runner import launch, serving
from runner.config.compose import compose_jobs
from runner.errors import RefusedError
from runner.inputs.batches import chunks
from runner.job import Data, Job
from runner.workloads.encoder import Encoder
from runner.workloads.generation import Generation

_TEXTS_AT_ONCE = 8192


def load(path: str | os.PathLike[str]) -> "Predictor":
    """Starts the workers of a tune's best.yaml, or of any experiment with one such job."""
    file = Path(path).expanduser().absolute()
    if not file.is_file() or file.suffix not in (".yaml", ".yml"):
        raise RefusedError(f"'{path}' is no YAML file. Name the best.yaml in a tune's folder.")
    # The texts that it was tuned on may be gone.
    no_data = [f"data.{field.name}=null" for field in dataclasses.fields(Data)]
    job, *others = compose_jobs([f"+experiment={file}", *no_data])
    if others or type(job.workload) not in (Encoder, Generation):
        raise RefusedError(
            f"'{path}' must hold one encoder or generation job, as a best.yaml does."
        )
    return Predictor(dataclasses.replace(job, profile=False, dry_run=False))


class Predictor:
    """Call it with a list of texts. Its workers end with `close`, a `with` block or the program.

    The model runs in processes of its own, as it did when it was measured: with those threads,
    workers and that interpreter, and with no effect on this process's settings.
    """

    def __init__(self, job: Job) -> None:
        self.job, self._lock, stack = job, threading.Lock(), contextlib.ExitStack()
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runner-")))
        self._pool = stack.enter_context(launch.Pool())
        self._closer = weakref.finalize(self, _close, stack, os.getpid())
        try:
            # Pays for loading, and any export or compile, now.
            rows = getattr(job.workload, "batch_size", None) or 2
            for count in {rows, 1}:  # one row is compiled apart
                self(["Hello there."] * count * job.workload.worker_count)
        except BaseException:
            self.close()
            raise

    def __call__(self, texts: Iterable[str]) -> list[Any]:
        """For each text, in order: a {"label", "score"}, a vector, or the generated text."""
        if isinstance(texts, str | bytes):
            raise TypeError("Pass a list of texts, such as predict([text]).")
        texts = list(texts)
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise TypeError(
                    f"Item {index} is {type(text).__name__}, and no text. Use '' for none."
                )
        if not self._closer.alive:
            raise RuntimeError("This predictor is closed. Call runner.load again.")
        with self._lock:
            return [answer for some in chunks(texts, _TEXTS_AT_ONCE) for answer in self._ask(some)]

    def _ask(self, texts: list[str]) -> list[Any]:
        watch = launch.Watch(self._folder / "worker.log", lambda _: None)
        jobs, arguments = {"": self.job}, {"texts": texts}
        parts = launch.run(jobs, serving.answer, arguments, self._folder, watch, pool=self._pool)
        answers: list[Any] = [None] * len(texts)
        for part in parts[""]:
            for index, answer in zip(part["indices"], part["answers"], strict=True):
                is_vector = part["is_vector"]
                answers[index] = (
                    np.frombuffer(base64.b64decode(answer), "f4").copy() if is_vector else answer
                )
        return answers

    def close(self) -> None:
        self._closer()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(stack: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not end its parent's workers
        stack.close()
