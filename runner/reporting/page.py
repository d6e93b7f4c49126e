"""report.html: one file that needs no network. The template escapes every text."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from runner.reporting import (
    charts,
    confirmation,
    costs,
    decisions,
    grids,
    groups,
    naming,
    plots,
    ranking,
    tables,
)
from runner.reporting.groups import grouped
from runner.reporting.tables import Table
from runner.result import Result


@functools.cache
def _template() -> jinja2.Template:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, trim_blocks=True, lstrip_blocks=True, autoescape=True)


def render(results: Sequence[Result], skipped: Sequence[str] = ()) -> str:
    everything, results = results, confirmation.jobs_of(results)
    ran = [result for result in results if result.status == "ok"]
    subjects = grouped(itertools.filterfalse(groups.is_in_decision, ran), groups.subject)
    has_machines = len({machine for *_, machine in subjects}) > 1
    sections = [
        (", ".join(subject if has_machines else subject[:2]).removeprefix("-, "), figures)
        for subject, group in subjects.items()
        if (figures := plots.of_group(group))
    ]
    by_workload = grouped(results, lambda result: result.config["workload"]["name"])
    numbers = {id(result): str(number) for number, result in enumerate(results, 1)}
    extra_tables = {
        "Confirmations": tables.confirmations(everything),
        "Largest batch": grids.search(by_workload.get("batch_search", [])),
        "Training": grids.training(by_workload.get("training", [])),
    }
    for result in filter(tables.has_candidates, results):
        title = f"Candidates for {naming.model_label(result.config['model'])}, {result.started_at}"
        extra_tables[title] = tables.candidates(result)
    for result in results:
        if result.regressions:
            title = f"Inputs whose score fell in job {numbers[id(result)]}"
            extra_tables[title] = tables.regressions(result)
    for result in filter(tables.has_rates, results):
        extra_tables[f"Rates that job {numbers[id(result)]} tried"] = tables.rates(result)
    return _template().render(
        summary=_summary(results or everything),
        decisions=decisions.of(results),
        best=ranking.best_settings(everything),
        costs=costs.across_machines(results),
        detail=tables.detail(ran[0]) if len(results) == len(ran) == 1 else None,
        sections=sections,
        grids={title: table for title, table in extra_tables.items() if table},
        # A table for each workload, since each has its own settings and figures.
        jobs={
            name: tables.sweep(group, [numbers[id(r)] for r in group])
            for name, group in by_workload.items()
        },
        not_run=_not_run(by_workload, numbers),
        warnings=tables.warnings(results),
        skipped=skipped,
        environment=tables.environment(results),
        frame=charts,
    )


def _summary(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results).most_common()
    days = sorted({result.started_at[:10] for result in results})
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts)
    when = " to ".join(dict.fromkeys((days[0], days[-1])))
    return f"{len(results):,} {naming.plural('job', len(results))} ({statuses}), {when}"


def _not_run(by_workload: dict[str, list[Result]], numbers: dict[int, str]) -> Table | None:
    rows = []
    for name, group in by_workload.items():
        for result, label in zip(group, naming.labels([r.config for r in group]), strict=True):
            if result.status != "ok":
                rows.append([numbers[id(result)], name, label, result.status, result.error or ""])
    return Table(["job", "workload", "setting", "status", "why"], rows) if rows else None
