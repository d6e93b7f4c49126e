"""Refuses a download for which the disk has no room."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

from runner.errors import JobError, one_line
from runner.system import room

_FIX = "Free some, point HF_HOME at a larger disk, or name a smaller or quantized model."
_HUB_WARNING = "Not enough free disk space"


@contextlib.contextmanager
def only_with_room(what: str) -> Iterator[None]:
    """Around one file's download. The Hub's client knows its size, but warns and goes on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _HUB_WARNING)
        try:
            yield
        except UserWarning as warning:
            raise JobError(f"Cannot fetch {what}. {one_line(warning)} {_FIX}") from None


def check_shards(name: str, index: Path, shards: list[str], total_bytes: object) -> None:
    """Before the first of them. `index` lies in the Hub's cache, and states `total_bytes`."""
    paths = [index.parent / shard for shard in shards]
    cached = [path.stat().st_size for path in paths if path.is_file()]
    if len(cached) < len(paths) and isinstance(total_bytes, int):
        room.need_disk(index.parent, total_bytes - sum(cached), f"Fetching '{name}'", _FIX)
