"""Compares an export's answers, from a fresh process with no network, with `runner.load`'s."""

import json
import math
import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import JobError
from runner.system.redact import scrub

# Both run the same kernels on the same batches, so only rounding in the pooling may differ.
_RELATIVE, _ABSOLUTE = 1e-3, 1e-4


def answers_of(folder: Path, python: str, request: dict[str, Any], scratch: Path) -> list[Any]:
    asked, answered = scratch / "request.json", scratch / "answers.json"
    asked.write_text(json.dumps(request))
    # With an empty cache, nothing but the folder can give it a file.
    variables = {k: v for k, v in os.environ.items() if not k.endswith(("HUB_CACHE", "ERS_CACHE"))}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "hub")}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
    script = Path(__file__).with_name("check_script.py")
    done = subprocess.run(
        [python, "-B", "-P", script, folder, asked, answered],
        cwd=scratch,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        last = scrub(done.stderr.strip().rpartition("\n")[2])[:400] or f"status {done.returncode}"
        fix = ""
        if "ModuleNotFoundError" in last:
            fix = f" {python} needs mlflow and pandas; `Backend.requirements` lists the rest."
        raise JobError(f"The export does not run by itself, so nothing was written.{fix} ({last})")
    return list(json.loads(answered.read_bytes()))


def compare(inputs: list[Any], expected: list[Any], actual: list[Any]) -> None:
    for given, old, new in zip(inputs, expected, actual, strict=True):
        if not is_same(old, new):
            raise JobError(
                f"The export's answers differ from runner.load's, so nothing was written. For "
                f"{str(given)[:80]!r} it gives {str(new)[:150]}, and not {str(old)[:150]}."
            )


def is_same(old: Any, new: Any) -> bool:
    old = old.tolist() if isinstance(old, np.ndarray) else old
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(is_same(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE)
    return bool(old == new)
