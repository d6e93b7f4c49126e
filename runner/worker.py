"""The other side of `launch`: runs one function for one job. Imports no Hydra, MLflow or pandas."""

import contextlib
import gc
import importlib
import os
import traceback
from pathlib import Path
from typing import NoReturn

from runner import environment, machine
from runner.channel import Channel
from runner.errors import JobError, one_line, out_of_memory, tells_of_memory
from runner.job import Job
from runner.schema import build, locate


def main(descriptor: int) -> NoReturn:
    channel = Channel(descriptor)
    # Where memory runs out, the system should end this process and no other.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        task = channel.task
        channel.send(environment=environment.of_interpreter(), progress="importing libraries")
        if task["light"]:
            machine.limit_data(None)  # an export is no part of what its job's limit binds
        # Imports make millions of objects that live on. Collecting during them only costs time.
        gc.disable()
        job, function = build(Job, task["job"]), locate(task["function"])
        for module in () if task["light"] else job.workload.libraries:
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
    text = one_line(error, 200)
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, MemoryError) or tells_of_memory(str(cause)):
            return cause if isinstance(cause, JobError) else out_of_memory(one_line(cause, 200))
        cause = cause.__cause__
    if isinstance(error, JobError):
        return error
    if isinstance(error, ImportError):
        return JobError(
            f"This job's interpreter lacks a library; install it. ({text})", "unsupported"
        )
    return JobError(f"{type(error).__name__}: {text}")
