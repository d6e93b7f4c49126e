"""Chooses a job's task: the one that the user named, or the one that the checkpoint suits."""

from typing import Any

import yaml

from runner.errors import RefusedError, UnsupportedError, suggest
from runner.job import Job
from runner.models.files import Files
from runner.schema import build, check, hints
from runner.system.environment import CONFIG_ROOT
from runner.tasks.task import Match, Task


def task_for(job: Job, files: Files) -> Task:
    if "_target_" in job.task:
        task = _with_keys(build(Task, job.task, "task").for_checkpoint(files), job)
        if not (task.match(files) or job.model.random_weights):
            raise UnsupportedError(
                f"A {_saved_as(files)} cannot run {task.name}. Use task=auto.{_hint(files)}"
            )
        return task
    tasks = []
    for option in job.task_options or _built_in():
        try:
            tasks.append(build(Task, option, "task").for_checkpoint(files))
        except RefusedError as error:  # a plug-in that this interpreter cannot import
            files.warnings.append(f"task=auto did not consider {option['name']}. {error}")
    suited = [task for task in tasks if task.suits(job, files) >= Match.FALLBACK]
    if not suited:
        alike = [task for task in tasks if files.medium in task.takes]
        names = ", ".join(task.name for task in alike or tasks)
        raise UnsupportedError(
            f"No task runs the head of {_saved_as(files)}. "
            f"Use a model of transformers' own for one of: {names}.{_hint(files)}"
        )
    # The workload's kind comes first. In a tie, a plug-in wins over a built-in task.
    kind = getattr(job.workload, "task_type", Task)
    best = max(reversed(suited), key=lambda task: (isinstance(task, kind), task.suits(job, files)))
    return _with_keys(best, job)


def _with_keys(task: Task, job: Job) -> Task:
    """Sets the keys that the job gives, where `task` was not built from them."""
    if task._target_ == job.task.get("_target_"):
        return task
    for key, value in job.task.items():
        if key in ("name", "_target_") or value is None:
            continue
        if key not in hints(type(task)):
            raise UnsupportedError(f"This model's task is {task.name}. Unset task.{key}.")
        setattr(task, key, value)
    return task


def _saved_as(files: Files) -> str:
    if files.is_timm:
        return f"{files.saved_config.get('architecture')} of timm"
    return ", ".join(files.architectures) or str(files.saved_config.get("model_type"))


def _hint(files: Files) -> str:
    if not files.is_dual_encoder:
        return ""
    return (
        " This model matches texts with images or recordings. For feature-extraction, save its "
        "text model alone."
    )


def check_keys(job: Job) -> None:
    """Refuses a key that no task has, or a value that none takes."""
    if check(hints(Task)["scorer"], job.task.get("scorer"), "task.scorer"):
        _check_scored(job)
    if "_target_" in job.task:
        build(Task, job.task, "task")
        return
    for key in job.task.keys() - {"name", "scorer"}:
        owners = [option for option in job.task_options if key in option]
        if not owners:
            known = {name for option in job.task_options for name in option} - {"_target_", "name"}
            raise RefusedError(f"Unknown key 'task.{key}'. {suggest(key, [*known, 'scorer'])}")
        if job.task[key] is not None:
            build(Task, owners[0] | {key: job.task[key]}, "task")


def _check_scored(job: Job) -> None:
    if not job.workload.takes_scorer:
        raise RefusedError(
            f"workload={job.workload.name} keeps no answers to score. Unset task.scorer, or use "
            "workload=generation, encoder, agreement or tune."
        )


def _built_in() -> list[dict[str, Any]]:
    """For a job that was made in code, and not composed."""
    paths = sorted((CONFIG_ROOT / "conf/task").glob("*.yaml"))
    return [yaml.safe_load(path.read_bytes()) for path in paths if path.stem != "auto"]
