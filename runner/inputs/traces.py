"""Reads a trace of requests' times and lengths, in Azure's, BurstGPT's or Mooncake's layout.

Only the rows that a job replays are read, and they wait on disk for its worker.
"""

import contextlib
import csv
import functools
import hashlib
import heapq
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import RefusedError
from runner.inputs import names, paths, reader, source
from runner.inputs.source import FileError
from runner.job import Data

KIND = "traced_request"  # as `observed.data_kind`
BLOCK_TOKENS = 512  # of each of Mooncake's `hash_ids`
MAX_TOKENS = 2_000_000
_SORTED_ROWS = 10_000  # a log is written as requests end, so a row may be this far from its place
_TITLE_LINES = 10  # that may stand above the header
_NAME = "trace.txt"


class Row(NamedTuple):
    at_s: float
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # prompts that start with the same blocks share that prefix


def _seconds_of_date(cell: str) -> float:
    moment = datetime.fromisoformat(cell.strip())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class Layout(NamedTuple):
    name: str
    columns: tuple[str, str, str]  # of the time, and of the prompt's and the answer's tokens
    seconds: Callable[[Any], float]
    time_format: str


_LAYOUTS = (
    Layout(
        "Azure",
        ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
        _seconds_of_date,
        "a time such as 2023-11-16 18:15:46.68",
    ),
    Layout("BurstGPT", ("Timestamp", "Request tokens", "Response tokens"), float, "seconds"),
    Layout(
        "Mooncake",
        ("timestamp", "input_length", "output_length"),
        lambda cell: float(cell) / 1000,
        "milliseconds",
    ),
)


def layout_of(data: Data) -> Layout | None:
    """Goes by the names in the file's header. One that also holds prompts is no trace."""
    return next(filter(None, map(_layout_in, _first_lines(data))), None)


def check_columns(data: Data) -> None:
    """Raises RefusedError for a file that has all but one of a layout's columns."""
    for keys, layout in itertools.product(map(_keys_in, _first_lines(data)), _LAYOUTS):
        missing = [column for column in layout.columns if _key(column) not in keys]
        if len(missing) == 1:
            raise RefusedError(
                f"'{data.path}' looks like a trace in {layout.name}'s layout, but has no column "
                f"{missing[0]}. Add it, or set data.column if the file holds prompts."
            )


def _first_lines(data: Data) -> list[str]:
    if not data.path or data.column is not None:
        return []
    try:
        with source.unpacked(paths.files(paths.expanded(data.path))[0]) as file:
            start = file.read(2**14)
    except reader.READ_ERRORS:
        return []  # the reader of prompts says what is wrong with it
    # The names are ASCII, which UTF-16 writes with a NUL beside each letter.
    lines = start.decode("ascii", "ignore").replace("\0", "").strip().splitlines()
    if lines[:1] == ["["]:  # an indented JSON array, which the reader of prompts would misname
        return ["".join(lines)]
    return lines[:_TITLE_LINES]


def _keys_in(line: str) -> set[str]:
    """A header that names a column of prompts has none."""
    cells = re.split(r'[,;\t"]', line)
    if not {*names.ALL_TEXTS, "messages"}.isdisjoint(map(names.fold, cells)):
        return set()
    return set(map(_key, cells))


def _layout_in(line: str) -> Layout | None:
    keys = _keys_in(line)
    return next((one for one in _LAYOUTS if keys.issuperset(map(_key, one.columns))), None)


@functools.lru_cache(maxsize=256)
def _key(name: str) -> str:
    return names.fold(name).replace("_", "")


class Trace:
    """The first `count` rows, or those within `seconds`. Iterating raises RefusedError."""

    def __init__(self, data: Data, count: float, seconds: float) -> None:
        layout = layout_of(data)
        assert layout and data.path
        self._data, self._layout, self._path = data, layout, paths.expanded(data.path)
        self._most, self._seconds = count, seconds
        self.count = self._empty = 0
        self._goes_on = False

    def __iter__(self) -> Iterator[Row]:
        """Yields them in the order of their times, which count from the first."""
        try:
            yield from self._window(itertools.islice(_in_order(self._rows()), self._data.limit))
        except reader.READ_ERRORS as error:
            raise reader.refusal(self._path, error, self._data.encoding) from None

    def _window(self, rows: Iterator[Row]) -> Iterator[Row]:
        start_s = None
        for at_s, input_tokens, output_tokens, blocks in rows:
            if not (input_tokens and output_tokens):
                self._empty += 1
                continue
            if start_s is None:
                start_s = at_s
            if self.count >= self._most or at_s - start_s > self._seconds:
                self._goes_on = True
                return
            self.count += 1
            yield Row(at_s - start_s, input_tokens, output_tokens, blocks)
        if not self.count:
            raise FileError("it holds no request with a prompt and an answer. Check data.path.")

    def _rows(self) -> Iterator[Row]:
        for file in paths.files(self._path):
            lines = source.lines(file, self._data.encoding or source.guess_encoding(file))
            for number, cells in _cells(lines, self._layout):
                try:
                    yield _row(self._layout, *cells)
                except FileError as error:
                    raise FileError(f"in line {number} of {file.name}, {error}") from None

    def observe(self) -> dict[str, Any]:
        facts = {"sha256": digest(self._data), "texts": self.count, "kind": KIND}
        return facts | {"blank": self._empty, "layout": self._layout.name}

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self._empty:
            warnings.append(
                f"{self._empty:,} rows of the trace have a length of 0, as failed requests do, and "
                "were left out."
            )
        if self._goes_on and self._seconds < math.inf:
            warnings.append(
                f"The trace goes on after these {self.count:,} requests. For more of it, raise "
                "timing.max_seconds or workload.time_scale, or set workload.requests."
            )
        elif self._seconds == math.inf and self.count < self._most:
            warnings.append(f"The trace has only {self.count:,} requests, and is not repeated.")
        return warnings


def _cells(lines: Iterator[str], layout: Layout) -> Iterator[tuple[int, list[Any]]]:
    """Yields each line's number, and its time, lengths and blocks as they are written."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(" ,;\t\n"))
    for first in itertools.islice(filled, _TITLE_LINES):
        if first[1].strip() == "[" or first[1].lstrip().startswith("[{"):
            raise FileError(
                "it is a JSON array, and a trace has one request on each line. Convert it, for "
                "example with jq -c '.[]'."
            )
        if _layout_in(first[1]):
            break
    else:
        raise FileError(
            f"one of its files is not in {layout.name}'s layout. Set data.path to one trace."
        )
    keys = (*map(_key, layout.columns), "hashids")
    if first[1].lstrip().startswith(("{", "[")):
        for number, line in itertools.chain([first], filled):
            try:
                row = {_key(key): cell for key, cell in json.loads(line).items()}
            except (ValueError, AttributeError, RecursionError):
                raise FileError(
                    f"line {number} is no JSON object. Put one whole request on each line."
                ) from None
            yield number, [row.get(key) for key in keys]
        return
    separator = max(",;\t", key=first[1].count)
    header = list(map(_key, _split(first[1], separator)))
    places = [header.index(key) if key in header else None for key in keys]
    for number, line in filled:
        if line != first[1]:  # files joined with `cat` repeat their header
            cells = dict[int | None, str](enumerate(_split(line, separator)))
            yield number, [cells.get(place) for place in places]


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.rstrip("\n").split(separator)
    with contextlib.suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return []


def _row(layout: Layout, time: Any, input_tokens: Any, output_tokens: Any, blocks: Any) -> Row:
    try:
        at_s = layout.seconds(time)
    except (ValueError, TypeError, AttributeError, OverflowError):
        at_s = math.nan
    if not math.isfinite(at_s):
        raise FileError(
            f"the time is {time!r:.40}, where {layout.name}'s layout has {layout.time_format}. "
            "Repair or remove that line."
        )
    length = _length(input_tokens)
    return Row(at_s, length, _length(output_tokens), _blocks(blocks, length) if blocks else ())


def _length(cell: Any) -> int:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        may_be_thousands = isinstance(cell, str) and cell.endswith(".000")
        if (
            (length := float(cell)).is_integer()
            and 0 <= length <= MAX_TOKENS
            and not may_be_thousands
        ):
            return int(length)
    raise FileError(
        f"a length is {cell!r:.40}, and no whole number from 0 to {MAX_TOKENS:,}. Repair or remove "
        "that line."
    )


def _blocks(cell: Any, input_tokens: int) -> tuple[int, ...]:
    with contextlib.suppress(ValueError, RecursionError):
        cell = json.loads(cell) if isinstance(cell, str) else cell
    if not isinstance(cell, list) or set(map(type, cell)) - {int}:
        raise FileError("hash_ids is no list of whole numbers. Repair or remove that line.")
    if input_tokens and len(cell) > math.ceil(input_tokens / BLOCK_TOKENS):
        raise FileError(
            f"{len(cell):,} hash_ids stand for {input_tokens:,} tokens, and Mooncake's blocks have "
            f"{BLOCK_TOKENS}. Give one id for each {BLOCK_TOKENS} tokens, or remove hash_ids."
        )
    return tuple(cell)


def _in_order(rows: Iterator[Row]) -> Iterator[Row]:
    """Rows with the same time stay in the file's order."""
    numbered = ((row.at_s, number, row) for number, row in enumerate(rows))
    waiting = sorted(itertools.islice(numbered, _SORTED_ROWS))
    latest_s = -math.inf
    for entry in numbered:
        at_s, number, row = heapq.heappushpop(waiting, entry)
        if at_s < latest_s:
            raise FileError(f"row {number + 1:,} is far out of order. Sort the rows by their time.")
        latest_s = at_s
        yield row
    yield from (row for _, _, row in sorted(waiting))


def digest(data: Data) -> str:
    """Of the whole files, whichever rows a job replays."""
    sha256 = hashlib.sha256()
    try:
        for path in paths.files(paths.expanded(str(data.path))):
            with path.open("rb") as file:
                sha256.update(hashlib.file_digest(file, "sha256").digest())
    except reader.READ_ERRORS as error:
        raise reader.refusal(str(data.path), error, None) from None
    return sha256.hexdigest()


def write(rows: Iterable[Row], scratch: Path) -> None:
    with (scratch / _NAME).open("w") as file:
        for at_s, input_tokens, output_tokens, blocks in rows:
            file.write(f"{at_s:.6f} {input_tokens} {output_tokens} {' '.join(map(str, blocks))}\n")


def is_written(scratch: Path) -> bool:
    return (scratch / _NAME).exists()


def read(scratch: Path) -> Iterator[Row]:
    with (scratch / _NAME).open() as file:
        for at_s, input_tokens, output_tokens, *blocks in map(str.split, file):
            yield Row(float(at_s), int(input_tokens), int(output_tokens), tuple(map(int, blocks)))
