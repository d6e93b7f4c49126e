"""Hands a command's jobs to one of Hydra's launchers. Their results come back as files."""

import contextlib
import dataclasses
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from runner.config.launcher import Launcher, instantiate
from runner.job import Job
from runner.result import write_whole
from runner.schema import build
from runner.session import run_job
from runner.sweep.resume import Present
from runner.system.redact import redact

# A result that was resumed stays where it is, and its job's folder gets a note of that place.
RESUMED = "resumed.txt"
# Launchers set these for the tasks that they are made for, and a job would inherit them.
_THREADS, _GPUS = "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Submission:
    """One job, as the machine that runs it gets it."""

    job: dict[str, Any]
    folder: str
    earlier: list[str]  # results that it may resume


@dataclass(frozen=True)
class _Function:
    """Hydra's task function. It is pickled."""

    tasks: Sequence[Submission]
    launcher: str
    host: str
    cwd: str
    variables: dict[str, str | None]

    def __call__(self, config: Any) -> None:
        task = self.tasks[config.submission]
        folder = Path(task.folder)
        if (folder / "result.json").exists():  # a launcher may start a task again
            return
        os.chdir(self.cwd)
        sys.path += [self.cwd] * (self.cwd not in sys.path)
        self._restore(_THREADS)
        is_here = platform.node() == self.host and "slurm" not in self.launcher
        if is_here and not os.environ.get(_GPUS):  # blanked, and not given by the launcher
            self._restore(_GPUS)
        job = build(Job, task.job)
        if same := Present().match(job, list(map(Path, task.earlier))):
            write_whole(folder / RESUMED, str(same))
        else:
            run_job(job, folder, facts={"launcher": self.launcher})

    def _restore(self, name: str) -> None:
        os.environ.pop(name, None)
        if (value := self.variables[name]) is not None:
            os.environ[name] = value


def submission_of(job: Job, folder: Path, earlier: Sequence[Path]) -> Submission:
    values = dataclasses.asdict(job)
    values["tracking"] = redact(values["tracking"])  # a launcher writes its tasks to disk
    return Submission(values, str(folder.absolute()), list(map(str, earlier)))


def launch(launcher: Launcher, tasks: Sequence[Submission], folder: Path) -> None:
    """Returns, or raises what the launcher does, once every task has ended."""
    variables = {name: os.environ.get(name) for name in (_THREADS, _GPUS)}
    function = _Function(tasks, launcher.name, platform.node(), str(Path.cwd()), variables)
    is_ray = "RayLauncher" in launcher.settings["_target_"]
    with _ray() if is_ray else _submitit():
        plugin = instantiate(launcher, function, folder.absolute() / "launcher")
        for outcome in plugin.launch([[f"+submission={i}"] for i in range(len(tasks))], 0):
            outcome.return_value  # noqa: B018  (it raises what the task did)


@contextlib.contextmanager
def _recorded(owner: Any, name: str) -> Iterator[list[Any]]:
    """Both launchers give up at the first task that dies, and keep the others to themselves."""
    answers: list[Any] = []
    method: Callable[..., Any] = getattr(owner, name)

    def record(*given: Any, **named: Any) -> Any:
        answers.append(method(*given, **named))
        return answers[-1]

    with mock.patch.object(owner, name, record):
        yield answers


@contextlib.contextmanager
def _submitit() -> Iterator[None]:
    import submitit

    with _recorded(submitit.AutoExecutor, "map_array") as arrays:
        try:
            try:
                yield
            except Exception:
                for job in (job for array in arrays for job in array):
                    job.wait()
                raise
        except KeyboardInterrupt:
            for job in (job for array in arrays for job in array):
                job.cancel(check=False)
            raise


@contextlib.contextmanager
def _ray() -> Iterator[None]:
    # Its workers would run at nice 15, and it would report its use to its makers.
    usual = {"RAY_worker_niceness": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with mock.patch.dict(os.environ, usual | dict(os.environ)):
        import ray
        from hydra_plugins.hydra_ray_launcher import _core

        was_running = ray.is_initialized()
        with _recorded(_core, "launch_job_on_ray") as tasks:
            try:
                yield
            except Exception:
                if tasks:
                    ray.wait(tasks, num_returns=len(tasks))
                raise
            finally:
                if not was_running:
                    ray.shutdown()
