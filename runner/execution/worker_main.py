"""The worker process: runs one function for one job. Imports no Hydra, MLflow or pandas."""

import contextlib
import gc
import importlib
import resource
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from runner.channel import Channel
from runner.errors import JobError, Planned, is_out_of_memory, one_line, out_of_memory
from runner.job import Job
from runner.schema import build, locate
from runner.system import environment, machine, profiling


def main(descriptor: int) -> NoReturn:
    """Serves tasks until the parent ends this process, which is usually after the first."""
    channel = Channel(descriptor)
    # Where memory runs out, the system should end this process and no other.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    usual_limit, interpreter = (
        resource.getrlimit(resource.RLIMIT_DATA),
        environment.of_interpreter(),
    )
    while True:
        try:
            channel.send(environment=interpreter, progress="importing libraries")
            channel.send(answer=_serve(channel))
        except Exception as error:
            if not isinstance(error, Planned):
                traceback.print_exc()
            failure = explain(error)
            channel.send(error=str(failure), status=failure.status)
        channel.await_task()
        resource.setrlimit(resource.RLIMIT_DATA, usual_limit)


def _serve(channel: Channel) -> dict[str, Any]:
    task = channel.task
    if task["light"]:
        machine.limit_data(None)  # an export is no part of what its job's limit binds
    sys.path += [root for root in task["roots"] if root not in sys.path]
    # Imports make millions of objects that live on. Collecting during them only costs time.
    modules = len(sys.modules)
    gc.disable()
    try:
        job, function = build(Job, task["job"]), locate(task["function"])
        for module in () if task["light"] else job.workload.libraries:
            importlib.import_module(module)
        if len(sys.modules) > modules:
            gc.freeze()
    finally:
        gc.enable()
    found = function(job, channel, **task["arguments"])
    if job.profile:
        machine.limit_data(None)
        profiling.add_to_job(job, channel)
    return dict(vars(found))


def explain(error: Exception) -> JobError:
    text = one_line(error, 200)
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, MemoryError) or is_out_of_memory(str(cause)):
            return cause if isinstance(cause, JobError) else out_of_memory(one_line(cause, 200))
        cause = cause.__cause__
    if isinstance(error, JobError):
        return error
    if "No space left on device" in text:
        return JobError(f"The disk is full. Free some space, and add resume=true. ({text})")
    if isinstance(error.__cause__ or error, ImportError):
        return JobError(
            f"This job's interpreter lacks a library; install it. ({text})", "unsupported"
        )
    return JobError(f"{type(error).__name__}: {text}")
