"""Reads the chosen columns of CSV, TSV and other delimited files."""

import copy
import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from runner.inputs import layout, source
from runner.inputs.columns import Columns, Fields
from runner.inputs.source import FileError

_SAMPLE_LINES = 200
_QUOTED = re.compile(r'"(?:[^"]|"")*+"\s*')
_OPEN = re.compile(r'"(?:[^"]|"")*+')
# What a spreadsheet holds, and saves as CSV, where a formula has failed.
_ERRORS = {
    *("#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NAME?", "#NULL!", "#ERROR!"),
    *("#SPILL!", "#CALC!", "#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!"),
    "#GETTING_DATA",
}


def read(lines: Iterator[str], columns: Columns) -> Iterator[Fields]:
    csv.field_size_limit(max(csv.field_size_limit(), 3 * source.MAX_ROW_CHARS))
    if sample := _sample(lines):
        shape = layout.detect(sample, columns.data)
        lines = itertools.islice(itertools.chain(sample, lines), shape.start, None)
        yield from pick(_rows(lines, shape), shape, columns)


def pick(rows: Iterable[layout.Row], shape: layout.Layout, columns: Columns) -> Iterator[Fields]:
    """Takes the rows from `shape.start` on."""
    if shape.warning:
        columns.warnings.append(shape.warning)
    names: list[str] = []
    for row in rows:
        cells = list(map(_cleaned, row.cells))
        if not any(cells):
            yield {}
            continue
        if len(cells) < (len(names) or shape.width) or any(cells[shape.width :]):
            raise FileError(
                f"line {row.line + 1} has {len(cells)} cell(s) where the table has {shape.width}. "
                f"Fill the row, or put quotes around a text that holds {shape.separator!r} or a "
                "line break. For one text a line, use a .txt file and no data.column."
            )
        if not names:
            # Spreadsheets pad rows with empty cells.
            last = max(i for i, cell in enumerate(cells) if cell)
            names = [cell.strip() for cell in cells[: last + 1 if shape.header else shape.width]]
            columns.choose(names, shape.rows, shape.header)
            if shape.header:
                continue
        # Files joined with `cat` repeat their header.
        if not (shape.header and len(names) > 1 and cells == names):
            yield columns.pick(cells) | {"line": row.line + 1}


def _sample(lines: Iterator[str]) -> list[str]:
    sample, filled, size = [], 0, 0
    for line in itertools.islice(lines, 50 * _SAMPLE_LINES):
        sample.append(line)
        filled, size = filled + bool(line.strip()), size + len(line)
        if filled == _SAMPLE_LINES or size > source.MAX_TEXT_CHARS:
            break
    return sample


def _cleaned(cell: str) -> str:
    """Spaces around a cell are padding. One of several lines, such as code, stays as it is."""
    stripped = cell.strip()
    if stripped in _ERRORS:
        return ""
    return cell if stripped and "\n" in cell else stripped


def _rows(lines: Iterator[str], shape: layout.Layout) -> Iterator[layout.Row]:
    (numbered,) = itertools.tee(enumerate(lines, shape.start), 1)  # a copy of it can look ahead
    is_quoting = True
    for number, line in numbered:
        cells = line.removesuffix("\n").split(shape.separator)
        if is_quoting and '"' in line:
            is_whole_tsv_row = shape.separator == "\t" and len(cells) == shape.width
            if is_whole_tsv_row and _has_stray_quote(cells, copy.copy(numbered)):
                is_quoting = False
            else:
                cells = _unquoted(number, _continued(line, numbered), shape.separator)
        yield layout.Row(number, cells)


def _has_stray_quote(cells: list[str], later: Iterator[tuple[int, str]]) -> bool:
    """Detects a TSV file that does not use quoting, where a quote is an ordinary character."""
    malformed = [cell for cell in cells if cell.startswith('"') and not _QUOTED.fullmatch(cell)]
    if not malformed:
        return False
    if not all(map(_OPEN.fullmatch, malformed)):
        return True
    # The quote stays open. It is stray if a whole row follows, not the rest of a text.
    for _, line in itertools.islice(later, _SAMPLE_LINES):
        if line.strip():
            return line.count("\t") == len(cells) - 1
    return True


def _unquoted(number: int, lines: Iterator[str], separator: str) -> list[str]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=True)
    try:
        return next(reader)
    except csv.Error:
        raise FileError(
            f"a quote in line {number + 1} is not closed at the end of its cell. Close it, and "
            'write "" for a quote inside. For one text a line, use a .txt file.'
        ) from None


def _continued(line: str, later: Iterator[tuple[int, str]]) -> Iterator[str]:
    """The lines that a row may take, up to the limit."""
    yield line
    size = len(line)
    while size <= source.MAX_ROW_CHARS and (entry := next(later, None)):
        size += len(entry[1])
        yield entry[1]
