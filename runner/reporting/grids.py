"""Views of a sweep by two of its settings: the training and search grids, and batch_sizes.json."""

from collections.abc import Callable, Sequence

from runner.metric import ABSENT, figure
from runner.reporting import decisions, naming, tables
from runner.reporting.groups import is_in_decision
from runner.reporting.tables import Table
from runner.result import Result


def overview(results: Sequence[Result]) -> Table:
    """Chooses the table that a command prints."""
    if all(map(is_in_decision, results)) and not results[0].config.get("dry_run"):
        decision, *others = decisions.of(results)
        if not others:
            return decision.as_table()
    if len(results) == 1 and results[0].metrics:
        return tables.detail(results[0])
    return training(results) or tables.sweep(results)


def training(results: Sequence[Result]) -> Table | None:
    """A row for each model and context, and a column for each batch size."""
    kinds = {result.config["workload"]["name"] for result in results}
    if kinds != {"training"} or results[0].config.get("dry_run"):
        return None
    note = "Each cell: ms per token [95% interval], and peak memory. ~ marks an unsteady figure."
    return _grid(results, "batch_size", "batch {}", _cost, note)


def search(results: Sequence[Result]) -> Table | None:
    """A row for each model, and a column for each prompt length."""

    def cell(result: Result) -> str:
        if result.status != "ok":
            return result.status
        return f"{figure(result.metrics, 'max_batch_size')} ({result.facts.limited_by})"

    note = "Each cell: the largest batch, and what limits it."
    return _grid(results, "input_tokens", "{} tokens", cell, note) if results else None


def _grid(
    results: Sequence[Result],
    column_key: str,
    heading: str,
    cell: Callable[[Result], str],
    note: str,
) -> Table | None:
    settings = naming.settings([result.config for result in results])
    if not (column_values := settings.pop(column_key, None)):
        return None
    if len(set(cpus := [r.environment.get("cpu_model") for r in results]) - {None}) > 1:
        settings["machine"] = [cpu or ABSENT for cpu in cpus]
    cells: dict[tuple[str, ...], dict[str, str]] = {}
    for result, column, *row in zip(results, column_values, *settings.values(), strict=True):
        cells.setdefault(tuple(row), {})[column] = cell(result)
    columns = list(dict.fromkeys(column_values))
    rows = [[*row, *(values.get(key, ABSENT) for key in columns)] for row, values in cells.items()]
    return Table([*settings, *map(heading.format, columns)], rows, [note])


def _cost(result: Result) -> str:
    metrics = result.metrics
    if not metrics:
        return result.status
    on_gpu = "peak_cuda_allocated_bytes" in metrics
    memory = "peak_cuda_allocated_bytes" if on_gpu else "peak_rss_bytes"
    mark = "" if metrics.get("steady") else "~"
    return f"{mark}{figure(metrics, 'ms_per_token')}, {figure(metrics, memory)}"


def batch_sizes(results: Sequence[Result]) -> dict[str, dict[str, int]]:
    """{model: {length: batch}}. Any other setting that varies is added to the model's name."""
    searches = [result for result in results if "max_batch_size" in result.metrics]
    sizes: dict[str, dict[str, int]] = {}
    settings = naming.settings([result.config for result in searches])
    names = [naming.model_label(result.config["model"]) for result in searches]
    if len(set(settings.get("model", ()))) == len(set(names)):
        settings.pop("model", None)
    varied = {k: v for k, v in settings.items() if k != "input_tokens" and len(set(v)) > 1}
    for index, (result, name) in enumerate(zip(searches, names, strict=True)):
        key = " ".join([name, *(f"{k}={values[index]}" for k, values in varied.items())])
        length = str(result.facts.input_tokens)
        sizes.setdefault(key, {})[length] = int(result.metrics["max_batch_size"])
    return sizes
