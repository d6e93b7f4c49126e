"""Loads the build of the kernels that this CPU runs."""

import ctypes
from pathlib import Path
from typing import Any

from runner.backends.native import structs
from runner.errors import UnsupportedError
from runner.system import machine

# The instruction sets that each build needs, as Linux names them. The fastest comes first.
BUILDS = {
    "avx512_vnni": ("avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"),
    "avx2": ("avx2", "fma"),
}


def best_build() -> str:
    present = set(machine.instruction_sets())
    for name, needed in BUILDS.items():
        if present.issuperset(needed):
            return name
    raise UnsupportedError(
        "optimization=native needs Linux on an x86 CPU with AVX2. Use optimization=onnx."
    )


def load(folder: Path, build: str) -> Any:
    kernels = ctypes.CDLL(str((folder / f"{build}.so").absolute()))
    model, one_pass, team = map(ctypes.POINTER, (structs.Model, structs.Pass, structs.Team))
    kernels.forward.argtypes, kernels.forward.restype = (model, one_pass, team), None
    kernels.help.argtypes, kernels.help.restype = (team, ctypes.c_int), None
    return kernels
