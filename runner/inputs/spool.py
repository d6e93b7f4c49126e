"""Hands a job's records from the parent, which reads the user's file, to the workers."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import UnsupportedError
from runner.inputs.records import ONE_MESSAGE_HINT, Record
from runner.inputs.texts import Texts
from runner.job import Data, Job

_NAME = "texts.jsonl"


class Reading(NamedTuple):
    observed: dict[str, Any] = {}  # noqa: RUF012
    warnings: list[str] = []  # noqa: RUF012
    has_pairs: bool = False  # whether the file does, however it was read
    pair_column: str | None = None  # where they were read as pairs


def check(jobs: Iterable[Job]) -> None:
    """Reads each distinct file once, so that a bad one is refused before any job starts."""
    for data, builtin in dict.fromkeys((job.data, job.workload.builtin_texts) for job in jobs):
        if builtin:
            for _ in Texts(data, builtin):
                pass


def write(job: Job, scratch: Path, builtin: str | None = None, pairs: bool = False) -> Reading:
    """Copies the records to the scratch folder. `builtin` replaces the workload's own texts."""
    if not job.workload.builtin_texts:
        return Reading()
    texts = Texts(job.data, builtin or job.workload.builtin_texts, pairs)
    facts = {"sha256": write_records(texts, scratch)} | texts.observe()
    observed = {f"data_{name}": value for name, value in facts.items() if value not in ("", None)}
    pair = texts.columns.chosen.get("pair")
    return Reading(observed, texts.warnings, texts.columns.has_pairs, pair and pair.name)


def write_records(records: Iterable[Record], scratch: Path) -> str:
    """Returns their SHA-256."""
    sha256 = hashlib.sha256()
    with (scratch / _NAME).open("wb") as file:
        for line in map(_line, records):
            file.write(line)
            sha256.update(line)
    return sha256.hexdigest()


def digest(data: Data, builtin: str, pairs: bool = False) -> str:
    """Returns the `data_sha256` that `write` would."""
    sha256 = hashlib.sha256()
    for record in Texts(data, builtin, pairs):
        sha256.update(_line(record))
    return sha256.hexdigest()


def _line(record: Record) -> bytes:
    """A plain text's line must stay as it is, since stored results are paired by its digest."""
    return json.dumps(record if any(record[2:]) else record[:2]).encode() + b"\n"


def read(scratch: Path) -> Iterator[Record]:
    with (scratch / _NAME).open("rb") as file:
        yield from (Record(*json.loads(line)) for line in file)


def plain_texts(scratch: Path) -> Iterator[str]:
    """For a workload that runs no task."""
    for record in read(scratch):
        if record.messages:
            raise UnsupportedError(f"This workload takes texts, and not chats. {ONE_MESSAGE_HINT}")
        yield record.text
