"""Reads CPU and memory information from Linux. What cannot be read is None or empty."""

import contextlib
import ctypes
import gc
import math
import os
import platform
import re
import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path

# The share of the free memory that a job may take when it has no limit of its own.
FREE_SHARE = 0.9
_M_MMAP_THRESHOLD = -3


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def output_of(*command: str) -> str | None:
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout.strip()


def _field(path: str | Path, name: str) -> str | None:
    match = re.search(rf"^{name}(?:\s*:\s*| )(.*)$", _read(path), re.M)
    return match[1] if match else None


def _bytes(path: str, name: str) -> int | None:
    text = _field(path, name)
    return int(text.split()[0]) * 1024 if text else None


def cpu_model() -> str | None:
    return _field("/proc/cpuinfo", "model name")


def instruction_sets() -> list[str]:
    """The CPU flags that affect arithmetic speed."""
    flags = (_field("/proc/cpuinfo", "(?:flags|Features)") or "").split()
    prefixes = ("sse4", "avx", "fma", "f16c", "amx", "asimd", "sve", "bf16", "i8mm")
    return sorted(flag for flag in flags if flag.startswith(prefixes))


def has_vnni() -> bool:
    return any("vnni" in flag for flag in instruction_sets())


def int8_overflows() -> bool:
    """Without VNNI, x86 sums pairs of products in 16 bits, which full int8 weights overflow."""
    return platform.machine().lower() in ("x86_64", "amd64") and not has_vnni()


def cache_bytes() -> int:
    """The total size of the last-level caches."""
    caches = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
    sizes = {_read(cache / "shared_cpu_list"): _read(cache / "size").strip() for cache in caches}
    return sum(int(size[:-1]) * 1024 for size in sizes.values() if size.endswith("K"))


def _control_groups(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup (v1 or v2) and its ancestors, whose limits all apply."""
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield Path("/sys/fs/cgroup", controllers, ancestor)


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
    """The memory that is available without swapping, within any container limit."""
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


def peak_rss_bytes(pid: int | None = None) -> int | None:
    # ru_maxrss is inherited from the parent, so read VmHWM.
    return _bytes(f"/proc/{pid or 'self'}/status", "VmHWM")


def data_bytes() -> int:
    """What `limit_data` counts: this process's private, writable memory."""
    return _bytes("/proc/self/status", "VmData") or 0


def peak_data_bytes() -> int:
    """Estimates the peak of `data_bytes`, which Linux does not track, from the fall in RSS."""
    return data_bytes() + (peak_rss_bytes() or 0) - (_bytes("/proc/self/status", "VmRSS") or 0)


def limit_data(limit: int | None) -> None:
    """Makes allocations past the limit fail with a catchable error. None removes the limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = hard if limit is None or 0 <= hard < limit else limit
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def return_freed_blocks() -> None:
    """Stops malloc from keeping freed blocks of up to 32 MB, which add 100s of MB of noise."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)


def reset_peak_rss() -> None:
    """Returns freed memory to the system, and resets the peak RSS."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
