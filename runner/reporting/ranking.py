"""The best setting among jobs that did the same work on one machine, and how sure that is."""

from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import TypeVar

from runner.metric import ABSENT, BUILT_IN, Metric, figure
from runner.reporting import naming, tables
from runner.reporting.difference import Difference, Verdict, log_costs, setting_of
from runner.reporting.tables import Table
from runner.reporting.view import View
from runner.result import Result

K = TypeVar("K", bound=Hashable)


def grouped(results: Sequence[Result], key: Callable[[Result], K]) -> dict[K, list[Result]]:
    groups: dict[K, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def subject(result: Result) -> tuple[str, str, str]:
    """The model, the workload and the machine."""
    facts, model = result.environment, result.config["model"]
    machine = facts.get("gpus") or facts.get("gpu") or facts.get("cpu_model") or ABSENT
    changes = "" if model.get("preset") or not model.get("config") else f" {model['config']}"
    return naming.model_label(model) + changes, result.config["workload"]["name"], str(machine)


def _work(result: Result) -> dict[str, str]:
    """What must be equal for two jobs to be rivals."""
    keys = result.config["workload"].keys() - {"_target_", "name", *View(result).tuning_keys}
    work = {key: result.config["workload"][key] for key in sorted(keys)}
    task = result.config.get("task", {})
    work |= {f"task.{key}": task[key] for key in sorted(task.keys() - {"_target_", "name"})}
    work |= {"task": result.observed.get("task"), "texts": naming.texts_of(result)}
    if "speedup" in result.metrics:
        baseline = result.config.get("baseline", {})
        work["baseline"] = f"{baseline.get('optimization')} {baseline.get('precision')}"
    return {key: str(value) for key, value in work.items() if value is not None}


def best_settings(results: Sequence[Result]) -> Table:
    subjects = grouped([result for result in results if result.status == "ok"], subject)
    has_machines = len({machine for *_, machine in subjects}) > 1
    rows = []
    for (model, workload, machine), jobs in subjects.items():
        by_work = grouped(jobs, lambda result: tuple(_work(result).items()))
        common = set.intersection(*map(set, by_work))
        for work, rivals in by_work.items():
            own = [f"{key}={value}" for key, value in work if (key, value) not in common]
            where = [machine] * has_machines
            rows.append([model, " ".join([workload, *own]), *where, *_winner(rivals)])
    header = [
        "model",
        "workload",
        *["machine"] * has_machines,
        "best setting",
        "figure",
        "how sure",
    ]
    return Table(header, rows, [tables.INTERVAL_NOTE], is_prose=True)


def _winner(rivals: list[Result]) -> list[str]:
    score = View(rivals[-1]).score
    passed = [r for r in rivals if r.metrics.get("gate_passed", 1) and score.name in _metrics(r)]
    if not passed:
        is_gated = any("gate_passed" in result.metrics for result in rivals)
        reason = "No job met its bounds." if is_gated else "No figure to rank by."
        return ["none", ABSENT, rivals[-1].observed.get("conclusion", reason)]
    if "winner" in (last := passed[-1]).observed:  # a tune has ranked its own candidates
        return [last.observed["winner"], _figure(last, score), last.observed["conclusion"]]
    # Repeats of a setting are more samples of it, and no rivals.
    settings = list(grouped(passed, setting_of).values())
    settings.sort(
        key=lambda repeats: fmean(_metrics(result)[score.name] for result in repeats),
        reverse=score.better == "higher",
    )
    labels = naming.short_labels([repeats[-1].config for repeats in settings])
    best = settings[0][-1]
    sure = "The only setting measured."
    if len(settings) > 1:
        sure = _how_sure(score, settings[0], settings[1], labels[1])
    if score.name == "speedup":
        verdict, speedup = Verdict.of(best.metrics), figure(best.metrics, "speedup")
        if best.metrics["speedup"] <= 1:
            lead = "Sure" if verdict is Verdict.SLOWER else "Cannot tell"
            sure = f"{lead}: the fastest candidate, {labels[0]}, has {speedup} times its speed."
            return ["the baseline", "1.00 speedup", sure]
        sure = f"Against its baseline: {verdict}. {sure}"
        sure += f" Top-1 agreement: {figure(best.metrics, 'top1_agreement')}."
    elif best.config["precision"]["name"] != "fp32" and best.outputs:
        sure += " Speed alone: workload=agreement tells whether it keeps the answers."
    return [labels[0], _figure(best, score), sure]


def _metrics(result: Result) -> dict[str, float]:
    return View(result).metrics


def _figure(result: Result, score: Metric) -> str:
    return f"{score.show(_metrics(result))} {score.label}"


def _how_sure(score: Metric, best: list[Result], second: list[Result], other: str) -> str:
    ours, theirs, name = _metrics(best[-1]), _metrics(second[-1]), score.name
    is_time = name in BUILT_IN and score.unit in ("per_s", "ms")
    if not (is_time or name == "speedup"):
        return f"Next: {other}, at {score.show(theirs)}."
    difference = Difference(log_costs(second), log_costs(best))
    if is_time and difference.has_interval:
        ratio = f"{figure(difference.metrics, 'speedup')} times as fast as {other}"
        if Verdict.of(difference.metrics) is Verdict.FASTER:
            return f"Sure: {ratio}."
        return f"Cannot tell: {ratio}; {difference.what_would_settle_it()}."
    higher, lower = (ours, theirs) if score.better == "higher" else (theirs, ours)
    ratio = f"{higher[name] / (lower[name] or higher[name] or 1):.2f} times as fast as {other}"
    is_apart = higher.get(f"{name}_low", 0) > lower.get(f"{name}_high", float("inf"))
    if not is_time:
        return f"{'Sure' if is_apart else 'Cannot tell'}: {ratio}."
    lead = "Unconfirmed" if is_apart else "Cannot tell"
    return f"{lead}: {ratio}, in one process. timing.processes=5 would test it."
