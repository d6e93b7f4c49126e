"""Lists the images or recordings that `data.path` names. docs/data.md gives the rules."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.errors import RefusedError
from runner.inputs import paths, source, synthetic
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
            name = self.data.path or f"the built-in {noun(self.medium)}s"
            raise RefusedError(f"Cannot read '{name}': {error}") from None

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
            return self._in_table(table, len(paths.media(path, self.medium)[0]))
        files, others = paths.media(path, self.medium)
        if not files:
            if other := paths.first_medium(path):
                raise FileError(
                    f"it holds {noun(other)}s, and this model takes {noun(self.medium)}s. "
                    "Check data.path and model.name."
                )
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
        is_audio = self.medium == "audio"
        has_transcripts = is_audio and any(file.with_suffix(".txt").is_file() for file in files)
        if has_transcripts:
            self._facts["answers"] = "the .txt files"
        elif folder and any(file.parent != folder for file in files):
            self._facts["answers"] = "the subfolders"
            if is_audio:
                self.warnings.append(
                    "WER takes each subfolder's name as what was said. If those are speakers or "
                    "topics, set data.path to a glob, or to a table with the transcripts."
                )
        for file in files:
            label = file.parent.name if folder and file.parent != folder else None
            if has_transcripts:
                label = _transcript(file.with_suffix(".txt"), self.data)
            yield self._record(file, file.relative_to(folder) if folder else file, label)

    def _in_table(self, path: Path, in_folder: int = 0) -> Iterator[Record]:
        table = Texts(dataclasses.replace(self.data, path=str(path)), "", medium=self.medium)
        try:
            for row in table:
                if not (found := _find(row.text, table.reading.parent)):
                    raise FileError(
                        f"it names '{row.text[:200]}', which is no file. This model takes "
                        f"{noun(self.medium)}s: give a folder of them, or a table of their paths, "
                        "absolute or from the table's folder."
                    )
                yield self._record(found, Path(row.text), next(iter(row.answers), None))
        finally:
            self._facts, self.warnings = table.observe(), table.warnings
        if table.count < in_folder:
            self.warnings.append(f"{path.name} lists {table.count:,} of the {in_folder:,} files.")

    def _record(self, file: Path, name: Path, label: str | None) -> Record:
        shown = str(name).encode(errors="replace").decode()
        return Record(shown, label or None, file=(self.medium, str(file.absolute())))


def _find(name: str, folder: Path) -> Path | None:
    """Also as Windows writes a path, as macOS stores an accent, and where Common Voice keeps it."""
    names = [
        name,
        *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")),
    ]
    places = (
        base / paths.expanded(n) for base in (folder, folder / "clips", Path()) for n in names
    )
    return next(filter(paths.is_file, places), None)


def _transcript(path: Path, data: Data) -> str | None:
    try:
        text = "".join(source.chunks(path, data.encoding, set())) if path.is_file() else ""
    except (FileError, UnicodeError):
        raise FileError(f"'{path}' is no text. Save it as UTF-8, or set data.encoding.") from None
    return " ".join(text.split()) or None
