"""Converts a model, or merges its adapter, in a process of its own, and caches the folder."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.channel import Channel
from runner.errors import UnsupportedError, is_out_of_memory, one_line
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
_DEQUANTIZED = "dequantized"  # is there if some of a published checkpoint's weights became floats
_VARIABLES = {
    # Huge pages for PyTorch. With small ones, filling a fresh matrix is mostly page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
    # On a busy machine, a thread would spin for milliseconds after each of many short operations.
    "GOMP_SPINCOUNT": "10000",
}


def converted(
    harness: Harness,
    worker: Callable[..., Measurement],
    convert: Callable[..., None],
    sources: tuple[Path, ...],
    settings: dict[str, Any],
) -> Path:
    """See `Harness.export`. `worker` calls `convert` in the other process."""
    job = harness.job
    arguments = {
        "convert": path_of(convert),
        "positions": harness.checkpoint.positions,
        "settings": settings,
    }

    def make(folder: Path) -> None:
        answer = _call(harness, worker, folder=str(folder), needs=harness.needs, **arguments)
        harness.measurement.metrics["export_s"] = answer["metrics"]["export_s"]
        (folder / WARNINGS).write_text(json.dumps(answer["warnings"]))
        if answer["observed"].get("dequantized"):
            (folder / _DEQUANTIZED).touch()

    module = Path(inspect.getfile(convert))
    key = arguments | identity(harness) | {"sources": _digest(module, *sources)}
    folder = cache.entry(module.stem, key, make, model=job.model.name)
    harness.warn(*json.loads((folder / WARNINGS).read_text()))
    if (folder / _DEQUANTIZED).exists():
        harness.measurement.observed["dequantized"] = True
    return folder


def identity(harness: Harness) -> dict[str, Any]:
    """For the cache's key of anything that is computed from the model."""
    job, checkpoint = harness.job, harness.checkpoint
    seed = job.seed if job.model.random_weights else None
    entries = (job.model.generation_config or {}).items()
    # A conversion may hold the special tokens, and those that Whisper suppresses.
    tokens = {key: ids for key, ids in entries if key.endswith(("_id", "suppress_tokens"))}
    return {
        "model": checkpoint.identity,
        "changes": [checkpoint.config.to_dict(), job.model.tokenizer, seed, tokens],
        "libraries": environment.library_versions(),
        "code": _own_code(),
    }


def merged(harness: Harness) -> Files:
    """Returns the files of the model with its adapter merged into the weights."""
    job, checkpoint = harness.job, harness.checkpoint
    if checkpoint.saved_quantization:
        raise UnsupportedError("An adapter merges into float weights. Name such a base model.")

    def make(folder: Path) -> None:
        answer = _call(harness, _merge, folder=str(folder))
        harness.measurement.metrics |= answer["metrics"]

    libraries = environment.library_versions()
    key = [checkpoint.identity, checkpoint.head, job.model.config, _own_code(), libraries]
    folder = cache.entry("adapter", key, make, model=job.model.name)
    return Files(Model(str(folder), trust_remote_code=job.model.trust_remote_code))


@contextlib.contextmanager
def unsupported_on_error(message: str) -> Iterator[None]:
    """Around a library that may fail on a model. A lack of memory or disk is not the model's."""
    try:
        yield
    except (UnsupportedError, MemoryError, OSError):
        raise
    except Exception as error:
        if is_out_of_memory(str(error)):
            raise
        raise UnsupportedError(f"{message} ({one_line(error)})") from error


def _call(harness: Harness, function: Callable[..., Measurement], **arguments: Any) -> Any:
    """The process gets those of `_VARIABLES` that the user has not set."""
    added = {name: value for name, value in _VARIABLES.items() if name not in os.environ}
    os.environ.update(added)
    try:
        return workers.call_from_worker(harness.job, harness.channel, function, **arguments)
    finally:
        for name in added:
            del os.environ[name]


def _merge(job: Job, channel: Channel, folder: str) -> Measurement:
    from runner.models import adapter  # imports torch

    checkpoint = Checkpoint(job.model)
    checkpoint.head = selection.task_for(job, checkpoint).head_for(checkpoint)
    channel.stage("merging the adapter")
    seconds = adapter.merge(checkpoint, Path(folder), channel.steps)
    return Measurement(metrics={"merge_s": seconds})


@functools.cache
def _own_code() -> str:
    """All of runner, since a conversion also runs a task, a model's loader and their checks."""
    return _digest(*sorted(Path(__file__).parents[1].rglob("*.py")))


def _digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
