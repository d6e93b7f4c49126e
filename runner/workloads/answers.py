"""Carries one side's answers from its worker to the parent, which scores them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.inputs import spool
from runner.inputs.records import Record
from runner.runtime.answers import plain
from runner.tasks.task import Answered
from runner.workloads import predictions

TIMED = "timed0"  # the side of a job that has only one
KEPT = "answers.jsonl"


def write(scratch: Path, side: str, answers: Iterable[Answered]) -> None:
    with _path(scratch, side).open("w") as file:
        file.writelines(predictions.dumps(answered) + "\n" for answered in answers)


def read(scratch: Path, side: str) -> Iterator[tuple[Record, Answered]]:
    records = enumerate(spool.read(scratch))
    with _path(scratch, side).open("rb") as file:
        for line in file:
            answered = Answered(*predictions.loads(line))
            yield next(record for i, record in records if i == answered.position), answered


def cells(record: Record) -> dict[str, str]:
    """What a table shows of a scored input."""
    row = {"place": record.place, **record.cells(), "label": record.shown_label}
    return {key: cell for key, cell in row.items() if cell}


def keep(scratch: Path, side: str, folder: Path) -> Path:
    """Saves that side's answers where they outlive the job, after those of its baseline."""
    with (folder / KEPT).open("w", encoding="utf-8", errors="replace") as file:
        for name in ("baseline", side) if side == "candidate" else (side,):
            of_side = {} if name == TIMED else {"side": name}
            for record, answered in read(scratch, name):
                row = of_side | cells(record) | {"answer": answered.answer}
                file.write(json.dumps(row, ensure_ascii=False, default=plain) + "\n")
    return folder / KEPT


def _path(scratch: Path, side: str) -> Path:
    return scratch / f"answers-{side}.jsonl"
