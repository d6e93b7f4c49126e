"""What Linux tells of the CPU and of memory. A fact that cannot be read is None or empty."""

import contextlib
import ctypes
import gc
import math
import os
import re
import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path

# Of the free memory, the share that a job may take when it has no limit of its own.
FREE_SHARE = 0.9
_M_MMAP_THRESHOLD = -3


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def output_of(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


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


def cache_bytes() -> int:
    """Of all the last-level caches together."""
    caches = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
    sizes = {_read(one / "shared_cpu_list"): _read(one / "size").strip() for one in caches}
    return sum(int(size[:-1]) * 1024 for size in sizes.values() if size.endswith("K"))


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
    free = _bytes("/proc/meminfo", "MemAvailable") or 0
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


def data_bytes() -> int:
    """What `limit_data` counts: this process's private, writable memory."""
    return _bytes("/proc/self/status", "VmData") or 0


def peak_data_bytes() -> int:
    """Linux keeps no peak of it, so add what resident memory has lost since its own peak."""
    return data_bytes() + (peak_rss_bytes() or 0) - (_bytes("/proc/self/status", "VmRSS") or 0)


def limit_data(limit: int | None) -> None:
    """Past the limit, an allocation fails with an error that can be caught. None lifts it."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = hard if limit is None or 0 <= hard < limit else limit
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def return_freed_blocks() -> None:
    """By default, malloc keeps freed blocks of up to 32 MB, and a peak wanders by hundreds."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)


def reset_peak_rss() -> None:
    """Gives freed memory back to the system, and starts the peak afresh."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
