"""Results as tables of text, for the terminal and the report."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.inputs.records import MEDIA, noun
from runner.job import SERVED, Optimization
from runner.metric import ABSENT, figure, lookup
from runner.reporting import confirmation, load, perplexity
from runner.reporting.difference import Verdict
from runner.reporting.naming import labels, model_label, plural, printable, settings
from runner.reporting.view import View
from runner.reporting.what_ran import ran_as, served, status_of, task_of
from runner.result import Result, flatten

INTERVAL_NOTE = "[low, high] is a 95% interval."
AGREEMENT_NOTE = (
    "Agreement is not accuracy: it shows that the answers match, not that they are right."
)

_MAX_LISTED = 12
_STAGES = {"proof": "validation"}  # results store the held-out validation as "proof"


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    is_prose: bool = False  # whether its cells hold sentences, which a page wraps

    def as_text(self) -> str:
        lines = [[printable(cell) for cell in line] for line in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*body, "", *map(printable, self.notes)]).rstrip() + "\n"


def warnings(results: Sequence[Result]) -> list[str]:
    """Each warning once, with the numbers of the jobs that gave it."""
    return _numbered(
        [result.warnings for result in results], range(1, len(results) + 1), always=len(results) > 1
    )


def _numbered(
    notes: Sequence[Sequence[str]], numbers: Sequence[int | str], always: bool = False
) -> list[str]:
    """Takes each job's notes. Unless all the jobs have one, it names those that do."""
    jobs: dict[str, list[str]] = {}
    for number, own in zip(numbers, notes, strict=True):
        for note in own:
            jobs.setdefault(note, []).append(str(number))
    return [
        f"{note} (job {_listed(having)})" if always or len(having) < len(notes) else note
        for note, having in jobs.items()
    ]


def _listed(texts: Sequence[str], separator: str = ", ") -> str:
    shown, omitted = separator.join(texts[:_MAX_LISTED]), len(texts) - _MAX_LISTED
    return f"{shown} and {omitted:,} more" if omitted > 0 else shown


def cell(name: str, value: Any) -> str:
    if "bytes" in name and isinstance(value, int | float):
        return lookup("memory_bytes").format(value)
    return lookup(name).format(value) if isinstance(value, float) else str(value)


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
            rows.append([key, _listed([cell(key, value) for value in values], "; ")])
    return Table(["", "values"], rows)


def sweep(results: Sequence[Result], numbers: Sequence[int | str] = ()) -> Table:
    """A row for each job. An agreement job shows its candidate's metrics."""
    views, numbers = list(map(View, results)), numbers or range(1, len(results) + 1)
    columns = {"job": list(map(str, numbers))}
    columns |= settings([result.config for result in results])
    if any("winner" in result.observed for result in results):
        columns["winner"] = [result.observed.get("winner", ABSENT) for result in results]
    if any("task" in result.observed for result in results):
        columns["task"] = [task_of(result.observed) for result in results]
    if any("served_model" in result.observed for result in results):
        columns["served"] = [served(result.observed) for result in results]
        for heading, blank in (("model", ABSENT), ("precision", SERVED)):
            if set(columns[heading]) == {blank}:
                del columns[heading]
    columns["status"] = [status_of(result) for result in results]
    requested = (r.config.get("optimization", {}).get("attention") for r in results if r.samples)
    if set(requested) - {"auto", None}:
        columns["kernel"] = [result.observed.get("attention", ABSENT) for result in results]
    if len(set(hosts := [r.environment.get("host", ABSENT) for r in results]) - {ABSENT}) > 1:
        columns["host"] = hosts
    headlines = {view.columns[0] for view in views}
    if any(map(load.is_load_test, results)):
        headlines |= {"ttft_ms", "inter_token_ms", "latency_p50_ms"}
    shown = {metric.name: metric for view in views for metric in view.sweep_metrics()}
    # A job may lack a column, such as a percentile, that a later one has.
    order = views[0].columns if views else []
    notes = _interval_note(*(view.metrics for view in views))
    for name in dict.fromkeys([*(name for name in order if name in shown), *shown]):
        if name == "perplexity":
            by_tokenizer, tokenizer_notes = perplexity.columns(results)
            columns |= by_tokenizer
            notes += tokenizer_notes
            continue
        metric = shown[name]
        with_interval = name in headlines or metric.section in ("quality", "fidelity", "own")
        columns[metric.label] = [metric.show(view.metrics, with_interval) for view in views]
    if any(result.config.get("dry_run") for result in results):
        columns["why not"] = [result.error or "" for result in results]
        columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    if "speedup" in shown:
        notes += _numbered(list(map(_method_notes, results)), numbers)
        notes.append(AGREEMENT_NOTE)
    notes += load.notes(results) + _numbered([_conclusions([r]) for r in results], numbers)
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], notes)


def detail(result: Result) -> Table:
    """A row for each metric of one job."""
    if table := confirmations([result]):
        return table
    if "speedup" in result.metrics:
        return _side_by_side(result)
    if has_candidates(result) and "winner" not in result.observed:
        return candidates(result)
    metrics = (view := View(result)).metrics
    has_no_objectives = load.is_load_test(result) and "attainment" not in view.columns
    idle = ("attainment", "goodput_per_s") if has_no_objectives else ()
    rows = [[m.label, m.show(metrics)] for m in view.shown() if m.name not in idle]
    if "task" in result.observed:
        rows.append(["task", task_of(result.observed)])
    rows += [
        [
            "ran as" if result.samples or "served_model" in result.observed else "device",
            ran_as(result.observed),
        ],
        ["status", status_of(result)],
    ]
    heading = result.observed.get("winner") or labels([result.config])[0]
    return Table(["", heading], rows, _interval_note(metrics) + _conclusions([result]))


def has_candidates(result: Result) -> bool:
    return bool(result.trials) and "candidate" in result.trials[0]


def candidates(result: Result) -> Table:
    """A row for each candidate that a tune considered, with its outcome."""
    names = ["speedup", "top1_agreement", "latency_p50_ms", "memory_bytes"]
    rows = [
        [
            str(trial.get("candidate")),
            _STAGES.get(stage := str(trial.get("stage")), stage),
            *(figure(trial, name, name in names[:2]) for name in names),
            str(trial.get("outcome")),
        ]
        for trial in result.trials
    ]
    header = ["candidate", "got to", *(lookup(name).label for name in names), "outcome"]
    note = "Only a validation is on held-out inputs. A speedup with no interval is a rough one."
    return Table(header, rows, [note, *_conclusions([result])], is_prose=True)


def rates(result: Result) -> Table:
    """A row for each rate that a load test's search tried."""
    names = ["items_per_s", "attainment", "ttft_ms", "inter_token_ms", "latency_p50_ms"]
    rows = [
        [
            *(f"{trial['rate']:g}", str(trial["stage"]), f"{trial['requests']:,}"),
            *(figure(trial, name, name == "attainment") for name in names),
            str(trial["outcome"]),
        ]
        for trial in result.trials
    ]
    header = ["rate (/s)", "stage", "requests", *(lookup(name).label for name in names), "outcome"]
    return Table(header, rows, ["A trial stops sending once it has missed too often."])


def confirmations(results: Sequence[Result]) -> Table | None:
    """A row for each rival in each confirmation, unless a later one has taken over its rounds."""
    continued, rows = {result.observed.get("continues") for result in results}, []
    for result in filter(confirmation.is_confirmation, results):
        title, ranked = str(result.observed.get("confirms")), confirmation.stored_standings(result)
        if not ranked:
            rows.append([title, *[ABSENT] * 4, f"{result.status}: {result.error}"])
        for rival in () if result.id in continued else ranked[1:]:
            figures = [figure(rival.metrics, "speedup"), figure(result.metrics, "rounds")]
            rows.append([title, ranked[0].setting, rival.setting, *figures, str(rival.verdict)])
    header = ["jobs", "fastest", "rival", "speedup", "rounds", "verdict"]
    note = "Each round has fresh processes. The 95% intervals allow for stopping at any round."
    return Table(header, rows, [note, *rough_note(rows)], is_prose=True) if rows else None


def rough_note(rows: Sequence[Sequence[str]]) -> list[str]:
    is_marked = any(word.startswith("~") for row in rows for cell in row for word in cell.split())
    return ["~ marks a figure whose interval is too wide to show."] * is_marked


def has_rates(result: Result) -> bool:
    return bool(result.trials and result.config["workload"].get("find_rate"))


def _conclusions(results: Sequence[Result]) -> list[str]:
    return [r.observed["conclusion"] for r in results if "conclusion" in r.observed]


def _interval_note(*metrics: dict[str, float]) -> list[str]:
    has_interval = any(name.endswith("_low") for values in metrics for name in values)
    return [INTERVAL_NOTE] if has_interval else []


def _side_by_side(result: Result) -> Table:
    metrics, config = result.metrics, result.config
    old, new, view = result.side("baseline"), result.side("candidate"), View(result)
    rows = [["ran as", ran_as(old.observed), ran_as(new.observed), ""]]
    if "task" in result.observed:
        rows.insert(0, ["task", task_of(old.observed), task_of(new.observed), ""])
    view.metrics = old.metrics | view.metrics  # only one side may have had to export or compile
    speeds = [lookup("latency_p50_ms"), view.rate]
    for metric in (*view.shown("memory", "setup"), *speeds, *view.shown("quality", "own")):
        if metric.name == "perplexity" and perplexity.sides_differ(result):
            continue
        values = [side.metrics[metric.name] for side in (old, new) if metric.name in side.metrics]
        has_ratio = metric.section == "memory" or metric.name == "load_s"
        remark = (
            f"{values[1] / values[0]:.2f}x" if has_ratio and len(values) == 2 and values[0] else ""
        )
        if metric == view.rate and not (old.metrics["steady"] and new.metrics["steady"]):
            remark = "unsteady"
        if values:
            rows.append([metric.label, metric.show(old.metrics), metric.show(new.metrics), remark])
    rows.append(["speedup", "", figure(metrics, "speedup"), Verdict.of(metrics)])
    for metric in view.shown("fidelity", "own"):
        if metric.name in metrics:
            rows.append([metric.label, "", metric.show(metrics), ""])
        if metric.name == "top1_agreement" and "agreement_counts" in result.observed:
            lines = textwrap.wrap(result.observed["agreement_counts"], 45)
            rows += [["" if i else "  the share of", "", text, ""] for i, text in enumerate(lines)]
    if "gate_passed" in metrics and "winner" not in result.observed:
        bound = config["workload"]["min_agreement"]
        missed = "MISSED: too few" if "needed_items" in metrics else "MISSED"
        remark = "passed" if metrics["gate_passed"] else missed
        rows.append(["gate", "", f"top-1 agreement >= {bound}", remark])
    base = config["baseline"]
    sides = [
        ["baseline:", base["model"].get("name"), base["precision"], base["optimization"]],
        ["candidate:", config["precision"]["name"], config["optimization"]["name"]],
    ]
    headings = [
        " ".join(w for w in words if w and w not in (Optimization.name, SERVED)) for words in sides
    ]
    if "winner" in result.observed:
        headings = [
            f"baseline: {result.observed['baseline_setting']}",
            f"winner: {result.observed['winner']}",
        ]
    inputs = result.observed.get("compared") or _inputs(result)
    if "timed_tokens" in result.observed:
        inputs = plural(_prompt(result), int(metrics["compared_items"]))
        inputs += f", {_decoding(result)}"
    count = f"{metrics['compared_items']:,}" + " held-out" * ("winner" in result.observed)
    notes = [_speed_note(result), f"Fidelity: {count} {inputs}. {INTERVAL_NOTE}", AGREEMENT_NOTE]
    if perplexity.sides_differ(result):
        notes.append(perplexity.NOTE)
    header = [model_label(config["model"]), *headings, ""]
    return Table(header, rows, notes + _conclusions([result]))


def _decoding(result: Result) -> str:
    """How the compared texts were generated: the length, and what is not plain greedy search."""
    applied = dict(result.observed.get("decoding", {}))
    length = applied.pop("max_new_tokens", None) or result.config["workload"]["new_tokens"]
    is_fixed = applied.get("min_new_tokens") == length
    plain = {"num_beams": 1, "do_sample": False, "min_new_tokens": length}
    others = [f"{key}={value}" for key, value in applied.items() if plain.get(key) != value]
    return ", ".join([f"{'exactly' if is_fixed else 'up to'} {length} new tokens", *others])


def _method_notes(result: Result) -> list[str]:
    notes = [_speed_note(result)] if "speedup" in result.metrics else []
    counts = result.observed.get("agreement_counts")
    return [*notes, f"Top-1 agreement counts {counts}."] if counts else notes


def _speed_note(result: Result) -> str:
    tokens, rounds = result.observed.get("timed_tokens"), result.config["timing"]["processes"]
    rounds = len(result.samples.get("candidate.run_ms", ())) or rounds
    count, inputs = result.observed["timed_items"], _inputs(result)
    if tokens:
        inputs = f"{plural(_prompt(result), count)} at exactly {tokens} new tokens"
    return (
        f"Speed: {count:,} {inputs}, "
        f"in {rounds} {plural('round', rounds)} of fresh processes, interleaved."
    )


def _inputs(result: Result) -> str:
    kind = result.observed.get("data_kind")
    return f"{noun(kind)}s" if kind in ("pair", *MEDIA) else "texts"


def _prompt(result: Result) -> str:
    return "recording" if "whole_transcripts" in result.observed else "prompt"
