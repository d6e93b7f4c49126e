"""What Linux tells of the CPU and of memory. A fact that cannot be read is None or empty."""

import contextlib
import ctypes
import gc
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _field(path: str | Path, name: str) -> str | None:
    found = re.search(rf"^{name}(?:\s*:\s*| )(.*)$", _read(path), re.M)
    return found[1] if found else None


def _bytes(path: str, name: str) -> int | None:
    text = _field(path, name)
    return int(text.split()[0]) * 1024 if text else None


def cpu_model() -> str | None:
    return _field("/proc/cpuinfo", "model name")


def instruction_sets() -> list[str]:
    """The CPU's features that bear on arithmetic."""
    flags = (_field("/proc/cpuinfo", "(?:flags|Features)") or "").split()
    wanted = ("sse4", "avx", "fma", "f16c", "amx", "asimd", "sve", "bf16", "i8mm")
    return sorted(flag for flag in flags if flag.startswith(wanted))


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's control group (v1 or v2) and those above it: each one's limit binds."""
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for part in (group, *group.parents):
                yield Path("/sys/fs/cgroup", controllers, part)


def usable_cores() -> int:
    """The cores that this process may use, a container's quota included."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _control_groups("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        quota = " ".join(_read(group / name) for name in names).split()
        if quota and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def available_bytes() -> int:
    """The memory that can be had without swapping, a container's limit included."""
    import psutil  # a worker's interpreter need not have it

    free = int(psutil.virtual_memory().available)
    for group in _control_groups("memory"):
        limit = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).strip()
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used:
            stat = group / "memory.stat"
            cache = _field(stat, "total_inactive_file") or _field(stat, "inactive_file") or 0
            free = min(free, int(limit) - int(used) + int(cache))
    return free


def oom_kills() -> int:
    return int(_field("/proc/vmstat", "oom_kill") or 0)


def peak_rss_bytes() -> int | None:
    # ru_maxrss is inherited from the parent, so read VmHWM.
    return _bytes("/proc/self/status", "VmHWM")


def reset_peak_rss() -> None:
    """Gives freed memory back to the system, and starts the peak afresh."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
