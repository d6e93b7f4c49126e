"""Hands a job's records from the parent, which reads the user's files, to the workers."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.errors import JobError, RefusedError, UnsupportedError
from runner.inputs import chats, locations, media, paths
from runner.inputs.reader import Reader
from runner.inputs.records import (
    MEDIA,
    ONE_MESSAGE_HINT,
    TEXTS,
    File,
    Kind,
    Medium,
    Messages,
    Part,
    Record,
    messages_of,
)
from runner.job import Data, Job

_NAME = "records.jsonl"


@dataclass
class Reading:
    """What was read for a job."""

    count: int = 0
    kind: Kind = "text"
    observed: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    pair_column: str | None = None  # where they were read as pairs
    # What the user's file holds, however it was read. `has_files` is for images and recordings.
    has_pairs: bool = False
    has_files: bool = False
    needs_files: bool = False  # whether it cannot be read as texts, for those files

    @property
    def needs_task(self) -> bool:
        """Whether the file reads otherwise for some tasks."""
        return self.has_pairs or self.has_files


def check(jobs: Iterable[Job]) -> None:
    """Reads each distinct file once, so that a bad one is refused before any job starts."""
    distinct = {(j.data, j.workload.builtin_texts, j.workload.takes_media): j for j in jobs}
    for (data, builtin, takes_media), job in distinct.items():
        is_media = takes_media and data.path and paths.first_medium(paths.expanded(data.path))
        if builtin and not is_media:
            with _unless_the_task_may_read(job, reader := Reader(data, builtin)):
                for _record in reader:
                    pass


def write_before_task(job: Job, scratch: Path) -> Reading:
    """Reads the job's inputs as texts. Where the result `needs_task`, call `write` too."""
    if not job.workload.builtin_texts:
        return Reading()
    with _unless_the_task_may_read(job, reader := Reader(job.data, job.workload.builtin_texts)):
        return _write(reader, scratch)
    return Reading(has_files=True, needs_files=True)


@contextlib.contextmanager
def _unless_the_task_may_read(job: Job, reader: Reader) -> Iterator[None]:
    """Holds back the refusal of a file with images or recordings."""
    try:
        yield
    except RefusedError:
        if not (job.workload.takes_media and reader.has_files):
            raise


def write(
    job: Job,
    scratch: Path,
    takes: Collection[str] = TEXTS,
    builtin: str | None = None,
    large: bool = False,
) -> Reading:
    """Copies the records to the scratch folder. `builtin` replaces the workload's own texts."""
    if not job.workload.builtin_texts:
        return Reading()
    return _write(Reader(job.data, builtin or job.workload.builtin_texts, takes, large), scratch)


def digest(data: Data, builtin: str, takes: Collection[str] = TEXTS) -> str:
    """Returns the `data_sha256` that `write` would."""
    with tempfile.TemporaryDirectory() as folder:
        return str(_write(Reader(data, builtin, takes), Path(folder)).observed["data_sha256"])


def _write(reader: Reader, scratch: Path) -> Reading:
    sha256 = hashlib.sha256()
    with (scratch / _NAME).open("wb") as file:
        for record in reader:
            digests: dict[str, str] = {}
            if reader.kind in (*MEDIA, "image_chat"):
                files = _Files(scratch, reader.count, is_builtin=not reader.data.path)
                record = record._replace(parts=tuple(map(files.on_disk, record.parts)))
                digests = files.digests
            file.write(_line(record))
            sha256.update(json.dumps(_digested(record, digests)).encode() + b"\n")
    facts = {"sha256": sha256.hexdigest()} | reader.observe()
    pair = reader.columns.chosen.get("pair")
    return Reading(
        reader.count,
        reader.kind,
        {f"data_{name}": value for name, value in facts.items() if value not in ("", None)},
        reader.warnings,
        pair.name if pair else None,
        reader.columns.has_pairs,
        reader.has_files,
    )


class _Files:
    """Checks the images and recordings of input `number`, and unpacks those that are embedded."""

    def __init__(self, scratch: Path, number: int, is_builtin: bool) -> None:
        self.scratch, self.number, self.is_builtin = scratch, number, is_builtin
        self.digests: dict[str, str] = {}  # by path

    def on_disk(self, part: Part) -> Part:
        if isinstance(part, File):
            return part._replace(location=self._path(part.location, part.medium))
        if isinstance(part, str):
            return part
        turns = chats.map_images(
            messages_of(part.chat),
            lambda image: chats.image_part(self._path(chats.location_of(image), "image")),
        )
        chat = part.chat | {"messages": turns} if isinstance(part.chat, dict) else turns
        return part._replace(chat=chat)

    def _path(self, location: str, medium: Medium) -> str:
        if self.is_builtin:  # whose bytes depend on the encoder's version
            self.digests[location] = Path(location).name
            return location
        if locations.is_data_url(location):
            path = self.scratch.absolute() / "embedded" / f"{self.number}.{len(self.digests)}"
            name = f"the file inside input {self.number}"
            path.parent.mkdir(exist_ok=True)
            try:
                path.write_bytes(locations.decoded(location))
            except ValueError as error:
                raise JobError(f"In input {self.number}, {error}. Repair that row.") from None
        else:
            path, name = Path(location), None
        media.check(path, medium, name)
        with path.open("rb") as file:
            self.digests[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
        return str(path)


def _digested(record: Record, digests: dict[str, str]) -> list[Any]:
    """What counts for `data_sha256`. It must stay as it is, since it pairs stored results.

    An image or a recording counts by its bytes, wherever it lies.
    """
    part, label, references = record.parts[0], record.label, record.references
    if isinstance(part, File):
        return [digests[part.location], next(iter(record.answers), None)]
    if isinstance(part, str):
        if record.pair or references:
            return [part, label, record.pair, None, references]
        return [part, label]
    turns = chats.map_images(messages_of(part.chat), lambda image: {"file": digests[image["path"]]})
    fields = ["" if digests else part.transcript, label, None, turns, references]
    if isinstance(part.chat, dict):
        return [*fields, None, {key: part.chat[key] for key in part.chat if key != "messages"}]
    return fields


def write_records(records: Iterable[Record], scratch: Path) -> None:
    with (scratch / _NAME).open("wb") as file:
        file.writelines(map(_line, records))


def _line(record: Record) -> bytes:
    parts = [part if isinstance(part, str) else part._asdict() for part in record.parts]
    return json.dumps([parts, record.label, record.references]).encode() + b"\n"


def read(scratch: Path) -> Iterator[Record]:
    with (scratch / _NAME).open("rb") as file:
        for parts, label, references in map(json.loads, file):
            yield Record(tuple(map(_part, parts)), label, references)


def _part(stored: Any) -> Part:
    if isinstance(stored, str):
        return stored
    return File(**stored) if "medium" in stored else Messages(**stored)


def count(scratch: Path) -> int:
    with (scratch / _NAME).open("rb") as file:
        return sum(1 for _ in file)


def plain_texts(scratch: Path) -> Iterator[str]:
    """For a workload that runs no task."""
    for record in read(scratch):
        if record.kind != "text":
            raise UnsupportedError(f"This workload takes texts, and not chats. {ONE_MESSAGE_HINT}")
        yield record.text
