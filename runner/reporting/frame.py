"""A row for each job, as a DataFrame and as results.csv."""

import csv
import io
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from runner.result import Result, flatten

if TYPE_CHECKING:
    import pandas as pd

# Every frame has these string columns, so that code written for one workload runs on all.
_ALWAYS = (
    *("id", "status", "error", "workload.name", "model.name", "precision.name"),
    *("optimization.name", "optimization.attention", "observed.device", "observed.dtype"),
    *("environment.host", "environment.cpu_model", "environment.gpu"),
    *("environment.libraries.torch", "environment.libraries.transformers", "warnings"),
    "started_at",
)
# These may be a number in one job and a string in another.
_MIXED = ("data.column", "data.label_column", "hardware.memory_limit", "workload.max_memory")


def to_frame(results: Sequence[Result]) -> "pd.DataFrame":
    """Leaves out any other column that no job has a value for, so that frames concatenate."""
    import pandas as pd

    rows = [{k: _scalar(k, v) for k, v in _row(r).items() if v is not None} for r in results]
    columns = dict.fromkeys([*_ALWAYS, *(key for row in rows for key in row)])
    # The dtype of strings with missing values: `str` from pandas 3 on, and `object` before.
    text = pd.Series(["", None]).dtype
    return pd.DataFrame(rows, columns=list(columns)).astype(dict.fromkeys(_ALWAYS, text))


def to_csv(results: Sequence[Result]) -> str:
    rows = [{key: _escape_formula(value) for key, value in _row(r).items()} for r in results]
    columns = dict.fromkeys(key for row in rows for key in row)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([row.get(key) for key in columns] for row in rows)
    return text.getvalue()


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


def _scalar(key: str, value: Any) -> Any:
    """Turns a list into JSON, since pandas cannot group by lists."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return str(value) if key in _MIXED else value


def _escape_formula(value: Any) -> Any:
    """Prefixes a string that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return value
    value = value.replace("\r\n", "\n").replace("\r", "\n")  # a lone \r would end the row
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
