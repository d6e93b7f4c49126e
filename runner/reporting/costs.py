"""Views of what the same work costs on several machines, or at several prices."""

from collections.abc import Sequence

from runner import stats
from runner.metric import number
from runner.reporting import naming, tables
from runner.reporting.groups import grouped, groups_of
from runner.reporting.tables import Table
from runner.reporting.view import View
from runner.result import Result

_NOTE = f"The cheapest comes first. The prices must be in one currency. {tables.INTERVAL_NOTE}"


def across_machines(results: Sequence[Result]) -> Table | None:
    """For each model and work, a row for each machine and price, with its cheapest setting."""
    rows = []
    for groups in grouped(groups_of(results), lambda group: group.work).values():
        jobs = [job for group in groups for setting in group.settings for job in setting.results]
        priced = [job for job in jobs if View(job).cost.name in View(job).metrics]
        offers = grouped(priced, lambda job: (naming.machine_of(job), _price(job)))
        if len(offers) < 2:
            continue
        cheapest = sorted((min(own, key=_cost) for own in offers.values()), key=_cost)
        labels = naming.short_labels(naming.configs(cheapest), without="hardware.price_per_hour")
        for job, label in zip(cheapest, labels, strict=True):
            subject = [groups[0].model, groups[0].workload, naming.machine_of(job)]
            figures = [number(_price(job)), job.facts.winner or label, View(job).cost_in_words]
            rows.append([*subject, *figures, _against(job, cheapest[0])])
    header = ["model", "workload", "machine", "price an hour", "setting", "cost", "verdict"]
    return Table(header, rows, [_NOTE], is_prose=True) if rows else None


def _against(job: Result, cheapest: Result) -> str:
    if job is cheapest:
        return "cheapest"
    name = View(job).cost.name
    own, lowest = (stats.interval_of(View(one).metrics, name) for one in (job, cheapest))
    if own and lowest and own[0] > lowest[1]:
        return f"{number(_cost(job) / _cost(cheapest))} times the cheapest"
    return "cannot be told from the cheapest"


def _price(result: Result) -> float:
    return float(result.config["hardware"]["price_per_hour"])


def _cost(result: Result) -> float:
    view = View(result)
    return view.metrics[view.cost.name]
