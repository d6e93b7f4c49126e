"""Detects a table's separator and header from its first lines."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from runner.inputs.names import ALL_TEXTS, LAYOUTS, TEXTS, fold
from runner.inputs.paths import medium_of
from runner.inputs.source import FileError
from runner.job import Data

# `source` refuses this character, so it never splits a line.
ONE_COLUMN = "\x01"
# Rarest in prose first: where two fit equally well, the comma belongs to the texts.
_SEPARATORS = "\t;|,"
_SEPARATOR_HINT = re.compile(r'"?sep=([\t;|,])"?\s*')  # Excel's first line
TITLE_ROWS = 20
_LABEL_NAMES = {"label", "labels", "class", "category", "rating", "score", "sentiment", "target"}
_COMMON_NAMES = ALL_TEXTS | _LABEL_NAMES | {"id", "title", "date", "author"}
_NUMBER = re.compile(r"[-+]?[\d.,]{0,30}\d")
_NAME = re.compile(r"[^\W\d][\w.-]{0,30}")


class Layout(NamedTuple):
    separator: str
    width: int
    start: int  # the lines above the header, or above the first row
    header: bool
    rows: Sequence[list[str]] = ()  # a sample of those below the header
    warning: str | None = None  # where the first row might have been a header


class Row(NamedTuple):
    line: int  # from 0
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def detect(sample: Sequence[str], data: Data) -> Layout:
    if hint := _SEPARATOR_HINT.fullmatch(sample[0]):
        shape = of_rows(_rows(["\n", *sample[1:]], hint[1]), data, hint[1])
        return shape._replace(start=max(shape.start, 1))
    scores = {separator: _table_score(_rows(sample, separator), data) for separator in _SEPARATORS}
    separator = max(scores, key=scores.__getitem__) if any(scores.values()) else ONE_COLUMN
    return of_rows(_rows(sample, separator), data, separator)


def of_rows(rows: Sequence[Row], data: Data, separator: str = ",") -> Layout:
    """Takes the first rows that are not blank."""
    if not rows:
        return Layout(separator, 1, 0, False)
    header = None if data.header is False else _header(rows, data)
    first = header or rows[0]
    width = len(header.cells) if header else _modal_width(rows)
    below = [row for row in rows if row.line > first.line and len(row.cells) >= width]
    if header:
        return Layout(separator, width, header.line, True, [row.cells for row in below])
    warning = None
    stands_out = _wordlike(first) and sum(map(_wordlike, below)) < len(below) / 2
    if width == 1 and data.header is None and stands_out:
        warning = f"{first.cells[0]!r} was read as a text. If it is a header, set data.header=true."
    return Layout(separator, width, 0, False, [row.cells for row in (first, *below)], warning)


def _rows(sample: Sequence[str], separator: str) -> list[Row]:
    """Parses the non-blank rows leniently, since the real reader reports any errors."""
    if separator == "\t" and all(separator in line for line in sample if line.strip()):
        # Split by hand, so that a stray quote swallows no rows.
        return [
            Row(number, [cell.strip().strip('"') for cell in line.split(separator)])
            for number, line in enumerate(sample)
            if line.replace('"', "").strip()
        ]
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    rows, line = [], 0
    for cells in reader:
        rows.append(Row(line, [cell.strip() for cell in cells]))
        line = reader.line_num
    return [row for row in rows if row.filled]


def _modal_width(rows: Sequence[Row]) -> int:
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _table_score(rows: Sequence[Row], data: Data) -> float:
    """Scores how table-like the rows are: 0 for not at all, above 1 with a known header."""
    for i, row in enumerate(rows[:TITLE_ROWS]):
        if len(row.cells) > 1 and _header_score(row, data):
            widths = [len(other.cells) for other in rows[i:]]
            share = widths.count(widths[0]) / len(widths)
            if i == 0 or share > 0.5:
                return 1 + share
    widths = list(itertools.dropwhile(lambda n: n == 1, (len(row.cells) for row in rows)))
    if not widths or len(widths) <= len(rows) / 2:
        return 0
    share = widths.count(_modal_width(rows)) / len(widths)
    # A lone name heads one column, whose texts may hold commas. "Comments" may also be a title.
    known = _header_score(rows[0], data) if len(rows[0].cells) == 1 else 0
    if known and (known == 2 or share < 1 or fold(rows[0].cells[0]) in TEXTS[0]):
        return 0
    # A separator in every row, though not equally often, is a ragged table: it must be refused.
    ragged = len(widths) == len(rows) and min(widths) > 1
    return share if ragged or (share >= 0.8 and _modal_width(rows) > 1) else 0


def _requested(data: Data) -> set[str]:
    given = (data.column, data.pair_column, data.label_column)
    return {fold(name) for name in given if isinstance(name, str)}


def _header_score(row: Row, data: Data) -> int:
    """Scores from 0 to 2 how likely a row is the header. A name that the user gave scores 2."""
    names = {fold(cell) for cell in row.filled}
    if names & _requested(data) or any(names >= layout for layout in LAYOUTS):
        return 2
    common = min(len(names & _COMMON_NAMES), 2)
    # Beside a number or a sentence, a single common name is just a word in the data.
    return 0 if common == 1 and _has_values(row) else common


def _header(rows: Sequence[Row], data: Data) -> Row | None:
    """Finds the header row. Rows above it are dropped as a title; with no header, none are."""
    width, top = _modal_width(rows), rows[:TITLE_ROWS]
    if data.header is None and len(rows) > 1 and _has_paths(rows[1]):
        if _has_paths(rows[0]):
            return None
        if len(rows[0].cells) == width and _names_over_paths(rows[0], rows[1]):
            return rows[0]
    for row in top:
        if _header_score(row, data) == 2 and (len(row.filled) > 1 or width == 1):
            return row
    if width == 1:
        for i, row in enumerate(top[:4]):
            if _header_score(row, data) and (i == 0 or fold(row.cells[0]) in TEXTS[0]):
                return row
    full = (row for row in top if len(row.cells) == width and len(row.filled) > 1)
    first = next(full, rows[0])
    below = [row for row in rows if row.line > first.line and len(row.cells) == len(first.cells)]
    if first is not rows[0] and _header_score(rows[0], data) and len(rows[0].cells) > 1:
        return first if _header_score(first, data) else rows[0]
    if data.header or _header_score(first, data) or _names_over_numbers(first, below):
        return first
    is_numbered = not _requested(data) and (width == 1 or data.column is not None)
    if is_numbered and _may_be_header(first, below):
        raise FileError(
            f"line {first.line + 1} ({', '.join(first.filled)[:80]!r}) may be a header or a "
            "text. Set data.header to true or false."
        )
    return None


def _has_paths(row: Row) -> bool:
    return any(medium_of(cell) and "://" not in cell for cell in row.cells)


def _has_values(row: Row) -> bool:
    return any(_NUMBER.fullmatch(cell) or len(cell.split()) > 4 for cell in row.cells)


def _names_over_paths(row: Row, below: Row) -> bool:
    names = [name for name, cell in zip(row.cells, below.cells, strict=False) if medium_of(cell)]
    return bool(names) and all(_NAME.fullmatch(fold(name)) for name in names)


def _may_be_header(row: Row, below: Sequence[Row]) -> bool:
    """Detects short cells that never recur: words above phrases, or a new value above labels."""
    columns = list(zip(*(other.cells for other in below), strict=True))
    if not below or any(cell in column for cell, column in zip(row.cells, columns, strict=True)):
        return False
    if _wordlike(row) and not any(map(_wordlike, below)):
        return True
    short = all(len(c.split()) <= 3 and _NAME.fullmatch(fold(c)) for c in row.filled)
    return short and len(columns) > 1 and any(len(set(column)) < len(column) for column in columns)


def _names_over_numbers(row: Row, below: Sequence[Row]) -> bool:
    if len(row.cells) < 2:
        return False
    if row.cells == [str(i) for i in range(len(row.cells))]:  # as pandas names columns
        return True
    if _has_values(row) or not below:
        return False
    return any(
        name and all(_NUMBER.fullmatch(other.cells[i]) for other in below)
        for i, name in enumerate(row.cells)
    )


def _wordlike(row: Row) -> bool:
    return all(_NAME.fullmatch(cell) and not cell.endswith(".") for cell in row.filled)
