"""Reads the one job that `runner.load` or `export` is given."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

from runner import migrations
from runner.channel import Channel
from runner.config import options
from runner.config import trust as trusted_values
from runner.config.compose import command_of
from runner.config.composer import Composer
from runner.errors import RefusedError
from runner.execution import workers
from runner.job import Data, Job
from runner.models.files import Files
from runner.reporting import stored
from runner.result import Result
from runner.tasks import selection
from runner.tasks.task import Task
from runner.workloads import inference
from runner.workloads.agreement import Agreement
from runner.workloads.encoder import Encoder
from runner.workloads.generation import Generation


def job_of(path: str | os.PathLike[str], trust: bool = False) -> Job:
    """Returns an encoder or generation job. Of an agreement, that is its candidate."""
    file = Path(path).expanduser().absolute()
    if not file.is_file() or not options.is_yaml(file.name):
        problem = "is no YAML file" if file.exists() else "does not exist"
        raise RefusedError(f"'{path}' {problem}. Name the best.yaml in a tune's folder.")
    # The texts that it was tuned on may be gone.
    no_data = [f"data.{field.name}=null" for field in dataclasses.fields(Data)]
    composer = Composer([f"+experiment={file}", *no_data], multirun=True)
    if not trust:
        trusted_values.check(composer, f"'{path}'")
    job, *others = command_of(composer, may_download=True).jobs
    is_agreement = isinstance(job.workload, Agreement)
    if others or not (is_agreement or isinstance(job.workload, inference.Inference)):
        raise RefusedError(
            f"'{path}' must hold one encoder or generation job, as a best.yaml does, or one "
            "agreement."
        )
    saved, result = options.read(file), result_beside(file)
    # int8 is calibrated, and task=auto chosen, as for the inputs that it was measured on.
    has_images = bool(result and result.facts.data_kind == "image_chat")
    job = dataclasses.replace(job, has_pairs=_had_pairs(saved, result), has_images=has_images)
    job = dataclasses.replace(job, profile=False, dry_run=False)
    if migrations.promised_raw_vectors(saved):
        tasks = [t | {"normalize": False} if "normalize" in t else t for t in job.task_options]
        job = dataclasses.replace(job, task_options=tasks)
    return _candidate(job) if is_agreement else job


def result_beside(file: Path) -> Result | None:
    try:
        return stored.load(file.with_name(stored.NAME))
    except (OSError, ValueError):
        return None


def _had_pairs(saved: Any, result: Result | None) -> bool:
    """A job's config.yaml names no pair column that was detected, but its result tells."""
    column = (saved.get("data") or {}).get("pair_column")
    if column is not None:
        return column is not False
    return bool(result and result.config["data"]["path"] and result.facts.data_kind == "pair")


def _candidate(job: Job) -> Job:
    with tempfile.TemporaryDirectory() as folder:
        watch = workers.Watch(Path(folder, "worker.log"), lambda _: None)
        replies = workers.run({"": job}, _choose_task, {}, Path(folder), watch, light=True)
    job = dataclasses.replace(job, reference=None)
    if isinstance(workers.answer_of(replies[""]), Generation.task_type):
        return job.narrowed(Generation, batch_size=job.get("workload.batch_size") or 1)
    if job.get("precision.rounding") == "nearest":  # from `migrations`, which cannot tell the task
        job = job.updated({"precision.rounding": None})
    return job.narrowed(Encoder)


def _choose_task(job: Job, channel: Channel) -> Task:
    return selection.task_for(job, Files(job.model))
