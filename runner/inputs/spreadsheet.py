"""Reads a sheet of an .xlsx workbook, by the rules of a CSV file."""

import csv
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.errors import one_line
from runner.inputs import source, tables, values
from runner.inputs.columns import Columns, Fields
from runner.inputs.names import fold, is_known_header
from runner.inputs.source import FileError

_SAMPLE_ROWS = 200


def read(path: Path, columns: Columns) -> Iterator[Fields]:
    return tables.read(source.lines(_as_csv(_rows(path, columns))), columns, separator=",")


def _rows(path: Path, columns: Columns) -> Iterator[list[str]]:
    """Yields the rows of the first visible sheet with a known column, or else with anything."""
    try:
        import openpyxl
    except ImportError:
        raise FileError("a spreadsheet needs openpyxl. Run pip install openpyxl.") from None
    with source.seekable(path) as file:
        try:
            source.check_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            # It warns of styles that it lacks, which do not bear on the values.
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            sheets = [sheet for sheet in visible if next(_filled(sheet), None) is not None]
            sheets.sort(key=lambda sheet: not _has_known_column(sheet, columns))
            if others := ", ".join(repr(sheet.title) for sheet in sheets[1:]):
                columns.warnings.append(
                    f"Only the sheet {sheets[0].title!r} was read, and not {others}. To read "
                    "another, set data.column to one of its columns."
                )
            yield from _filled(sheets[0]) if sheets else ()
        except (FileError, MemoryError):
            raise
        except Exception as error:  # openpyxl passes on whatever its parsers raise
            raise FileError(
                f"it is not a whole .xlsx file ({one_line(error, 120)}). Save it again, with no "
                "password."
            ) from None


def _has_known_column(sheet: Any, columns: Columns) -> bool:
    names = {fold(cell) for row in itertools.islice(_filled(sheet), 20) for cell in row}
    if isinstance(column := columns.data.column, str):
        return fold(column) in names
    return is_known_header(names)


def _filled(sheet: Any) -> Iterator[list[str]]:
    """Leaves out the empty cells at a row's end, and the empty rows at the sheet's."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some writers store a wrong size
    empty = 0
    for row in sheet.iter_rows(values_only=True):
        cells = [values.as_written(unescape(v) if isinstance(v, str) else v) for v in row]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield from [*[[]] * empty, cells]
        empty = 0 if cells else empty + 1


def _as_csv(rows: Iterator[list[str]]) -> Iterator[str]:
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    width = max(map(len, sample), default=0)
    for cells in itertools.chain(sample, rows):
        line = io.StringIO(newline=None)
        csv.writer(line).writerow([*cells, *[""] * (width - len(cells))])
        yield line.getvalue()
