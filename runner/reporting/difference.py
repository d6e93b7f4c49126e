"""Tests whether one set of jobs is faster than another that ran at a different time."""

import enum
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance
from typing import Any

from runner import stats
from runner.execution import speedup
from runner.facts import Facts
from runner.result import Result, flatten
from runner.runtime.encoder import default_token_budget

# Extra variation between commands, which one job's back-to-back processes do not show.
DRIFT = 0.01
SAME_FACTOR = 1.03
_MAX_PROCESSES = 100
# Keys that do not identify a job, such as where it ran and how long it was timed.
_IGNORED_KEYS = (
    *("tracking.", "timing.", "data.", "output_dir", "resume", "dry_run", "profile"),
    *("hardware.python", "optimization.python", "workload.save_to", "workload.min_agreement"),
    *("workload.min_exact_match", "workload.max_score_drop", "hardware.price_per_hour"),
)
_WORK_UNITS = ("output_tokens", "flops", "bytes", "input_tokens", "items")


class Verdict(enum.StrEnum):
    """What a speedup's interval supports."""

    FASTER = "faster"
    SLOWER = "slower"
    SAME = f"the same within {SAME_FACTOR - 1:.0%}"
    UNCLEAR = "cannot tell"

    @classmethod
    def confirmed(cls, metrics: Mapping[str, float]) -> "Verdict":
        """Only interleaved rounds can show a tie. A gap of under 3% is one, however sure it is."""
        low, high = metrics.get("speedup_low", 0), metrics.get("speedup_high", math.inf)
        return cls.SAME if low >= 1 / SAME_FACTOR and high <= SAME_FACTOR else cls.of(metrics)

    @classmethod
    def of(cls, metrics: Mapping[str, float]) -> "Verdict":
        if metrics.get("speedup_low", 0) > 1:
            return cls.FASTER
        return cls.SLOWER if metrics.get("speedup_high", math.inf) < 1 else cls.UNCLEAR


def setting_of(result: Result, with_texts: bool = True) -> str:
    """A key shared by jobs with the same model, settings and texts, on any machine."""
    # A job that failed has observed nothing, and is paired with neither that nor its texts.
    facts = result.facts if with_texts else Facts()
    flat = flatten(result.config | {"workload": workload_keys(result.config["workload"], facts)})
    settings = {k: v for k, v in flat.items() if v is not None and not k.startswith(_IGNORED_KEYS)}
    return json.dumps([settings, with_texts and facts.data_sha256], sort_keys=True)


def workload_keys(given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
    """The workload's keys, with the length, the beams and the batches that a null one stood for."""
    keys = dict(given)
    if default := keys.pop("default_new_tokens", None):
        keys["new_tokens"] = keys.get("new_tokens") or default
    if "num_beams" in keys and keys["num_beams"] is None:
        keys["num_beams"] = facts.decoding.get("num_beams", 1)
    if "token_budget" in keys and keys["token_budget"] is None:
        keys["token_budget"] = default_token_budget(facts.is_cuda)
    return keys


def log_costs(results: Sequence[Result]) -> list[float]:
    """Returns each process's log of the median run time per unit of work.

    A load test's is that of a request, or where it found a rate, of the time between two.
    """
    costs = []
    for result in results:
        if rate := result.metrics.get("max_rate_per_s"):
            costs.append(-math.log(rate))
        elif "find_rate" in result.config["workload"] and result.metrics.get("gate_passed", 1):
            processes = result.samples.get("latency_ms", ())
            costs += [math.log(median(latencies)) for latencies in processes if latencies]
        samples = result.side("candidate").samples or result.samples
        unit = next((name for name in _WORK_UNITS if name in samples), "")
        for process in range(len(samples.get("run_ms", ()))):
            runs = [sum(turns) for turns in speedup.costs(samples, unit, process)]
            if runs and min(runs) > 0:
                costs.append(math.log(median(runs)))
    return costs


@dataclass(frozen=True)
class Difference:
    """Compares two sides' `log_costs`. A speedup above 1 means that the second is faster.

    Their processes are not paired as those of a round are, so the margin is Welch's.
    """

    first: Sequence[float]
    second: Sequence[float]

    @property
    def gap(self) -> float:
        """The logarithm of the speedup."""
        return fmean(self.first) - fmean(self.second)

    @property
    def has_interval(self) -> bool:
        return min(len(self.first), len(self.second)) > 1

    @property
    def metrics(self) -> dict[str, float]:
        margin = self._margin(len(self.first), len(self.second)) if self.has_interval else math.inf
        return speedup.from_log(self.gap, margin)

    def _margin(self, first: int, second: int) -> float:
        """The half-width of Welch's interval, given these numbers of processes on each side."""
        a, b = variance(self.first) / first, variance(self.second) / second
        spread = a**2 / (first - 1) + b**2 / (second - 1)
        degrees = max(1, int((a + b) ** 2 / spread + 1e-9)) if spread else first + second - 2
        return math.hypot(stats.t_quantile(degrees) * math.sqrt(a + b), 1.96 * DRIFT)

    def hint(self) -> str:
        """Says what would settle an unclear verdict."""
        if not self.has_interval:
            return "one process shows no spread: add --confirm, or timing.processes=5"
        for count in range(min(len(self.first), len(self.second)) + 1, _MAX_PROCESSES + 1):
            if self._margin(count, count) < abs(self.gap):
                return f"if this gap is real, about timing.processes={count} would show it"
        return "a gap this small needs interleaved runs: add --confirm"
