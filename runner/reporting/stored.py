"""Reads the results in folders. An unreadable one is skipped and reported."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.errors import RefusedError, one_line
from runner.metric import Metric
from runner.result import SCHEMA, Result
from runner.schema import check
from runner.system.progress import say

NAME = "result.json"
MAX_BYTES = 2**29
_FIELD_TYPES = {
    **dict.fromkeys(("id", "status", "started_at"), str),
    **dict.fromkeys(("config", "environment", "observed", "metrics", "samples"), dict),
    **dict.fromkeys(("definitions", "layout"), dict),
    **dict.fromkeys(("warnings", "outputs", "trials"), list),
    "error": str | None,
    "duration_s": int | float,
}
_REQUIRED = ("id", "status", "started_at", "config", "metrics")
# Config keys that older results lack, with the values that those jobs ran with.
_ADDED = {"resume": False, "profile": False, "task": {"name": "auto"}}


@dataclass
class Stored:
    results: list[Result] = field(default_factory=list)  # the oldest first
    folders: dict[str, Path] = field(default_factory=dict)  # by id
    skipped: list[str] = field(default_factory=list)


def read(paths: Sequence[Path]) -> Stored:
    """Copies of one result count once."""
    stored = Stored()
    for path in dict.fromkeys(file for root in paths for file in _files(root.expanduser())):
        try:
            result = load(path)
        except (OSError, ValueError, RecursionError) as error:
            stored.skipped.append(f"Skipped {path}: {one_line(error, 200).rstrip('.')}.")
            continue
        if result.id not in stored.folders:
            stored.folders[result.id] = path.parent
            stored.results.append(result)
    stored.results.sort(key=lambda result: result.started_at)
    return stored


def read_and_warn(paths: Sequence[Path]) -> Stored:
    stored = read(paths)
    for reason in stored.skipped:
        say(f"Warning: {reason}")
    return stored


def _files(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise RefusedError(f"There is no '{path}'. Name a folder that holds results.")
    if not path.is_dir():
        yield path
    for folder, dirs, names in os.walk(path):
        dirs[:] = sorted(n for n in dirs if n != "mlartifacts" and not n.startswith(".scratch-"))
        if NAME in names:
            yield Path(folder, NAME)


def load(path: Path) -> Result:
    """Raises ValueError, with the reason, if the file is not a valid result."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is not a file of up to {MAX_BYTES >> 20} MiB")
    try:
        values = json.loads(path.read_bytes(), parse_constant=_refuse_constant)
    except ValueError as error:
        raise ValueError(f"it is damaged ({error})") from None
    if not isinstance(values, dict) or type(values.get("schema")) is not int:
        raise ValueError("it is no result of runner's")
    if values["schema"] > SCHEMA:
        raise ValueError(f"it has schema {values['schema']}. Upgrade runner, which knows {SCHEMA}")
    if name := _invalid_field(values):
        raise ValueError(f"it is damaged ({name} is missing or wrong)")
    result = Result(**{key: values[key] for key in ("schema", *_FIELD_TYPES) if key in values})
    for key, value in _ADDED.items():
        result.config.setdefault(key, value)
    result.config["optimization"].setdefault("attention", "auto")
    return result


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is no number")


def _invalid_field(values: dict[str, Any]) -> str | None:
    """Names the first field that is missing or malformed, if any."""
    for key, kind in _FIELD_TYPES.items():
        if (key in values or key in _REQUIRED) and not isinstance(values.get(key), kind):
            return key
    for group in ("model", "precision", "optimization", "hardware", "workload"):
        option = values["config"].get(group)
        name: Any = str | None if group == "model" else str
        if not (isinstance(option, dict) and isinstance(option.get("name", 0), name)):
            return f"config.{group}"
    if not isinstance(values["config"].get("task", {}), dict):
        return "config.task"
    if not _are_numbers(list(values["metrics"].values())):
        return "metrics"
    for lists in values.get("samples", {}).values():
        if not (isinstance(lists, list) and all(map(_are_numbers, lists))):
            return "samples"
    for key, kind in (("warnings", str), ("outputs", dict), ("trials", dict)):
        if not all(isinstance(item, kind) for item in values.get(key, ())):
            return key
    try:
        datetime.fromisoformat(values["started_at"])
    except ValueError:
        return "started_at"
    try:
        for definition in values.get("definitions", {}).values():
            check(Metric, definition, "definitions")
        for names in values.get("layout", {}).values():
            check(list[str], names, "layout")
    except RefusedError:
        return "definitions or layout"
    return None


def _are_numbers(values: Any) -> bool:
    is_list = isinstance(values, list) and set(map(type, values)) <= {int, float}
    return is_list and max(map(abs, values), default=0) < 1e300
