import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

from runner import stats
from runner.bench import Bench
from runner.execution import speedup, summary
from runner.job import Timing
from runner.result import Measurement


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def make_bench(timing, durations, **more):
    clock, durations = Clock(), iter(durations)

    def call(_):
        clock.now += next(durations)

    return Bench(timing, call, lambda *_: {"items": 1}, clock=clock, **more), clock


def pooled(*processes):
    parts = [Measurement(samples={k: [v] for k, v in samples.items()}) for samples in processes]
    return summary.pool(parts)


def runs_of(*latencies):
    return {"latency_ms": list(latencies), "run_ms": list(latencies), "items": [1] * len(latencies)}


@pytest.mark.parametrize(
    ("steps", "ttft_ms", "inter_token_ms"),
    [
        ([1] * 11, 200, 10),
        ([1], 200, None),
        ([1, 4, 4], 200, 2.5),
        ([3, 2], 200, 5),
        ([3], 200, None),
        ([0, 1, 0, 1], 210, 20),
    ],
)
def test_first_token_and_later_ones_are_timed_apart(steps, ttft_ms, inter_token_ms):
    bench, clock = make_bench(Timing(runs=1), [])

    def generate(_):
        for step, tokens in enumerate(steps):
            clock.now += 0.01 if step else 0.2
            bench.on_step(tokens)

    bench.call = generate
    metrics = pooled(bench.run([None])).metrics
    assert metrics["ttft_ms"] == pytest.approx(ttft_ms)
    assert metrics.get("inter_token_ms") == pytest.approx(inter_token_ms)


@pytest.mark.parametrize("warmup", [1, None])
def test_the_warm_up_is_in_no_statistic(warmup):
    bench, _ = make_bench(Timing(warmup=warmup, runs=3), [5, 1, 1, 1])
    bench.warm_up([None], after_first=lambda: None)
    metrics = pooled(bench.run([None])).metrics
    assert metrics["latency_max_ms"] == metrics["latency_mean_ms"] == 1000
    assert metrics["items_per_s"] == 1


def test_one_short_batch_is_warmed_for_a_second():
    bench, clock = make_bench(Timing(), [0.25] * 99)
    bench.warm_up([None], after_first=lambda: None)
    assert clock.now == 1


def test_the_time_includes_the_wait_for_the_device_and_no_earlier_work():
    bench, clock = make_bench(Timing(runs=1), [])
    queued = [7.0]

    def synchronize():
        while queued:
            clock.now += queued.pop()

    bench.call, bench.synchronize = lambda _: queued.append(2.0), synchronize
    assert bench.run([None])["latency_ms"] == [2000]


def test_a_number_of_runs_is_exact_whatever_the_time():
    bench, _ = make_bench(Timing(runs=7, max_seconds=1), [10] * 99)
    assert len(bench.run([None, None])["latency_ms"]) == 14


def test_the_stopping_rule_costs_no_more_for_each_run_where_there_are_very_many(monkeypatch):
    bench, clock = make_bench(Timing(max_seconds=3), [1e-4] * 40_000)
    read = []
    monkeypatch.setattr("runner.bench.is_steady", lambda run_ms: read.append(len(run_ms)))
    runs = len(bench.run([None])["run_ms"])
    assert 0 < sum(read) / runs < 250
    assert 3 <= clock.now < 3.03


def test_open_ended_runs_stop_when_steady_or_out_of_time():
    steady, _ = make_bench(Timing(max_seconds=60), [1] * 99)
    assert len(steady.run([None])["run_ms"]) == 5
    noisy, _ = make_bench(Timing(max_seconds=20), [1, 1, 1, 5] * 99)
    found = pooled(noisy.run([None]))
    assert found.metrics["runs"] == 12
    assert found.metrics["steady"] == 0
    assert "Unsteady" in found.warnings[0]


def test_one_call_has_no_interval_and_says_so():
    found = pooled(runs_of(10))
    assert not [name for name in found.metrics if name.endswith(("_low", "_high"))]
    assert "no interval" in found.warnings[0]


def test_one_run_of_many_calls_has_an_interval():
    metrics = pooled(runs_of(10, 11, 12, 9) | {"run_ms": [42]}).metrics
    assert metrics["items"] == 4
    assert metrics["items_per_s_low"] < 4 / 0.042 < metrics["items_per_s_high"]


@pytest.mark.parametrize(("count", "tails"), [(63, []), (64, [90]), (661, [90, 95])])
def test_a_tail_is_quoted_only_where_the_samples_bear_it(count, tails):
    metrics = pooled(runs_of(*range(1, count + 1))).metrics
    assert [rank for rank in (90, 95, 99) if f"latency_p{rank}_ms" in metrics] == tails


def test_with_several_processes_the_process_is_the_sample():
    found = pooled(runs_of(*[100] * 50), runs_of(*[120] * 50))
    assert len(found.samples["latency_ms"]) == 2
    assert found.metrics["latency_mean_ms_low"] < 100 < 120 < found.metrics["latency_mean_ms_high"]


@given(st.lists(st.floats(0.01, 1e5), min_size=2, max_size=80))
def test_every_interval_holds_its_figure(latencies):
    metrics = pooled(runs_of(*latencies)).metrics
    for name in ("latency_p50_ms", "latency_mean_ms", "items_per_s"):
        assert 0 < metrics[f"{name}_low"] <= metrics[name] <= metrics[f"{name}_high"]


def test_the_speedup_interval_holds_under_drift_and_differences_between_processes():
    noise, hits = random.Random(0), 0

    def process(cost, drift):
        own = noise.lognormvariate(0, 0.08)
        return [[cost * drift * own * noise.lognormvariate(0, 0.05)] for _ in range(4)]

    for _ in range(400):
        drifts = [noise.uniform(1, 3) for _ in range(5)]
        old, new = ([process(cost, drift) for drift in drifts] for cost in (150, 100))
        found = speedup.of_rounds(old, new)
        hits += found["speedup_low"] <= 1.5 <= found["speedup_high"]
    assert 0.92 <= hits / 400 <= 0.98


@pytest.mark.parametrize("degrees", [*range(1, 13), 30, 1000])
def test_the_t_quantile_is_scipys(degrees):
    assert stats.t_quantile(degrees) == pytest.approx(scipy_stats.t.ppf(0.975, degrees), abs=1e-3)


def test_five_matches_of_five_show_only_48_percent():
    found = stats.share_of_groups("rate", [1] * 5, [1] * 5)
    assert found == {"rate": 1, "rate_low": pytest.approx(0.478, abs=1e-3), "rate_high": 1}


@given(st.integers(1, 60), st.integers(0, 60))
def test_a_plain_rate_has_clopper_and_pearsons_interval(hits, misses):
    found = stats.share_of_groups("rate", [1] * hits + [0] * misses, [1] * (hits + misses))
    expected = scipy_stats.binomtest(hits, hits + misses).proportion_ci(method="exact")
    assert (found["rate_low"], found["rate_high"]) == pytest.approx(tuple(expected), abs=1e-6)


def test_tokens_that_miss_together_widen_the_interval():
    spread = stats.share_of_groups("rate", [45] * 100, [50] * 100)
    together = stats.share_of_groups("rate", [50] * 90 + [0] * 10, [50] * 100)
    assert spread["rate"] == together["rate"] == 0.9
    assert together["rate_low"] < 0.83 < 0.86 < spread["rate_low"]
