"""Records the machine and software behind a result. `Device.environment` adds the GPU."""

import contextlib
import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from runner import __version__
from runner.system import gpus, hub_kernels, machine
from runner.system.machine import output_of

_PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ and experiments/ inside the package; a checkout, beside it.
CONFIG_ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
_LIBRARIES = (
    "accelerate",
    "bitsandbytes",
    "ctranslate2",
    "huggingface_hub",
    "hydra-core",
    "mlflow",
    "nncf",
    "numpy",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "optimum",
    "optimum-onnx",
    "pillow",
    "safetensors",
    "soundfile",
    "soxr",
    "tiktoken",
    "tokenizers",
    "torch",
    "transformers",
)


def of_machine() -> dict[str, Any]:
    """Read in the parent, just before a job starts."""
    import psutil  # a worker's interpreter need not have it

    visible = gpus.visible()
    info = {
        "host": platform.node(),
        "os": platform.platform(),
        "cpu_model": machine.cpu_model() or platform.machine(),
        "cpu_instruction_sets": " ".join(machine.instruction_sets()),
        "cpu_physical_cores": psutil.cpu_count(logical=False),
        "cpu_logical_cores": psutil.cpu_count(),
        "cpu_usable_cores": machine.usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": ", ".join(gpu.name for gpu in visible) or None,
        "gpu_driver": gpus.driver_version() if visible else None,
        "slurm_job_id": os.environ.get("SLURM_JOB_ID"),
        "nice": os.nice(0) or None,
        "load_average_1m": round(os.getloadavg()[0], 2),
        "cpu_busy_share": round(psutil.cpu_percent(0.1) / 100, 2),
        "runner_version": __version__,
        "runner_commit": _runner_commit(),
        "project_commit": _commit(Path.cwd()),
    }
    return {name: value for name, value in info.items() if value is not None}


def of_interpreter() -> dict[str, Any]:
    """Read in the worker, whose versions may not be the parent's."""
    return {
        "python": platform.python_version(),
        "python_executable": sys.executable,
        "libraries": library_versions(),
    } | ({"use_hub_kernels": True} if hub_kernels.are_asked_for() else {})


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _commit(folder: Path) -> str | None:
    """Returns the commit hash, with -dirty if tracked files have changed."""
    describe = ("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    return output_of("git", "-C", str(folder), *describe)


def _runner_commit() -> str | None:
    checkout = _PACKAGE.parent
    if (checkout / ".git").exists():
        return _commit(checkout)
    with contextlib.suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("runner").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
