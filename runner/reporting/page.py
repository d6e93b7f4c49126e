"""report.html: one file that needs no network. The template escapes every text."""

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from runner.reporting import charts, grids, naming, plots, ranking, tables
from runner.reporting.tables import Table
from runner.result import Result


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    options = {"trim_blocks": True, "lstrip_blocks": True, "autoescape": True}
    return jinja2.Environment(loader=loader, **options).get_template("page.html")  # type: ignore[arg-type]


def render(results: Sequence[Result], skipped: Sequence[str] = ()) -> str:
    ran = [result for result in results if result.status == "ok"]
    subjects = ranking.grouped(ran, ranking.subject)
    has_machines = len({machine for *_, machine in subjects}) > 1
    sections = [
        (", ".join(subject if has_machines else subject[:2]).removeprefix("-, "), drawn)
        for subject, some in subjects.items()
        if (drawn := plots.of_group(some))
    ]
    by_workload = ranking.grouped(results, lambda result: result.config["workload"]["name"])
    more = {
        "Largest batch": grids.search(by_workload.get("batch_search", [])),
        "Training": grids.training(by_workload.get("training", [])),
    }
    for result in filter(tables.has_candidates, results):
        title = f"Candidates for {naming.model_label(result.config['model'])}, {result.started_at}"
        more[title] = tables.candidates(result)
    return _template().render(
        summary=_summary(results),
        best=ranking.best_settings(results),
        detail=tables.detail(ran[0]) if len(results) == len(ran) == 1 else None,
        sections=sections,
        grids={title: table for title, table in more.items() if table},
        # A table for each workload, since each has its own settings and figures.
        jobs={name: _jobs(some, results) for name, some in by_workload.items()},
        not_run=_not_run(results),
        warnings=tables.warnings(results),
        skipped=skipped,
        environment=tables.environment(results),
        frame=charts,
        colours=plots.COLOURS,
    )


def _summary(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results).most_common()
    days = sorted({result.started_at[:10] for result in results})
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts)
    when = " to ".join(dict.fromkeys((days[0], days[-1])))
    return f"{len(results):,} job{'s' * (len(results) > 1)} ({statuses}), {when}"


def _jobs(some: Sequence[Result], results: Sequence[Result]) -> Table:
    """Numbered as in the whole report."""
    numbers = {id(result): str(number) for number, result in enumerate(results, 1)}
    table = tables.sweep(some)
    for row, result in zip(table.rows, some, strict=True):
        row[0] = numbers[id(result)]
    return table


def _not_run(results: Sequence[Result]) -> Table | None:
    if all(result.status == "ok" for result in results):
        return None
    rows = []
    numbers = {id(result): str(number) for number, result in enumerate(results, 1)}
    for name, some in ranking.grouped(results, lambda r: r.config["workload"]["name"]).items():
        for result, label in zip(some, naming.labels([r.config for r in some]), strict=True):
            if result.status != "ok":
                rows.append([numbers[id(result)], name, label, result.status, result.error or ""])
    return Table(["job", "workload", "setting", "status", "why"], rows)
