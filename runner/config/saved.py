"""Gives a job on a quantized checkpoint that checkpoint's precision, before anything labels it."""

import contextlib
import dataclasses
from pathlib import Path

import huggingface_hub

from runner.backends import saved, scheme_choice
from runner.backends.interface import backend_of
from runner.errors import JobError
from runner.job import Job, Model, Precision
from runner.models.files import Files


def precision_of(job: Job) -> Precision | None:
    """That of the checkpoint's weights, or None for floats. Raises JobError."""
    return saved.precision_of(job, _local_files(job.model) or Files(job.model))


class Settler:
    """Reads each model's config once. It asks the Hub only if it `may_download`."""

    def __init__(self, may_download: bool) -> None:
        self._may_download = may_download
        self._precisions: dict[str, Precision | None] = {}

    def settled(self, job: Job, is_given: bool) -> Job:
        """`is_given` tells that the user has chosen `precision`."""
        if "transformers.modeling_utils" not in job.workload.libraries:  # it loads no weights
            return job
        if job.reference:
            precision = self._precision(job.as_baseline(), is_given=True)
            reference = dataclasses.replace(job.reference, precision=precision)
            job = dataclasses.replace(job, reference=reference)
        return dataclasses.replace(job, precision=self._precision(job, is_given))

    def _precision(self, job: Job, is_given: bool) -> Precision:
        """A published checkpoint's recipe marks a stored config's floats as meant."""
        asked = job.precision
        if asked.recipe or not (own := self._own(job)):
            return asked
        narrow = dataclasses.replace(asked, name=own.name, format=own.format, recipe=own.recipe)
        if asked.format == own.format:
            return dataclasses.replace(asked, recipe=own.recipe)
        if asked.quantized:
            return asked  # which the job will refuse
        is_default = asked.format == Precision.format and not is_given
        if is_default and _can_run(dataclasses.replace(job, precision=narrow)):
            return narrow
        return dataclasses.replace(asked, recipe=own.recipe)

    def _own(self, job: Job) -> Precision | None:
        model = job.model
        if not model.name or model.file or backend_of(job).is_served:
            return None
        if (key := repr(model)) not in self._precisions:
            self._precisions[key] = None
            with contextlib.suppress(JobError):  # the job itself will tell
                if self._may_download or _local_files(model):
                    self._precisions[key] = precision_of(job)
        return self._precisions[key]


def _can_run(job: Job) -> bool:
    backend = backend_of(job)
    if job.workload.mode == "train" and scheme_choice.is_published(job):
        return False
    # An agreement's and a tune's mode is known only with the task.
    modes = backend.modes if job.workload.uses_baseline else [job.workload.mode]
    return any(scheme_choice.able(job, engine) for engine in map(backend.engine, modes) if engine)


def _local_files(model: Model) -> Files | None:
    """A folder, or what the Hub's cache holds of the model."""
    if model.folder:
        return Files(dataclasses.replace(model, adapter=None))
    name, path = Path(model.subfolder or "", "config.json"), None
    with contextlib.suppress(ValueError, OSError):  # it is no Hub id
        path = huggingface_hub.try_to_load_from_cache(
            str(model.name), str(name), revision=model.revision
        )
    if not isinstance(path, str):
        return None
    snapshot = str(Path(path).parents[len(name.parts) - 1])
    return Files(dataclasses.replace(model, name=snapshot, revision=None, adapter=None))
