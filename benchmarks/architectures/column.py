"""Runs the cells of one column: imports the libraries once, and forks for each cell.

It runs in the back end's own interpreter, and reads its plan as JSON from its standard input.
"""

import contextlib
import gc
import importlib
import json
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks.architectures import compare, state
from benchmarks.architectures.state import LIBRARY, Cell, Row
from runner.errors import one_line
from runner.execution import workers
from runner.job import Job
from runner.schema import build

_CPU_LIMIT_S, _WALL_LIMIT_S, _MEMORY_LIMIT_BYTES = 600, 3600, 8 * 2**30
_COMMON_MODULES = (
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.image_processing_auto"),
    *("runner.backends.pytorch.model", "runner.models.checkpoint", "runner.system.device"),
    *("runner.workloads.generation", "runner.workloads.encoder"),
)
_MODULES = {
    LIBRARY: ["benchmarks.architectures.library"],
    "native": ["runner.backends.native.builder"],
    "onnx": ["runner.backends.ort.export", "onnxruntime.transformers.float16", "torch.onnx"],
    "openvino": ["runner.backends.openvino.export", "openvino.frontend.pytorch.ts_decoder"],
    "ctranslate2": ["ctranslate2.converters.transformers"],
    "optimum": ["runner.backends.ort.optimum_model", "optimum.exporters.onnx.model_configs"],
    "compile": ["runner.backends.compiled.model", "torch._inductor.compile_fx"],
}


def main(folder: str, column: str, deadline: float, cells: list[dict[str, Any]]) -> None:
    for module in (*_COMMON_MODULES, *_MODULES.get(column, ())):
        importlib.import_module(module)
    workers.call_from_worker = _call_here
    if column == "compile":
        from benchmarks.architectures import compiler

        compiler.prepare(Path(folder))
    gc.freeze()  # or each child would copy the pages that its collector visits
    for planned in cells:
        if time.time() > deadline:
            return
        row, start = Row(*planned["row"]), _children_cpu_s()
        cell = _in_child(Path(folder), row, column, planned["job"])
        seconds = _children_cpu_s() - start
        print(
            f"{row.name} {column}: {cell.outcome} ({seconds:.1f} CPU s) {cell.reason}", flush=True
        )


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _call_here(job: Job, channel: Any, function: Any, **arguments: Any) -> dict[str, Any]:
    """Saves each conversion the imports of a fresh interpreter."""
    return vars(function(job, channel, **arguments))


def _in_child(folder: Path, row: Row, column: str, job: dict[str, Any] | None) -> Cell:
    (folder / row.name).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if not (child := os.fork()):
            try:
                _confine(folder / row.name / f"{column}.log")
                if column != "compile":
                    os.environ["RUNNER_CACHE"] = str(Path(scratch, "cache"))
                state.write(folder, row, column, _cell(folder / row.name, row, job, Path(scratch)))
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0 and -status not in (signal.SIGINT, signal.SIGTERM):
        outcome = "not built" if column == LIBRARY else "stack trace"
        state.write(folder, row, column, Cell(outcome, signal.strsignal(-status) or ""))
    return state.read(folder, row, column)


def _confine(log: Path) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    os.dup2(descriptor, sys.stdout.fileno())
    os.dup2(descriptor, sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_LIMIT_S, _CPU_LIMIT_S))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, resource.RLIM_INFINITY))
    signal.alarm(_WALL_LIMIT_S)


def _cell(folder: Path, row: Row, job: dict[str, Any] | None, scratch: Path) -> Cell:
    if job is None:
        from benchmarks.architectures import library

        return library.run(folder, row)
    try:
        return compare.run(folder, row, build(Job, job), scratch)
    except Exception as error:
        traceback.print_exc()
        return Cell("stack trace", f"{type(error).__name__}: {one_line(error, 200)}")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main(**json.load(sys.stdin))
