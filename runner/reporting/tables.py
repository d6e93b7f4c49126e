"""Results as tables of text, for the terminal and the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from runner.reporting.figures import ABSENT, LABELS, figure, verdict
from runner.result import Result, flatten

INTERVAL_NOTE = "[low, high] is a 95% interval."
AGREEMENT_NOTE = (
    "Agreement is not accuracy: it shows that the answers match, not that they are right."
)

_ALWAYS = ("model.name", "precision.name")
# They follow from an option's name, or say nothing of the measurement.
_NEVER = ("precision.format", "hardware.device", "tracking.uri", "output_dir")
_FIDELITY = ("exact_match_rate", "text_similarity", "top1_agreement", "kl_mean")
_MEMORY = ("weights_bytes", "peak_rss_bytes", "peak_cuda_allocated_bytes")
_SWEEP = (
    *("latency_p50_ms", "ttft_ms", "inter_token_ms", "items_per_s", "output_tokens_per_s"),
    *("load_s", *_MEMORY, "speedup", "exact_match_rate", "top1_agreement", "kl_mean"),
)
_WITH_INTERVAL_IN_SWEEP = ("latency_p50_ms", "output_tokens_per_s", "speedup", *_FIDELITY)


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    def as_text(self) -> str:
        lines = [[_printable(cell) for cell in line] for line in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*body, "", *map(_printable, self.notes)]).rstrip() + "\n"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def settings(configs: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """The model, the precision and each setting that varies: a short heading, and a value a job."""
    flat = [flatten(config) for config in configs]
    keys = dict.fromkeys([*_ALWAYS, "workload.name", *(key for one in flat for key in one)])
    columns = {}
    for key in (key for key in keys if key not in _NEVER):
        if key in _ALWAYS or len({str(one[key]) for one in flat if key in one}) > 1:
            values = [ABSENT if one.get(key) is None else str(one[key]) for one in flat]
            if key == "model.name" and len({PurePath(v).name for v in values}) == len(set(values)):
                values = [PurePath(value).name or value for value in values]
            columns[key.removesuffix(".name").removeprefix("workload.")] = values
    return columns


def labels(configs: Sequence[dict[str, Any]]) -> list[str]:
    """A name for each job that tells it from the others."""
    columns = [
        values if heading in ("model", "precision") else [f"{heading}={value}" for value in values]
        for heading, values in settings(configs).items()
    ]
    return [" ".join(parts) for parts in zip(*columns, strict=True)]


def warnings(results: Sequence[Result]) -> list[str]:
    """Each warning once, with the numbers of the jobs that gave it."""
    jobs: dict[str, list[str]] = {}
    for number, result in enumerate(results, 1):
        for warning in result.warnings:
            jobs.setdefault(warning, []).append(str(number))
    if len(results) == 1:
        return list(jobs)
    return [f"{warning} (job {', '.join(numbers)})" for warning, numbers in jobs.items()]


def overview(results: Sequence[Result]) -> Table:
    """The one table that a command prints."""
    return detail(results[0]) if len(results) == 1 and results[0].status == "ok" else sweep(results)


def sweep(results: Sequence[Result]) -> Table:
    """A row for each job. An agreement shows its candidate's figures."""
    metrics = [_side(result.metrics, "candidate") | result.metrics for result in results]
    columns = {"job": [str(number + 1) for number in range(len(results))]}
    columns |= settings([result.config for result in results])
    columns["status"] = [_status(result) for result in results]
    names = [name for name in _SWEEP if any(name in one for one in metrics)]
    if "speedup" in names:
        names = [name for name in names if name in (*_MEMORY, "speedup", *_FIDELITY)]
    for name in names:
        columns[LABELS[name]] = [figure(m, name, name in _WITH_INTERVAL_IN_SWEEP) for m in metrics]
    notes = [INTERVAL_NOTE] if names else []
    if "speedup" in names:
        notes += dict.fromkeys(_speed_note(r) for r in results if "speedup" in r.metrics)
        notes.append(AGREEMENT_NOTE)
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], notes)


def detail(result: Result) -> Table:
    """A row for each figure of one job."""
    if "speedup" in result.metrics:
        return _side_by_side(result)
    shown = [name for name in LABELS if name in result.metrics]
    rows = [[LABELS[name], figure(result.metrics, name)] for name in shown]
    rows += [["ran as", _ran_as(result.observed)], ["status", _status(result)]]
    return Table(["", labels([result.config])[0]], rows, [INTERVAL_NOTE])


def _side_by_side(result: Result) -> Table:
    metrics, config = result.metrics, result.config
    old, new = _side(metrics, "baseline"), _side(metrics, "candidate")
    rows = [["ran as", _ran_as(result.observed["baseline"]), _ran_as(result.observed), ""]]
    for name in (*_MEMORY, "load_s", "latency_p50_ms", "output_tokens_per_s"):
        if name in old and name in new:
            ratio = f"{new[name] / old[name]:.2f}x" if name in (*_MEMORY, "load_s") else ""
            rows.append([LABELS[name], figure(old, name), figure(new, name), ratio])
    rows.append(["speedup", "", figure(metrics, "speedup"), verdict(metrics)])
    rows += [[LABELS[name], "", figure(metrics, name), ""] for name in _FIDELITY if name in metrics]
    if "gate_passed" in metrics:
        bound = f"top-1 agreement >= {config['workload']['min_agreement']}"
        rows.append(["gate", "", bound, "passed" if metrics["gate_passed"] else "MISSED"])
    name, other = config["model"]["name"], config["baseline"]["model"].get("name")
    header = [
        name,
        " ".join(filter(None, ["baseline:", other, config["baseline"]["precision"]])),
        f"candidate: {config['precision']['name']}",
        "",
    ]
    fidelity = (
        f"Fidelity: all {metrics['compared_items']:,} prompts, "
        f"up to {config['workload']['new_tokens']} new tokens."
    )
    return Table(header, rows, [_speed_note(result), f"{fidelity} {INTERVAL_NOTE}", AGREEMENT_NOTE])


def _speed_note(result: Result) -> str:
    return (
        f"Speed: {result.observed['timed_items']} prompts at exactly "
        f"{result.observed['timed_tokens']} new tokens, in "
        f"{result.config['timing']['processes']} fresh processes a side, taking turns."
    )


def _side(metrics: dict[str, float], side: str) -> dict[str, float]:
    prefix = f"{side}."
    return {name.removeprefix(prefix): v for name, v in metrics.items() if name.startswith(prefix)}


def _status(result: Result) -> str:
    steady = [value for name, value in result.metrics.items() if name.endswith("steady")]
    flags = ["unsteady"] * (not all(steady))
    flags += ["gate missed"] * (not result.metrics.get("gate_passed", 1))
    return ", ".join([result.status, *flags])


def _ran_as(observed: dict[str, Any]) -> str:
    parts = [observed.get("device"), observed.get("dtype")]
    if layers := observed.get("quantized_layers"):
        parts.append(f"{layers} {observed['quantization']} layers")
    return ", ".join(filter(None, parts))
