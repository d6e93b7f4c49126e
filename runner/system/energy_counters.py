"""The hardware's own energy counters: NVML's on a GPU, and RAPL's on a CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from runner.system.gpus import Gpu

POWERCAP = Path("/sys/class/powercap")
_MAX_ZONE_W = 1000  # more than any socket draws


class Counter(NamedTuple):
    name: str
    read: Callable[[], float]  # in joules
    wraps_at_j: float = math.inf

    def used_j(self, before: float, after: float, seconds: float) -> float | None:
        """None where it stood still, as in some virtual machines, or where its count is lost."""
        if seconds * _MAX_ZONE_W >= self.wraps_at_j:  # it may have wrapped twice
            return None
        used_j = (after - before) % self.wraps_at_j  # infinite where a driver has reset it
        return used_j if 0 < used_j < math.inf else None


class Meter(NamedTuple):
    """All the counters of a job's device."""

    counters: list[Counter]
    source: str
    window_s: float  # long beside the time between two updates of the counters

    def read(self) -> list[float]:
        return [counter.read() for counter in self.counters]


def of_gpus(gpus: Sequence[Gpu]) -> Meter | None:
    """Cards before Volta and MIG slices have no counter. The others' updates are 0.1 s apart."""
    try:
        import pynvml
    except ImportError:  # an interpreter that `hardware.python` names need not have it
        return None

    def read(handle: object) -> float:
        return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in gpus]
        counters = [
            Counter(gpu.name, functools.partial(read, handle))
            for gpu, handle in zip(gpus, handles, strict=True)
        ]
        meter = Meter(counters, "NVML", window_s=3.0)
        return meter if meter.read() else None
    except pynvml.NVMLError:
        return None


def of_cpus() -> Meter | None:
    """Each package and its memory. The other zones are parts of a package, or hold one."""

    def read(file: Path) -> float:
        return int(file.read_text()) / 1e6

    counters = []
    try:
        for zone in sorted(POWERCAP.glob("intel-rapl:*")):  # AMD's have this name too
            name = (zone / "name").read_text().strip()
            if name.startswith("package") or name == "dram":
                wraps_at_j = read(zone / "max_energy_range_uj")
                counters.append(
                    Counter(name, functools.partial(read, zone / "energy_uj"), wraps_at_j)
                )
        meter = Meter(counters, "RAPL", window_s=1.0)
        return meter if meter.read() else None
    except OSError:  # by default, only root may read them
        return None
