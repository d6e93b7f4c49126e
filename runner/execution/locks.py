"""Stops two timed jobs from sharing a CPU core or a GPU, across commands and users.

A CPU job locks each core that it may use. A GPU job locks its GPUs, and shares the cores with other
GPU jobs. The OS releases a lock when its holder exits, even on a crash.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from runner.errors import RefusedError
from runner.job import Hardware
from runner.system import gpus
from runner.system.progress import say

_holder = threading.local()


def required(hardware: Hardware) -> dict[str, bool]:
    """Maps the name of each lock that the job needs to whether it must be exclusive."""
    # Under `auto`, only the worker knows whether its PyTorch can use the GPU.
    is_on_gpu = hardware.device == "cuda" or (
        hardware.device == "auto" and hardware.device_index is not None
    )
    used = [] if hardware.device == "cpu" else gpus.used_by(hardware)
    cores = {f"cpu-{core}": not (is_on_gpu and used) for core in os.sched_getaffinity(0)}
    return cores | {f"gpu-{gpu.uuid}": True for gpu in used}


@contextlib.contextmanager
def held(hardware: Hardware) -> Iterator[float]:
    """Holds the job's locks, and yields the seconds spent waiting for them."""
    if getattr(_holder, "holds", False):  # a function under `runner.benchmark` runs a job
        yield 0.0
        return
    wait_start = None
    with contextlib.ExitStack() as stack:
        # A fixed order prevents deadlock.
        for name, exclusive in sorted(required(hardware).items()):
            descriptor, mode = _open(name), fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            stack.callback(os.close, descriptor)
            # Closing would not be enough where the timed function has forked.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            try:
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                if wait_start is None:
                    say(f"  Waiting: another timed job is using this {name[:3].upper()}.")
                    wait_start = time.monotonic()
                fcntl.flock(descriptor, mode)
        _holder.holds = True
        stack.callback(setattr, _holder, "holds", False)
        yield 0.0 if wait_start is None else time.monotonic() - wait_start


def _open(name: str) -> int:
    # Not TMPDIR, which differs between users and between the jobs of a scheduler.
    path = Path(os.environ.get("RUNNER_LOCKS") or "/tmp/runner-locks", name)
    flags = os.O_RDONLY | os.O_NOFOLLOW
    try:
        with contextlib.suppress(FileExistsError):
            path.parent.mkdir(parents=True)
            path.parent.chmod(0o1777)
        # In a shared folder, Linux refuses O_CREAT on another user's file.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, flags | os.O_CREAT | os.O_EXCL))
            path.chmod(0o644)
        return os.open(path, flags)
    except OSError as error:
        raise RefusedError(
            f"Cannot lock {path}: {error.strerror}. Set RUNNER_LOCKS to a folder that you can use."
        ) from None
