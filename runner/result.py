"""What happened in a job, and its JSON file."""

import dataclasses
import json
import os
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

SCHEMA = 1

# A name, then one list for each process.
Samples = dict[str, list[list[float]]]


@dataclass(kw_only=True)
class Measurement:
    """What a workload found. A figure that was not measured is absent."""

    warnings: list[str] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    samples: Samples = field(default_factory=dict)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(kw_only=True)
class Result(Measurement):
    schema: int = SCHEMA
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: str = "ok"
    error: str | None = None
    started_at: str = field(default_factory=_now)
    duration_s: float = 0.0
    config: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        first = ("schema", "id", "status", "error", "warnings", "started_at", "duration_s")
        ordered = dict.fromkeys((*first, "config", "environment")) | vars(self)
        return json.dumps(ordered, indent=1, ensure_ascii=False, allow_nan=False) + "\n"

    def save(self, path: Path) -> None:
        write_whole(path, self.to_json())

    @classmethod
    def load(cls, path: Path) -> "Result":
        values = json.loads(path.read_text(encoding="utf-8"))
        known = {field.name for field in dataclasses.fields(cls)}
        return cls(**{key: value for key, value in values.items() if key in known})


def write_whole(path: Path, text: str) -> None:
    """Writes `path` so that it is whole or as before, whenever the process ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted paths. An option's name identifies it, so `_target_` is left out."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif key != "_target_":
            flat[f"{prefix}{key}"] = value
    return flat
