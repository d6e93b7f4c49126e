"""Reads the chosen columns of Parquet and Arrow files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from runner.errors import one_line
from runner.inputs import source
from runner.inputs.columns import Columns, Fields
from runner.inputs.source import FileError

_BATCH_ROWS, _SAMPLE_ROWS = 256, 16

# The columns' names, and a function that streams batches which hold at least the named ones.
_Opened = tuple[list[str], Callable[[list[str]], Iterator[Any]]]


def read(path: Path, columns: Columns, is_parquet: bool) -> Iterator[Fields]:
    import pyarrow

    kind = "Parquet" if is_parquet else "Arrow"
    try:
        with source.seekable(path) as file:
            if columns.data.limit is None and not is_parquet:
                source.check_size(path.stat().st_size)
            opened = _parquet(file, columns.data.limit is None) if is_parquet else _arrow(file)
            yield from _rows(*opened, columns)
    except (pyarrow.ArrowException, OSError) as error:
        raise FileError(
            f"it is not a whole {kind} file ({one_line(error, 120)}). Copy or export it again."
        ) from None


def _parquet(file: IO[bytes], is_read_whole: bool) -> _Opened:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    if is_read_whole:
        groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
        source.check_size(sum(group.total_byte_size for group in groups), table.metadata.num_rows)
    return table.schema_arrow.names, lambda names: table.iter_batches(
        _BATCH_ROWS, columns=names, use_threads=False
    )


def _arrow(file: IO[bytes]) -> _Opened:
    """`datasets` saves the stream format, and Feather is the file format."""
    import pyarrow.ipc

    is_stream = file.read(6) != b"ARROW1"

    def reader() -> Any:
        file.seek(0)
        return pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)

    def batches(_: list[str]) -> Iterator[Any]:
        opened = reader()
        for batch in (
            opened if is_stream else map(opened.get_batch, range(opened.num_record_batches))
        ):
            yield from (batch.slice(i, _BATCH_ROWS) for i in range(0, len(batch), _BATCH_ROWS))

    return reader().schema.names, batches


def _rows(
    names: list[str], batches: Callable[[list[str]], Iterator[Any]], columns: Columns
) -> Iterator[Fields]:
    unique = [name for name in names if names.count(name) == 1]
    first = next(batches(unique), None)
    rows = [] if first is None else first.select(unique).slice(0, _SAMPLE_ROWS).to_pylist()
    columns.choose(names, [[row.get(name) for name in names] for row in rows])
    needed = [*columns.chosen.values(), *columns.neighbors]
    selected = {column.position: names[column.position] for column in needed}
    if not set(selected.values()) <= set(unique):
        raise FileError("several columns have the same name. Rename them.")
    size = count = 0
    for batch in batches(list(selected.values())):
        # Parquet's metadata counts a repeated text once.
        size, count = size + sum(batch[n].nbytes for n in selected.values()), count + len(batch)
        source.check_size(size, count)
        for cells in zip(*(batch[name].to_pylist() for name in selected.values()), strict=True):
            yield columns.pick(dict(zip(selected, map(_without_nulls, cells), strict=True)))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys that any row's has, and a template would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(cell) for key, cell in value.items() if cell is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
