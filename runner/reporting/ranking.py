"""Finds the best setting among jobs that did the same work on one machine, with its certainty."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import TypeVar

from runner.metric import ABSENT, BUILT_IN, Metric, figure
from runner.reporting import load, naming, tables
from runner.reporting.difference import Difference, Verdict, log_costs, setting_of
from runner.reporting.tables import Table
from runner.reporting.view import View
from runner.result import Result

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def subject(result: Result) -> tuple[str, str, str]:
    """The model, the workload and the machine."""
    env, model = result.environment, result.config["model"]
    machine = env.get("gpus") or env.get("gpu") or env.get("cpu_model") or ABSENT
    changes = "" if model.get("preset") or not model.get("config") else f" {model['config']}"
    label = naming.model_label(model) if model["name"] else result.observed.get("served_model")
    return f"{label or ABSENT}{changes}", result.config["workload"]["name"], str(machine)


def _work(result: Result) -> dict[str, str]:
    """The settings that two jobs must share to be ranked against each other."""
    keys = result.config["workload"].keys() - {"_target_", "name", *View(result).tuning_keys}
    work = {key: result.config["workload"][key] for key in sorted(keys)}
    task = result.config.get("task", {})
    work |= {f"task.{key}": task[key] for key in sorted(task.keys() - {"_target_", "name"})}
    work |= {"task": result.observed.get("task"), "texts": naming.texts_of(result)}
    if "speedup" in result.metrics:
        baseline = result.config.get("baseline", {})
        work["baseline"] = f"{baseline.get('optimization')} {baseline.get('precision')}"
        work["served baseline"] = result.observed.get("baseline", {}).get("served_model")
    return {key: str(value) for key, value in work.items() if value is not None}


def best_settings(results: Sequence[Result]) -> Table:
    subjects = grouped([result for result in results if result.status == "ok"], subject)
    has_machines = len({machine for *_, machine in subjects}) > 1
    rows = []
    for (model, workload, machine), jobs in subjects.items():
        by_work = grouped(jobs, lambda result: tuple(_work(result).items()))
        common = set.intersection(*map(set, by_work))
        for work, group in by_work.items():
            distinct = [f"{key}={value}" for key, value in work if (key, value) not in common]
            where = [machine] if has_machines else []
            rows.append([model, " ".join([workload, *distinct]), *where, *_winner(group)])
    header = ["model", "workload", "best setting", "figure", "how sure"]
    if has_machines:
        header.insert(2, "machine")
    return Table(header, rows, [tables.INTERVAL_NOTE], is_prose=True)


def _winner(results: list[Result]) -> list[str]:
    score = View(results[-1]).score
    passed = [r for r in results if r.metrics.get("gate_passed", 1) and score.name in _metrics(r)]
    if load.is_load_test(results[-1]):
        return _best_load([result for result in passed if load.is_met(result)], results, score)
    if not passed:
        is_gated = any("gate_passed" in result.metrics for result in results)
        reason = "No job met its bounds." if is_gated else "No figure to rank by."
        return ["none", ABSENT, results[-1].observed.get("conclusion", reason)]
    if "winner" in (last := passed[-1]).observed:  # a tune has ranked its own candidates
        return [last.observed["winner"], _figure(last, score), last.observed["conclusion"]]
    # Repeats of a setting are extra samples of it, not competitors.
    settings = list(grouped(passed, setting_of).values())
    settings.sort(
        key=lambda repeats: fmean(_metrics(result)[score.name] for result in repeats),
        reverse=score.better == "higher",
    )
    labels = naming.short_labels([repeats[-1].config for repeats in settings])
    best = settings[0][-1]
    certainty = "The only setting measured."
    if len(settings) > 1:
        certainty = _certainty(score, settings[0], settings[1], labels[1])
    if score.name == "speedup":
        verdict, speedup = Verdict.of(best.metrics), figure(best.metrics, "speedup")
        if best.metrics["speedup"] <= 1:
            lead = "Sure" if verdict is Verdict.SLOWER else "Cannot tell"
            reason = f"the fastest candidate, {labels[0]}, has {speedup} times its speed."
            return ["the baseline", "1.00 speedup", f"{lead}: {reason}"]
        certainty = f"{certainty} Against its baseline: {verdict}."
        certainty += f" Top-1 agreement: {figure(best.metrics, 'top1_agreement')}."
    elif best.config["precision"]["name"] != "fp32" and best.outputs:
        certainty += " Speed alone: workload=agreement tells whether it keeps the answers."
    return [labels[0], _figure(best, score), certainty]


def _best_load(met: list[Result], results: list[Result], score: Metric) -> list[str]:
    if not met:
        reason = (
            "At no load did enough requests succeed within the objectives, with no queue growing."
        )
        return ["none", ABSENT, results[-1].observed.get("conclusion", reason)]
    labels = naming.short_labels([result.config for result in results])
    names = {id(result): label for result, label in zip(results, labels, strict=True)}
    best, *others = sorted(met, key=lambda result: -result.metrics[score.name])
    attainment, name = figure(best.metrics, "attainment"), score.name
    did = "met the objectives" if name == "goodput_per_s" else "succeeded"
    certainty = best.observed.get("conclusion", f"{attainment} of the requests {did}.")
    if others:
        second = others[0].metrics
        is_apart = best.metrics.get(f"{name}_low", 0) > second.get(f"{name}_high", float("inf"))
        lead = "Ahead of" if is_apart or name == "max_rate_per_s" else "Cannot tell it from"
        certainty += f" {lead} {names[id(others[0])]}, at {score.show(second)}."
    return [names[id(best)], _figure(best, score), certainty]


def _metrics(result: Result) -> dict[str, float]:
    return View(result).metrics


def _figure(result: Result, score: Metric) -> str:
    return f"{score.show(_metrics(result))} {score.label}"


def _certainty(score: Metric, best: list[Result], second: list[Result], other: str) -> str:
    winner, runner_up, name = _metrics(best[-1]), _metrics(second[-1]), score.name
    is_time = name in BUILT_IN and score.unit in ("per_s", "ms")
    if not (is_time or name == "speedup"):
        return f"Next: {other}, at {score.show(runner_up)}."
    difference = Difference(log_costs(second), log_costs(best))
    if is_time and difference.has_interval:
        ratio = f"{figure(difference.metrics, 'speedup')} times as fast as {other}"
        if Verdict.of(difference.metrics) is Verdict.FASTER:
            return f"Sure: {ratio}."
        return f"Cannot tell: {ratio}; {difference.hint()}."
    higher, lower = (winner, runner_up) if score.better == "higher" else (runner_up, winner)
    ratio = f"{higher[name] / (lower[name] or higher[name] or 1):.2f} times as fast as {other}"
    is_apart = higher.get(f"{name}_low", 0) > lower.get(f"{name}_high", float("inf"))
    if not is_time:
        return f"{'Sure' if is_apart else 'Cannot tell'}: {ratio}."
    lead = "Unconfirmed" if is_apart else "Cannot tell"
    return f"{lead}: {ratio}, in one process. timing.processes=5 would test it."
