"""Compiles the kernels for each kind of CPU, once for all models."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from runner.backends.native.library import BUILDS
from runner.errors import UnsupportedError
from runner.system import cache, machine

_SOURCES = Path(__file__).with_name("kernels")
_OPTIONS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-fno-exceptions", "-Wl,--as-needed"),
    *("-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
)


def program() -> str:
    if not (found := shutil.which(os.environ.get("CXX", "g++"))):
        raise UnsupportedError(
            "optimization=native needs a C++ compiler. Install g++, or set CXX, or use "
            "optimization=onnx."
        )
    return found


def identity() -> str:
    """All that decides what the compiler makes, for a cache's key."""
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir())]
    parts = [sources, BUILDS, _OPTIONS, machine.output_of(program(), "--version")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def copy_to(folder: Path, key: str) -> None:
    """Every build goes beside the weights, so that an export needs no compiler."""
    for path in cache.entry("kernels", key, _compile).glob("*.so"):
        shutil.copy(path, folder)


def _compile(folder: Path) -> None:
    for name, needed in BUILDS.items():
        options = [*_OPTIONS, *(f"-m{flag.replace('_', '')}" for flag in needed)]
        command = [program(), *options, "decoder.cpp", "-o", str(folder / f"{name}.so")]
        done = subprocess.run(command, cwd=_SOURCES, capture_output=True, text=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise UnsupportedError(
                f"{command[0]} cannot compile the kernels ({''.join(errors[:1])}). They need "
                "g++ 11 or newer: set CXX, or use optimization=onnx."
            )
