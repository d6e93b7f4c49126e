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


def write(job: Job, scratch: Path) -> dict[str, Any]:
    """Copies the texts to where workers read them, and returns what proves which they were."""
    if not job.workload.builtin_texts:
        return {}
    texts, digest, count = Texts(job.data, job.workload.builtin_texts), hashlib.sha256(), 0
    with (scratch / _NAME).open("wb") as file:
        for record in texts:
            line = _line(record)
            file.write(line)
            digest.update(line)
            count += 1
    facts = {
        "sha256": digest.hexdigest(),
        "texts": count,
        "blank": texts.blank,
        "short": texts.short,
    }
    return {f"data_{name}": fact for name, fact in facts.items()}


def write_records(records: Iterable[Record], scratch: Path) -> None:
    (scratch / _NAME).write_bytes(b"".join(map(_line, records)))


def digest(data: Data, builtin: str) -> str:
    """As `write` would give it."""
    found = hashlib.sha256()
    for record in Texts(data, builtin):
        found.update(_line(record))
    return found.hexdigest()


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def read(scratch: Path) -> Iterator[Record]:
    with (scratch / _NAME).open("rb") as file:
        yield from (Record(*json.loads(line)) for line in file)
