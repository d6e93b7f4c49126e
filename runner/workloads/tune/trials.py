"""Runs a tune's trials within its time, and keeps what each candidate showed."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from runner import summary
from runner.errors import JobError
from runner.inputs import spool
from runner.job import Job, Timing
from runner.reporting.figures import figure, number
from runner.result import Measurement
from runner.schema import size_in_bytes
from runner.session import Session
from runner.workloads import encoder_fidelity, generation_fidelity
from runner.workloads.tune import Tune, samples, workers
from runner.workloads.tune.space import Space, changed, describe, value_of

SAMPLE, SEARCH, PROOF = "sample", "search", "proof"
NO_TIME = "too little time is left"
_TOKENS = {SAMPLE: 16, SEARCH: 32}
_SHOWN = ("speedup", "top1_agreement", "items_per_s", "output_tokens_per_s", "latency_p50_ms")


@dataclass(eq=False)
class Candidate:
    job: Job
    stage: str = "not run"  # the last one that it reached
    rates: dict[str, list[float]] = field(default_factory=dict)  # by stage
    metrics: dict[str, float] = field(default_factory=dict)
    observed: dict[str, Any] = field(default_factory=dict)
    outcome: str = ""  # why it is out; empty while it is in
    seconds: float = 0.0

    def rate(self, stage: str) -> float:
        return math.prod(self.rates[stage]) ** (1 / len(self.rates[stage]))

    @property
    def speedup(self) -> float:
        return self.metrics.get("speedup", 0.0)

    @property
    def lacked_time(self) -> bool:
        return self.outcome.startswith(("timeout", f"Not tried: {NO_TIME}"))

    @property
    def memory_bytes(self) -> float | None:
        on_gpu = str(self.observed.get("device")).startswith("cuda")
        return self.metrics.get("peak_cuda_reserved_bytes" if on_gpu else "peak_rss_bytes")

    def misses(self, tune: Tune) -> dict[str, float]:
        """Each bound that it misses, in words, and by what share of the bound."""
        found, metrics = {}, self.metrics
        # Before the proof, a sample can only show that the bound is out of reach.
        reach = metrics.get("top1_agreement" if self.stage == PROOF else "top1_agreement_high", 1)
        if reach < (least := tune.min_agreement or 0):
            said = f"agreement is {figure(metrics, 'top1_agreement')}, below {least * 100:g}%"
            found[said] = 1 - metrics["top1_agreement"] / least
        if (latency := metrics.get("latency_p50_ms", 0)) > (
            most := tune.max_latency_ms or math.inf
        ):
            found[f"latency is {number('', latency)} ms, above {most:g}"] = latency / most - 1
        if tune.max_memory and "latency_p50_ms" in metrics:
            peak, limit = self.memory_bytes, size_in_bytes(tune.max_memory)
            if peak is None:
                found["GPU memory cannot be read"] = 1e6
            elif peak > limit:
                found[f"memory is {number('_bytes', peak)}, above {tune.max_memory}"] = (
                    peak / limit - 1
                )
        return found

    def row(self) -> dict[str, Any]:
        figures = {
            k: v for k, v in self.metrics.items() if k.startswith(_SHOWN) and "thread" not in k
        }
        memory = {"memory_bytes": self.memory_bytes} if self.memory_bytes else {}
        head = {"candidate": describe(self.job), "stage": self.stage, "outcome": self.outcome}
        return head | figures | memory | {"seconds": round(self.seconds, 1)}


class Trials:
    def __init__(self, session: Session, space: Space) -> None:
        self.session, self.space = session, space
        self.candidates: list[Candidate] = []
        self.baseline = Candidate(space.baseline)
        self.ends_at = space.tune.budget_s  # of the search, in the job's seconds
        self._root, self.count = session.scratch, 0
        self._reference: dict[str, Any] = {}

    @property
    def rate_name(self) -> str:
        return "output_tokens_per_s" if self.space.generates else "items_per_s"

    @property
    def left_s(self) -> float:
        return self.ends_at - self.session.elapsed_s

    def lay_out(self, stage: str, texts: list[samples.Drawn]) -> None:
        """Each stage has a folder of its own, for its texts and the baseline's answers."""
        (self._root / stage).mkdir(exist_ok=True)
        spool.write_records(samples.in_file_order(texts), self._root / stage)

    @contextlib.contextmanager
    def at(self, stage: str, ends_at: float) -> Iterator[None]:
        self.session.scratch = self._root / stage
        try:
            with self.session.until(ends_at):
                yield
        finally:
            self.session.scratch = self._root

    def candidate(self, job: Job) -> Candidate:
        """One for each setting, however the search comes to it."""
        for known in self.candidates:
            if describe(known.job) == describe(job) and known.job.model == job.model:
                return known
        self.candidates.append(Candidate(job))
        return self.candidates[-1]

    def run(self, candidate: Candidate, stage: str, side: str | None) -> bool:
        """One trial, of which `side` keeps or compares the answers. False where it gave none."""
        job, start = self._job(candidate.job, stage), self.session.elapsed_s
        function = workers.try_generator if self.space.generates else workers.try_encoder
        self.count += 1
        name, doing = f"trial-{self.count:03}", f"trial {self.count}: {describe(job)}"
        try:
            with self.at(stage, self.ends_at):
                found = summary.pool([self.session.call(job, function, doing, side=side)])
                if side == "candidate":
                    found.metrics |= self._fidelity(found).metrics
        except JobError as error:
            if self.session.is_overdue:
                raise
            if error.status == "timeout":
                error = JobError("The search's share of workload.budget_s ran out.", "timeout")
            self.session.save_inner(name, job, Measurement(), error)
            if not candidate.rates or error.status != "timeout":
                candidate.outcome = f"{error.status}: {error}"
            return False
        finally:
            candidate.seconds += self.session.elapsed_s - start
        found.outputs = []
        self.session.save_inner(name, job, found)
        if side == "baseline":
            self._reference = found.observed
        candidate.rates.setdefault(stage, []).append(self._on_the_whole_file(job, found.metrics))
        if stage == SEARCH or SEARCH not in candidate.rates:
            candidate.stage, candidate.observed = stage, found.observed
            candidate.metrics = {k: v for k, v in candidate.metrics.items() if "agreement" in k}
            candidate.metrics |= found.metrics
        self._rate_against_baseline()
        return True

    def _on_the_whole_file(self, job: Job, metrics: dict[str, float]) -> float:
        """A trial's rate, without the padding that it has only because its texts are few.

        Sorted batches waste about as many tokens on few texts as on many, and each worker's anew.
        Left in, that would count against large batches and several workers.
        """
        padding = metrics.get("padding_share", 0) if value_of(job, "workload.sort_by_length") else 0
        share = metrics["items"] / self.session.data["data_texts"] if padding else 1
        return metrics[self.rate_name] * (1 - padding * share) / (1 - padding)

    def _rate_against_baseline(self) -> None:
        for one in self.candidates:
            if one.stage in one.rates and one.stage in self.baseline.rates:
                one.metrics["speedup"] = one.rate(one.stage) / self.baseline.rate(one.stage)

    def _job(self, job: Job, stage: str) -> Job:
        seconds = min(2.0, self.space.tune.budget_s / 400) / (3 if stage == SAMPLE else 1)
        timing = Timing(warmup=job.timing.warmup, runs=job.timing.runs, max_seconds=seconds)
        job = dataclasses.replace(job, timing=timing, profile=False)
        # A bound on latency is on the whole call.
        if self.space.generates and not self.space.tune.max_latency_ms:
            tokens = min(value_of(job, "workload.new_tokens"), _TOKENS[stage])
            return changed(job, "workload.new_tokens", tokens)
        return job

    def _fidelity(self, found: Measurement) -> Measurement:
        if not self.space.generates:
            return encoder_fidelity.compare(self.session.scratch, self._reference, found.observed)
        fidelity = generation_fidelity.compare(found.outputs)
        if "top1_agreement" not in fidelity.metrics:
            raise JobError("Its vocabulary is not the baseline's.", "unsupported")
        return fidelity
