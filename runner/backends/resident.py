"""Other models, such as a reward model, that stay in memory while one is measured."""

import dataclasses
from collections.abc import Sequence

from runner.backends.base import Backend
from runner.backends.pytorch import Eager
from runner.job import Job, Model, Optimization


def job_of(job: Job, name: str) -> Job:
    """A resident model takes the job's device and precision, and is held by PyTorch."""
    model = Model(
        name=name,
        random_weights=job.model.random_weights,
        trust_remote_code=job.model.trust_remote_code,
    )
    precision = dataclasses.replace(job.precision, recipe=None)
    return dataclasses.replace(job, model=model, precision=precision, optimization=Optimization())


def hold(backend: Backend, names: Sequence[str]) -> None:
    for name in names:
        other = Eager(job_of(backend.job, name), backend.channel)
        if backend.job.dry_run:
            continue
        other.load(other.checkpoint.task)
        backend.resident.append(other.model)
        held = backend.found.metrics.get("resident_bytes", 0)
        backend.found.metrics["resident_bytes"] = held + other.found.metrics["weights_bytes"]
