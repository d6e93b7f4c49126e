"""A tune from start to end: search, validate, and say what won and why the others lost."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from runner.backends.interface import Target
from runner.errors import IncomparableError, JobError
from runner.execution import workers
from runner.inputs import spool
from runner.job import Job, Optimization
from runner.metric import figure
from runner.result import Measurement
from runner.schema import build
from runner.session import Session
from runner.workloads import agreement, gate, inference
from runner.workloads.tune import best_config, samples, trial_worker
from runner.workloads.tune.candidate import SAMPLE, SEARCH, Candidate, Outcome
from runner.workloads.tune.search import GAIN, Search
from runner.workloads.tune.space import Space, describe, engine_of
from runner.workloads.tune.trials import Trials
from runner.workloads.tune.validation import Validation

if TYPE_CHECKING:
    from runner.workloads.tune import Tune

# Of the budget, what one pass of the baseline over the search's texts may take.
_PASS_SHARE = 0.015
# A speedup whose interval still holds 1 wins only from this size on.
_CLEAR_GAIN = 1.1
_WORSE = 1.25  # a KL that is this many times another counts as larger


def decide(job: Job, tune: Tune, session: Session) -> Measurement:
    from runner.config import options  # imports Hydra, which a worker must not

    backends: list[Any] = [build(Optimization, own) for own in options.installed("optimization")]
    trials, versions = None, {}
    with workers.Pool() as pool:
        try:
            with session.until(tune.budget_s):
                task = inference.task_of(job, session)
                plain = tune.narrow(job, task, session)
                # A kept worker's peak holds what earlier trials have left in it.
                session.pool, before_s = None if tune.max_memory else pool, session.elapsed_s
                device = session.call(job, trial_worker.probe, "looking at the device").observed
            start_s = session.elapsed_s - before_s
            # A trial of the baseline would report its model as the job's.
            versions = {k: v for k, v in session.result.environment.items() if "model_" in k}
            space = Space.of(
                tune, plain, Target(plain.workload.mode, **device, medium=task.medium), backends
            )
            search, held_out = _begin(trials := Trials(session, space, task))
            decision = _Decision(search, Validation(trials, held_out, start_s))
            return decision.conclude(*decision.reach())
        except JobError as error:
            rows = Measurement(trials=[c.row() for c in trials.candidates] if trials else [])
            reason = str(error)
            if error.status == "timeout" and not session.is_overdue:
                reason = "The time ran out before a validation ended. Raise workload.budget_s."
            raise JobError(reason, error.status, rows) from None
        finally:
            session.result.environment |= versions


def _begin(trials: Trials) -> tuple[Search, list[samples.Drawn]]:
    """Splits the texts, in amounts that suit the baseline's speed, and settles the baseline."""
    space, plain, search = trials.space, trials.space.plain, Search(trials)
    seen: list[samples.Drawn] = []
    held_out: list[samples.Drawn] = []
    if builtin := plain.workload.builtin_texts:
        seen, held_out = samples.split(spool.read(trials.session.scratch), plain.seed, builtin)
    trials.ends_at = 0.6 * space.tune.budget_s
    trials.write_texts(SAMPLE, seen[: space.sample_items])
    search.require(trials.baseline, SAMPLE, None)
    items_per_s = trials.baseline.rate(SAMPLE) / space.work_per_item(space.for_trial(plain, False))
    seen = seen[: max(space.min_search_items, int(_PASS_SHARE * space.tune.budget_s * items_per_s))]
    trials.write_texts(SEARCH, seen)
    if seen:
        space.limit_rows(len(seen), len(held_out))
    search.settle_baseline()
    return search, held_out


class _Decision:
    def __init__(self, search: Search, validation: Validation) -> None:
        self.search, self.validation, self.trials = search, validation, search.trials
        self.tune, self.baseline = search.tune, search.trials.baseline
        self._passed_over: set[Candidate] = set()

    @property
    def _baseline_may_win(self) -> bool:
        return self.trials.space.allows(self.baseline.job) and not self.baseline.misses

    @property
    def _out_of_time(self) -> int:
        return sum(c.outcome.status == "timeout" for c in self.trials.candidates if c.outcome)

    def reach(self) -> tuple[Candidate | None, Measurement]:
        attempts, has_missed = 2, False
        self.trials.ends_at = self.validation.starts_by_s(attempts)
        self.search.survey()
        while True:
            fastest = max((candidate.speedup for candidate in self.search.ranked()), default=0)
            self.trials.ends_at = self.validation.starts_by_s(attempts, fastest)
            self.search.advance()
            leader = self._next_leader(has_missed)
            if self._baseline_may_win and (not leader or leader.speedup < GAIN):
                if measurement := self.validation.of_baseline():
                    return self.baseline, measurement
            elif not leader:
                return None, Measurement()
            elif measurement := self._validate(leader):
                metrics = measurement.metrics
                is_faster = metrics.get("speedup_low", 0) > 1 or metrics["speedup"] > _CLEAR_GAIN
                own = not is_faster and self._baseline_may_win and self.validation.of_baseline()
                if not own:
                    return leader, measurement
                speedup = figure(metrics, "speedup")
                leader.outcome = Outcome(f"No faster than the baseline when validated: {speedup}.")
                return self.baseline, own
            has_missed = has_missed or bool(leader and not leader.agrees)
            attempts = 2 if len(self.search.ranked()) > 1 else 1

    def _next_leader(self, has_missed: bool) -> Candidate | None:
        """The fastest, or where time is short, the one with the largest expected gain."""
        if not (ranked := self.search.ranked()):
            return None
        own = self.baseline.job.precision.format
        sure = [c for c in ranked if c.job.precision.format == own][:1]
        leader, faster = ranked[0], ranked[: ranked.index(sure[0])] if sure else ranked
        fallback = (sure or [self.baseline])[0].speedup
        best_of_each = {engine_of(c.job): c for c in reversed(faster)}.values()
        if faster and not self.validation.has_time_for(*best_of_each, *sure):
            floor = min(fallback, faster[-1].speedup)
            leader = max(faster, key=lambda c: self.trials.chance(c) * (c.speedup - floor))
            self._passed_over.update(faster[: faster.index(leader)])
        if not has_missed or self.validation.has_time_for(leader, *sure):
            return leader
        if leader in faster and self._is_worth_the_last_validation(leader, fallback):
            return leader
        last = next((c for c in sure if self.validation.shorten_for(c)), None)
        for passed_over in faster if last else ranked:
            passed_over.outcome = Outcome("Too little time was left to validate it.", "timeout")
        return last

    def _is_worth_the_last_validation(self, leader: Candidate, fallback: float) -> bool:
        """A second miss may leave only the baseline. Its logits must speak for it."""
        return (
            self.trials.fidelity(leader).expected_agreement is not None
            and self.trials.chance(leader) * (leader.speedup - 1) > fallback - 1
            and self.validation.has_time_for(leader)
        )

    def _validate(self, leader: Candidate) -> Measurement | None:
        try:
            measurement = self.validation.of(leader)
        except JobError as error:
            leader.outcome = Outcome(f"In the validation: {error}", error.status)
            if error.status == "timeout" or isinstance(error, IncomparableError):
                raise
            return None
        if not measurement:
            leader.outcome = Outcome(f"In the validation, {leader.missed()}.")
        if not leader.agrees:
            self._rule_out_like(leader)
        return measurement

    def _rule_out_like(self, failed: Candidate) -> None:
        """On a small sample, the KL tells two engines apart far better than the agreement does."""
        kl, own = self.trials.fidelity(failed).kl, self.baseline.job.precision.format
        least = gate.count_to_pass(1, self.tune.min_agreement or 0)
        are_too_few = failed.metrics["compared_items"] < least
        for other in self.trials.candidates:
            if other.outcome or other is self.baseline:
                continue
            if engine_of(other.job) == engine_of(failed.job):
                reason = "It has the arithmetic of a candidate that failed its validation."
                other.outcome = Outcome(reason)
            elif are_too_few and other.job.precision.format != own:
                reason = "The held-out inputs are too few to pass a lower precision."
                other.outcome = Outcome(reason)
            elif kl and (self.trials.fidelity(other).kl or 0) > _WORSE * kl:
                reason = "Its KL is larger than that of a candidate that failed its validation."
                other.outcome = Outcome(reason)

    def conclude(self, winner: Candidate | None, measurement: Measurement) -> Measurement:
        candidates, observed = self.trials.candidates, measurement.observed
        for candidate in candidates:
            lost = candidate.outcome or Outcome(self._why_it_lost(candidate, winner))
            candidate.outcome = Outcome("Won.") if candidate is winner else lost
        ranked = sorted(candidates, key=lambda c: (c is not winner, -c.speedup))
        measurement.trials = [candidate.row() for candidate in ranked]
        measurement.metrics |= {"trials": self.trials.count, "gate_passed": int(bool(winner))}
        observed["baseline_setting"] = describe(self.baseline.job)
        if self._out_of_time:
            measurement.warn(
                f"The budget ran out before {self._out_of_time} of the candidates were measured, "
                "so a better one may exist. Raise workload.budget_s."
            )
        if lacking := self._lacked_evidence(winner):
            measurement.warn(lacking)
        if winner is None:
            observed |= self._nearest_miss()
            return measurement
        observed["winner"] = describe(winner.job)
        observed["conclusion"] = self._conclusion(winner, measurement.metrics)
        job, session = winner.job, self.trials.session
        if job.data.path and job.data.pair_column is None:
            # So that `runner.load` knows of the pairs, and quantizes as the tune did.
            job = job.updated({"data.pair_column": session.reading.pair_column})
        best_config.write(job, self.trials.task, observed, session.folder)
        return measurement

    def _lacked_evidence(self, winner: Candidate | None) -> str | None:
        """Names the fastest that met the bound, and lost only for want of held-out inputs."""
        to_beat = winner.speedup if winner else 0
        for candidate in sorted(self.trials.candidates, key=lambda c: -c.speedup):
            if not (candidate.verdict and candidate.verdict.needed and candidate.speedup > to_beat):
                continue
            fix = agreement.how_to_get_evidence(candidate.job, candidate.verdict)
            if self.validation.is_cut_short and math.isfinite(candidate.verdict.needed):
                fix = "Raise workload.budget_s"
            return f"{describe(candidate.job)} did not pass: {candidate.verdict.reason}. {fix}."
        return None

    def _why_it_lost(self, candidate: Candidate, winner: Candidate | None) -> str:
        if candidate.misses:
            return f"Its {candidate.missed()}."
        if candidate is self.baseline:
            return "The baseline."
        if candidate in self._passed_over:
            expected = self.trials.fidelity(candidate).expected_agreement
            own = f" Its logits point to {expected:.1%}." if expected else ""
            return f"Not validated: time was short, and another was likelier to agree.{own}"
        where = "on the small sample" if candidate.stage == SAMPLE else "in the search"
        return f"Slower than the winner {where}." if winner else "Not validated."

    def _conclusion(self, winner: Candidate, metrics: dict[str, float]) -> str:
        if winner is self.baseline:
            among = " among what the budget had time for" if self._out_of_time else ""
            return f"Nothing beats the baseline{among}, so that is the winner."
        speed = f"{figure(metrics, 'speedup')} times as fast as the baseline"
        if "top1_agreement" in metrics:
            speed += f", at {figure(metrics, 'top1_agreement')} agreement"
        else:
            speed += f", at {figure(metrics, 'exact_match_rate')} exact matches"
        if metrics.get("speedup_low", 0) > 1:
            return f"The winner is {speed}."
        if metrics["speedup"] > _CLEAR_GAIN:
            return f"The winner is {speed}. The rounds are too noisy to be sure of a gain."
        return (
            f"Nothing beats the baseline. Within your bounds and given values, the best is {speed}."
        )

    def _nearest_miss(self) -> dict[str, str]:
        allowed = [c for c in self.trials.candidates if self.trials.space.allows(c.job)]
        if not (missing := [c for c in allowed if c.rates and c.misses]):
            errors = (c.outcome for c in allowed if c.outcome and c.outcome.status != "ok")
            reason, status = next(errors, Outcome("No setting is left.", "failed"))
            raise JobError(f"No setting with the values that you gave can run. {reason}", status)
        nearest = min(missing, key=lambda candidate: candidate.excess)
        name = describe(nearest.job)
        conclusion = f"Nothing meets these bounds. The nearest miss is {name}: {nearest.missed()}."
        return {"nearest_miss": name, "conclusion": conclusion}
