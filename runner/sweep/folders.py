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


@contextlib.contextmanager
def reserved(folder: Path, jobs: Sequence[Job]) -> Iterator[list[Path]]:
    """Yields a folder for each job. Their numbers follow any that are there, so none is lost."""
    try:
        for needed in (Path(jobs[0].output_dir).expanduser(), folder):
            needed.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".numbering.lock"):
            taken = (re.match(r"(\d{3,})-.*-", path.name) for path in folder.iterdir())
            dated = re.compile(r"\d{4}-\d\d-\d\d")
            last = max((int(m[1]) for m in taken if m and not dated.match(m.string)), default=0)
            folders = [folder / f"{n:03}-{_slug(job)}" for n, job in enumerate(jobs, last + 1)]
            folders[-1].mkdir()
    except OSError as error:
        key = "hydra.run.dir" if needed != Path(jobs[0].output_dir).expanduser() else "output_dir"
        raise RefusedError(
            f"Cannot write to '{needed}': {error.strerror}. Set {key} to another folder."
        ) from None
    try:
        yield folders
    finally:
        with contextlib.suppress(OSError):  # it is empty only if its job never started
            folders[-1].rmdir()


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
