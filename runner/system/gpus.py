"""Lists the visible GPUs without torch, which the parent must not import."""

import os
import shutil
from typing import NamedTuple

from runner.job import Hardware
from runner.system import machine


class Gpu(NamedTuple):
    uuid: str
    name: str


def installed() -> list[Gpu]:
    query = ("nvidia-smi", "--query-gpu=uuid,name", "--format=csv,noheader")
    listed = shutil.which("nvidia-smi") and machine.output_of(*query)
    return [Gpu(*line.split(", ", 1)) for line in (listed or "").splitlines() if ", " in line]


def visible() -> list[list[Gpu]]:
    """Returns, for each CUDA index, the physical GPUs that it may refer to."""
    gpus = installed()
    # CUDA orders GPUs by speed and nvidia-smi by PCI bus, so they agree only for identical GPUs.
    is_mixed = len({gpu.name for gpu in gpus}) > 1
    in_order = not is_mixed or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    by_index = []
    all_indices = ",".join(map(str, range(len(gpus))))
    for entry in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", all_indices).split(",")):
        if entry.isdigit() and int(entry) < len(gpus):
            by_index.append([gpus[int(entry)]] if in_order else gpus)
        elif entry.startswith(("GPU-", "MIG-")):
            by_index.append([g for g in gpus if g.uuid.startswith(entry)] or [Gpu(entry, "MIG")])
        else:
            break  # as CUDA does
    return by_index


def used_by(hardware: Hardware) -> list[Gpu]:
    first = hardware.device_index or 0
    chosen = visible() if hardware.device_map else visible()[first : first + 1]
    return [Gpu(gpu.uuid.replace("/", "-"), gpu.name) for gpus in chosen for gpu in gpus]
