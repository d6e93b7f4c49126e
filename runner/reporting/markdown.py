"""Renders report.md, escaping whatever a user or a model wrote."""

import html
import re
from collections.abc import Sequence
from typing import Any

from runner.metric import ABSENT
from runner.reporting import grids, naming, tables
from runner.reporting.tables import Table
from runner.result import Result, flatten
from runner.system.progress import printable

_MAX_OUTPUTS = 32
# Markdown syntax, and what would become a link: a URL, or a bracket followed by a target.
_SYNTAX = re.compile(r"[\\`*|~$#@]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|:(?=//)|(?<=www)\.")


def escape(text: str) -> str:
    text = _SYNTAX.sub(r"\\\g<0>", html.escape(text, quote=False))
    return "<br>".join(map(printable, text.splitlines()))


def render(table: Table) -> str:
    lines = [map(escape, table.header), ["---"] * len(table.header)]
    lines += [map(escape, row) for row in table.rows]
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([body, *map(escape, table.notes)])


def report(results: Sequence[Result]) -> str:
    parts = ["# Benchmark report", render(grids.overview(results))]
    if warnings := tables.warnings(results):
        parts += ["## Warnings", "\n".join(f"- {escape(warning)}" for warning in warnings)]
    labels = naming.labels(naming.configs(results))
    for index, (result, label) in enumerate(zip(results, labels, strict=True), 1):
        parts.append(f"## Job {index}: {escape(label)}")
        if result.error:
            parts.append(f"**{result.status}**: {escape(result.error)}")
        if result.trials:
            parts += ["### Trials", render(_trials(result))]
        if result.error:
            continue
        if len(results) > 1:
            parts.append(render(tables.detail(result)))
        parts += ["### What ran", render(_observed(result.observed))]
        if result.regressions:
            title = "Inputs whose score fell"
            if len(result.regressions) < result.metrics.get("regressed_items", 0):
                title += f" (the {len(result.regressions):,} that fell most)"
            parts += [f"### {title}", render(_records(result.regressions))]
        if result.outputs:
            title = "Texts that changed" if "changed_items" in result.metrics else "Outputs"
            # A comparison lists every pair; a plain job's outputs are only a sample to look at.
            shown = result.outputs if "speedup" in result.metrics else result.outputs[:_MAX_OUTPUTS]
            title += f" (the first {len(shown)})" if len(shown) < len(result.outputs) else ""
            parts += [f"### {title}", render(_records(shown))]
    return "\n\n".join([*parts, "## Environment", render(tables.environment(results))]) + "\n"


def _trials(result: Result) -> Table:
    if tables.has_rates(result):
        return tables.rates(result)
    return tables.candidates(result) if tables.has_candidates(result) else _records(result.trials)


def _observed(values: dict[str, Any]) -> Table:
    return Table(["", "observed"], [[k, tables.cell(k, v)] for k, v in flatten(values).items()])


def _records(outputs: list[dict[str, Any]]) -> Table:
    header = list(dict.fromkeys(key for row in outputs for key in row))
    return Table(
        header, [[tables.cell(key, row.get(key, ABSENT)) for key in header] for row in outputs]
    )
