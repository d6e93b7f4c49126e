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


def remove_abandoned(output_dir: Path) -> None:
    """Removes the scratch folders that killed jobs left behind."""
    for lock in output_dir.glob(f"*/*/{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(Timeout, OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent, ignore_errors=True)
