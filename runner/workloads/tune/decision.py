"""A tune from start to end: search, prove, and say what won and why the others lost."""

import math

from runner import launch
from runner.errors import JobError
from runner.inputs import spool
from runner.job import Job
from runner.reporting.figures import figure, number
from runner.result import Measurement
from runner.session import Session
from runner.workloads.tune import Tune, handover, samples, workers
from runner.workloads.tune.proof import Proof
from runner.workloads.tune.search import GAIN, Search
from runner.workloads.tune.space import Space, describe, engine_of
from runner.workloads.tune.trials import SAMPLE, SEARCH, Candidate, Trials

_SAMPLE_TEXTS = 24
# Of the budget, what one pass of the baseline over the search's texts may take.
_PASS_SHARE = 0.015
# A speedup whose interval still holds 1 wins only from this size on.
_CLEAR_GAIN = 1.1


def decide(job: Job, tune: Tune, session: Session) -> Measurement:
    with launch.Pool() as pool:
        # A kept worker's peak holds what earlier trials have left in it.
        session.pool = None if tune.max_memory else pool
        try:
            with session.until(tune.budget_s):
                facts = session.call(job, workers.probe, "looking at the model").observed
        except JobError as error:
            raise _with_cure(error, session) from None
        start_s = session.elapsed_s
        # A trial of the baseline would report its model as the job's.
        versions = {k: v for k, v in session.result.environment.items() if "model_" in k}
        trials = Trials(session, Space(tune, tune.plain(job, facts["generates"], session), **facts))
        try:
            search, unseen = _begin(trials)
            decision = _Decision(search, Proof(trials, unseen, start_s))
            return decision.conclude(*decision.reach())
        except JobError as error:
            error.found = Measurement(trials=[one.row() for one in trials.candidates])
            raise _with_cure(error, session) from None
        finally:
            session.result.environment |= versions


def _with_cure(error: JobError, session: Session) -> JobError:
    if error.status != "timeout" or session.is_overdue:
        return error
    return JobError(
        "The time ran out before a proof. Raise workload.budget_s.", "timeout", error.found
    )


def _begin(trials: Trials) -> tuple[Search, list[samples.Drawn]]:
    """Parts the texts, in amounts that suit the baseline's speed, and settles the baseline."""
    space, session = trials.space, trials.session
    session.read_texts(space.plain)
    seen: list[samples.Drawn] = []
    unseen: list[samples.Drawn] = []
    if space.plain.workload.builtin_texts:
        records = spool.read(session.scratch)
        seen, unseen = samples.split(records, space.plain.seed, not space.generates)
    search, trials.baseline = Search(trials), trials.candidate(space.baseline)
    trials.ends_at = 0.6 * space.tune.budget_s
    trials.lay_out(SAMPLE, seen[:_SAMPLE_TEXTS])
    search.need(trials.baseline, SAMPLE, None)
    rate = trials.baseline.rate(SAMPLE) / (32 if space.generates else 1)
    least = 2 if space.generates else _SAMPLE_TEXTS
    seen = seen[: max(least, int(_PASS_SHARE * space.tune.budget_s * rate))]
    trials.lay_out(SEARCH, seen)
    if seen:
        # A generator's trial repeats its prompts to fill a batch. The proof does not.
        space.most_rows = len(unseen) if space.generates else min(len(seen), len(unseen))
    search.settle_baseline()
    return search, unseen


class _Decision:
    def __init__(self, search: Search, proof: Proof) -> None:
        self.search, self.proof, self.trials = search, proof, search.trials
        self.tune, self.baseline = search.tune, search.trials.baseline

    @property
    def _baseline_may_win(self) -> bool:
        return self.trials.space.allows(self.baseline.job) and not self.baseline.misses(self.tune)

    def reach(self) -> tuple[Candidate | None, Measurement]:
        attempts = 2
        while True:
            self.trials.ends_at = self.tune.budget_s - self.proof.needs_s(attempts)
            self.search.go_on()
            leader, attempts = next(iter(self.search.ranked()), None), 1
            if self._baseline_may_win and (not leader or leader.speedup < GAIN):
                if found := self.proof.of_baseline():
                    return self.baseline, found
            elif not leader:
                return None, Measurement()
            elif found := self._prove(leader):
                metrics = found.metrics
                is_faster = metrics.get("speedup_low", 0) > 1 or metrics["speedup"] > _CLEAR_GAIN
                if is_faster or not (self._baseline_may_win and (own := self.proof.of_baseline())):
                    return leader, found
                speedup = figure(metrics, "speedup")
                leader.outcome = f"No faster than the baseline in the proof: {speedup}."
                return self.baseline, own

    def _prove(self, leader: Candidate) -> Measurement | None:
        try:
            found = self.proof.of(leader)
        except JobError as error:
            if error.status == "timeout":
                leader.outcome = "The time ran out in its proof."
                raise
            leader.outcome = f"{error.status} in the proof: {error}"
            return None
        misses = "; ".join(leader.misses(self.tune))
        leader.outcome = "" if found else f"In the proof, {misses}."
        if "agreement" in misses:
            for other in self.trials.candidates:
                if engine_of(other.job) == engine_of(leader.job) and other is not self.baseline:
                    lost = "It has the arithmetic of a candidate that lost its proof."
                    other.outcome = other.outcome or lost
        return found

    def conclude(self, winner: Candidate | None, found: Measurement) -> Measurement:
        candidates = self.trials.candidates
        for one in candidates:
            one.outcome = "Won." if one is winner else one.outcome or self._why_it_lost(one, winner)
        found.trials = [
            c.row() for c in sorted(candidates, key=lambda c: (c is not winner, -c.speedup))
        ]
        found.metrics |= {"trials": self.trials.count, "gate_passed": int(winner is not None)}
        found.observed["baseline_setting"] = describe(self.baseline.job)
        if short := sum(one.lacked_time for one in candidates):
            found.warnings.append(
                f"The budget ran out before {short} of the candidates were measured, so a better "
                "one may exist. Raise workload.budget_s."
            )
        if winner is None:
            return self._name_nearest_miss(found)
        found.observed["winner"] = describe(winner.job)
        found.observed["conclusion"] = self._conclusion(winner, found.metrics)
        if winner is not self.baseline:
            found.warnings += self._doubts(found.metrics)
        handover.write(winner.job, found.observed, self.trials.session.folder)
        return found

    def _why_it_lost(self, one: Candidate, winner: Candidate | None) -> str:
        if misses := one.misses(self.tune):
            return f"Its {'; '.join(misses)}."
        if one is self.baseline:
            return "The baseline."
        where = "on the small sample" if one.stage == SAMPLE else "in the search"
        return f"Slower than the winner {where}." if winner else "Not proved."

    def _conclusion(self, winner: Candidate, metrics: dict[str, float]) -> str:
        if winner is self.baseline:
            tried = " among what the budget had time for" * any(
                c.lacked_time for c in self.trials.candidates
            )
            return f"Nothing beats the baseline{tried}, so that is the winner."
        speed = f"{figure(metrics, 'speedup')} times as fast as the baseline"
        speed += f", at {figure(metrics, 'top1_agreement')} agreement"
        if metrics.get("speedup_low", 0) > 1:
            return f"The winner is {speed}."
        if metrics["speedup"] > _CLEAR_GAIN:
            return f"The winner is {speed}. The rounds are too noisy to be sure of a gain."
        return (
            f"Nothing beats the baseline. Within your bounds and given values, the best is {speed}."
        )

    def _doubts(self, metrics: dict[str, float]) -> list[str]:
        least, reached = self.tune.min_agreement or 0, metrics["top1_agreement"]
        if metrics["top1_agreement_low"] >= least:
            return []
        count, low = int(metrics["compared_items"]), number("_share", metrics["top1_agreement_low"])
        text = f"The {count:,} unseen texts are too few to show {least * 100:g}% agreement: "
        text += f"the interval reaches down to {low}."
        if least < reached and not self.proof.generates:
            # Wilson's bound, solved for the count.
            needed = math.ceil(1.96**2 * least * (1 - least) / (reached - least) ** 2)
            text += f" At this rate, about {needed:,} would show it."
        cure = (
            "Raise workload.budget_s to use more."
            if self.proof.is_cut_short
            else "Give more texts."
        )
        return [f"{text} {cure}" if least < 1 else text]

    def _name_nearest_miss(self, found: Measurement) -> Measurement:
        allowed = (c for c in self.trials.candidates if self.trials.space.allows(c.job))
        missing = [one for one in allowed if one.rates and one.misses(self.tune)]
        if not missing:
            reasons = (c.outcome for c in self.trials.candidates if self.trials.space.allows(c.job))
            status, _, reason = next(reasons, "failed: No setting is left.").partition(": ")
            status = status.split()[0].replace("Not", "timeout")
            known = status if status in ("unsupported", "oom", "timeout") else "failed"
            raise JobError(f"No setting with the values that you gave can run. {reason}", known)
        nearest = min(missing, key=lambda one: sum(one.misses(self.tune).values()))
        found.observed["nearest_miss"] = describe(nearest.job)
        found.observed["conclusion"] = (
            f"Nothing meets these bounds. The nearest miss is {describe(nearest.job)}: "
            f"{'; '.join(nearest.misses(self.tune))}."
        )
        return found
