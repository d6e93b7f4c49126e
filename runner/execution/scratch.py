"""A job's folder for passing files, which may hold gigabytes and must not outlive the job."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX, _LOCK = ".scratch-", "in-use.lock"


@contextlib.contextmanager
def within(folder: Path) -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=folder) as name,
        FileLock(Path(name, _LOCK)),
    ):
        yield Path(name).absolute()


def is_scratch(name: str) -> bool:
    return name.startswith(_PREFIX)


def remove_if_abandoned(folder: Path) -> None:
    """A job holds its folder's lock for as long as it lives."""
    if (folder / _LOCK).exists():
        with contextlib.suppress(Timeout, OSError), FileLock(folder / _LOCK, timeout=0):
            shutil.rmtree(folder, ignore_errors=True)
