"""Hands a job's texts from the parent, which reads the user's file, to the workers."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.inputs.texts import Record, Texts
from runner.job import Data, Job

_NAME = "texts.jsonl"


def check(jobs: Iterable[Job]) -> None:
    """Reads each distinct file once, so that a bad one is refused before any job starts."""
    for data, builtin in dict.fromkeys((job.data, job.workload.builtin_texts) for job in jobs):
        if builtin:
            for _ in Texts(data, builtin):
                pass


def write(job: Job, scratch: Path, builtin: str | None = None) -> dict[str, Any]:
    """Copies the texts to the scratch folder, and returns their digest and counts.

    `builtin` replaces the workload's built-in texts.
    """
    if not job.workload.builtin_texts:
        return {}
    texts = Texts(job.data, builtin or job.workload.builtin_texts)
    sha256, count = write_records(texts, scratch)
    observed = {"sha256": sha256, "texts": count, "blank": texts.blank, "short": texts.short}
    return {f"data_{name}": value for name, value in observed.items()}


def write_records(records: Iterable[Record], scratch: Path) -> tuple[str, int]:
    """Returns the SHA-256 and the count of the records."""
    sha256, count = hashlib.sha256(), 0
    with (scratch / _NAME).open("wb") as file:
        for line in map(_line, records):
            file.write(line)
            sha256.update(line)
            count += 1
    return sha256.hexdigest(), count


def digest(data: Data, builtin: str) -> str:
    """Returns the `data_sha256` that `write` would."""
    sha256 = hashlib.sha256()
    for record in Texts(data, builtin):
        sha256.update(_line(record))
    return sha256.hexdigest()


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def read(scratch: Path) -> Iterator[Record]:
    with (scratch / _NAME).open("rb") as file:
        yield from (Record(*json.loads(line)) for line in file)
