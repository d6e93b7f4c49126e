"""What a tune knows of one setting: its figures, the bounds that it misses, and why it is out."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from runner.job import Job
from runner.metric import lookup, number
from runner.result import Status
from runner.schema import size_in_bytes
from runner.workloads import gate
from runner.workloads.tune.space import describe

if TYPE_CHECKING:
    from runner.workloads.tune import Tune

# Results store the held-out validation as "proof".
SAMPLE, SEARCH, VALIDATION = "sample", "search", "proof"
AGREEMENT = ("top1_agreement", "top1_agreement_low", "top1_agreement_high")
_SHOWN = ("speedup", "top1_agreement", "items_per_s", "output_tokens_per_s", "latency_p50_ms")


class Outcome(NamedTuple):
    """Why a candidate is out."""

    reason: str
    status: Status = "ok"  # of the trial that ended it; `timeout` too where none had time


class Miss(NamedTuple):
    bound: Literal["agreement", "latency", "memory"]
    excess: float  # as a share of the bound
    text: str


@dataclass(eq=False)
class Candidate:
    job: Job
    tune: Tune
    stage: str = "not run"  # the last one that it reached
    rates: dict[str, list[float]] = field(default_factory=dict)  # by stage
    metrics: dict[str, float] = field(default_factory=dict)
    observed: dict[str, Any] = field(default_factory=dict)
    outcome: Outcome | None = None
    verdict: gate.Verdict | None = None  # of its validation, where there is a bound
    seconds: float = 0.0
    setup_s: float = 0.0  # what its first trial took, if that was its engine's first

    def rate(self, stage: str) -> float:
        return geometric_mean(self.rates[stage])

    @property
    def speedup(self) -> float:
        return self.metrics.get("speedup", 0.0)

    @property
    def agreement(self) -> dict[str, float]:
        return {name: self.metrics[name] for name in AGREEMENT if name in self.metrics}

    @property
    def memory_bytes(self) -> float | None:
        if str(self.observed.get("device")).startswith("cuda"):
            return self.metrics.get(
                "peak_cuda_reserved_bytes", self.metrics.get("server_gpu_bytes")
            )
        return self.metrics.get("peak_rss_bytes")

    @property
    def misses(self) -> list[Miss]:
        misses, metrics, tune = [], self.metrics, self.tune
        if miss := self._missed_agreement():
            misses.append(miss)
        latency, bound = metrics.get("latency_p50_ms", 0), tune.max_latency_ms or math.inf
        if latency > bound:
            text = f"latency is {number(latency)} ms, above {bound:g}"
            misses.append(Miss("latency", latency / bound - 1, text))
        if tune.max_memory and latency:
            peak, limit = self.memory_bytes, size_in_bytes(tune.max_memory)
            if peak is None:
                misses.append(Miss("memory", 1e6, "memory cannot be read"))
            elif peak > limit:
                text = f"memory is {lookup('memory_bytes').format(peak)}, above {tune.max_memory}"
                misses.append(Miss("memory", peak / limit - 1, text))
        return misses

    def _missed_agreement(self) -> Miss | None:
        metrics, bound = self.metrics, self.tune.min_agreement
        if not bound or "top1_agreement" not in metrics:
            return None
        excess = max(0.0, 1 - metrics["top1_agreement"] / bound)
        if self.verdict:
            return None if self.verdict.passed else Miss("agreement", excess, self.verdict.reason)
        # Before the validation, a sample can only show that the bound is out of reach.
        if metrics.get("top1_agreement_high", 1) < bound:
            return Miss("agreement", excess, gate.shortfall(metrics, bound))
        return None

    @property
    def agrees(self) -> bool:
        return all(miss.bound != "agreement" for miss in self.misses)

    @property
    def excess(self) -> float:
        return sum(miss.excess for miss in self.misses)

    def missed(self) -> str:
        return "; ".join(miss.text for miss in self.misses)

    def row(self) -> dict[str, Any]:
        reason, status = self.outcome or Outcome("")
        names = [name + end for name in _SHOWN for end in ("", "_low", "_high")]
        row = {"candidate": describe(self.job), "stage": self.stage}
        row["outcome"] = reason if status == "ok" else f"{status}: {reason}"
        figures = {name: self.metrics[name] for name in names if name in self.metrics}
        memory = {"memory_bytes": self.memory_bytes} if self.memory_bytes else {}
        return row | figures | memory | {"seconds": round(self.seconds, 1)}
