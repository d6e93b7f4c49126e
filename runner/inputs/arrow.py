"""Reads the chosen columns of Parquet and Arrow files."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from runner.errors import one_line
from runner.inputs import source
from runner.inputs.columns import Columns, Fields
from runner.inputs.source import FileError

_BATCH_ROWS, _SAMPLE_ROWS = 256, 16


def read(path: Path, columns: Columns, is_parquet: bool) -> Iterator[Fields]:
    import pyarrow

    try:
        with source.seekable(path) as file:
            table = _Parquet(file) if is_parquet else _Arrow(file)
            if columns.data.limit is None:
                table.check_size()
            yield from _rows(table, columns)
    except (pyarrow.ArrowException, OSError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise FileError(
            f"it is not a whole {kind} file ({one_line(error, 120)}). Copy or export it again."
        ) from None


class _Parquet:
    def __init__(self, file: IO[bytes]) -> None:
        import pyarrow.parquet

        self.file = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        self.names: list[str] = self.file.schema_arrow.names

    def check_size(self) -> None:
        metadata = self.file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        source.check_size(sum(group.total_byte_size for group in groups), metadata.num_rows)

    def batches(self, names: list[str], rows: int) -> Iterator[Any]:
        yield from self.file.iter_batches(rows, columns=names, use_threads=False)


class _Arrow:
    """`datasets` saves the stream format, and Feather is the file format."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.is_stream = file, file.read(6) != b"ARROW1"
        self.names: list[str] = self._open().schema.names

    def check_size(self) -> None:
        source.check_size(self.file.seek(0, 2))

    def batches(self, names: list[str], rows: int) -> Iterator[Any]:
        reader = self._open()
        if not self.is_stream:
            reader = map(reader.get_batch, range(reader.num_record_batches))
        for batch in reader:
            yield from (batch.select(names).slice(i, rows) for i in range(0, len(batch), rows))

    def _open(self) -> Any:
        from pyarrow import ipc

        self.file.seek(0)
        return ipc.open_stream(self.file) if self.is_stream else ipc.open_file(self.file)


def _rows(table: _Parquet | _Arrow, columns: Columns) -> Iterator[Fields]:
    names = table.names
    unique = [name for name in names if names.count(name) == 1]
    first = next(table.batches(unique, _SAMPLE_ROWS), None)
    rows = [] if first is None else first.to_pylist()
    columns.choose(names, [[row.get(name) for name in names] for row in rows])
    needed = [*columns.chosen.values(), *columns.neighbors]
    selected = {column.position: names[column.position] for column in needed}
    if not set(selected.values()) <= set(unique):
        raise FileError("several columns have the same name. Rename them.")
    size = count = 0
    # A row with files may take megabytes.
    batch_rows = _SAMPLE_ROWS if columns.has_files else _BATCH_ROWS
    for batch in table.batches(list(selected.values()), batch_rows):
        # Parquet's metadata counts a repeated text once.
        size, count = size + batch.nbytes, count + len(batch)
        source.check_size(size, count)
        for cells in zip(*(batch[name].to_pylist() for name in selected.values()), strict=True):
            yield columns.pick(dict(zip(selected, map(_without_nulls, cells), strict=True)))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys that any row's has, and a template would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(cell) for key, cell in value.items() if cell is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
