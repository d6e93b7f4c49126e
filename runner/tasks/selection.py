"""Chooses a job's task: the one that the user named, or the one that the checkpoint suits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import yaml

from runner.errors import RefusedError, UnsupportedError, suggest
from runner.job import Job
from runner.schema import build, hints
from runner.system.environment import CONFIG_ROOT
from runner.tasks.task import Match, Task

if TYPE_CHECKING:
    from runner.models.files import Files

_FIX = {
    "image": "For images, use a classifier of transformers' own, such as microsoft/resnet-50.",
    "audio": "For audio, use a Whisper that transcribes, such as openai/whisper-tiny.",
}


def task_for(job: Job, files: Files) -> Task:
    saved_as = ", ".join(files.architectures) or files.saved_config.get("model_type")
    if "pretrained_cfg" in files.saved_config:
        saved_as = f"{files.saved_config.get('architecture')} of timm"
    if "_target_" in job.task:
        task = build(Task, job.task, "task")
        if not (task.match(files) or job.model.random_weights):
            _check_one_input(files, saved_as)
            raise UnsupportedError(f"A {saved_as} cannot run {task.name}. Use task=auto.")
        return task
    tasks = []
    for option in job.task_options or _built_in():
        try:
            tasks.append(build(Task, option, "task"))
        except RefusedError as error:  # a plug-in that this interpreter cannot import
            files.warnings.append(f"task=auto did not consider {option['name']}. {error}")
    suited = [task for task in tasks if task.suits(job, files) >= Match.FALLBACK]
    if not suited:
        _check_one_input(files, saved_as)
        usual = f"Use a model for one of: {', '.join(task.name for task in tasks)}."
        fix = _FIX.get(files.medium or "", usual)
        raise UnsupportedError(f"No task runs the head of {saved_as}. {fix}")
    # The workload's kind comes first. In a tie, a plug-in wins over a built-in task.
    kind = getattr(job.workload, "task_type", Task)
    task = max(reversed(suited), key=lambda task: (isinstance(task, kind), task.suits(job, files)))
    for key, value in _given_keys(job.task).items():
        if key not in hints(type(task)):
            raise UnsupportedError(f"This model's task is {task.name}. Unset task.{key}.")
        setattr(task, key, value)
    return task


def _check_one_input(files: Files, saved_as: Any) -> None:
    if files.is_dual_encoder:
        raise UnsupportedError(
            f"A {saved_as} matches texts with images or recordings, which no task does. Save its "
            "text model alone for feature-extraction, or use a classifier."
        )


def check_keys(job: Job) -> None:
    """Refuses a key that no task has, or a value that none takes."""
    if "_target_" in job.task:
        build(Task, job.task, "task")
        return
    for key in job.task.keys() - {"name"}:
        owners = [option for option in job.task_options if key in option]
        if not owners:
            known = {name for option in job.task_options for name in option} - {"_target_", "name"}
            raise RefusedError(f"Unknown key 'task.{key}'. {suggest(key, known)}")
        if job.task[key] is not None:
            build(Task, owners[0] | {key: job.task[key]}, "task")


def _given_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "name" and value is not None}


def _built_in() -> list[dict[str, Any]]:
    """For a job that was made in code, and not composed."""
    paths = sorted((CONFIG_ROOT / "conf/task").glob("*.yaml"))
    return [yaml.safe_load(path.read_bytes()) for path in paths if path.stem != "auto"]
