"""A tune's plan: the baseline's batch size, then each engine, then how to feed the best ones.

There are a dozen engines, and speed has one hill along each other key. So a climb needs fewer
trials than a search library takes to leave its random start.
"""

from collections.abc import Callable

from runner.errors import JobError
from runner.job import Job
from runner.workloads.tune.space import changed, engine_of, value_of
from runner.workloads.tune.trials import NO_TIME, SAMPLE, SEARCH, Candidate, Trials

# A step must gain this much to be told from noise.
GAIN = 1.03
# On the small sample, this much slower than the leader is hopeless.
_HOPELESS = 1.8
_RUN_OFF, _CLOSE = 3, 1.12
_LAYOUT = ("workload.workers", "workload.token_budget", "workload.batch_size")


class Search:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.space, self.tune = trials, trials.space, trials.space.tune
        self._waiting: list[Job] | None = None
        self._firsts: list[Candidate] = []  # each engine's first try
        self._climbed: dict[Candidate, Candidate] = {}

    def settle_baseline(self) -> None:
        """Finds its best batch size, and keeps its answers for the candidates."""
        trials = self.trials
        best = trials.baseline
        self.need(best, SEARCH, None)
        worse = 0
        for size in self.space.baseline_sizes:
            other = trials.candidate(changed(best.job, "workload.batch_size", size))
            if worse >= 2 or not trials.run(other, SEARCH, None):
                break
            if self._score(other) > self._score(best):
                best, worse = other, 0
            else:
                worse += 1 + (other.rate(SEARCH) < 0.8 * best.rate(SEARCH))
        trials.candidates = [one for one in trials.candidates if one.rates or one.outcome]
        trials.baseline = best
        self.need(best, SAMPLE, None if self.space.generates else "baseline")
        self.need(best, SEARCH, "baseline")
        for other in trials.candidates:
            if other is not best and not other.outcome:
                other.outcome = (
                    "Another batch size served the baseline better, when they were compared."
                )

    def need(self, baseline: Candidate, stage: str, side: str | None) -> None:
        if not self.trials.run(baseline, stage, side):
            status, _, reason = baseline.outcome.partition(": ")
            if status in ("", "timeout"):
                raise JobError(
                    "The baseline alone takes too long. Raise workload.budget_s.", "timeout"
                )
            raise JobError(f"The baseline cannot run. {reason}", status)

    def ranked(self) -> list[Candidate]:
        """Those that may still win, the fastest first."""
        still_in = (c for c in self.trials.candidates if c.rates and not c.outcome)
        fit = [c for c in still_in if c is not self.trials.baseline and not c.misses(self.tune)]
        return sorted(fit, key=lambda candidate: -candidate.speedup)

    def go_on(self) -> None:
        """Tries what is likely to win now. After a failed proof, that may be more than before."""
        if self._waiting is None:
            size = value_of(self.trials.baseline.job, "workload.batch_size")
            self._waiting = self.space.first_tries(size)
        self._try_engines(self._why_not)
        self._climb_the_best()
        if not any(one.speedup > GAIN for one in self.ranked()):
            self._try_engines(lambda _: None)
            self._climb_the_best()
        close = [
            c for c in self.ranked()[:_RUN_OFF] if c.speedup * _CLOSE > self.ranked()[0].speedup
        ]
        for candidate in close if len(close) > 1 else ():
            if len(candidate.rates.get(SEARCH, ())) < 2 and self._has_time(candidate.job, False):
                self.trials.run(candidate, SEARCH, None)

    def _try_engines(self, why_not: Callable[[Job], str | None]) -> None:
        assert self._waiting is not None
        for job in list(self._waiting):
            candidate = self.trials.candidate(job)
            if candidate.rates:  # the baseline is this very setting
                self._firsts += [candidate] * (candidate is self.trials.baseline)
            elif reason := why_not(job) or ("" if self._has_time(job) else NO_TIME):
                candidate.outcome = f"Not tried: {reason}."
                continue
            else:
                candidate.outcome = ""
                self._screen(candidate)
            self._waiting.remove(job)

    def _screen(self, candidate: Candidate) -> None:
        leader = max((one.speedup for one in self.ranked()), default=0)
        if self.trials.run(candidate, SAMPLE, None if self.space.generates else "candidate"):
            self._firsts.append(candidate)
            if candidate.speedup * _HOPELESS > leader and self._agrees(candidate):
                self.trials.run(candidate, SEARCH, "candidate")

    def _agrees(self, candidate: Candidate) -> bool:
        return not any(miss.startswith("agreement") for miss in candidate.misses(self.tune))

    def _why_not(self, job: Job) -> str | None:
        """Why an engine is unlikely to beat the leader."""
        engine, leaders = engine_of(job), self.ranked()
        reads_only = self.space.generates and engine.optimization == "compile"
        if self.tune.max_memory and not leaders:
            return None
        if engine.precision in self.space.emulated and not reads_only:
            return f"this device only emulates {engine.precision}"
        computes_in_int8 = engine.recipe in ("smooth", "dynamic")
        if job.precision.quantized and not (reads_only or computes_in_int8):
            return "it saves memory, and costs time"
        measured = {engine_of(one.job): one for one in self._firsts}
        if engine.optimization == "optimum" and any(
            e.optimization in ("onnx", "compile") for e in measured
        ):
            return "it seldom beats the ONNX export or the compiled model"
        if not leaders or engine.optimization != "compile":
            return None
        leader = leaders[0]
        eager = measured.get(engine._replace(optimization="eager"))
        if not self.space.generates and eager and 1.8 * eager.speedup < leader.speedup:
            return "a compile would have to nearly double its speed"
        is_bound = (
            reads_only and not self.space.is_cuda and value_of(job, "workload.batch_size") == 1
        )
        if is_bound and leader.job.optimization.name == "compile":
            return "it reads more bytes a token than the leader"
        return None

    def _has_time(self, job: Job, is_new: bool = True) -> bool:
        """By what the same back end has cost so far."""
        like = [c.seconds for c in self._firsts if c.job.optimization.name == job.optimization.name]
        usual = self.trials.baseline.seconds / sum(map(len, self.trials.baseline.rates.values()))
        if job.optimization.attention == "math":
            like = [2 * seconds for seconds in like]  # it has more to compile
        return self.trials.left_s > (max(like, default=usual) if is_new else usual)

    def _score(self, candidate: Candidate) -> tuple[float, float]:
        """Nearer to the bounds comes before faster."""
        return -sum(candidate.misses(self.tune).values()), candidate.rate(candidate.stage)

    def _climb_the_best(self) -> None:
        firsts = (c for c in self._firsts if not c.outcome and self._agrees(c))
        for first in sorted(firsts, key=lambda candidate: -candidate.speedup):
            gain = max((top.speedup / c.speedup for c, top in self._climbed.items()), default=1)
            leader = next(iter(self.ranked()), None)
            may_win = not leader or 1.1 * max(1, gain) * first.speedup > leader.speedup
            if first in self._climbed or not may_win:
                continue
            if first.stage == SEARCH or self.trials.run(first, SEARCH, "candidate"):
                self._climbed[first] = self._climb(first, leader if self._climbed else None)

    def _climb(self, best: Candidate, leader: Candidate | None) -> Candidate:
        """Along one key at a time. What suited the leader is the first guess."""
        if leader and not self.space.generates:
            job = best.job
            for key in _LAYOUT:
                job = changed(job, key, value_of(leader.job, key))
            best = self._better(best, job) or best
            if not best.misses(self.tune) and self.ranked()[0] is not best:
                return best
        for key in dict.fromkeys(key for key, _ in self.space.ways(best.job)):
            start = best
            for values in [values for own, values in self.space.ways(best.job) if own == key]:
                # Having gone up, there is no need to look down. Kernels have no order.
                for value in values if best is start or key == "optimization.attention" else ():
                    if not (better := self._better(best, self.space.step(best.job, key, value))):
                        break
                    best = better
        return best

    def _better(self, best: Candidate, job: Job) -> Candidate | None:
        compiles = job.optimization.name == "compile" and (
            self.space.generates or job.workload.worker_count != best.job.workload.worker_count
        )
        known = [one for one in self.trials.candidates if one.job == job]
        if not known and not self._has_time(job, compiles):
            return None
        other = self.trials.candidate(job)
        if other.stage != SEARCH and not other.outcome:
            # A generator's answers are the engine's. An encoder's come with its timing.
            other.metrics = {k: v for k, v in best.metrics.items() if "agreement" in k}
            self.trials.run(other, SEARCH, None if self.space.generates else "candidate")
        if other.stage != SEARCH or other.outcome or other is best:
            return None
        (missed, rate), (missed_before, rate_before) = self._score(other), self._score(best)
        return other if (missed, rate) > (missed_before, GAIN * rate_before) else None
