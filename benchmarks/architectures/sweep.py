"""Plans the cells that have not run, and hands each column to a process of its own."""

import dataclasses
import functools
import json
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.architectures import state
from benchmarks.architectures.compare import NEW_TOKENS
from benchmarks.architectures.state import GENERATORS, LIBRARY, Row
from runner.config.compose import compose_jobs
from runner.job import Job

_ROOT = Path(__file__).parents[2]
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def run(
    folder: Path, rows: Sequence[Row], backends: Sequence[str], deadline: float = math.inf
) -> None:
    """Starts no cell after `deadline`, which is in seconds since the epoch."""
    folder.mkdir(parents=True, exist_ok=True)
    for column in (LIBRARY, *backends):
        waiting = [row for row in rows if state.read(folder, row, column).outcome == "not run"]
        python = sys.executable
        if column == LIBRARY:
            cells = [{"row": row, "job": None} for row in waiting]
        else:
            built = [row for row in waiting if state.read(folder, row, LIBRARY).outcome == "same"]
            cells = [{"row": row, "job": _job(folder, row, column)} for row in built]
            optimization = _composed(column, generates=True).optimization
            if optimization.python and not optimization.interpreter:
                print(f"{column} is left out, since {optimization.python} does not exist.")
                continue
            python = optimization.interpreter or python
        if cells:
            plan = {"folder": str(folder), "column": column, "deadline": deadline, "cells": cells}
            subprocess.run(
                [python, "-m", "benchmarks.architectures.column"],
                input=json.dumps(plan).encode(),
                cwd=_ROOT,
                env=os.environ | _VARIABLES,
                check=True,
            )


@functools.cache
def _composed(backend: str, generates: bool) -> Job:
    overrides = [f"optimization={backend}", "hardware=cpu", "hardware.threads=1", "model.name=tiny"]
    if generates:
        overrides += ["workload=generation", f"workload.new_tokens={NEW_TOKENS}"]
    else:
        overrides += ["workload=encoder"]
    return compose_jobs([*overrides, "workload.batch_size=4"])[0]


def _job(folder: Path, row: Row, backend: str) -> dict[str, Any]:
    job = dataclasses.asdict(_composed(backend, row.kind in GENERATORS))
    job["model"]["name"] = str(folder / row.name / "model")
    if row.kind != "image":
        job["model"]["tokenizer"] = str(folder / row.name / "tokenizer")
    return job
