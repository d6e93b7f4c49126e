"""Lists the images or recordings that `data.path` names. docs/data.md gives the rules."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.errors import RefusedError
from runner.inputs import paths, synthetic
from runner.inputs.records import Medium, Record, noun
from runner.inputs.source import FileError
from runner.inputs.texts import Texts
from runner.job import Data

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


class MediaFiles:
    """Like `Texts`: iterating raises RefusedError, and the attributes tell of the latest pass."""

    def __init__(self, data: Data, medium: Medium) -> None:
        self.data, self.medium, self.count = data, medium, 0
        self.warnings: list[str] = []
        self._facts: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Record]:
        self.count, self.warnings, self._facts = 0, [], {}
        try:
            for record in itertools.islice(self._records(), self.data.limit):
                self.count += 1
                yield record
        except (FileError, OSError) as error:
            source = self.data.path or f"the built-in {noun(self.medium)}s"
            raise RefusedError(f"Cannot read '{source}': {error}") from None

    def observe(self) -> dict[str, Any]:
        usual = {"blank": 0, "short": 0, "files": 1}
        return usual | self._facts | {"texts": self.count, "kind": self.medium}

    def _records(self) -> Iterator[Record]:
        if self.data.min_chars or self.data.pair_column not in (None, False):
            raise FileError("data.min_chars and data.pair_column are for texts. Unset them.")
        if not self.data.path:
            self._facts["builtin"] = self.medium
            files = synthetic.files(self.medium)
            return self._listed(files, files[0].parent)
        path = paths.expanded(self.data.path)
        if table := next((path / name for name in _METADATA if (path / name).is_file()), None):
            return self._in_table(table)
        files, others = paths.media(path, self.medium)
        if not files:
            return self._in_table(path)
        if others:
            self.warnings.append(
                f"{len(others):,} other files, such as '{others[0].name}', were left out. For a "
                "table of paths and labels, set data.path to that table."
            )
        return self._listed(files, path if path.is_dir() else None)

    def _listed(self, files: list[Path], folder: Path | None) -> Iterator[Record]:
        if any(getattr(self.data, key) is not None for key in ("column", "label_column")):
            raise FileError("it is no table. Unset data.column and data.label_column.")
        for file in files:
            label, answers = None, None
            if self.medium == "audio" and (transcript := file.with_suffix(".txt")).is_file():
                label = " ".join(_lines(transcript, self.data))
                answers = "the .txt files"
            elif folder and file.parent != folder:
                label, answers = file.parent.name, "the subfolders"
            self._facts["answers"] = self._facts.get("answers") or answers
            yield self._record(file, file.relative_to(folder) if folder else file, label)

    def _in_table(self, path: Path) -> Iterator[Record]:
        table = Texts(dataclasses.replace(self.data, path=str(path)), "", medium=self.medium)
        try:
            for row in table:
                file = paths.expanded(row.text)
                beside = table.reading.parent / file
                if not (found := next(filter(paths.is_file, (beside, file)), None)):
                    raise FileError(
                        f"it names '{row.text[:200]}', which is no file. This model takes "
                        f"{noun(self.medium)}s: give a folder of them, or a table of their paths, "
                        "absolute or from the table's folder."
                    )
                yield self._record(found, file, next(iter(row.answers), None))
        finally:
            self._facts, self.warnings = table.observe(), table.warnings

    def _record(self, file: Path, name: Path, label: str | None) -> Record:
        shown = str(name).encode(errors="replace").decode()
        return Record(shown, label or None, file=(self.medium, str(file.absolute())))


def _lines(transcript: Path, data: Data) -> list[str]:
    is_empty = transcript.stat().st_size <= len("\r\n")
    file = Data(str(transcript), encoding=data.encoding)
    return [] if is_empty else [line.text for line in Texts(file, "")]
