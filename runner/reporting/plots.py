"""The plots of one model's jobs in one workload. Each is drawn only where it has a story."""

from collections.abc import Sequence
from typing import Any

from runner.metric import figure, lookup
from runner.reporting import charts, naming
from runner.reporting.charts import Bars, Chart, Point, Series
from runner.reporting.view import View
from runner.result import Result

COLOURS, _MOST_BARS = 8, 16
_ACROSS, _UP = (charts.LEFT, charts.RIGHT), (charts.BOTTOM, charts.TOP)


def of_group(results: Sequence[Result]) -> list[Chart | Bars]:
    rate = View(results[0]).rate.name
    timed = [r for r in results if {rate, "latency_p50_ms"} <= View(r).metrics.keys()]
    found: list[Chart | Bars | None] = []
    if timed:
        jobs = _Jobs(timed, rate)
        found += [jobs.by_batch_size(rate), jobs.latency(), jobs.memory()]
    found.append(_speed_and_agreement(results))
    return [plot for plot in found if plot]


class _Jobs:
    def __init__(self, results: Sequence[Result], rate: str) -> None:
        self.rate, self.metrics = rate, [View(result).metrics for result in results]
        self._metric = results[0].metric
        configs = [result.config for result in results]
        self.labels = naming.short_labels(configs)
        self.lines = naming.short_labels(configs, without="batch_size")
        self.sizes = [_batch_size(result) for result in results]

    def _value(self, index: int, name: str) -> tuple[float, tuple[float, float] | None]:
        metrics = self.metrics[index]
        unit = 2**20 if self._metric(name).unit == "bytes" else self._metric(name).scale
        return metrics[name] / unit, _range(metrics, name, unit)

    def _series(self, points: dict[int, Point]) -> list[Series]:
        lines: dict[str, list[int]] = {}
        for index in sorted(points, key=lambda index: self.sizes[index] or 0):
            lines.setdefault(self.lines[index], []).append(index)
        ranked = sorted(lines, key=lambda n: -max(self.metrics[i][self.rate] for i in lines[n]))
        return _few([Series(name, [points[i] for i in lines[name]], True) for name in ranked])

    def by_batch_size(self, name: str) -> Chart | None:
        points = {}
        for index, size in enumerate(self.sizes):
            if size and name in self.metrics[index]:
                value, interval = self._value(index, name)
                tip = f"{self.labels[index]}: {figure(self.metrics[index], name)}"
                points[index] = Point(size, value, tip, interval)
        if len(sizes := {point.x for point in points.values()}) < 2:
            return None
        is_memory = self._metric(name).unit == "bytes"
        series = self._series(points)
        return Chart(
            f"{'Memory' if is_memory else 'Throughput'} against batch size",
            charts.logarithmic("batch size", list(sizes), _ACROSS, own_ticks=True),
            charts.fitting(self._metric(name).label + " (MiB)" * is_memory, _ys(series), _UP),
            series,
        )

    def latency(self) -> Chart | None:
        if len(self.metrics) < 2:
            return None
        points = {}
        for index, metrics in enumerate(self.metrics):
            (x, across), (y, up) = (self._value(index, n) for n in (self.rate, "latency_p50_ms"))
            said = f"{figure(metrics, 'latency_p50_ms')} ms at {figure(metrics, self.rate)}"
            points[index] = Point(x, y, f"{self.labels[index]}: {said}", up, across)
        series = self._series(points)
        return Chart(
            "Latency against throughput",
            charts.fitting(
                self._metric(self.rate).label, [point.x for point in points.values()], _ACROSS
            ),
            charts.fitting(lookup("latency_p50_ms").label, _ys(series), _UP),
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
        shown = peaks[:_MOST_BARS]
        title = f"Memory: {self._metric(name).label}" + f", the {_MOST_BARS} lowest" * (
            len(peaks) > len(shown)
        )
        return Bars(
            title, [(text, peak / shown[-1][0], lookup(name).format(peak)) for peak, text in shown]
        )


def _batch_size(result: Result) -> int | None:
    size = result.config["workload"].get("batch_size")
    is_asked = isinstance(size, int) and size > 0 and "max_batch_size" not in result.metrics
    return size if is_asked else None


def _range(metrics: dict[str, Any], name: str, unit: float = 1) -> tuple[float, float] | None:
    low, high = metrics.get(f"{name}_low"), metrics.get(f"{name}_high")
    return None if low is None or high is None else (low / unit, high / unit)


def _ys(series: list[Series]) -> list[float]:
    """With their intervals, as far as one wide interval does not flatten the rest."""
    points = [point for one in series for point in one.points]
    return [y for p in points for y in (p.y, min(p.y_range[1], 1.3 * p.y) if p.y_range else p.y)]


def _few(series: list[Series]) -> list[Series]:
    """More lines than colours cannot be told apart, so the last are bare points."""
    if len(series) <= COLOURS:
        return series
    rest = [Point(p.x, p.y, p.tip) for one in series[COLOURS:] for p in one.points]
    return [*series[:COLOURS], Series(f"{len(series) - COLOURS} more", rest)]


def _speed_and_agreement(results: Sequence[Result]) -> Chart | None:
    labels = naming.short_labels([result.config for result in results])
    rows: list[tuple[str, dict[str, Any], str]] = []
    winners = {result.observed.get("winner") for result in results}
    for result, label in zip(results, labels, strict=True):
        if "winner" in result.observed or "nearest_miss" in result.observed:
            rows += [(t["candidate"], t, f" {t['outcome']}") for t in result.trials]
        else:
            rows.append((label, result.metrics, ""))
    series = []
    for label, found, outcome in rows:
        if {"speedup", "top1_agreement"} <= found.keys():
            tip = (
                f"{label}: {figure(found, 'speedup')}x, {figure(found, 'top1_agreement')}.{outcome}"
            )
            x, across = 100 * found["top1_agreement"], _range(found, "top1_agreement", 0.01)
            point = Point(x, found["speedup"], tip, _range(found, "speedup"), across)
            series.append(Series(label, [point]))
    if not series:
        return None
    points = [Point(100, 1, "the baseline"), *(one.points[0] for one in series)]
    front = pareto_front(points)
    series.sort(key=lambda s: (s.name not in winners, s.points[0] not in front, -s.points[0].y))
    for won in (line for line in series if line.name in winners):
        won.name += " (won)"
    series = _few([Series("baseline", points[:1]), *series])
    lows = [p.x_range[0] if p.x_range else p.x for p in points]
    return Chart(
        "Speed against agreement, with the Pareto front",
        charts.linear("top-1 agreement (%)", [*lows, 99, 100], _ACROSS, from_zero=False),
        charts.linear("speedup over the baseline", _ys(series), _UP),
        series,
        front,
    )


def pareto_front(points: Sequence[Point]) -> list[Point]:
    """Those that no other matches in both and beats in one, from the largest x down."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (-point.x, -point.y)):
        if not front or point.y > front[-1].y:
            front.append(point)
    return front
