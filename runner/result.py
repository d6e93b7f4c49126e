"""What happened in a job, and its JSON file."""

import dataclasses
import json
import os
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from runner.facts import Facts
from runner.metric import BUILT_IN, Metric, lookup

SCHEMA = 2

Status = Literal["ok", "unsupported", "oom", "timeout", "failed", "planned", "done"]

# A name, then one list for each process.
Samples = dict[str, list[list[float]]]


@dataclass(kw_only=True)
class Measurement:
    """What a workload measured. A metric that was not measured is absent."""

    warnings: list[str] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)  # write it; read `facts`
    metrics: dict[str, float] = field(default_factory=dict)
    samples: Samples = field(default_factory=dict)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)
    regressions: list[dict[str, Any]] = field(default_factory=list)  # the inputs whose score fell
    # Of the metrics that are not built in, so that a report needs no plug-in to show them.
    definitions: dict[str, dict[str, Any]] = field(default_factory=dict)
    # These steer a running job, and are not stored.
    workers: int = 1  # that shared each run
    took_turns: bool = False  # with another side of a comparison
    new_tokens: int | None = None  # the length that was set for each answer, where one can be
    scores: dict[str, Any] = field(default_factory=dict)  # the fields of a `runner.scores.Scores`

    @property
    def facts(self) -> Facts:
        return Facts.of(self.observed)

    def record(
        self, metric: Metric, value: float, interval: tuple[float, float] | None = None
    ) -> None:
        """Sets a metric's value, and keeps its definition with it."""
        self.metrics[metric.name] = value
        if interval:
            self.metrics[f"{metric.name}_low"], self.metrics[f"{metric.name}_high"] = interval
        if metric.name not in BUILT_IN:
            self.definitions[metric.name] = dataclasses.asdict(metric)

    def metric(self, name: str) -> Metric:
        return Metric(**self.definitions[name]) if name in self.definitions else lookup(name)

    def warn(self, *warnings: str) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))

    def include(self, other: "Measurement", prefix: str = "") -> None:
        """Adds the metrics and samples of `other`, under a prefix such as "baseline."."""
        self.metrics |= {prefix + name: value for name, value in other.metrics.items()}
        self.samples |= {prefix + name: lists for name, lists in other.samples.items()}
        self.definitions |= other.definitions

    def side(self, side: str) -> "Measurement":
        """Returns the "baseline" or the "candidate" of a comparison, without its prefix."""

        def own(values: dict[str, Any]) -> dict[str, Any]:
            prefix = f"{side}."
            return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}

        return Measurement(
            observed=self.observed.get(side, self.observed),
            metrics=own(self.metrics),
            samples=own(self.samples),
            definitions=self.definitions,
        )


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(kw_only=True)
class Result(Measurement):
    schema: int = SCHEMA
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: Status = "ok"
    error: str | None = None
    started_at: str = field(default_factory=_now)
    duration_s: float = 0.0
    config: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, list[str]] = field(default_factory=dict)  # see `Workload.layout`

    def to_json(self) -> str:
        first = ("schema", "id", "status", "error", "warnings", "started_at", "duration_s")
        ordered = dict.fromkeys((*first, "config", "environment")) | vars(self)
        del ordered["workers"], ordered["took_turns"], ordered["new_tokens"], ordered["scores"]
        if not self.regressions:
            del ordered["regressions"]
        return json.dumps(ordered, indent=1, ensure_ascii=False, allow_nan=False) + "\n"

    def save(self, path: Path) -> None:
        write_whole(path, self.to_json())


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
