"""Other models, such as a reward model, that stay in memory while one is measured."""

import dataclasses
from collections.abc import Sequence

from runner.backends import scheme_choice
from runner.backends.harness import Harness
from runner.backends.scheme import EAGER
from runner.job import Job, Model, Optimization


def job_of(job: Job, name: str) -> Job:
    """A resident model takes the job's device and precision, and is held by PyTorch."""
    model = Model(
        name, random_weights=job.model.random_weights, trust_remote_code=job.model.trust_remote_code
    )
    kept = [key for scheme in scheme_choice.able(job, EAGER) for key in scheme.keys]
    dropped = [key for key in ("recipe", *job.precision.scheme_keys) if key not in kept]
    job = job.updated({f"precision.{key}": None for key in dropped})
    return dataclasses.replace(job, model=model, optimization=Optimization(), task={"name": "auto"})


def hold(harness: Harness, names: Sequence[str]) -> None:
    for name in names:
        other = Harness(job_of(harness.job, name), harness.channel)
        if not harness.job.dry_run:
            other.load()
            harness.resident.append(other.model)
            metrics, size = harness.measurement.metrics, other.measurement.metrics["weights_bytes"]
            metrics["resident_bytes"] = metrics.get("resident_bytes", 0) + size
