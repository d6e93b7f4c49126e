"""What the job and the model's config rule out. It imports no torch, so it is said at once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.backends.interface import backend_of
from runner.errors import UnsupportedError
from runner.job import Job
from runner.tasks import selection
from runner.tasks.task import Task

if TYPE_CHECKING:
    from runner.models.files import Files


def check(job: Job) -> Task:
    """Returns the job's task, or raises UnsupportedError. It reads no weights and no tokenizer."""
    from runner.backends import saved
    from runner.models.files import Files  # imports the Hub's client

    backend = backend_of(job)
    backend.check(job)
    task = task_for(job, files := Files(job.model))
    backend.check_files(job, files)
    saved.check(job, files)
    return task


def task_for(job: Job, files: Files) -> Task:
    """Chooses the task, which the job's back end must be able to run."""
    if files.is_gguf_only and not backend_of(job).is_served:
        raise UnsupportedError(
            f"'{files.name}' has only GGUF weights, which optimization={job.optimization.name} "
            "cannot run. Use optimization=llama_cpp, and to compare them with their base model, "
            "name that with baseline.model.name."
        )
    task = selection.task_for(job, files)
    if not backend_of(job).runs(task):
        raise UnsupportedError(
            f"optimization={job.optimization.name} takes no {task.noun}s. Use optimization=eager."
        )
    return task
