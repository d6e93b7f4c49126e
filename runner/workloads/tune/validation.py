"""Measures a tune's leader again beside the baseline, in fresh processes and on held-out texts."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from runner.execution import summary
from runner.job import Job
from runner.result import Measurement
from runner.tasks.task import Comparison
from runner.workloads import agreement, gate, inference, interleave
from runner.workloads.tune import samples
from runner.workloads.tune.candidate import SEARCH, VALIDATION, Candidate, Outcome
from runner.workloads.tune.space import BATCH_SIZE, describe
from runner.workloads.tune.trials import Trials

# Of the budget: the baseline's pass over the held-out texts, and all of the validation.
_FIDELITY_SHARE, _MAX_SHARE = 0.15, 0.6
_FOR_THE_GATE = 2  # that pass may take this many times its share, where the gate needs the texts
_LIKELY_MISSES = 0.75  # of those that the bound allows
_MIN_TEXTS = 3
_OVERRUN = 1.05
_LIKELY_SPEEDUP = 2.0  # of the candidate that `Space.answer_cost` is for
_SPARE = 2  # one back end's answers can take this many times another's of the same speed


class Validation:
    def __init__(self, trials: Trials, held_out: list[samples.Drawn], start_s: float) -> None:
        """`start_s` is what a fresh process takes to start."""
        self.trials, self.session, self.space = trials, trials.session, trials.space
        self.tune, self.workload = self.space.tune, inference.of(self.space.plain)
        self._start_s = start_s
        self._item_s = self.space.work_per_item(self.space.plain) / trials.baseline.rate(SEARCH)
        count, self._for_answers, answer_s = self._plan_answers(held_out)
        self.texts, self.is_cut_short = held_out[:count], count < len(held_out)
        trials.held_out = len({drawn[2].text for drawn in self.texts})
        usual = int(self.space.timed_share * self.tune.budget_s / self._item_s)
        usual = min(max(usual, self.space.min_timed_items), len(self.texts) or 1)
        self._timed_items = self.tune.timed_items or usual
        self._reference: tuple[Job, Measurement] | None = None
        self._timed_baseline: Measurement | None = None
        pass_s = len(self.texts) * answer_s
        self._reference_s = pass_s * self.space.reference_cost
        # Of a candidate that is only as fast as the baseline. A guess, until one has answered.
        self._answers_s = _LIKELY_SPEEDUP * pass_s * self.space.answer_cost

    def _plan_answers(self, held_out: list[samples.Drawn]) -> tuple[int, dict[str, Any], float]:
        """Returns how many inputs are compared, with what keys, and the baseline's time for one.

        The gate counts inputs. To get enough, answers are shortened, and then take more time.
        """
        bound, wanted = self.tune.min_agreement, 0
        if bound and bound < 1 and held_out:
            rows_per_text = len(held_out) / len({drawn[2].text for drawn in held_out})
            needed = gate.count_to_pass(1 - _LIKELY_MISSES * (1 - bound), bound)
            wanted = min(len(held_out), math.ceil(needed * rows_per_text))
        share_s = _FIDELITY_SHARE * self.tune.budget_s / self.space.reference_cost
        for keys, cost in self.space.answer_lengths():  # noqa: B007
            answer_s = cost * self._item_s
            if wanted * answer_s <= share_s:
                break
        usual = int(share_s / answer_s)
        return max(_MIN_TEXTS, usual, min(wanted, _FOR_THE_GATE * usual)), keys, answer_s

    def starts_by_s(self, attempts: int, speedup: float = 0) -> float:
        """When the search must end, for a leader of `speedup` and likely candidates after it."""
        speedups = [max(_LIKELY_SPEEDUP, speedup), *[_LIKELY_SPEEDUP] * (attempts - 1)]
        budget_s = self.tune.budget_s
        return budget_s - min(self._needs_s(speedups, rounds=3), _MAX_SHARE * budget_s)

    def has_time_for(self, *candidates: Candidate) -> bool:
        """For the answers of each, and the fewest rounds of one."""
        needs_s = self._needs_s([one.speedup for one in candidates], rounds=2)
        return self.session.elapsed_s + needs_s < _OVERRUN * self.tune.budget_s

    def shorten_for(self, candidate: Candidate) -> bool:
        """Keeps as many texts as surely fit in the time left. False where that is too few.

        Only for the baseline's own precision, whose agreement few texts can show.
        """
        left_s = _OVERRUN * self.tune.budget_s - self.session.elapsed_s - self._rounds_s(2)
        answers_s = _SPARE * self._answers_s / candidate.speedup
        if self._start_s + answers_s < left_s:
            return True
        if not self.texts:
            return False
        share = (left_s - 2 * self._start_s) / (self._reference_s + answers_s)
        if (count := int(share * len(self.texts))) < self.space.min_search_items:
            return False
        self.texts, self.is_cut_short, self._reference = self.texts[:count], True, None
        self._reference_s *= share
        self._answers_s *= share
        return True

    def _needs_s(self, speedups: list[float], rounds: int) -> float:
        answers_s = sum(self._start_s + self._answers_s / speedup for speedup in speedups)
        reference_s = 0 if self._reference else self._start_s + self._reference_s
        return reference_s + answers_s + self._rounds_s(rounds)

    def _rounds_s(self, rounds: int) -> float:
        items = max(self._timed_items, int(self.trials.baseline.job.get(BATCH_SIZE)))
        round_s = 1.5 * self._start_s + 2 + items * self._item_s * self.space.timing_cost
        return min(rounds, self.space.plain.timing.processes) * round_s

    def of(self, candidate: Candidate) -> Measurement | None:
        """Returns None where it misses a bound. Its figures are now those of the validation."""
        jobs = {"baseline": self.trials.baseline.job, "candidate": candidate.job}
        jobs, start = {side: self._held_out(jobs[side]) for side in jobs}, self.session.elapsed_s
        try:
            with self._fresh():
                alone, comparison = self._answers(jobs, candidate.speedup)
                agreement.check_comparable(comparison, self.tune.min_agreement)
                candidate.stage = VALIDATION
                candidate.metrics |= comparison.metrics
                if bound := self.tune.min_agreement:
                    inputs = f"held-out {comparison.observed['compared']}"
                    candidate.verdict = gate.judge(comparison.metrics, bound, inputs)
                if not candidate.agrees:
                    return None
                rounds, options = self._rounds(jobs)
                speed = interleave.compare_speed(rounds, self.session, alone, **options)
        finally:
            candidate.seconds += self.session.elapsed_s - start
        both = agreement.join(speed, comparison, alone)
        self._timed_baseline = both.side("baseline")
        candidate.metrics = both.side("candidate").metrics | both.metrics
        return None if candidate.misses else both

    def of_baseline(self) -> Measurement | None:
        """The baseline as the winner: it has no speedup, and no answers to differ from."""
        baseline = self.trials.baseline
        if not (timed := self._timed_baseline):
            self.trials.write_texts(VALIDATION, self.texts)
            rounds, options = self._rounds({"": self._held_out(baseline.job)})
            with self._fresh():
                parts = [
                    self.session.call(rounds.jobs[""], inference.measure, "validation", **options)
                    for _ in rounds.numbers(self.session)
                ]
            timed = summary.pool(parts)
            self.session.save_inner("baseline", rounds.jobs[""], timed)
        baseline.stage, baseline.metrics = VALIDATION, timed.metrics | {"speedup": 1.0}
        if baseline.misses:
            baseline.outcome = Outcome(f"The baseline. In the validation, {baseline.missed()}.")
            return None
        both = Measurement(observed=timed.observed | {"baseline": timed.observed})
        for side in ("baseline", "candidate"):
            both.include(timed, f"{side}.")
        return both

    @contextlib.contextmanager
    def _fresh(self) -> Iterator[None]:
        pool, self.session.pool = self.session.pool, None
        if pool:
            pool.close()
        try:
            with self.trials.at(VALIDATION, _OVERRUN * self.tune.budget_s):
                yield
        finally:
            self.session.pool = pool

    def _held_out(self, job: Job) -> Job:
        """Synthetic prompts are made with another seed than the search's."""
        seed = (job.seed + 1) % 2**32
        return dataclasses.replace(job, seed=seed) if self.tune.input_tokens else job

    def _answers(
        self, jobs: dict[str, Job], speedup: float
    ) -> tuple[dict[str, Measurement], Comparison]:
        jobs = {side: job.updated(self._for_answers) for side, job in jobs.items()}
        baseline, texts = jobs["baseline"], self.texts
        if not self.space.timing_gives_answers:
            # Both sides get the same batches, since batching can change greedy text.
            size = jobs["candidate"].get(BATCH_SIZE)
            baseline = baseline.updated({BATCH_SIZE: size})
            if len(texts) > size > 1 and len(texts) % size == 1:
                texts = texts[:-1]  # a last batch of one row would be a compile of its own
        self.trials.write_texts(VALIDATION, texts)
        stage = f"validation of {describe(jobs['candidate'])}"
        if not self._reference or self._reference[0] != baseline:
            self._reference = baseline, agreement.answer(self.session, "baseline", baseline, stage)
        alone, ready_at = {"baseline": self._reference[1]}, self.session.elapsed_s + self._start_s
        alone["candidate"] = agreement.answer(self.session, "candidate", jobs["candidate"], stage)
        self._answers_s = max(0, self.session.elapsed_s - ready_at) * speedup
        task, scratch = self.trials.task, self.session.scratch
        return alone, agreement.compare(task, baseline, scratch, *alone.values())

    def _rounds(self, jobs: dict[str, Job]) -> tuple[interleave.Rounds, dict[str, Any]]:
        """Also returns the options of `measure`, with which all sides get the same inputs."""
        wanted, available = self._timed_items, len(self.texts)
        jobs, items = self.workload.for_timing(
            jobs, min(wanted, available or 1), self.tune.timed_tokens
        )
        if items > available:  # round down to whole batches, where there is one
            unit = self.workload.for_timing(jobs, 1, None)[1]
            items = max(unit, items - unit)
        return interleave.Rounds(jobs, self.tune.budget_s), {"max_items": items, "fill": True}
