"""Hands a command's jobs to submitit or Ray. Their results come back as files.

The settings are those of Hydra's launchers. The launchers themselves are not used, since they stop
waiting at the first task that dies, and cancel nothing on an interrupt.
"""

import dataclasses
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.launcher import Launcher
from runner.job import Job
from runner.result import write_whole
from runner.schema import build
from runner.session import run_job
from runner.sweep import resume
from runner.system import cache
from runner.system.redact import redact

# A resumed result stays where it is, and this file in the new job's folder holds its path.
RESUMED = "resumed.txt"
# Launchers override these variables, and a job would inherit their values.
_THREADS, _GPUS = "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"
# The settings that submitit takes with no prefix, whatever the cluster.
_SHARED_SETTINGS = (
    *("name", "timeout_min", "mem_gb", "nodes", "stderr_to_stdout"),
    *("cpus_per_task", "gpus_per_node", "tasks_per_node"),
)


@dataclass(frozen=True)
class Submission:
    """One job, as it is pickled for the machine that runs it."""

    job: dict[str, Any]  # a plug-in's classes may be importable only from `cwd`
    folder: Path
    earlier: resume.Earlier
    launcher: str
    host: str
    cwd: str
    variables: dict[str, str | None]

    @classmethod
    def of(cls, job: Job, folder: Path, earlier: resume.Earlier, launcher: str) -> "Submission":
        values = dataclasses.asdict(job)
        values["tracking"] = redact(values["tracking"])  # a launcher writes its tasks to disk
        variables = {name: os.environ.get(name) for name in (_THREADS, _GPUS)}
        host, cwd = platform.node(), str(Path.cwd())
        return cls(values, folder.absolute(), earlier, launcher, host, cwd, variables)

    def __call__(self) -> None:
        if (self.folder / "result.json").exists():  # a launcher may start a task again
            return
        os.chdir(self.cwd)
        if self.cwd not in sys.path:
            sys.path.append(self.cwd)
        self._restore(_THREADS)
        is_local = platform.node() == self.host and "slurm" not in self.launcher
        if is_local and not os.environ.get(_GPUS):  # the launcher blanked it, and assigned no GPU
            self._restore(_GPUS)
        job = build(Job, self.job)
        if match := resume.Matcher().match(job, self.earlier.results):
            write_whole(self.folder / RESUMED, str(match))
            return
        self.earlier.move_unfinished_work(self.folder)
        with cache.running_job():
            run_job(job, self.folder, facts={"launcher": self.launcher})

    def checkpoint(self) -> Any:
        """submitit calls this to queue again a task that was preempted or ran out of time."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _restore(self, name: str) -> None:
        os.environ.pop(name, None)
        if (value := self.variables[name]) is not None:
            os.environ[name] = value


def launch(launcher: Launcher, submissions: Sequence[Submission], folder: Path) -> None:
    """Blocks until every task has ended, and then raises the first error of any."""
    settings = launcher.settings(folder.absolute() / "launcher")
    if launcher.name == "ray":
        _launch_on_ray(submissions, settings["ray"])
    else:
        _launch_with_submitit(submissions, launcher.name.removeprefix("submitit_"), settings)


def _launch_with_submitit(
    submissions: Sequence[Submission], cluster: str, settings: dict[str, Any]
) -> None:
    import submitit

    folder = settings.pop("submitit_folder")
    settings = {k if k in _SHARED_SETTINGS else f"{cluster}_{k}": v for k, v in settings.items()}
    requeues = settings.pop("slurm_max_num_timeout", 0)
    executor = submitit.AutoExecutor(folder, cluster, slurm_max_num_timeout=requeues)
    executor.update_parameters(**settings)
    tasks = executor.submit_array(submissions)
    try:
        for task in tasks:
            task.wait()
    except KeyboardInterrupt:
        for task in tasks:
            task.cancel(check=False)
        raise
    for task in tasks:
        task.results()


def _launch_on_ray(submissions: Sequence[Submission], settings: dict[str, Any]) -> None:
    # By default, Ray runs its workers at nice 15 and sends usage statistics.
    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    was_running = ray.is_initialized()
    try:
        if not was_running:
            # Results come back as files, so Ray's smallest object store will do.
            ray.init(**{"object_store_memory": 75 * 2**20} | settings["init"])
        function: Any = ray.remote(lambda submission: submission()).options(**settings["remote"])
        tasks = [function.remote(submission) for submission in submissions]
        ray.wait(tasks, num_returns=len(tasks))
        ray.get(tasks)
    finally:
        if not was_running:
            ray.shutdown()
