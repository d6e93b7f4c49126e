"""Converts a model, or merges its adapter, in a process of its own, and caches the folder."""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.channel import Channel
from runner.errors import UnsupportedError
from runner.execution import workers
from runner.job import Job, Model
from runner.models.checkpoint import Checkpoint
from runner.models.files import Files
from runner.result import Measurement
from runner.schema import path_of
from runner.system import cache, environment
from runner.tasks import selection

if TYPE_CHECKING:
    from runner.backends.harness import Harness

WARNINGS = "warnings.json"  # in a conversion's folder


def converted(
    harness: Harness,
    worker: Callable[..., Measurement],
    convert: Callable[..., None],
    sources: tuple[Path, ...],
    settings: dict[str, Any],
) -> Path:
    """See `Harness.export`. `worker` calls `convert` in the other process."""
    job, checkpoint = harness.job, harness.checkpoint
    arguments = {"positions": checkpoint.positions, "settings": settings}

    def make(folder: Path) -> None:
        where = {"convert": path_of(convert), "folder": str(folder)}
        answer = workers.call_from_worker(job, harness.channel, worker, **where, **arguments)
        harness.measurement.metrics["export_s"] = answer["metrics"]["export_s"]
        (folder / WARNINGS).write_text(json.dumps(answer["warnings"]))

    seed = job.seed if job.model.random_weights else None
    module = Path(inspect.getfile(convert))
    entries = (job.model.generation_config or {}).items()
    # A conversion may hold the special tokens, and those that Whisper suppresses.
    tokens = {key: ids for key, ids in entries if key.endswith(("_id", "suppress_tokens"))}
    key = arguments | {
        "model": checkpoint.identity,
        "changes": [checkpoint.config.to_dict(), job.model.tokenizer, seed, tokens],
        "libraries": environment.library_versions(),
        "code": _code_digest(module, *sources),
    }
    folder = cache.entry(module.stem, key, make, model=job.model.name)
    harness.warn(*json.loads((folder / WARNINGS).read_text()))
    return folder


def merged(harness: Harness) -> Files:
    """Returns the files of the model with its adapter merged into the weights."""
    from runner.models import adapter  # imports torch

    job, checkpoint = harness.job, harness.checkpoint
    if checkpoint.saved_quantization:
        raise UnsupportedError("An adapter merges into float weights. Name such a base model.")

    def make(folder: Path) -> None:
        answer = workers.call_from_worker(job, harness.channel, _merge, folder=str(folder))
        harness.measurement.metrics |= answer["metrics"]

    code, libraries = _code_digest(Path(adapter.__file__)), environment.library_versions()
    key = [checkpoint.identity, checkpoint.head, job.model.config, code, libraries]
    folder = cache.entry("adapter", key, make, model=job.model.name)
    return Files(Model(str(folder), trust_remote_code=job.model.trust_remote_code))


def _merge(job: Job, channel: Channel, folder: str) -> Measurement:
    from runner.models import adapter

    checkpoint = Checkpoint(job.model)
    checkpoint.head = selection.task_for(job, checkpoint).head_for(checkpoint)
    channel.stage("merging the adapter")
    return Measurement(metrics={"merge_s": adapter.merge(checkpoint, Path(folder))})


def _code_digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
