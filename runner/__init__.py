"""Benchmark a model's speed, memory and fidelity. Importing this package imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api.frames import benchmark, load_results, run
    from runner.api.optimize import optimize
    from runner.api.predictor import load
    from runner.errors import JobError, RefusedError, UnsupportedError
    from runner.system.profiling import profile

__version__ = "0.3.0"
__all__ = [
    "JobError",
    "RefusedError",
    "UnsupportedError",
    "benchmark",
    "load",
    "load_results",
    "optimize",
    "profile",
    "run",
]

_HOMES = {
    **dict.fromkeys(("benchmark", "load_results", "run"), "api.frames"),
    **dict.fromkeys(("JobError", "RefusedError", "UnsupportedError"), "errors"),
    "load": "api.predictor",
    "optimize": "api.optimize",
    "profile": "system.profiling",
}
_RUN_JOBS = ("benchmark", "load", "run")


def __getattr__(name: str) -> Any:
    """Each name's module is imported at first use, since workers import this package too."""
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute '{name}'")
    from runner import support

    if name in _RUN_JOBS and support.problem():
        from runner.errors import RefusedError

        raise RefusedError(support.problem())
    return getattr(importlib.import_module(f"runner.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
