"""Makes records of the images or recordings in a folder or a glob that no table lists."""

from collections.abc import Iterator
from pathlib import Path

from runner.inputs import paths, source, values
from runner.inputs.records import File, Kind, Medium, Record, file_kind, noun
from runner.inputs.source import FileError
from runner.job import Data

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


class Folder:
    """The files of `path` for inputs of this kind. `table` is what to read in their place."""

    def __init__(self, path: Path, kind: Kind) -> None:
        self.path, self.kind = path, kind
        self.medium: Medium = file_kind([kind]) or "image"
        self.files, self.others = paths.media(path, self.medium)
        self.answers: str | None = None  # where the labels come from
        self.warnings: list[str] = []

    def table(self) -> Path | None:
        for name in _METADATA:
            if (self.path / name).is_file():
                return self.path / name
        if not self.files and (other := paths.first_medium(self.path)):
            raise FileError(
                f"it holds {noun(other)}s, and this model takes {noun(self.medium)}s. "
                "Check data.path and model.name."
            )
        # A chat needs its prompt, so any table among the images comes first.
        has_table = any(paths.format_of(file) not in (None, "text") for file in self.others)
        return self.path if not self.files or (has_table and self.kind == "image_chat") else None

    def records(self, data: Data) -> Iterator[Record]:
        if data.column is not None or data.label_column is not None:
            raise FileError("it is no table. Unset data.column and data.label_column.")
        if self.others:
            self.warnings.append(
                f"{len(self.others):,} other files, such as '{self.others[0].name}', were left "
                "out. For a table of paths and labels, set data.path to that table."
            )
        files = map(self._file, self.files)
        if self.kind == "image_chat":
            self.warnings.append(values.NO_PROMPTS)
            return (values.asking_about(file, values.DEFAULT_PROMPT) for file in files)
        labels = self._labels(data)
        return (Record((file,), label) for file, label in zip(files, labels, strict=True))

    def _file(self, path: Path) -> File:
        name = path.relative_to(self.path) if self.path.is_dir() else path
        return File(self.medium, str(path.absolute()), str(name).encode(errors="replace").decode())

    def _labels(self, data: Data) -> Iterator[str | None]:
        transcripts = [file.with_suffix(".txt") for file in self.files]
        if self.medium == "audio" and any(map(Path.is_file, transcripts)):
            self.answers = "the .txt files"
            return (_transcript(path, data) for path in transcripts)
        labels = [
            file.parent.name if self.path.is_dir() and file.parent != self.path else None
            for file in self.files
        ]
        if any(labels):
            self.answers = "the subfolders"
        if any(labels) and self.medium == "audio":
            self.warnings.append(
                "WER takes each subfolder's name as what was said. If those are speakers or "
                "topics, set data.path to a glob, or to a table with the transcripts."
            )
        return iter(labels)


def _transcript(path: Path, data: Data) -> str | None:
    try:
        text = "".join(source.chunks(path, data.encoding, set())) if path.is_file() else ""
    except (FileError, UnicodeError):
        raise FileError(f"'{path}' is no text. Save it as UTF-8, or set data.encoding.") from None
    return " ".join(text.split()) or None
