"""The best setting among jobs that did the same work on one machine, and how sure that is."""

from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import TypeVar

from runner.reporting import naming, tables
from runner.reporting.difference import Difference, log_costs, setting_of
from runner.reporting.figures import ABSENT, LABELS, figure, verdict
from runner.reporting.tables import Table
from runner.result import Result

K = TypeVar("K", bound=Hashable)

# They change the work itself, so jobs that differ in one are no rivals.
_WORK = (
    *("input_tokens", "new_tokens", "num_beams", "do_sample", "max_length", "encoding"),
    *("heads", "head_dim", "causal", "padding_share"),
)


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
    work = {key: result.config["workload"].get(key) for key in _WORK}
    work["texts"] = naming.texts_of(result)
    if "speedup" in result.metrics:
        baseline = result.config.get("baseline", {})
        work["baseline"] = f"{baseline.get('optimization')} {baseline.get('precision')}"
    return {key: str(value) for key, value in work.items() if value is not None}


def best_settings(results: Sequence[Result]) -> Table:
    subjects = grouped([result for result in results if result.status == "ok"], subject)
    has_machines = len({machine for *_, machine in subjects}) > 1
    rows = []
    for (model, workload, machine), some in subjects.items():
        tasks = grouped(some, lambda result: tuple(_work(result).items()))
        common = set.intersection(*map(set, tasks))
        for task, rivals in tasks.items():
            own = [f"{key}={value}" for key, value in task if (key, value) not in common]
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
    return Table(header, rows, [tables.INTERVAL_NOTE])


def _winner(rivals: list[Result]) -> list[str]:
    name = _score(rivals[-1])
    passed = [r for r in rivals if r.metrics.get("gate_passed", 1) and name in _metrics(r)]
    if not passed:
        if said := rivals[-1].observed.get("conclusion"):
            return ["none", ABSENT, said]
        is_gated = any("gate_passed" in result.metrics for result in rivals)
        return ["none", ABSENT, "No job met its bounds." if is_gated else "No figure to rank by."]
    if "winner" in passed[-1].observed:  # a tune has ranked its own candidates
        last = passed[-1]
        return [last.observed["winner"], _figure(last, name), last.observed["conclusion"]]
    # Repeats of a setting are more samples of it, and no rivals.
    settings = list(grouped(passed, setting_of).values())
    settings.sort(key=lambda some: -fmean(_metrics(result)[name] for result in some))
    labels = naming.short_labels([some[-1].config for some in settings])
    best = settings[0][-1]
    sure = "The only setting measured."
    if len(settings) > 1:
        sure = _how_sure(name, settings[0], settings[1], labels[1])
    if name == "speedup" and verdict(best.metrics) == "slower":
        return ["the baseline", _figure(best, name), f"Sure: even {labels[0]} is slower than it."]
    if name == "speedup":
        sure = f"Against its baseline: {verdict(best.metrics)}. {sure}"
        sure += f" Top-1 agreement: {figure(best.metrics, 'top1_agreement')}."
    elif best.config["precision"]["name"] != "fp32" and best.outputs:
        sure += " Speed alone: workload=agreement tells whether it keeps the answers."
    return [labels[0], _figure(best, name), sure]


def _metrics(result: Result) -> dict[str, float]:
    return tables.own_metrics(result)


def _score(result: Result) -> str:
    own = (name for name in ("speedup", "max_batch_size") if name in result.metrics)
    return next(own, tables.rate_of(result))


def _figure(result: Result, name: str) -> str:
    return f"{figure(_metrics(result), name)} {LABELS[name]}"


def _how_sure(name: str, best: list[Result], second: list[Result], other: str) -> str:
    ours, theirs = _metrics(best[-1]), _metrics(second[-1])
    if name == "max_batch_size":
        return f"Next: {other}, at {figure(theirs, name)}. Each is within its search's tolerance."
    found = Difference(log_costs(second), log_costs(best))
    if name != "speedup" and found.has_interval:
        ratio = f"{figure(found.metrics, 'speedup')} times as fast as {other}"
        if verdict(found.metrics) == "faster":
            return f"Sure: {ratio}."
        return f"Cannot tell: {ratio}; {found.what_would_settle_it()}."
    ratio = f"{ours[name] / (theirs[name] or ours[name] or 1):.2f} times as fast as {other}"
    is_apart = ours.get(f"{name}_low", 0) > theirs.get(f"{name}_high", float("inf"))
    if name == "speedup":
        return f"{'Sure' if is_apart else 'Cannot tell'}: {ratio}."
    lead = "Unconfirmed" if is_apart else "Cannot tell"
    return f"{lead}: {ratio}, in one process. timing.processes=5 would test it."
