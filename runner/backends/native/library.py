"""Compiles the kernels for each kind of CPU, and loads those that this one runs."""

import ctypes
import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from runner.errors import UnsupportedError
from runner.system import cache, machine

_SOURCES = Path(__file__).with_name("kernels")
# The instruction sets that each build needs, as Linux names them. The fastest comes first.
BUILDS = {
    "avx512_vnni": ("avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"),
    "avx2": ("avx2", "fma"),
}
_OPTIONS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-fno-exceptions", "-Wl,--as-needed"),
    *("-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
)


def best_build() -> str:
    present = set(machine.instruction_sets())
    for name, needed in BUILDS.items():
        if present.issuperset(needed):
            return name
    raise UnsupportedError("optimization=native needs an x86 CPU with AVX2. Use optimization=onnx.")


def compiler() -> str:
    if not (program := shutil.which(os.environ.get("CXX", "g++"))):
        raise UnsupportedError(
            "optimization=native needs a C++ compiler. Install g++, or set CXX, or use "
            "optimization=onnx."
        )
    return program


def identity() -> str:
    """All that decides what the compiler makes, for a cache's key."""
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir())]
    parts = [sources, BUILDS, _OPTIONS, machine.output_of(compiler(), "--version")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def copy_to(folder: Path, key: str) -> None:
    """Every build goes beside the weights, so that an export needs no compiler."""
    for path in cache.entry("kernels", key, _compile).glob("*.so"):
        shutil.copy(path, folder)


def _compile(folder: Path) -> None:
    for name, needed in BUILDS.items():
        options = [*_OPTIONS, *(f"-m{flag.replace('_', '')}" for flag in needed)]
        command = [compiler(), *options, str(_SOURCES / "decoder.cpp"), "-o", f"{name}.so"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise UnsupportedError(
                f"{command[0]} cannot compile the kernels ({''.join(errors[:1])}). They need "
                "g++ 11 or newer: set CXX, or use optimization=onnx."
            )


def load(folder: Path, build: str) -> Any:
    library = ctypes.CDLL(str((folder / f"{build}.so").absolute()))
    library.forward.argtypes = (*[ctypes.c_void_p] * 3, ctypes.c_int)
    library.help.argtypes = (ctypes.c_void_p, ctypes.c_int)
    library.forward.restype = library.help.restype = None
    return library
