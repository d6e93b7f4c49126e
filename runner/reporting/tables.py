"""Results as tables of text, for the terminal and the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.reporting.figures import ABSENT, LABELS, figure, number, verdict
from runner.reporting.naming import labels, model_label, settings
from runner.result import Result, flatten

INTERVAL_NOTE = "[low, high] is a 95% interval."
AGREEMENT_NOTE = (
    "Agreement is not accuracy: it shows that the answers match, not that they are right."
)

_MOST_LISTED = 12
_FIDELITY = (
    *("exact_match_rate", "text_similarity", "top1_agreement"),
    *("changed_items", "kl_mean", "cosine_mean"),
)
_MEMORY = ("weights_bytes", "peak_rss_bytes", "peak_cuda_allocated_bytes")
_SET_UP = ("load_s", "export_s", "compile_s")
# A sweep's columns by workload. The first is the headline, and has its interval.
_COLUMNS = {
    "generation": (
        "output_tokens_per_s",
        "ms_per_token",
        "latency_p50_ms",
        "ttft_ms",
        "inter_token_ms",
        "bandwidth_share",
        "load_s",
    ),
    "forward": ("latency_p50_ms", "items_per_s", "input_tokens_per_s"),
    "sdpa": ("flops_per_s", "latency_p50_ms", "max_abs_error"),
    "tokenizer": ("bytes_per_s", "input_tokens_per_s", "items_per_s"),
    "encoder": (
        *("items_per_s", "items_per_s_per_thread", "input_tokens_per_s", "latency_p50_ms"),
        *("padding_share", "accuracy"),
    ),
    "batch_search": (
        *("max_batch_size", "safe_batch_size", "estimated_batch_size", "trials"),
        "memory_limit_bytes",
    ),
    "training": ("ms_per_token", "input_tokens_per_s", "loss_first", "loss_last"),
    "agreement": ("speedup", "exact_match_rate", "top1_agreement", "kl_mean", "cosine_mean"),
}
_COLUMNS["pipeline"] = _COLUMNS["generation"]
_COLUMNS["tune"] = ("speedup", "top1_agreement", "items_per_s", "output_tokens_per_s")
_USUAL_COLUMNS = ("latency_p50_ms", "items_per_s")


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


def warnings(results: Sequence[Result]) -> list[str]:
    """Each warning once, with the numbers of the jobs that gave it."""
    jobs: dict[str, list[str]] = {}
    for place, result in enumerate(results, 1):
        for warning in result.warnings:
            jobs.setdefault(warning, []).append(str(place))
    if len(results) == 1:
        return list(jobs)
    return [f"{warning} (job {_some(numbers)})" for warning, numbers in jobs.items()]


def _some(texts: Sequence[str], joint: str = ", ") -> str:
    more = len(texts) - _MOST_LISTED
    return joint.join(texts[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


def own_metrics(result: Result) -> dict[str, float]:
    """With a comparison's candidate as the job itself."""
    if "candidate.runs" not in result.metrics:
        return result.metrics
    return _side(result.metrics, "candidate") | result.metrics


def rate_of(result: Result) -> str:
    """The job's headline throughput."""
    rates = ["output_tokens_per_s", "flops_per_s", "bytes_per_s"]
    rates += ["input_tokens_per_s"] * (result.config["workload"]["name"] in ("training", "forward"))
    return next(filter(own_metrics(result).__contains__, rates), "items_per_s")


def cell(name: str, value: Any) -> str:
    is_figure = isinstance(value, float) or (isinstance(value, int) and "bytes" in name)
    return number("_bytes" if "bytes" in name else name, value) if is_figure else str(value)


def environment(results: Sequence[Result]) -> Table:
    seen: dict[str, dict[Any, None]] = {}
    for result in results:
        for key, value in flatten(result.environment).items():
            seen.setdefault(key, {})[value if isinstance(value, int | float) else str(value)] = None
    rows = []
    for key, values in seen.items():
        if len(values) > 3 and not any(isinstance(value, str) for value in values):
            rows.append([key, f"{cell(key, min(values))} to {cell(key, max(values))}"])
        else:
            rows.append([key, _some([cell(key, value) for value in values], "; ")])
    return Table(["", "values"], rows)


def sweep(results: Sequence[Result]) -> Table:
    """A row for each job. An agreement shows its candidate's figures."""
    metrics = [own_metrics(result) for result in results]
    columns = {"job": [str(place + 1) for place in range(len(results))]}
    columns |= settings([result.config for result in results])
    if any("winner" in result.observed for result in results):
        columns["winner"] = [result.observed.get("winner", ABSENT) for result in results]
    columns["status"] = [_status(result) for result in results]
    asked = (r.config.get("optimization", {}).get("attention") for r in results if r.samples)
    if set(asked) - {"auto", None}:
        columns["kernel"] = [result.observed.get("attention", ABSENT) for result in results]
    if len(set(hosts := [r.environment.get("host", ABSENT) for r in results]) - {ABSENT}) > 1:
        columns["host"] = hosts
    own = [_COLUMNS.get(result.config["workload"]["name"], _USUAL_COLUMNS) for result in results]
    wanted = dict.fromkeys([*(name for some in own for name in some), *_SET_UP[1:], *_MEMORY])
    names = [name for name in wanted if any(name in one for one in metrics)]
    for name in names:
        with_interval = name in _FIDELITY or any(name == some[0] for some in own)
        columns[LABELS[name]] = [figure(one, name, with_interval) for one in metrics]
    notes = _interval_note(*metrics)
    if any(result.config.get("dry_run") for result in results):
        columns["why not"] = [result.error or "" for result in results]
        columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    if "speedup" in names:
        notes += dict.fromkeys(_speed_note(r) for r in results if "speedup" in r.metrics)
        notes.append(AGREEMENT_NOTE)
    notes += _conclusions(results)
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], notes)


def detail(result: Result) -> Table:
    """A row for each figure of one job."""
    if "speedup" in result.metrics:
        return _side_by_side(result)
    if result.config["workload"]["name"] == "tune" and "winner" not in result.observed:
        return candidates(result)
    metrics = own_metrics(result)
    rows = [[LABELS[name], figure(metrics, name)] for name in LABELS if name in metrics]
    rows += [
        ["ran as" if result.samples else "device", _ran_as(result.observed)],
        ["status", _status(result)],
    ]
    heading = result.observed.get("winner") or labels([result.config])[0]
    return Table(["", heading], rows, _interval_note(metrics) + _conclusions([result]))


def candidates(result: Result) -> Table:
    """Of a tune: each setting that it thought of, and why it lost."""
    names = ["speedup", "top1_agreement", "latency_p50_ms", "memory_bytes"]
    rows = [
        [
            *(str(trial.get(key)) for key in ("candidate", "stage")),
            *(figure(trial, name, name in names[:2]) for name in names),
            str(trial.get("outcome")),
        ]
        for trial in result.trials
    ]
    header = ["candidate", "got to", *(LABELS[name] for name in names), "outcome"]
    note = "Only a proof is on unseen texts. A speedup with no interval is the search's rough one."
    return Table(header, rows, [note, *_conclusions([result])])


def _conclusions(results: Sequence[Result]) -> list[str]:
    return [r.observed["conclusion"] for r in results if "conclusion" in r.observed]


def _interval_note(*metrics: dict[str, float]) -> list[str]:
    return [INTERVAL_NOTE] if any(name.endswith("_low") for one in metrics for name in one) else []


def _side_by_side(result: Result) -> Table:
    metrics, config = result.metrics, result.config
    old, new = _side(metrics, "baseline"), _side(metrics, "candidate")
    rows = [["ran as", _ran_as(result.observed["baseline"]), _ran_as(result.observed), ""]]
    rate = "output_tokens_per_s" if "output_tokens" in new else "items_per_s"
    for name in (*_MEMORY, *_SET_UP, "latency_p50_ms", rate, "accuracy"):
        if name in old or name in new:
            has_ratio = name in (*_MEMORY, "load_s") and name in old and name in new
            remark = f"{new[name] / old[name]:.2f}x" if has_ratio else ""
            if name == rate and not (old["steady"] and new["steady"]):
                remark = "unsteady"
            rows.append([LABELS[name], figure(old, name), figure(new, name), remark])
    rows.append(["speedup", "", figure(metrics, "speedup"), verdict(metrics)])
    rows += [[LABELS[name], "", figure(metrics, name), ""] for name in _FIDELITY if name in metrics]
    if "gate_passed" in metrics and "winner" not in result.observed:
        bound = f"top-1 agreement >= {config['workload']['min_agreement']}"
        rows.append(["gate", "", bound, "passed" if metrics["gate_passed"] else "MISSED"])
    name, other = model_label(config["model"]), config["baseline"]["model"].get("name")
    sides = [
        ["baseline:", other, config["baseline"]["precision"], config["baseline"]["optimization"]],
        ["candidate:", config["precision"]["name"], config["optimization"]["name"]],
    ]
    header = [name, *(" ".join(w for w in words if w and w != "eager") for words in sides), ""]
    if "winner" in result.observed:
        header[1:3] = [
            f"baseline: {result.observed['baseline_setting']}",
            f"winner: {result.observed['winner']}",
        ]
    inputs = "texts"
    if "timed_tokens" in result.observed:
        inputs = f"prompts, up to {config['workload']['new_tokens']} new tokens"
    count = f"{metrics['compared_items']:,}"
    count = f"{count} unseen" if "winner" in result.observed else f"all {count}"
    notes = [_speed_note(result), f"Fidelity: {count} {inputs}. {INTERVAL_NOTE}", AGREEMENT_NOTE]
    return Table(header, rows, notes + _conclusions([result]))


def _speed_note(result: Result) -> str:
    tokens, rounds = result.observed.get("timed_tokens"), result.config["timing"]["processes"]
    rounds = len(result.samples.get("candidate.run_ms", ())) or rounds
    inputs = f"prompts at exactly {tokens} new tokens" if tokens else "texts"
    return (
        f"Speed: {result.observed['timed_items']:,} {inputs}, "
        f"in {rounds} round{'s' * (rounds > 1)} of fresh processes that take turns."
    )


def _side(metrics: dict[str, float], side: str) -> dict[str, float]:
    prefix = f"{side}."
    return {name.removeprefix(prefix): v for name, v in metrics.items() if name.startswith(prefix)}


def _status(result: Result) -> str:
    steady = [value for name, value in result.metrics.items() if name.endswith("steady")]
    flags = ["unsteady"] * (not all(steady))
    flags += ["gate missed"] * (not result.metrics.get("gate_passed", 1))
    if "limited_by" in result.observed:
        # A search answers with a size, which the noise of its timing does not touch.
        flags = [f"limited by {result.observed['limited_by']}"]
    return ", ".join([result.status, *flags])


def _ran_as(observed: dict[str, Any]) -> str:
    parts = [observed.get("provider") or observed.get("device"), observed.get("dtype")]
    if layers := observed.get("quantized_layers"):
        parts.append(f"{layers} {observed['quantization']} layers")
    if "attention" in observed:
        parts.append(f"{observed['attention']} attention")
    if "autocast" in observed:
        parts.append(f"autocast to {observed['autocast']}")
    if graphs := observed.get("compiled_graphs"):
        parts.append(f"{graphs} compiled graph{'s' * (graphs > 1)}")
    return ", ".join(filter(None, parts))
