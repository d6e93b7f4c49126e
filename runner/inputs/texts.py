"""A user's file to texts: one a line, or JSON Lines."""

import codecs
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runner.errors import RefusedError
from runner.job import Data

_USUAL_COLUMNS = ("prompt", "text")


class Record(NamedTuple):
    text: str
    label: str | None = None


class Texts:
    """The texts of `data.path`, or of a built-in file. Iterating raises RefusedError."""

    def __init__(self, data: Data, builtin: str) -> None:
        self.data = data
        self.path = Path(data.path).expanduser() if data.path else Path(__file__).with_name(builtin)
        self.blank = 0

    def __iter__(self) -> Iterator[Record]:
        self.blank, found = 0, False
        try:
            for text in itertools.islice(self._texts(), self.data.limit):
                found = True
                yield Record(text)
        except (OSError, UnicodeError) as error:
            raise RefusedError(f"Cannot read '{self.path}': {error}. Check data.path.") from None
        if not found:
            raise RefusedError(f"'{self.path}' holds no texts. Put one on each line.")

    def _texts(self) -> Iterator[str]:
        with self.path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with self.path.open(encoding="utf-16" if wide else "utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                text = line.strip()
                if text and self.path.suffix.lower() in (".jsonl", ".ndjson"):
                    text = self._from_json(text, number)
                if text.strip():
                    yield text
                else:
                    self.blank += 1

    def _from_json(self, line: str, number: int) -> str:
        try:
            value = json.loads(line)
        except ValueError as error:
            raise RefusedError(f"'{self.path}', line {number}: not JSON ({error}).") from None
        if isinstance(value, dict):
            names = [self.data.column] if self.data.column is not None else _USUAL_COLUMNS
            value = next((value[name] for name in names if name in value), None)
        if not isinstance(value, str):
            raise RefusedError(f"'{self.path}', line {number}: no text. Set data.column.")
        return value
