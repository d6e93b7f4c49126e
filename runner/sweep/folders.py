"""A command's folder, which another command may have used or be using, and its jobs' folders."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from runner.errors import RefusedError
from runner.execution import scratch
from runner.job import Job

_JOB_FOLDER = re.compile(r"(?!\d{4}-\d\d-\d\d)(\d{3,})-.*-")  # and no command's, which is dated


@contextlib.contextmanager
def reserved(folder: Path, jobs: Sequence[Job]) -> Iterator[list[Path]]:
    """Yields a folder for each job. Their numbers follow any that are there, so none is lost."""
    with _refusing_if_unwritable(output_dir := Path(jobs[0].output_dir).expanduser(), "output_dir"):
        output_dir.mkdir(parents=True, exist_ok=True)
    with _refusing_if_unwritable(folder, "output_dir" if folder == output_dir else "hydra.run.dir"):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".numbering.lock"):
            matches = filter(None, (_JOB_FOLDER.match(path.name) for path in folder.iterdir()))
            last = max((int(match[1]) for match in matches), default=0)
            folders = [folder / f"{n:03}-{_slug(job)}" for n, job in enumerate(jobs, last + 1)]
            folders[-1].mkdir()  # so that another command's numbers follow all of these
    try:
        yield folders
    finally:
        with contextlib.suppress(OSError):  # it is empty only if its job never started
            folders[-1].rmdir()


@contextlib.contextmanager
def _refusing_if_unwritable(folder: Path, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"Cannot write to '{folder}': {error.strerror}"
        raise RefusedError(f"{problem}. Set {key} to another folder.") from None


def _slug(job: Job) -> str:
    name = f"{Path(job.model.name or job.workload.name).name[:60]}-{job.precision.name}"
    return re.sub(r"[^\w.-]+", "_", name)


def remove_leftovers(roots: Sequence[Path]) -> None:
    """Removes the scratch folders and the half-written files of commands that were killed."""
    partials = []
    for folder, dirs, names in (entry for root in roots for entry in os.walk(root)):
        for name in filter(scratch.is_scratch, dirs):
            scratch.remove_if_abandoned(Path(folder, name))
        dirs[:] = [name for name in dirs if name != "mlartifacts" and not scratch.is_scratch(name)]
        partials += [Path(folder, n) for n in names if re.fullmatch(r"\..+\.\d{1,9}\.partial", n)]
    if partials:
        time.sleep(2)  # in which a live writer, on any machine, renames its own
    for path in partials:
        with contextlib.suppress(OSError):
            path.unlink()
