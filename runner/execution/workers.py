"""Runs a function in fresh workers, and sleeps until they have answered."""

import contextlib
import dataclasses
import importlib.util
import itertools
import select
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from runner.channel import Alone
from runner.errors import JobError
from runner.execution import summary
from runner.execution.process import Message, Worker
from runner.job import Hardware, Job, Tracking
from runner.result import Measurement
from runner.schema import build, locate, path_of

_WAKE_S = 1.0
# A worker that reports one of these statuses can be reused.
_HARMLESS = ("planned", "unsupported")


@dataclasses.dataclass
class Watch:
    """How the parent monitors workers. `environment` collects what they report about theirs."""

    log: Path
    progress: Callable[[str], None]
    deadline: float | None = None
    environment: dict[str, Any] = dataclasses.field(default_factory=dict)


class Pool:
    """Keeps workers alive between calls, which saves their import time.

    A reused worker carries over its memory peaks and settings, so no final metric comes from one.
    """

    def __init__(self) -> None:
        self._workers: dict[Any, Worker] = {}

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get(self, job: Job, slot: int, log: Path, label: str) -> Worker:
        """Keys workers by interpreter and thread count, which are fixed when a process starts."""
        key = (job.hardware.python, job.optimization.interpreter, job.hardware.threads, slot)
        if key not in self._workers:
            self._workers[key] = Worker(job, log, label)
        self._workers[key].name = label
        return self._workers[key]

    def close(self, workers: Sequence[Worker] | None = None) -> None:
        with contextlib.ExitStack() as stack:
            for key in [k for k, w in self._workers.items() if workers is None or w in workers]:
                stack.push(self._workers.pop(key))

    def disown(self) -> None:
        """In a forked child, which must neither use nor end its parent's workers."""
        while self._workers:
            self._workers.popitem()[1].disown()


class WorkerError(JobError):
    """An error that a worker reported itself, so the worker is still alive."""


def run(
    jobs: dict[str, Job],
    function: Callable[..., Any],
    arguments: dict[str, Any],
    scratch: Path,
    watch: Watch,
    light: bool = False,
    pool: Pool | None = None,
) -> dict[str, list[Message]]:
    """Runs `function(job, channel, **arguments)` in all the workers of all the jobs at once.

    A `light` call gets one worker, which imports no library beforehand.
    """
    counts = {name: 1 if light else job.workload.worker_count for name, job in jobs.items()}
    task = {
        "function": path_of(function),
        "arguments": arguments,
        "scratch": str(scratch),
        "folder": str(watch.log.parent.absolute()),
        "light": light,
        "sides": len(jobs),
        "processes": sum(counts.values()),
    }
    workers: list[Worker] = []
    with Pool() as fresh:
        active_pool = pool or fresh
        try:
            for side, (name, job) in enumerate(jobs.items()):
                config = dataclasses.asdict(dataclasses.replace(job, tracking=Tracking()))
                side_task = {"job": config, "side": side, "name": name, "roots": _roots(job)}
                for rank in range(counts[name]):
                    label = f"{name} worker {rank + 1}".strip() if counts[name] > 1 else name
                    workers.append(active_pool.get(job, len(workers), watch.log, label))
                    workers[-1].send(task | side_task | {"rank": rank})
            answers = iter(_wait(workers, watch))
        except BaseException as error:
            # Other workers may be waiting for the one that failed.
            is_reusable = isinstance(error, WorkerError) and error.status in _HARMLESS
            if len(workers) > 1 or not is_reusable:
                active_pool.close(workers)
            raise
    return {name: list(itertools.islice(answers, count)) for name, count in counts.items()}


def answer_of(replies: Sequence[Message]) -> Any:
    """What one job's workers returned: their merged Measurement, or the first one's dataclass."""
    if "type" in replies[0]:
        return build(locate(replies[0]["type"]), replies[0]["fields"])
    return summary.merge_workers([Measurement(**reply) for reply in replies])


def _roots(job: Job) -> list[str]:
    """Returns the import roots of the user's own packages, which a worker's path may lack."""
    roots = []
    options = (job.task, *job.task_options, *job.scheme_options, *job.probes)
    targets = [job.workload._target_, job.optimization._target_]
    targets += [option["_target_"] for option in options if "_target_" in option]
    for package in {target.partition(".")[0] for target in targets} - {"runner", "__main__"}:
        if spec := importlib.util.find_spec(package):
            paths = spec.submodule_search_locations or [spec.origin or ""]
            roots += [str(Path(path).parent) for path in paths if path]
    return roots


def call_from_worker(
    job: Job, channel: Alone, function: Callable[..., Any], **arguments: Any
) -> Message:
    """Runs a task in a child process of this worker, which exits when the worker does."""
    child_job = dataclasses.replace(job, hardware=Hardware(python=sys.executable), profile=False)
    watch = Watch(channel.folder / "worker.log", channel.progress)
    return run({"": child_job}, function, arguments, channel.scratch, watch, light=True)[""][0]


def _wait(workers: Sequence[Worker], watch: Watch) -> list[Message]:
    stage = "starting a fresh process"
    answers: dict[Worker, Message] = {}
    gathered: dict[Worker, Any] = {}
    while running := [worker for worker in workers if worker not in answers]:
        watch.progress(stage)
        remaining_s = _WAKE_S if watch.deadline is None else watch.deadline - time.monotonic()
        if remaining_s <= 0:
            raise JobError(f"timing.timeout ran out ({stage}). Raise or unset it.", "timeout")
        select.select(running, [], [], min(remaining_s, _WAKE_S))
        for worker in running:
            for message in worker.receive():
                watch.environment |= message.get("environment", {})
                if "progress" in message:
                    stage = worker.named(message["progress"])
                if "error" in message:
                    raise WorkerError(worker.named(message["error"]), message["status"])
                if "gather" in message:
                    gathered[worker] = message["gather"]
                if "answer" in message:
                    answers[worker] = message["answer"]
        if len(gathered) == len(workers):
            values = [gathered.pop(worker) for worker in workers]
            for worker in workers:
                worker.send({"gathered": values})
    return [answers[worker] for worker in workers]
