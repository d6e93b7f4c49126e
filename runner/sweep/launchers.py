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
from runner.sweep.resume import Matcher
from runner.system.redact import redact

# A resumed result stays where it is, and this file in the new job's folder holds its path.
RESUMED = "resumed.txt"
# Launchers override these variables, and a job would inherit their values.
_THREADS, _GPUS = "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Submission:
    """One job, in the form that is sent to the machine that runs it."""

    job: dict[str, Any]
    folder: str
    earlier: list[str]  # results that it may resume


@dataclass(frozen=True)
class _TaskFunction:
    """The function that Hydra's launcher calls. It must be picklable."""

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
        if self.cwd not in sys.path:
            sys.path.append(self.cwd)
        self._restore(_THREADS)
        is_local = platform.node() == self.host and "slurm" not in self.launcher
        if is_local and not os.environ.get(_GPUS):  # the launcher blanked it, and assigned no GPU
            self._restore(_GPUS)
        job = build(Job, task.job)
        if match := Matcher().match(job, list(map(Path, task.earlier))):
            write_whole(folder / RESUMED, str(match))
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
    """Blocks until every task has ended, and then raises any error of the launcher's."""
    variables = {name: os.environ.get(name) for name in (_THREADS, _GPUS)}
    function = _TaskFunction(tasks, launcher.name, platform.node(), str(Path.cwd()), variables)
    is_ray = "RayLauncher" in launcher.settings["_target_"]
    with _ray() if is_ray else _submitit():
        plugin = instantiate(launcher, function, folder.absolute() / "launcher")
        for outcome in plugin.launch([[f"+submission={i}"] for i in range(len(tasks))], 0):
            outcome.return_value  # noqa: B018  (re-raises the task's exception)


@contextlib.contextmanager
def _recorded(owner: Any, name: str) -> Iterator[list[Any]]:
    """Records a method's return values, to reach the task handles that a launcher hides.

    Both launchers stop waiting at the first task that dies, while the others still run.
    """
    returned: list[Any] = []
    method: Callable[..., Any] = getattr(owner, name)

    def record(*args: Any, **kwargs: Any) -> Any:
        returned.append(method(*args, **kwargs))
        return returned[-1]

    with mock.patch.object(owner, name, record):
        yield returned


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
    # By default, Ray runs its workers at nice 15 and sends usage statistics.
    defaults = {"RAY_worker_niceness": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with mock.patch.dict(os.environ, defaults | dict(os.environ)):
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
