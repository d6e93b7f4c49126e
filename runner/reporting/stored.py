"""Reads the results in folders. An unreadable one is skipped and reported."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from runner import migrations
from runner.errors import RefusedError, one_line
from runner.metric import Metric
from runner.result import Result
from runner.schema import build
from runner.system.progress import say

NAME = "result.json"
MAX_BYTES = 2**29

_Number = Annotated[float, Field(gt=-1e300, lt=1e300)]  # so that sums of them stay finite


def _check_definitions(definitions: dict[str, dict]) -> None:
    try:
        for definition in definitions.values():
            build(Metric, definition)
    except RefusedError as error:
        raise ValueError(error) from None


class _Option(BaseModel):
    name: str


class _Model(BaseModel):
    name: str | None


class _Config(BaseModel):
    model: _Model
    precision: _Option
    optimization: _Option
    hardware: _Option
    workload: _Option
    task: dict = {}


class _ResultFile(BaseModel, strict=True):
    """What reports rely on, in a result of any version."""

    id: str
    status: str
    error: str | None = None
    warnings: list[str] = []
    started_at: Annotated[str, AfterValidator(datetime.fromisoformat)]
    duration_s: _Number = 0
    config: _Config
    environment: dict = {}
    observed: dict = {}
    metrics: dict[str, _Number]
    samples: dict[str, list[list[_Number]]] = {}
    outputs: list[dict] = []
    regressions: list[dict] = []
    trials: list[dict] = []
    definitions: Annotated[dict[str, dict], AfterValidator(_check_definitions)] = {}
    layout: dict[str, list[str]] = {}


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
    if not (isinstance(values, dict) and values.keys() & {migrations.KEY, "started_at"}):
        raise ValueError("it is no result of runner's")
    version = migrations.check_version("result", values.get(migrations.KEY, 1))
    try:
        _ResultFile.model_validate(values)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"][:2]))
        raise ValueError(f"it is damaged ({where} is missing or wrong)") from None
    values = migrations.upgraded("result", values)
    migrations.add_new_keys(values["config"])
    known = {key: values[key] for key in _ResultFile.model_fields if key in values}
    return Result(schema=version, **known)


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is no number")
