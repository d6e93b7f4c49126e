"""A tune's plan: the baseline's batch size, each back end once, and then the best ones' settings.

There are a dozen engines, and speed has one peak along each other key. So hill climbing needs
fewer trials than a search library takes to leave its random start.
"""

from statistics import median

from runner.backends.interface import Tried, backend_of
from runner.errors import JobError
from runner.job import Job
from runner.workloads.tune.candidate import SAMPLE, SEARCH, Candidate, Outcome
from runner.workloads.tune.space import BATCH_SIZE
from runner.workloads.tune.trials import Trials

# A step must gain this much to be told from noise.
GAIN = 1.03
# On the small sample, this much slower than the leader is hopeless.
_HOPELESS = 1.8
_RUN_OFF = 3
# For a second and a third trial, how near to the leader it must be. One trial can be 25% off.
_CLOSE = {2: 1.35, 3: 1.12}
_COSTLY = 4  # in the unit of `Backend.setup_cost`


class Search:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.space, self.tune = trials, trials.space, trials.space.tune
        self._waiting: list[tuple[Job, str | None]] = []
        self._firsts: list[Candidate] = []  # each engine's first try
        self._climbed: dict[Candidate, Candidate] = {}

    def settle_baseline(self) -> None:
        """Finds its best batch size, and keeps its answers for the candidates."""
        trials, best, worse = self.trials, self.trials.baseline, 0
        self.require(best, SEARCH, None)
        for size in self.space.baseline_sizes:
            if size > self.space.affordable_rows(best.rate(SEARCH)):
                break
            other = trials.candidate(best.job.updated({BATCH_SIZE: size}))
            if worse >= 2 or not trials.run(other, SEARCH, None):
                break
            if _score(other) > _score(best):
                best, worse = other, 0
            else:
                worse += 1 + (other.rate(SEARCH) < 0.8 * best.rate(SEARCH))
        trials.candidates = [c for c in trials.candidates if c.rates or c.outcome]
        trials.baseline = best
        affordable = self.space.affordable_rows(best.rate(SEARCH))
        self.space.max_rows = min(self.space.max_rows, affordable)
        self.require(best, SAMPLE, self._if_free("baseline"))
        self.require(best, SEARCH, "baseline")
        for other in trials.candidates:
            if other is not best and not other.outcome:
                other.outcome = Outcome("Another batch size served the baseline better.")
        self._waiting = self.space.first_tries(best.job.get(BATCH_SIZE))

    def require(self, baseline: Candidate, stage: str, side: str | None) -> None:
        if self.trials.run(baseline, stage, side):
            return
        if not baseline.outcome or baseline.outcome.status == "timeout":
            raise JobError("The baseline alone takes too long. Raise workload.budget_s.", "timeout")
        raise JobError(
            f"The baseline cannot run. {baseline.outcome.reason}", baseline.outcome.status
        )

    def ranked(self) -> list[Candidate]:
        """Returns those that may still win, the fastest first."""
        running = (c for c in self.trials.candidates if c.rates and not (c.outcome or c.misses))
        return sorted(
            (c for c in running if c is not self.trials.baseline), key=lambda c: -c.speedup
        )

    def survey(self) -> None:
        """Tries each back end once. A costly one that would take half of the time left waits."""
        for job, doubt in list(self._waiting):
            waits = (
                self._setup_cost(job) > _COSTLY and 2 * self._cost_s(job, True) > self.trials.left_s
            )
            if not (waits or self._firsts_of(job)):
                self._try_engine(job, doubt, skips_unlikely=True)

    def advance(self) -> None:
        """Tries what is likely to win now. After a failed validation, that may be more."""
        self._climb_the_best()
        self._try_engines(skips_unlikely=True)
        self._climb_the_best()
        if not any(candidate.speedup > GAIN for candidate in self.ranked()):
            self._try_engines(skips_unlikely=False)
            self._climb_the_best()
        self._run_off()

    def _run_off(self) -> None:
        """Times the leaders again, one after another, while they are too close to tell apart."""
        for count, factor in _CLOSE.items():
            leaders = self.ranked()[:_RUN_OFF]
            close = [c for c in leaders if c.speedup * factor > leaders[0].speedup]
            for one in close if len(close) > 1 else ():
                if len(one.rates.get(SEARCH, ())) < count and self._has_time(one.job, False):
                    self.trials.run(one, SEARCH, None)

    def _speedup_to_beat(self) -> float:
        """A leader that is unlikely to pass its validation keeps no slower engine out."""
        return max((self.trials.chance(c) * c.speedup for c in self.ranked()), default=0)

    def _if_free(self, side: str) -> str | None:
        return side if self.space.timing_gives_answers else None

    def _firsts_of(self, job: Job) -> list[Candidate]:
        return [c for c in self._firsts if c.job.optimization.name == job.optimization.name]

    def _try_engines(self, skips_unlikely: bool) -> None:
        """A back end gets its turns in proportion to the speed that it has shown here."""

        def promise(entry: tuple[Job, str | None]) -> float:
            speedups = [first.speedup for first in self._firsts_of(entry[0])]
            return max(speedups) / len(speedups) if speedups else 0

        left = list(self._waiting)
        while left:
            left.remove(entry := max(left, key=promise))
            self._try_engine(*entry, skips_unlikely)

    def _try_engine(self, job: Job, doubt: str | None, skips_unlikely: bool) -> None:
        candidate = self.trials.candidate(job)
        if candidate is self.trials.baseline:
            self._firsts.append(candidate)
        elif not candidate.rates:
            if skips_unlikely and (reason := self._why_unlikely(job, doubt)):
                candidate.outcome = Outcome(f"Not tried: {reason}.")
                return
            if self._setup_cost(job) > _COSTLY:  # which may leave no time for a run-off
                self._run_off()
            if not self._has_time(job, needs_setup=True):
                candidate.outcome = Outcome("Too little time was left to try it.", "timeout")
                return
            candidate.outcome = None
            self._screen(candidate)
        self._waiting.remove((job, doubt))

    def _screen(self, candidate: Candidate) -> None:
        to_beat = self._speedup_to_beat()
        if self.trials.run(candidate, SAMPLE, self._if_free("candidate")):
            self._firsts.append(candidate)
            candidate.setup_s = candidate.seconds
            if candidate.speedup * _HOPELESS > to_beat and candidate.agrees:
                self.trials.run(candidate, SEARCH, "candidate")

    def _why_unlikely(self, job: Job, doubt: str | None) -> str | None:
        leaders = [Tried(c.job, c.speedup) for c in self.ranked()]
        if not leaders:
            return None if self.tune.max_memory else doubt
        tried = [Tried(c.job, c.speedup) for c in self._firsts]
        return doubt or backend_of(job).outclassed(job, self.space.target, tried, leaders[0])

    def _has_time(self, job: Job, needs_setup: bool) -> bool:
        return self.trials.left_s > self._cost_s(job, needs_setup)

    def _cost_s(self, job: Job, needs_setup: bool) -> float:
        """Goes by what the same back end has cost so far, or else by what the others have."""
        baseline = self.trials.baseline
        known = self._firsts_of(job) or [first for first in self._firsts if first is not baseline]
        if not (needs_setup and known):
            return baseline.seconds / sum(map(len, baseline.rates.values()))
        unit = median((c.setup_s or c.seconds) / self._setup_cost(c.job) for c in known)
        return unit * self._setup_cost(job)

    def _setup_cost(self, job: Job) -> float:
        return backend_of(job).setup_cost(self.space.target)

    def _climb_the_best(self) -> None:
        firsts = (first for first in self._firsts if not first.outcome and first.agrees)
        for first in sorted(firsts, key=lambda candidate: -candidate.speedup):
            gain = max((top.speedup / c.speedup for c, top in self._climbed.items()), default=1)
            leader = next(iter(self.ranked()), None)
            may_win = 1.1 * max(1, gain) * first.speedup > self._speedup_to_beat()
            if first in self._climbed or not may_win:
                continue
            if first.stage == SEARCH or self.trials.run(first, SEARCH, "candidate"):
                self._climbed[first] = self._climb(first, leader if self._climbed else None)

    def _climb(self, best: Candidate, leader: Candidate | None) -> Candidate:
        """Moves along one key at a time. What suited the leader is the first guess."""
        if leader and self.space.shared_keys:
            guess = {key: leader.job.get(key) for key in self.space.shared_keys}
            best = self._if_better(best, self.space.step(best.job, guess)) or best
            if not best.misses and self.ranked()[0] is not best:
                return best
        for key in dict.fromkeys(key for key, _ in self.space.axes(best.job)):
            start = best
            for values in [values for own, values in self.space.axes(best.job) if own == key]:
                # Having gone up, there is no need to look down. A back end's values have no order.
                for value in values if best is start or key.startswith("optimization.") else ():
                    if not (
                        better := self._if_better(best, self.space.step(best.job, {key: value}))
                    ):
                        break
                    best = better
        return best

    def _if_better(self, best: Candidate, job: Job) -> Candidate | None:
        needs_setup = backend_of(job).specializes and self.space.needs_setup(best.job, job)
        is_known = any(candidate.job == job for candidate in self.trials.candidates)
        if not (is_known or self._has_time(job, needs_setup)):
            return None
        other = self.trials.candidate(job)
        if other.stage != SEARCH and not other.outcome:
            other.metrics = best.agreement  # the engine's, unless the trial gives its own
            self.trials.run(other, SEARCH, self._if_free("candidate"))
        if other.stage != SEARCH or other.outcome or other is best:
            return None
        return other if _score(other) > _score(best, margin=GAIN) else None


def _score(candidate: Candidate, margin: float = 1) -> tuple[float, float]:
    """Nearer to the bounds comes before faster."""
    return -candidate.excess, margin * candidate.rate(candidate.stage)
