"""An untimed pass under a profiler: a trace for Perfetto, and the costliest operators."""

from __future__ import annotations

import contextlib
import csv
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from runner.channel import Alone
    from runner.job import Job

TRACE, OPERATORS = "trace.json", "operators.csv"
_COLUMNS = ["operator", "calls", "self_ms", "share"]
# Generation runs thousands of operators per token, so one call is enough.
_CALLS = {"generate": 1, "train": 1, "forward": 8}


class Profiler:
    """What `runner.profile()` yields. Read it after the `with` block."""

    def __init__(self, torch_profiler: Any) -> None:
        self.torch_profiler = torch_profiler
        self._trace: Path | None = None

    def operators(self) -> list[dict[str, Any]]:
        """Returns the operators, costliest first. Self time excludes nested operators."""
        events = self.torch_profiler.key_averages()
        # GPU kernels are listed too, but their time is already counted in their operators.
        events = [event for event in events if event.device_type.name == "CPU"]
        on_gpu = any(event.self_device_time_total for event in events)
        return _ranked(
            (e.key, e.count, e.self_device_time_total if on_gpu else e.self_cpu_time_total)
            for e in events
        )

    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.operators(), columns=_COLUMNS)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes trace.json and operators.csv, and returns the trace's path."""
        trace = Path(folder).expanduser().absolute() / TRACE
        _write_operators(trace.parent, self.operators())
        if self._trace is None:  # PyTorch exports a trace only once
            self.torch_profiler.export_chrome_trace(str(trace))
        elif self._trace != trace:
            shutil.copyfile(self._trace, trace)
        self._trace = trace
        return trace


@contextlib.contextmanager
def profile(folder: str | os.PathLike[str] | None = None) -> Iterator[Profiler]:
    """Runs the block under the Torch profiler. With a folder, it is saved there at the end."""
    import torch

    activities = [torch.profiler.ProfilerActivity.CPU]
    if torch.cuda.is_initialized():
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    with torch.profiler.profile(activities=activities) as recording:
        yield (profiler := Profiler(recording))
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    if folder is not None:
        profiler.save(folder)


def with_torch(calls: Callable[[], None], folder: Path) -> None:
    import torch

    with profile(folder), torch.profiler.record_function("outside any operator"):
        calls()


def save_onnx(traces: list[Path], folder: Path) -> None:
    """Merges the traces of ONNX Runtime's sessions, dropping the warm-up half of their runs."""
    events = []
    for number, path in enumerate(traces):
        trace = json.loads(path.read_bytes())
        runs = [event for event in trace if event["name"] == "model_run"]
        runs = runs[len(runs) // 2 :]
        events += [e | {"pid": number} for e in trace if runs and e["ts"] >= runs[0]["ts"]]
    kernels = [event for event in events if event["name"].endswith("_kernel_time")]
    _write_operators(folder, _ranked((e["args"]["op_name"], 1, e["dur"]) for e in kernels))
    (folder / TRACE).write_text(json.dumps({"traceEvents": events}))


def save_totals(times_us: dict[tuple[str, str], int], count: int, folder: Path) -> None:
    """For an engine that tells only each node's time in `count` calls, by its name and operator.

    The trace lays those times end to end.
    """
    events, start_us = [], 0
    for (node, operator), us in times_us.items():
        span = {"ph": "X", "pid": 0, "tid": 0, "ts": start_us, "dur": us}
        events.append(span | {"name": operator, "args": {"node": node}})
        start_us += us
    _write_operators(folder, _ranked((e["name"], count, e["dur"]) for e in events))
    (folder / TRACE).write_text(json.dumps({"traceEvents": events}))


def add_to_job(job: Job, channel: Alone) -> None:
    """Profiles what this worker has just timed, unless an earlier process of the job has."""
    if not channel.timed:
        return
    bench, batches = channel.timed
    folder = channel.folder / "profile" / channel.name
    count = min(len(batches), _CALLS[job.workload.mode])

    def calls() -> None:
        for index in range(count):
            bench.repeat(batches[index * len(batches) // count])

    with channel.turn():
        if channel.rank == 0 and not folder.joinpath(TRACE).exists():
            channel.stage("profiling")
            (channel.profiler or with_torch)(calls, folder)


def _ranked(spans: Iterable[tuple[Any, int, Any]]) -> list[dict[str, Any]]:
    """Sums by operator. Each span is an operator, its calls, and their time in microseconds."""
    times_us: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for operator, count, us in spans:
        times_us[operator] += us
        calls[operator] += count
    total = times_us.total() or 1
    return [
        {"operator": name, "calls": calls[name], "self_ms": us / 1000, "share": us / total}
        for name, us in times_us.most_common()
    ]


def _write_operators(folder: Path, rows: list[dict[str, Any]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / OPERATORS).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()
        writer.writerows(rows)
