"""Runs a function in fresh workers, and sleeps until they have answered."""

import contextlib
import dataclasses
import itertools
import select
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from runner.channel import Alone
from runner.errors import JobError
from runner.job import Hardware, Job, Tracking
from runner.process import Message, Worker

_WAKE_S = 1.0


@dataclasses.dataclass
class Watch:
    """How workers are followed. `environment` fills with what they report of their own."""

    log: Path
    progress: Callable[[str], None]
    deadline: float | None = None
    environment: dict[str, Any] = dataclasses.field(default_factory=dict)


def run(
    jobs: dict[str, Job],
    function: Callable[..., Any],
    arguments: dict[str, Any],
    scratch: Path,
    watch: Watch,
    light: bool = False,
) -> dict[str, list[Message]]:
    """Runs `function(job, channel, **arguments)` in all the workers of all the jobs at once.

    A `light` call gets one worker, which imports no library beforehand.
    """
    counts = {name: 1 if light else job.workload.worker_count for name, job in jobs.items()}
    task = {
        "function": f"{function.__module__}.{function.__qualname__}",
        "arguments": arguments,
        "scratch": str(scratch),
        "light": light,
        "sides": len(jobs),
        "processes": sum(counts.values()),
    }
    with contextlib.ExitStack() as stack:
        workers = []
        for side, (name, job) in enumerate(jobs.items()):
            config = dataclasses.asdict(dataclasses.replace(job, tracking=Tracking()))
            for rank in range(counts[name]):
                label = f"{name} worker {rank + 1}".strip() if counts[name] > 1 else name
                workers.append(stack.enter_context(Worker(job, watch.log, label)))
                own = {"job": config, "side": side, "rank": rank}
                workers[-1].send(task | own)
        answers = iter(_wait(workers, watch))
    return {name: list(itertools.islice(answers, count)) for name, count in counts.items()}


def call_from_worker(
    job: Job, channel: Alone, function: Callable[..., Any], **arguments: Any
) -> Message:
    """Lets a worker hand a task to a process of its own, which ends when the worker does."""
    plain = dataclasses.replace(job, hardware=Hardware(python=sys.executable))
    watch = Watch(channel.scratch.parent / "worker.log", channel.progress)
    return run({"": plain}, function, arguments, channel.scratch, watch, light=True)[""][0]


def _wait(workers: Sequence[Worker], watch: Watch) -> list[Message]:
    doing = "starting a fresh process"
    answers: dict[Worker, Message] = {}
    gathered: dict[Worker, Any] = {}
    while running := [worker for worker in workers if worker not in answers]:
        watch.progress(doing)
        left = _WAKE_S if watch.deadline is None else watch.deadline - time.monotonic()
        if left <= 0:
            raise JobError(f"timing.timeout ran out ({doing}). Raise or unset it.", "timeout")
        select.select(running, [], [], min(left, _WAKE_S))
        for worker in running:
            for message in worker.receive():
                watch.environment |= message.get("environment", {})
                if "progress" in message:
                    doing = worker.named(message["progress"])
                if "error" in message:
                    raise JobError(worker.named(message["error"]), message["status"])
                if "gather" in message:
                    gathered[worker] = message["gather"]
                if "answer" in message:
                    answers[worker] = message["answer"]
        if len(gathered) == len(workers):
            values = [gathered.pop(worker) for worker in workers]
            for worker in workers:
                worker.send({"gathered": values})
    return [answers[worker] for worker in workers]
