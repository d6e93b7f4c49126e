"""Times: drift, slow spells, unlucky processes, queues, and rules for stopping early."""

import heapq
import math
from functools import cache, partial

import numpy as np
from scipy.signal import lfilter

from benchmarks.coverage_cases.case import Case, Metrics, Random
from runner import bench
from runner.config.compose import compose_jobs
from runner.confirm import sequential
from runner.execution import speedup, summary
from runner.reporting import confirmation
from runner.reporting.difference import DRIFT, Difference, Verdict
from runner.result import Measurement
from runner.workloads.load_test import figures, keys, traffic

_CALLS = 20  # in a run


def spells(random: Random, count: int, share: float, length: int) -> np.ndarray:
    """Whether each call is in a slow spell. Those take this share, and have this mean length."""
    is_slow, flags = random.random() < share, []
    while len(flags) < count:
        flags += [is_slow] * random.geometric(
            1 / length if is_slow else share / (1 - share) / length
        )
        is_slow = not is_slow
    return np.array(flags[:count])


def machine(random: Random, count: int) -> np.ndarray:
    """Each call's slowdown: 5% of noise, 3% of drift, and spells of 5 calls at 1.5 times."""
    memory = 1 - 1 / _CALLS
    steps = random.normal(0, 0.03 * math.sqrt(1 - memory**2), count)
    drift = lfilter([1], [1, -memory], steps, zi=[memory * random.normal(0, 0.03)])[0]
    noise = random.normal(0, 0.05, count)
    return np.exp(drift + noise) * np.where(spells(random, count, 0.1, 5), 1.5, 1)


def luck(random: Random) -> float:
    """Of a process: 5% of noise, and one in ten is a fifth slower."""
    return random.lognormal(0, 0.05) * (1.2 if random.random() < 0.1 else 1)


def _figures(processes: list[np.ndarray]) -> Metrics:
    """Takes each process's latencies, with a row for each run."""
    samples = {
        "latency_ms": [runs.ravel().tolist() for runs in processes],
        "run_ms": [runs.sum(1).tolist() for runs in processes],
        "items": [[1] * runs.size for runs in processes],
    }
    return summary.figures(samples, None)


def _runs(random: Random, count: int) -> np.ndarray:
    return machine(random, count * _CALLS).reshape(count, _CALLS) * np.linspace(15, 30, _CALLS)


def one_process(random: Random, runs: int) -> Metrics:
    return _figures([_runs(random, runs)])


def until_steady(random: Random, limit: int) -> Metrics:
    runs = _runs(random, limit)
    if limit > 1000:  # for the truth
        return _figures([runs])
    run_ms = runs.sum(1).tolist()
    count = next((n for n in range(1, limit) if bench.is_steady(run_ms[:n])), limit)
    return _figures([runs[:count]])


def processes(random: Random, count: int) -> Metrics:
    return _figures([luck(random) * _runs(random, 3) for _ in range(count)])


def rounds(random: Random, count: int) -> Metrics:
    old, new = [], []
    for _ in range(count):
        shared = random.uniform(1, 3)
        old.append((1.5 * shared * luck(random) * _runs(random, 3).sum(1, keepdims=True)).tolist())
        new.append((shared * luck(random) * _runs(random, 3).sum(1, keepdims=True)).tolist())
    return speedup.of_rounds(old, new)


def commands(random: Random, count: int) -> Metrics:
    def log_costs(cost: float, noise: float) -> list[float]:
        command = cost * random.lognormal(0, DRIFT / math.sqrt(2))
        return [math.log(command * luck(random)) + random.normal(0, noise) for _ in range(count)]

    return Difference(log_costs(1.5, 0.1), log_costs(1, 0.01)).metrics


def confirm(random: Random, budget: int) -> Metrics:
    """Stops at the first verdict, and runs again up to twice. The true gap is small."""
    costs = {confirmation.Key("fast"): 1.0, confirmation.Key("slow"): 1.05}
    timed: dict[confirmation.Key, list[speedup.Costs]] = {key: [] for key in costs}
    for count in range(1, 3 * budget + 1):
        shared = random.uniform(1, 2)
        for key, cost in costs.items():
            timed[key].append([[shared * cost * luck(random)]])
        attempt = None if count % budget else count // budget
        best, rival = sequential.standings(dict.fromkeys(costs, ""), timed, attempt)
        if rival.verdict is not Verdict.UNCLEAR:
            break
    if best.key.result_id == "fast":
        return rival.metrics
    return {f"speedup{a}": 1 / rival.metrics[f"speedup{b}"] for a, b in _MIRRORED}


_MIRRORED = (("", ""), ("_low", "_high"), ("_high", "_low"))
_OBJECTIVE_MS = 400


@cache
def _load_keys() -> keys.LoadKeys:
    given = ("optimization=server", "optimization.url=http://127.0.0.1:1")  # it is never called
    return keys.of(compose_jobs(["workload=load_test", *given])[0])


def _load(runs: list[tuple[np.ndarray, np.ndarray]], rate: float | None = None) -> Metrics:
    """Takes each process's due times and latencies. With no rate, it is a closed loop."""
    parts = []
    for due, latency in runs:
        samples = {"due_ms": due, "latency_ms": latency, "met": 1 * (latency <= _OBJECTIVE_MS)}
        samples["duration_ms"] = (due + latency).max(keepdims=True)
        if rate:
            samples["duration_ms"] = samples["duration_ms"].clip(len(due) / rate * 1000)
        metrics = {"schedule_lag_max_ms": 0.0} if rate else {}
        lists = {name: [values.tolist()] for name, values in samples.items()}
        parts.append(Measurement(samples=lists, metrics=metrics))
    return figures.pool(parts, _load_keys()).metrics


def _bursty(random: Random, count: int) -> np.ndarray:
    return random.lognormal(4.6, 0.3, count) * np.where(spells(random, count, 0.05, 10), 5, 1)


def bursts(process_count: int, random: Random, count: int) -> Metrics:
    if count > 10_000 and process_count > 1:  # for the truth
        process_count = 600
    runs = []
    for _ in range(process_count):
        latency = _bursty(random, count // process_count)
        latency *= luck(random) if process_count > 1 else 1
        runs.append((latency.cumsum() - latency, latency))
    return _load(runs)


def queue(load: float, slots: int, random: Random, count: int) -> Metrics:
    """Poisson arrivals at this share of the capacity, at a server that starts idle."""
    rate = load * slots * 10
    due = 1000 * np.array(
        list(traffic.schedule("poisson", rate, count, int(random.integers(2**32))))
    )
    free_at, ends = [0.0] * slots, []
    for arrival, service in zip(due, 100 * random.lognormal(-0.125, 0.5, count), strict=True):
        ends.append(max(arrival, heapq.heappop(free_at)) + service)
        heapq.heappush(free_at, ends[-1])
    return _load([(due, ends - due)], rate)


_SPEED = ("latency_mean_ms", "latency_p50_ms", "items_per_s")
_SHORT = (*_SPEED, "attainment", "goodput_per_s")
_LOAD = (*_SHORT, "latency_p90_ms", "latency_p95_ms", "latency_p99_ms")
CASES = [
    Case("One process, with noise, drift and slow spells", one_process, _SPEED, (1, 2, 5, 30),
         "runs", large=10_000),
    Case("The same, until it is steady", until_steady, _SPEED, (60,), "runs at most", large=10_000),
    Case("Processes that differ by 5%, and one in ten by 20% more", processes, _SPEED, (2, 5, 10),
         "processes", large=4000),
    Case("An agreement of such processes", rounds, ("speedup",), (2, 5), "rounds",
         {"speedup": 1.5}),
    Case("`compare`, with one side far noisier", commands, ("speedup",), (2, 5), "processes",
         {"speedup": 1.5}),
    Case("`confirm`, stopped at its first verdict, on a gap of 5%", confirm, ("speedup",), (3, 10),
         "rounds a budget", {"speedup": 1.05}),
    Case("A load test with 5% of its requests in bursts of 10, at 5 times the latency",
         partial(bursts, 1), _LOAD, (20, 100, 500, 5000, 15_000), "requests", large=400_000),
    Case("The same in 3 processes", partial(bursts, 3), _LOAD, (1500,), "requests", large=200_000),
    Case("A queue at 20% of its capacity", partial(queue, 0.2, 1), _SHORT, (20, 100), "requests"),
    Case("A queue at 50%", partial(queue, 0.5, 1), _SHORT, (20, 500), "requests"),
    Case("A queue at 80%", partial(queue, 0.8, 1), _LOAD, (20, 500, 2000), "requests",
         large=400_000),
    Case("A queue at 75% of 8 slots", partial(queue, 0.75, 8), _SHORT, (20, 100, 500), "requests"),
    Case("A queue at 150%", partial(queue, 1.5, 1), ("items_per_s",), (20, 100, 500), "requests",
         {"items_per_s": 10}),
]  # fmt: skip
