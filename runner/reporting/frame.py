"""results.csv: a row for each job."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from runner.result import Result, flatten


def to_csv(results: Sequence[Result]) -> str:
    frame = pd.DataFrame(
        [{k: _inert(v) for k, v in _row(r).items()} for r in results], dtype=object
    )
    return str(frame.to_csv(index=False))


def _row(result: Result) -> dict[str, Any]:
    return {
        "id": result.id,
        "status": result.status,
        "error": result.error,
        **flatten(result.config),
        **result.metrics,
        **flatten(result.observed, "observed."),
        **flatten(result.environment, "environment."),
        "warnings": " ".join(result.warnings) or None,
        "started_at": result.started_at,
        "duration_s": result.duration_s,
    }


def _inert(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
