"""Plots one model's jobs in one workload. A plot with nothing to compare is left out."""

from collections.abc import Sequence
from typing import Any

from runner.metric import figure, lookup
from runner.reporting import charts, load, naming, tables
from runner.reporting.charts import X_PIXELS, Y_PIXELS, Bars, Chart, Point, Series
from runner.reporting.groups import grouped
from runner.reporting.view import View
from runner.result import Result

_MAX_BARS = 16


def of_group(results: Sequence[Result]) -> list[Chart | Bars]:
    if all(map(load.is_load_test, results)):
        return [*load.plots(results)]
    rate = View(results[0]).rate.name
    timed = [r for r in results if {rate, "latency_p50_ms"} <= View(r).metrics.keys()]
    plots: list[Chart | Bars | None] = []
    if timed:
        jobs = _Jobs(timed, rate)
        plots += [jobs.by_batch_size(rate), jobs.latency(), jobs.memory()]
    plots.append(_speed_and_agreement(results))
    return [plot for plot in plots if plot]


class _Jobs:
    def __init__(self, results: Sequence[Result], rate: str) -> None:
        self.rate, self.metrics = rate, [View(result).metrics for result in results]
        self._metric = results[0].metric
        configs = naming.configs(results)
        self.labels = naming.short_labels(configs)
        self.lines = naming.short_labels(configs, without="batch_size")
        self.sizes = [_batch_size(result) for result in results]

    def _value(self, index: int, name: str) -> tuple[float, tuple[float, float] | None]:
        metrics = self.metrics[index]
        unit = 2**20 if self._metric(name).unit == "bytes" else self._metric(name).scale
        return metrics[name] / unit, charts.interval(metrics, name, unit)

    def _series(self, points: dict[int, Point]) -> list[Series]:
        by_size = sorted(points, key=lambda index: self.sizes[index] or 0)
        lines = grouped(by_size, lambda index: self.lines[index])
        ranked = sorted(lines, key=lambda n: -max(self.metrics[i][self.rate] for i in lines[n]))
        return charts.limit_series([Series(n, [points[i] for i in lines[n]], True) for n in ranked])

    def by_batch_size(self, name: str) -> Chart | None:
        points = {}
        for index, size in enumerate(self.sizes):
            if size and name in self.metrics[index]:
                value, interval = self._value(index, name)
                tip = f"{self.labels[index]}: {figure(self.metrics[index], name)}"
                points[index] = Point(size, value, tip, interval)
        if len(sizes := {point.x for point in points.values()}) < 2:
            return None
        metric, series = self._metric(name), self._series(points)
        is_memory = metric.unit == "bytes"
        y_label = f"{metric.label} (MiB)" if is_memory else metric.label
        return Chart(
            f"{'Memory' if is_memory else 'Throughput'} against batch size",
            charts.logarithmic("batch size", list(sizes), X_PIXELS, own_ticks=True),
            charts.fitting(y_label, _ys(series), Y_PIXELS),
            series,
        )

    def latency(self) -> Chart | None:
        if len(self.metrics) < 2:
            return None
        points = {}
        for index, metrics in enumerate(self.metrics):
            x, x_range = self._value(index, self.rate)
            y, y_range = self._value(index, "latency_p50_ms")
            tip = f"{figure(metrics, 'latency_p50_ms')} ms at {figure(metrics, self.rate)}"
            points[index] = Point(x, y, f"{self.labels[index]}: {tip}", y_range, x_range)
        series, xs = self._series(points), [point.x for point in points.values()]
        return Chart(
            "Latency against throughput",
            charts.fitting(self._metric(self.rate).label, xs, X_PIXELS),
            charts.fitting(lookup("latency_p50_ms").label, _ys(series), Y_PIXELS),
            series,
        )

    def memory(self) -> Chart | Bars | None:
        on_gpu = all("peak_cuda_allocated_bytes" in metrics for metrics in self.metrics)
        name = "peak_cuda_allocated_bytes" if on_gpu else "peak_rss_bytes"
        if chart := self.by_batch_size(name):
            return chart
        pairs = zip(self.labels, self.metrics, strict=True)
        peaks = sorted((metrics[name], label) for label, metrics in pairs if metrics.get(name))
        if len(peaks) < 2:
            return None
        shown = peaks[:_MAX_BARS]
        title = f"Memory: {self._metric(name).label}"
        if len(peaks) > len(shown):
            title += f", the {_MAX_BARS} lowest"
        rows = [(label, peak / shown[-1][0], lookup(name).format(peak)) for peak, label in shown]
        return Bars(title, rows)


def _batch_size(result: Result) -> int | None:
    size = result.config["workload"].get("batch_size")
    is_fixed = isinstance(size, int) and size > 0 and "max_batch_size" not in result.metrics
    return size if is_fixed else None


def _ys(series: list[Series]) -> list[float]:
    """The y values to fit an axis to. Intervals are capped, or a wide one flattens the rest."""
    points = [point for line in series for point in line.points]
    return [y for p in points for y in (p.y, min(p.y_range[1], 1.3 * p.y) if p.y_range else p.y)]


def _speed_and_agreement(results: Sequence[Result]) -> Chart | None:
    labels = naming.short_labels(naming.configs(results))
    rows: list[tuple[str, dict[str, Any], str]] = []
    winners = {result.facts.winner for result in results}
    for result, label in zip(results, labels, strict=True):
        if tables.has_candidates(result):
            rows += [(t["candidate"], t, f" {t['outcome']}") for t in result.trials]
        else:
            rows.append((label, result.metrics, ""))
    series = []
    for label, metrics, outcome in rows:
        if {"speedup", "top1_agreement"} <= metrics.keys():
            speedup, agreement = figure(metrics, "speedup"), figure(metrics, "top1_agreement")
            tip = f"{label}: {speedup}x, {agreement}.{outcome}"
            x = 100 * metrics["top1_agreement"]
            x_range = charts.interval(metrics, "top1_agreement", 0.01)
            point = Point(x, metrics["speedup"], tip, charts.interval(metrics, "speedup"), x_range)
            series.append(Series(label, [point]))
    if not series:
        return None
    points = [Point(100, 1, "the baseline"), *(line.points[0] for line in series)]
    front = pareto_front(points)
    series.sort(key=lambda s: (s.name not in winners, s.points[0] not in front, -s.points[0].y))
    for winner in (line for line in series if line.name in winners):
        winner.name += " (won)"
    series = charts.limit_series([Series("baseline", points[:1]), *series])
    lows = [p.x_range[0] if p.x_range else p.x for p in points]
    return Chart(
        "Speed against agreement, with the Pareto front",
        charts.linear("top-1 agreement (%)", [*lows, 99, 100], X_PIXELS, from_zero=False),
        charts.linear("speedup over the baseline", _ys(series), Y_PIXELS),
        series,
        front,
    )


def pareto_front(points: Sequence[Point]) -> list[Point]:
    """Returns the points that no other dominates, from the largest x down."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (-point.x, -point.y)):
        if not front or point.y > front[-1].y:
            front.append(point)
    return front
