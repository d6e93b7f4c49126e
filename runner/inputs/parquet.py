"""Reads (text, label) values from Parquet."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from runner.errors import one_line
from runner.inputs import columns, source
from runner.inputs.source import FileError
from runner.job import Data


def read(path: Path, data: Data) -> Iterator[tuple[Any, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise FileError("Parquet needs pyarrow. Run pip install pyarrow.") from None
    try:
        with _seekable(path) as file:
            yield from _rows(pyarrow.parquet.ParquetFile(file, buffer_size=2**20), data)
    except (pyarrow.ArrowException, OSError) as error:
        raise FileError(
            f"it is not a whole Parquet file ({one_line(error, 120)}). Copy or export it again."
        ) from None


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """Parquet is read from its end, and gzip can only seek by starting over."""
    with source.unpacked(path) as file:
        if not source.gzipped(path):
            yield file
            return
        source.check_whole(path)
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            yield copy


def _rows(file: Any, data: Data) -> Iterator[tuple[Any, Any]]:
    names, meta = file.schema_arrow.names, file.metadata
    text, label = columns.choose(names, data)
    selected = [names[i] for i in (text, label) if i is not None]
    if any(names.count(name) > 1 for name in selected):
        raise FileError("several columns have the same name. Rename them.")
    if data.limit is None:
        groups = map(meta.row_group, range(meta.num_row_groups))
        source.check_size(sum(group.total_byte_size for group in groups), meta.num_rows)
    size = count = 0
    for batch in file.iter_batches(256, columns=selected, use_threads=False):
        # The metadata counts a repeated text once.
        size, count = size + batch.nbytes, count + len(batch)
        source.check_size(size, count)
        labels = [None] * len(batch) if label is None else batch[names[label]].to_pylist()
        yield from zip(batch[names[text]].to_pylist(), labels, strict=True)
