"""Hands a job's records from the parent, which reads the user's files, to the workers."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from runner.errors import UnsupportedError
from runner.inputs import media, paths
from runner.inputs.media_files import MediaFiles
from runner.inputs.records import ONE_MESSAGE_HINT, Medium, Record
from runner.inputs.texts import Texts
from runner.job import Data, Job

_NAME = "texts.jsonl"


class Reading(NamedTuple):
    observed: dict[str, Any] = {}  # noqa: RUF012
    warnings: list[str] = []  # noqa: RUF012
    has_pairs: bool = False  # whether the file does, however it was read
    pair_column: str | None = None  # where they were read as pairs
    has_media: bool = False  # whether it holds or names images or recordings, however it was read


def check(jobs: Iterable[Job]) -> None:
    """Reads each distinct file once, so that a bad one is refused before any job starts."""
    distinct = {(j.data, j.workload.builtin_texts, j.workload.takes_media): j for j in jobs}
    for (data, builtin, _), job in distinct.items():
        if builtin and not awaits_task(job):
            for _record in Texts(data, builtin):
                pass


def awaits_task(job: Job) -> bool:
    """Whether `data.path` holds images or recordings: only the task can tell which files count."""
    path = job.workload.takes_media and job.data.path
    return bool(path and paths.first_medium(paths.expanded(path)))


def write(
    job: Job,
    scratch: Path,
    builtin: str | None = None,
    pairs: bool = False,
    medium: Medium | None = None,
) -> Reading:
    """Copies the records to the scratch folder. `builtin` replaces the workload's own texts."""
    if not job.workload.builtin_texts:
        return Reading()
    if medium:
        files = MediaFiles(job.data, medium)
        return Reading(_observe(files, scratch), files.warnings, has_media=True)
    texts = Texts(job.data, builtin or job.workload.builtin_texts, pairs)
    observed, columns = _observe(texts, scratch), texts.columns
    pair = columns.chosen.get("pair")
    return Reading(
        observed, texts.warnings, columns.has_pairs, pair and pair.name, columns.has_media
    )


def _observe(records: Texts | MediaFiles, scratch: Path) -> dict[str, Any]:
    with (scratch / _NAME).open("wb") as file:
        facts = {"sha256": _digest(records, file, is_builtin=not records.data.path)}
    facts |= records.observe()
    return {f"data_{name}": value for name, value in facts.items() if value not in ("", None)}


def write_records(records: Iterable[Record], scratch: Path) -> None:
    with (scratch / _NAME).open("wb") as file:
        file.writelines(map(_line, records))


def digest(data: Data, builtin: str, pairs: bool = False, medium: Medium | None = None) -> str:
    """Returns the `data_sha256` that `write` would."""
    records = MediaFiles(data, medium) if medium else Texts(data, builtin, pairs)
    return _digest(records, None, is_builtin=not data.path)


def _digest(records: Iterable[Record], copy: IO[bytes] | None, is_builtin: bool) -> str:
    """A user's image or recording counts by its bytes, wherever it lies. It is checked here too."""
    sha256 = hashlib.sha256()
    for record in records:
        line = _line(record)
        if copy:
            copy.write(line)
        if record.file and is_builtin:  # its bytes depend on the encoder's version
            line = _line(Record(record.text))
        elif record.file:
            media.check(path := Path(record.file[1]), record.file[0])
            with path.open("rb") as file:
                line = _line(Record(hashlib.file_digest(file, "sha256").hexdigest(), record.label))
        sha256.update(line)
    return sha256.hexdigest()


def _line(record: Record) -> bytes:
    """A text's line must stay as it is, since stored results are paired by its digest."""
    fields: tuple[Any, ...] = record
    if not (record.file or record.extras):
        fields = record[:5] if any(record[2:]) else record[:2]
    return json.dumps(fields).encode() + b"\n"


def read(scratch: Path) -> Iterator[Record]:
    with (scratch / _NAME).open("rb") as file:
        yield from (Record(*json.loads(line)) for line in file)


def count(scratch: Path) -> int:
    with (scratch / _NAME).open("rb") as file:
        return sum(1 for _ in file)


def plain_texts(scratch: Path) -> Iterator[str]:
    """For a workload that runs no task."""
    for record in read(scratch):
        if record.messages:
            raise UnsupportedError(f"This workload takes texts, and not chats. {ONE_MESSAGE_HINT}")
        yield record.text
