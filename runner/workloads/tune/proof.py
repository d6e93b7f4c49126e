"""Measures a tune's leader again beside the baseline, in fresh processes and on unseen texts."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from runner import summary
from runner.job import Job
from runner.result import Measurement
from runner.workloads import (
    agreement,
    encoder,
    encoder_fidelity,
    generation,
    generation_fidelity,
    pairing,
)
from runner.workloads.tune import samples
from runner.workloads.tune.space import changed, describe, value_of
from runner.workloads.tune.trials import PROOF, SEARCH, Candidate, Trials

# Of the budget: the baseline's pass over the unseen texts, and all of the proof.
_FIDELITY_SHARE, _MOST_SHARE = 0.15, 0.6
# And the baseline's timed run. An encoder's is longer: few texts sort into batches full of padding.
_TIMED_SHARE = {"generator": 0.007, "encoder": 0.025}
_OVERRUN = 1.05
_LEAST_TIMED_TEXTS = 64


class Proof:
    def __init__(self, trials: Trials, unseen: list[samples.Drawn], start_s: float) -> None:
        """`start_s` is what a fresh process takes to start."""
        self.trials, self.session, self.tune = trials, trials.session, trials.space.tune
        self.generates, self._start_s = trials.space.generates, start_s
        self.function: Any = generation.measure if self.generates else encoder.measure
        # Whatever their batch sizes, both sides must get the same number of prompts.
        self._arguments: dict[str, Any] = {"fill": True} if self.generates else {}
        work = self.tune.new_tokens if self.generates else 1
        self._item_s = work / trials.baseline.rate(SEARCH)
        count = max(2, int(_FIDELITY_SHARE * self.tune.budget_s / self._item_s))
        self.texts, self.is_cut_short = unseen[:count], count < len(unseen)
        usual = 2 if self.generates else _LEAST_TIMED_TEXTS
        share = _TIMED_SHARE["generator" if self.generates else "encoder"]
        usual = max(usual, int(share * self.tune.budget_s / self._item_s))
        self._timed_items = self.tune.timed_items or min(usual, len(self.texts) or 1)
        self._reference: tuple[Any, Measurement] | None = None
        self._timed_baseline: Measurement | None = None

    def needs_s(self, attempts: int) -> float:
        """A guess, for a candidate that is twice as fast as the baseline."""
        rows = value_of(self.trials.baseline.job, "workload.batch_size")
        passing = len(self.texts) * self._item_s
        answers = (not self._reference) * (self._start_s + passing)
        answers += attempts * (self._start_s + passing * (0.75 if self.generates else 0.5))
        timed = max(self._timed_items, rows) * self._item_s * (2.5 if self.generates else 1.5)
        rounds = min(3, self.trials.space.plain.timing.processes)
        guess = answers + rounds * (1.5 * self._start_s + 2 + timed)
        return min(guess, _MOST_SHARE * self.tune.budget_s)

    @contextlib.contextmanager
    def _fresh(self) -> Iterator[None]:
        pool, self.session.pool = self.session.pool, None
        if pool:
            pool.close()
        try:
            with self.trials.at(PROOF, _OVERRUN * self.tune.budget_s):
                yield
        finally:
            self.session.pool = pool

    def _unseen(self, job: Job) -> Job:
        """Synthetic prompts are made unseen by another seed."""
        is_synthetic = self.generates and self.tune.input_tokens
        return dataclasses.replace(job, seed=(job.seed + 1) % 2**32) if is_synthetic else job

    def of(self, candidate: Candidate) -> Measurement | None:
        """None where it misses a bound. Its figures are now those of the proof."""
        jobs = {"baseline": self.trials.baseline.job, "candidate": candidate.job}
        jobs, start = {s: self._unseen(job) for s, job in jobs.items()}, self.session.elapsed_s
        try:
            with self._fresh():
                alone, fidelity = self._answers(jobs)
                candidate.stage = PROOF
                candidate.metrics |= fidelity.metrics
                if fidelity.metrics["top1_agreement"] < (self.tune.min_agreement or 0):
                    return None
                found = self._speeds(jobs, alone)
        finally:
            candidate.seconds += self.session.elapsed_s - start
        found = agreement.joined(found, fidelity, alone)
        self._timed_baseline = _side(found, "baseline")
        own = _side(found, "candidate").metrics
        candidate.metrics = own | {k: v for k, v in found.metrics.items() if "." not in k}
        return None if candidate.misses(self.tune) else found

    def _answers(self, jobs: dict[str, Job]) -> tuple[dict[str, Measurement], Measurement]:
        """A generator's two sides get the same batches, since batching can change greedy text."""
        module: Any = generation_fidelity if self.generates else encoder_fidelity
        size = value_of(jobs["candidate"], "workload.batch_size") if self.generates else None

        def answer(side: str) -> Measurement:
            job = changed(jobs[side], "workload.batch_size", size) if size else jobs[side]
            stage = f"proof of {describe(jobs['candidate'])}"
            return self.session.call_sides({side: job}, module.answer, stage, side=side)[side]

        # A last batch of one row would be a compile of its own.
        odd = bool(size and size > 1 and len(self.texts) > size and len(self.texts) % size == 1)
        self.trials.lay_out(PROOF, self.texts[: len(self.texts) - odd])
        if not self._reference or self._reference[0] != size:
            self._reference = size, answer("baseline")
        alone = {"baseline": self._reference[1], "candidate": answer("candidate")}
        if self.generates:
            return alone, generation_fidelity.compare(alone["candidate"].outputs)
        observed = (side.observed for side in alone.values())
        return alone, encoder_fidelity.compare(self.session.scratch, *observed)

    def _for_timing(self, jobs: dict[str, Job]) -> tuple[dict[str, Job], int]:
        if not self.generates:
            return jobs, max(self._timed_items, *(j.workload.worker_count for j in jobs.values()))
        # Whole batches on both sides, at one fixed length.
        rows = math.lcm(*(value_of(job, "workload.batch_size") for job in jobs.values()))
        most = math.ceil(min(self._timed_items, len(self.texts) or 1) / rows) * rows
        most -= rows * (rows < most > len(self.texts))
        tokens = min(self.tune.timed_tokens or self.tune.new_tokens, self.tune.new_tokens)
        jobs = {s: changed(job, "workload.new_tokens", tokens) for s, job in jobs.items()}
        return {s: changed(job, "workload.fixed_length", True) for s, job in jobs.items()}, most

    def _speeds(self, jobs: dict[str, Job], alone: dict[str, Measurement]) -> Measurement:
        jobs, most = self._for_timing(jobs)
        plan = pairing.Rounds(jobs, ends_at=self.tune.budget_s)
        found = pairing.compare_sides(
            plan, self.session, self.function, alone, most=most, **self._arguments
        )
        if self.generates:
            found.observed["timed_tokens"] = value_of(jobs["candidate"], "workload.new_tokens")
        return found

    def of_baseline(self) -> Measurement | None:
        """The baseline as the winner: it has no speedup, and no answers to differ from."""
        baseline = self.trials.baseline
        if not (found := self._timed_baseline):
            self.trials.lay_out(PROOF, self.texts)
            jobs, most = self._for_timing({"": self._unseen(baseline.job)})
            parts = []
            with self._fresh():
                for _ in pairing.Rounds(jobs, ends_at=self.tune.budget_s).numbers(self.session):
                    parts.append(
                        self.session.call(
                            jobs[""], self.function, "proof", most=most, **self._arguments
                        )
                    )
            found = summary.pool(parts)
            self.session.save_inner("baseline", jobs[""], found)
        baseline.stage, baseline.metrics = PROOF, found.metrics | {"speedup": 1.0}
        if misses := baseline.misses(self.tune):
            baseline.outcome = f"The baseline. In the proof, {'; '.join(misses)}."
            return None
        both = Measurement(observed=found.observed | {"baseline": found.observed})
        for side in ("baseline", "candidate"):
            both.metrics |= {f"{side}.{name}": value for name, value in found.metrics.items()}
            both.samples |= {f"{side}.{name}": lists for name, lists in found.samples.items()}
        return both


def _side(found: Measurement, side: str) -> Measurement:
    def own(values: dict[str, Any]) -> dict[str, Any]:
        return {
            k.removeprefix(f"{side}."): v for k, v in values.items() if k.startswith(f"{side}.")
        }

    observed = found.observed["baseline"] if side == "baseline" else found.observed
    return Measurement(metrics=own(found.metrics), samples=own(found.samples), observed=observed)
