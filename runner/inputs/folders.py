"""Makes records of the images or recordings in a folder or a glob that no table lists."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.inputs import columns, paths, source, values
from runner.inputs.records import File, Kind, Medium, Record, file_kind, noun
from runner.inputs.source import FileError

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


class Folder:
    """The files of `path` for inputs of this kind. It adds to `warnings`."""

    def __init__(self, path: Path, kind: Kind, warnings: list[str]) -> None:
        self.path, self.kind, self.warnings = path, kind, warnings
        self.medium: Medium = file_kind([kind]) or "image"
        self.files, self.others = paths.media(path, self.medium)

    def table(self) -> Path | None:
        """What to read in place of the files, if anything."""
        for name in _METADATA:
            if paths.is_file(self.path / name):
                return self.path / name
        if not self.files and (other := paths.first_medium(self.path)):
            raise FileError(
                f"it holds {noun(other)}s, and this model takes {noun(self.medium)}s. "
                "Check data.path and model.name."
            )
        # A chat needs its prompt, so any table among the images comes first.
        has_table = any(paths.format_of(file) not in (None, "text") for file in self.others)
        return self.path if not self.files or (has_table and self.kind == "image_chat") else None

    def records(self, encoding: str | None) -> tuple[Iterator[Record], str | None]:
        """Returns the records, and where their labels come from."""
        if self.others:
            self.warnings.append(
                f"{len(self.others):,} other files, such as '{self.others[0].name}', were left "
                "out. For a table of paths and labels, set data.path to that table."
            )
        files = map(self._file, self.files)
        if self.kind == "image_chat":
            self.warnings.append(columns.NO_PROMPTS)
            return (values.asking_about(file, columns.DEFAULT_PROMPT) for file in files), None
        labels, origin = self._labels(encoding)
        return (Record((file,), label) for file, label in zip(files, labels, strict=True)), origin

    def _file(self, path: Path) -> File:
        name = path.relative_to(self.path) if self.path.is_dir() else path
        return File(self.medium, str(path.absolute()), str(name).encode(errors="replace").decode())

    def _labels(self, encoding: str | None) -> tuple[Iterable[str | None], str | None]:
        transcripts = [file.with_suffix(".txt") for file in self.files]
        if self.medium == "audio" and any(map(Path.is_file, transcripts)):
            return (_transcript(path, encoding) for path in transcripts), "the .txt files"
        labels = [
            file.parent.name if self.path.is_dir() and file.parent != self.path else None
            for file in self.files
        ]
        if any(labels) and self.medium == "audio":
            self.warnings.append(
                "WER takes each subfolder's name as what was said. If those are speakers or "
                "topics, set data.path to a glob, or to a table with the transcripts."
            )
        return labels, "the subfolders" if any(labels) else None


def _transcript(path: Path, encoding: str | None) -> str | None:
    if not path.is_file():
        return None
    try:
        text = "".join(source.lines(path, encoding or source.guess_encoding(path)))
    except (FileError, UnicodeError):
        raise FileError(f"'{path}' is no text. Save it as UTF-8, or set data.encoding.") from None
    return " ".join(text.split()) or None
