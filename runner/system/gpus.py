"""The visible GPUs, as the parent can tell without torch."""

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
    """For each of CUDA's indices, the GPUs that it may stand for."""
    gpus = installed()
    # CUDA puts the fastest first, and nvidia-smi goes by the bus. For one model, they agree.
    is_mixed = len({gpu.name for gpu in gpus}) > 1
    in_order = not is_mixed or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    found = []
    usual = ",".join(map(str, range(len(gpus))))
    for word in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", usual).split(",")):
        if word.isdigit() and int(word) < len(gpus):
            found.append([gpus[int(word)]] if in_order else gpus)
        elif word.startswith(("GPU-", "MIG-")):
            found.append([gpu for gpu in gpus if gpu.uuid.startswith(word)] or [Gpu(word, "MIG")])
        else:
            break  # as CUDA does
    return found


def used_by(hardware: Hardware) -> list[Gpu]:
    first = hardware.device_index or 0
    chosen = visible() if hardware.device_map else visible()[first : first + 1]
    return [Gpu(gpu.uuid.replace("/", "-"), gpu.name) for some in chosen for gpu in some]
