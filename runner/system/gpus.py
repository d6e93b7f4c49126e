"""Lists the visible GPUs without torch, which the parent must not import."""

import functools
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from runner.job import Hardware
from runner.system import machine

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH")
_SLICE = re.compile(r"^GPU \d+: (.+) \(UUID|^\s+(MIG \S+) .*\(UUID: (MIG-\S+)\)", re.M)


class Gpu(NamedTuple):
    uuid: str
    name: str


def visible() -> list[Gpu]:
    """Returns the GPU or MIG slice behind each CUDA index."""
    # CUDA orders GPUs by speed and nvidia-smi by PCI bus, so only the driver knows for certain.
    return _from_driver(tuple(map(os.environ.get, _VARIABLES))) or _from_nvidia_smi()


def used_by(hardware: Hardware) -> list[Gpu]:
    first = hardware.device_index or 0
    chosen = visible() if hardware.device_map else visible()[first : first + 1]
    return [Gpu(gpu.uuid.replace("/", "-"), gpu.name) for gpu in chosen]


def driver_version() -> str | None:
    return _query("driver_version").partition("\n")[0] or None


def bytes_used_by(pids: list[int]) -> int:
    """The GPU memory that these processes hold now. In a container, the driver may name none."""
    query = ("--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
    rows = re.findall(r"^(\d+), (\d+)$", machine.output_of("nvidia-smi", *query) or "", re.M)
    return sum(int(size) * 2**20 for pid, size in rows if int(pid) in pids)


@functools.cache
def _from_driver(_variables: tuple[str | None, ...]) -> list[Gpu]:
    script = str(Path(__file__).with_name("cuda_driver.py"))
    return _parsed(machine.output_of(sys.executable, "-I", "-S", script) or "")


def _from_nvidia_smi() -> list[Gpu]:
    """For a driver that does not answer. It assumes the order of the PCI bus."""
    cards, gpus = _parsed(_query("uuid,name")), []
    all_indices = ",".join(map(str, range(len(cards))))
    for entry in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", all_indices).split(",")):
        if entry.isdigit() and int(entry) < len(cards):
            gpus.append(cards[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            named = (gpu for gpu in (*cards, *_slices()) if gpu.uuid.startswith(entry))
            gpus.append(next(named, Gpu(entry, entry)))
        else:
            break  # as CUDA does
    return gpus


def _slices() -> list[Gpu]:
    slices, card = [], ""
    for name, profile, uuid in _SLICE.findall(machine.output_of("nvidia-smi", "-L") or ""):
        card = name or card
        if uuid:
            slices.append(Gpu(uuid, f"{card} {profile}"))
    return slices


def _query(fields: str) -> str:
    return machine.output_of("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader") or ""


def _parsed(listing: str) -> list[Gpu]:
    return [Gpu(*line.split(", ", 1)) for line in listing.splitlines() if ", " in line]
