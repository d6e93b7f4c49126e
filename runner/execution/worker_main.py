"""The worker process: runs one function for one job. Imports no Hydra, MLflow or pandas."""

import contextlib
import dataclasses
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
from runner.probe import Probe
from runner.result import Measurement
from runner.schema import build, locate, path_of
from runner.system import environment, machine, profiling


def main(descriptor: int) -> NoReturn:
    """Serves tasks until the parent ends this process, which is usually after the first."""
    channel = Channel(descriptor)
    # If memory runs out, the OOM killer should pick this process.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    initial_limit = resource.getrlimit(resource.RLIMIT_DATA)
    interpreter = environment.of_interpreter()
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
        resource.setrlimit(resource.RLIMIT_DATA, initial_limit)


def _serve(channel: Channel) -> dict[str, Any]:
    task = channel.task
    if task["light"]:
        machine.limit_data(None)  # the job's memory limit does not cover an export
    sys.path += [root for root in task["roots"] if root not in sys.path]
    # Imports create millions of long-lived objects, so garbage collection only slows them down.
    module_count = len(sys.modules)
    gc.disable()
    try:
        job, function = build(Job, task["job"]), locate(task["function"])
        libraries = () if task["light"] else job.workload.libraries
        if any(module not in sys.modules for module in libraries):
            job.workload.check_before_imports(job)
        for module in libraries:
            importlib.import_module(module)
        if len(sys.modules) > module_count:
            gc.freeze()
    finally:
        gc.enable()
    channel.probes = [] if task["light"] else _probes(job)
    answer = function(job, channel, **task["arguments"])
    if channel.timed and isinstance(answer, Measurement):
        answer.took_turns = channel.sides > 1
        for probe in channel.probes:
            probe.after_timing(job, channel, answer)
            probe.record(answer)
    if job.profile:
        machine.limit_data(None)
        profiling.add_to_job(job, channel)
    if isinstance(answer, Measurement):
        return dict(vars(answer))
    return {"type": path_of(type(answer)), "fields": dataclasses.asdict(answer)}


def _probes(job: Job) -> list[Probe]:
    installed = [build(Probe, values, "probe") for values in job.probes]  # type: ignore[type-abstract]
    return [probe for probe in installed if probe.applies(job)]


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
