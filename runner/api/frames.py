"""The API functions that return DataFrames. docs/python.md describes them."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from runner.bench import Bench
from runner.errors import RefusedError
from runner.execution import locks, summary
from runner.job import Hardware, Timing
from runner.reporting import frame, stored
from runner.result import Measurement, Result
from runner.schema import Count, build, check
from runner.system import environment


def run(*overrides: str) -> pd.DataFrame:
    """Runs the jobs that the command would with -m, and returns a row for each.

    Raises RefusedError where the command would exit with 2. A job that fails is a row.
    """
    from runner.config import trust
    from runner.config.compose import compose_command
    from runner.sweep.sweep import Sweep, plan

    arguments = [arg for arg in overrides if arg not in ("-m", "--multirun")]
    for arg in arguments:
        if not isinstance(arg, str) or not ("=" in arg or arg.startswith("~")):
            raise RefusedError(f"{arg!r} is no key=value. Pass texts such as 'model=distilgpt2'.")
    command = compose_command(arguments, may_download=True)
    if command.jobs[0].dry_run:
        return frame.to_frame(plan(command))
    sweep, variables = Sweep(command), dict(os.environ)
    try:
        sweep.run()
    finally:
        # MLflow and the launchers set variables, which must not reach the caller.
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        trust.remember(command, sweep.results)
    return frame.to_frame(sweep.results)


def load_results(*paths: str | os.PathLike[str]) -> pd.DataFrame:
    """Returns a row for each result in these folders, at any depth. Warns of damaged ones."""
    loaded = stored.read([Path(path) for path in paths or ["outputs"]])
    for reason in loaded.skipped:
        warnings.warn(reason, stacklevel=2)
    return frame.to_frame(loaded.results)


def benchmark(
    function: Callable[[], Any],
    *,
    name: str | None = None,
    items: int = 1,
    warmup: int | None = None,
    runs: int | None = None,
    max_seconds: float = 10,
) -> pd.DataFrame:
    """Times `function()` in this process, as a job's calls are timed, and returns one row.

    `items` is how many things one call handles. Nothing is written or logged.
    """
    if not callable(function):
        raise RefusedError("benchmark takes a function, such as lambda: model(batch).")
    check(Count, items, "items")
    timing = build(Timing, {"warmup": warmup, "runs": runs, "max_seconds": max_seconds})
    bench = Bench(timing, lambda _: function(), lambda *_: {"items": items})
    bench.synchronize = _synchronize
    with locks.held(Hardware()):
        result, start = Result(environment=environment.of_machine()), time.monotonic()
        bench.warm_up([None])
        samples = {key: [values] for key, values in bench.run([None]).items()}
    pooled = summary.pool([Measurement(samples=samples)])
    del pooled.metrics["items_per_s_per_thread"]  # only the function knows its threads
    result.metrics, result.samples = pooled.metrics, pooled.samples
    result.warnings = pooled.warnings
    result.environment |= environment.of_interpreter()
    if cuda := _active_cuda():
        result.environment["gpu"] = cuda.get_device_name()
    # A callable does not say where it computes. Without CUDA, it can only be the CPU.
    result.observed = {"device": "cuda" if cuda else "cpu"}
    label = name or getattr(function, "__qualname__", type(function).__name__)
    result.config = {"workload": {"name": "callable", "function": label}, "timing": vars(timing)}
    result.duration_s = round(time.monotonic() - start, 3)
    return frame.to_frame([result])


def _active_cuda() -> Any:
    """Returns `torch.cuda` if the user's code has initialized it. It never imports torch."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _synchronize() -> None:
    if cuda := _active_cuda():
        # Waiting for a GPU that is not in use would start a context on it.
        for index in filter(cuda.memory_reserved, range(cuda.device_count())):
            cuda.synchronize(index)
