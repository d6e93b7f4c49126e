"""The other side of `launch`: runs one function for one job. Imports no Hydra, MLflow or pandas."""

import contextlib
import gc
import importlib
import os
import traceback
from pathlib import Path
from typing import NoReturn

from runner import environment
from runner.channel import Channel
from runner.errors import JobError, one_line
from runner.job import Job
from runner.schema import build, locate

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")


def main(descriptor: int) -> NoReturn:
    channel = Channel(descriptor)
    # Where memory runs out, the system should end this process and no other.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        task = channel.task
        channel.send(environment=environment.of_interpreter(), progress="importing libraries")
        # Imports make millions of objects that live on. Collecting during them only costs time.
        gc.disable()
        job, function = build(Job, task["job"]), locate(task["function"])
        for module in task["libraries"]:
            importlib.import_module(module)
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
        return JobError(
            f"This job's interpreter lacks a library; install it. ({text})", "unsupported"
        )
    return JobError(f"{type(error).__name__}: {text}")


def is_out_of_memory(error: BaseException | None) -> bool:
    while error:
        if isinstance(error, MemoryError) or any(s in str(error).lower() for s in _OUT_OF_MEMORY):
            return True
        error = error.__cause__
    return False
