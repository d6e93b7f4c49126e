"""Reads a sheet of an .xlsx workbook, by the rules of a CSV file."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.errors import one_line
from runner.inputs import layout, source, tables, values
from runner.inputs.columns import Columns, Fields
from runner.inputs.layout import Row
from runner.inputs.names import fold, is_known_header
from runner.inputs.source import FileError

_SAMPLE_ROWS = 200
# More empty rows than this are no blank rows of the table, but the way to a stray cell.
_MAX_GAP = 1000


def read(path: Path, columns: Columns) -> Iterator[Fields]:
    rows = _rows(path, columns)
    if not (top := list(itertools.islice(rows, _SAMPLE_ROWS))):
        return
    sample = [row for row in top if row.line - top[0].line <= _MAX_GAP]
    width = max(len(row.cells) for row in sample)
    padded = [Row(row.line, _padded([cell.strip() for cell in row.cells], width)) for row in sample]
    shape = layout.of_rows(padded, columns.data)
    yield from tables.pick(_table(itertools.chain(top, rows), shape), shape, columns)


def _table(rows: Iterator[Row], shape: layout.Layout) -> Iterator[Row]:
    """The rows from the table's first on, with its empty ones, and all of its width."""
    expected = shape.start
    for line, cells in rows:
        if line < shape.start:
            continue
        if line - expected <= _MAX_GAP:
            yield from (Row(empty, []) for empty in range(expected, line))
        yield Row(line, _padded(cells, shape.width))
        expected = line + 1


def _padded(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


def _rows(path: Path, columns: Columns) -> Iterator[Row]:
    """Of the first visible sheet with a known column, or else with anything."""
    import openpyxl

    with source.seekable(path) as file:
        try:
            source.check_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            # It warns of styles that it lacks, which do not bear on the values.
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            sheets = [sheet for sheet in visible if next(_filled(sheet), None)]
            if len(sheets) > 1:
                sheets.sort(key=lambda sheet: not _has_known_column(sheet, columns))
                others = ", ".join(repr(sheet.title) for sheet in sheets[1:])
                columns.warnings.append(
                    f"Only the sheet {sheets[0].title!r} was read, and not {others}. To read "
                    "another, set data.column to one of its columns."
                )
            if sheets:
                yield from _filled(sheets[0])
        except (FileError, MemoryError):
            raise
        except Exception as error:  # openpyxl passes on whatever its parsers raise
            raise FileError(
                f"it is not a whole .xlsx file ({one_line(error, 120)}). Save it again, with no "
                "password."
            ) from None


def _has_known_column(sheet: Any, columns: Columns) -> bool:
    top = _filled(sheet, last_row=_MAX_GAP)
    names = {fold(cell) for row in itertools.islice(top, layout.TITLE_ROWS) for cell in row.cells}
    if isinstance(column := columns.data.column, str):
        return fold(column) in names
    return is_known_header(names)


def _filled(sheet: Any, last_row: int | None = None) -> Iterator[Row]:
    """Leaves out the empty rows, and the empty cells at a row's end."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some writers store a wrong size
    for line, row in enumerate(sheet.iter_rows(max_row=last_row, values_only=True)):
        if not row:
            continue
        texts = (values.as_written(unescape(v) if isinstance(v, str) else v) for v in row)
        cells = [re.sub(r"\r\n?", "\n", text) if "\r" in text else text for text in texts]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield Row(line, cells)
