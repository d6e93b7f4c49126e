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
from runner.inputs import chats, corpus, locations, media, paths, traces
from runner.inputs.reader import Reader
from runner.inputs.records import (
    ONE_MESSAGE_HINT,
    TEXTS,
    File,
    Medium,
    Messages,
    Part,
    Record,
    SearchText,
    Tag,
    image_parts,
    messages_of,
)
from runner.job import Data, Job

_NAME = "records.jsonl"


@dataclass
class Reading:
    """What was read for a job."""

    count: int = 0
    observed: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    pair_column: str | None = None  # where they were read as pairs
    has_pairs: bool = False  # whether the user's file does, however it was read
    needs_task: bool = False  # whether it reads otherwise for some tasks
    needs_files: bool = False  # whether its images or recordings keep it from being read as texts


def check(jobs: Iterable[Job]) -> None:
    """Reads each distinct file once, so that a bad one is refused before any job starts."""
    distinct = {(j.data, j.workload.builtin_texts, type(j.workload)): j for j in jobs}
    for (data, builtin, _), job in distinct.items():
        if trace := _trace(job):
            next(iter(trace))  # a long one would take seconds, and its job reads it anyway
        elif builtin:
            reader = Reader(data, builtin, job.workload.text_kinds)
            if _is_beir(job):
                reader = corpus.reader_of(data, builtin)
            with _unless_the_task_may_read(job, reader):
                for _record in reader:
                    pass


def _trace(job: Job) -> traces.Trace | None:
    window = job.workload.trace_window(job)
    return traces.Trace(job.data, *window) if window and traces.layout_of(job.data) else None


def write_before_task(job: Job, scratch: Path) -> Reading:
    """Reads the job's inputs as texts. Where the result `needs_task`, call `write` too."""
    if not job.workload.builtin_texts:
        return Reading()
    if _is_beir(job):
        return Reading(needs_task=True)
    if trace := _trace(job):
        traces.write(trace, scratch)
        observed = {f"data_{key}": value for key, value in trace.observe().items()}
        return Reading(trace.count, observed, trace.warnings)
    reader = Reader(job.data, job.workload.builtin_texts, job.workload.text_kinds)
    with _unless_the_task_may_read(job, reader):
        return _write(reader, scratch)
    return Reading(needs_task=True, needs_files=True)


def _is_beir(job: Job) -> bool:
    """Whether the workload runs a task, and its data is in BEIR's layout."""
    path = job.workload.takes_media and job.data.path
    return bool(path and paths.beir_folder(paths.expanded(path)))


def _reader(data: Data, builtin: str, takes: Collection[str], large: bool = False) -> Reader:
    if "search_text" in takes:
        return corpus.reader_of(data, builtin, large)
    return Reader(data, builtin, takes, large)


@contextlib.contextmanager
def _unless_the_task_may_read(job: Job, reader: Reader) -> Iterator[None]:
    """Holds back the refusal of a file with images or recordings. A broken trace gets its own."""
    try:
        yield
    except RefusedError:
        if job.workload.trace_window(job):
            traces.check_columns(job.data)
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
    return _write(_reader(job.data, builtin or job.workload.builtin_texts, takes, large), scratch)


def digest(data: Data, builtin: str, takes: Collection[str] = TEXTS) -> str:
    """Returns the `data_sha256` that `write` would."""
    if traces.KIND in takes:
        return traces.digest(data)
    with tempfile.TemporaryDirectory() as folder:
        return str(_write(_reader(data, builtin, takes), Path(folder)).observed["data_sha256"])


def _write(reader: Reader, scratch: Path) -> Reading:
    sha256 = hashlib.sha256()
    with (scratch / _NAME).open("wb") as file:
        for record in reader:
            digests: dict[str, str] = {}  # of its files, by path
            part = record.parts[0]
            if isinstance(part, File):
                path = _on_disk(part.location, part.medium, reader, scratch, digests)
                record = record._replace(parts=(part._replace(location=path),))
            elif isinstance(part, Messages):
                for image in image_parts(part.chat):
                    image["path"] = _on_disk(image["path"], "image", reader, scratch, digests)
            file.write(_line(record))
            sha256.update(json.dumps(_digested(record, digests)).encode() + b"\n")
    facts = {"sha256": sha256.hexdigest()} | reader.observe()
    pair = reader.columns.chosen.get("pair")
    return Reading(
        count=reader.count,
        observed={f"data_{key}": value for key, value in facts.items() if value not in ("", None)},
        warnings=reader.warnings,
        pair_column=pair.name if pair else None,
        has_pairs=reader.columns.has_pairs,
        needs_task=reader.columns.has_pairs or reader.has_files,
    )


def _on_disk(
    location: str, medium: Medium, reader: Reader, scratch: Path, digests: dict[str, str]
) -> str:
    """Checks a file of the latest input, unpacks it if it is embedded, and adds its digest."""
    if not reader.data.path:  # a built-in file's bytes depend on the encoder's version
        digests[location] = Path(location).name
        return location
    if locations.is_data_url(location):
        path = scratch.absolute() / "embedded" / f"{reader.count}.{len(digests)}"
        name = f"the file inside input {reader.count}"
        path.parent.mkdir(exist_ok=True)
        try:
            path.write_bytes(locations.decoded(location))
        except ValueError as error:
            raise JobError(f"In input {reader.count}, {error}. Repair that row.") from None
    else:
        path, name = Path(location), None
    media.check(path, medium, name)
    with path.open("rb") as file:
        digests[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
    return str(path)


def _digested(record: Record, digests: dict[str, str]) -> list[Any]:
    """What counts for `data_sha256`. It must stay as it is, since it pairs stored results.

    An image or a recording counts by its bytes, wherever it lies.
    """
    part, label, references = record.parts[0], record.label, record.references
    if isinstance(part, File):
        return [digests[part.location], next(iter(record.answers), None)]
    if isinstance(part, SearchText):
        return list(part)
    if isinstance(part, str):
        if record.tags:
            return [part, record.tags]
        if record.spans is not None:
            return [part, {"spans": record.spans}]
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
    return json.dumps([parts, *record[1:]]).encode() + b"\n"


def read(scratch: Path) -> Iterator[Record]:
    with (scratch / _NAME).open("rb") as file:
        for parts, label, references, tags, place, spans, name in map(json.loads, file):
            tags, spans = (own and [Tag(*tag) for tag in own] for own in (tags, spans))
            yield Record(tuple(map(_part, parts)), label, references, tags, place, spans, name)


def _part(stored: Any) -> Part:
    if isinstance(stored, str):
        return stored
    if "role" in stored:
        return SearchText(**stored)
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
