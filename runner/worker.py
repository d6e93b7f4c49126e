"""The other side of `launch`: runs one function for one job. Imports no Hydra, MLflow or pandas."""

import contextlib
import gc
import json
import os
import queue
import signal
import socket
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from runner import environment
from runner.errors import JobError, one_line
from runner.job import Job
from runner.schema import build, locate

_PROGRESS_INTERVAL_S = 1.0
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")


class Channel:
    """A worker's line to its parent."""

    scratch: Path  # shared by the job's processes, and removed when the job ends

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._progress_at = 0.0
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._socket.makefile("rb"):
                self._inbox.put(json.loads(line))
        # The parent is gone, however it ended. Take this process's children along.
        os.killpg(0, signal.SIGKILL)

    def send(self, **message: Any) -> None:
        self._socket.sendall(json.dumps(message, allow_nan=False).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        return self._inbox.get()

    def stage(self, text: str) -> None:
        self.send(progress=text)

    def progress(self, text: str) -> None:
        """As `stage`, for loops: it wakes the parent once a second at most."""
        if time.monotonic() - self._progress_at >= _PROGRESS_INTERVAL_S:
            self._progress_at = time.monotonic()
            self.stage(text)


def main(descriptor: int) -> NoReturn:
    channel = Channel(descriptor)
    # Where memory runs out, the system should end this process and no other.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        task = channel.receive()
        channel.scratch = Path(task["scratch"])
        channel.send(environment=environment.of_interpreter(), progress="importing libraries")
        # Imports make millions of objects that live on. Collecting during them only costs time.
        gc.disable()
        job, function = build(Job, task["job"]), locate(task["function"])
        import torch  # noqa: F401
        import transformers.modeling_utils  # noqa: F401

        gc.freeze()
        gc.enable()
        channel.send(answer=vars(function(job, channel, **task["arguments"])))
    except Exception as error:
        traceback.print_exc()
        failure = explain(error)
        channel.send(error=str(failure), status=failure.status)
    os._exit(0)


def explain(error: Exception) -> JobError:
    if isinstance(error, JobError):
        return error
    text = one_line(error)
    if is_out_of_memory(error):
        return JobError(f"Out of memory. Use a smaller batch, model or precision. ({text})", "oom")
    if isinstance(error, ImportError):
        return JobError(f"This job's interpreter lacks a library; install it. ({text})", "unsupported")
    return JobError(f"{type(error).__name__}: {text}")


def is_out_of_memory(error: BaseException | None) -> bool:
    while error:
        if isinstance(error, MemoryError) or any(s in str(error).lower() for s in _OUT_OF_MEMORY):
            return True
        error = error.__cause__
    return False
