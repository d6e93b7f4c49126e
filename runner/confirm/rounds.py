"""A confirmation: rounds of fresh processes, until every verdict is settled or time is up."""

import copy
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.confirm import samples, sequential
from runner.confirm.sides import Side
from runner.errors import JobError
from runner.job import Job, Timing, Workload
from runner.metric import Metric
from runner.reporting import confirmation
from runner.reporting.confirmation import Standing
from runner.reporting.difference import Verdict
from runner.result import Measurement, Result
from runner.schema import path_of
from runner.session import Session
from runner.sweep.resume import Matcher
from runner.workloads import inference, interleave
from runner.workloads.agreement import Agreement

# A turn is long beside the wait for the other side's threads, and short beside a machine's drift.
TURN_S = 0.15
# For each side in a round. Processes differ, so more rounds tell more than longer ones.
TIMED_S = 3.0
_MIN_RUNS = 3  # for a median
_INTERPRETER_KEYS = ("python", "python_executable", "libraries")
LEAD = Metric("lead", "times the speed of the nearest rival", better="higher")
ROUNDS = Metric("rounds", "rounds")


@dataclass
class Contest:
    """What to measure again."""

    title: str
    sides: list[Side]
    host: Result  # in whose folder the verdict is stored, so that it is found with that job
    metric: Metric  # a rate or a time of each side's workload
    # A confirmation of these sides. Its rounds count too, or trying again would buy a verdict.
    earlier: Result | None = None
    refusal: str | None = None


@dataclass(frozen=True)
class Confirm(Workload):
    """It is no option of the config, since its inputs are stored results."""

    budget_s: float

    columns = (LEAD.name, ROUNDS.name)

    def run(self, job: Job, session: Session) -> Measurement:
        contest: Contest = session.memo[confirmation.NAME]
        session.result.config = contest.host.config | {"workload": dataclasses.asdict(self)}
        return _Rounds(contest, session, self.budget_s).run()


class Pace(NamedTuple):
    """What the sides do in a round."""

    runs: int
    turns: int  # in a run
    passes: dict[str, int]  # that each side makes over its batches in a run


def pace_of(run_s: dict[str, float]) -> Pace:
    """From each side's stored time for a run. Sides within a factor of two do the same work.

    A side that is far shorter, such as one call at a small batch size, repeats its batches until
    it is about as long as the others, or fills the round.
    """
    span_s = min(max(run_s.values()), 2 * TIMED_S)
    repeats = {name: max(1, int(span_s / own)) for name, own in run_s.items()}
    shortest_s = min(own * repeats[name] for name, own in run_s.items())
    passes = math.ceil(TURN_S / shortest_s)
    runs = math.ceil(TIMED_S / (shortest_s * passes))
    return Pace(
        runs=max(runs, _MIN_RUNS) if runs > 1 else 1,
        turns=max(1, int(shortest_s / TURN_S)),
        passes={name: passes * own for name, own in repeats.items()},
    )


class _Call(NamedTuple):
    job: Job
    function: Callable[..., Measurement]
    options: dict[str, Any]


class _Deferred(Exception):
    """Carries a workload's timed call out of its `run`."""


def _defer(job: Job, function: Callable[..., Measurement], stage: str = "") -> Measurement:
    raise _Deferred(_Call(job, function, {}))


class _Rounds:
    def __init__(self, contest: Contest, session: Session, budget_s: float) -> None:
        self.contest, self.session, self.budget_s = contest, session, budget_s
        self.sides = {f"{side.label} (side {n})": side for n, side in enumerate(contest.sides, 1)}
        self.rounds = {
            side.key: samples.stored(contest.earlier, side.key) for side in contest.sides
        }
        self.round_s = 0.0
        self.measurement = Measurement(
            observed={"confirms": contest.title, "metric": contest.metric.name}
        )
        self.is_interleaved = all(side.run_s for side in contest.sides)

    @property
    def _leader(self) -> str:
        return next(iter(self.sides))

    @property
    def count(self) -> int:
        return min(map(len, self.rounds.values()))

    def standings(self, attempt: int | None = None) -> list[Standing]:
        labels = {side.key: side.label for side in self.contest.sides}
        return sequential.standings(labels, self.rounds, attempt)

    @property
    def verdict(self) -> Verdict:
        return confirmation.deciding(self.standings()).verdict if self.count else Verdict.UNCLEAR

    def run(self) -> Measurement:
        try:
            self._run_rounds()
        except JobError as error:
            raise JobError(str(error), error.status, self.measurement) from None
        return self._conclude()

    def _run_rounds(self) -> None:
        if self.contest.refusal:
            raise JobError(self.contest.refusal, "unsupported")
        before = self.count
        session, matcher = self.session, self.session.memo.setdefault("matcher", Matcher())
        jobs = {name: side.job(matcher) for name, side in self.sides.items()}
        stored = [side.stored for side in self.sides.values()]
        free = min(s.result.environment.get("gpu_free_bytes", 0) for s in self.sides.values())
        is_spread = any(job.hardware.device_map for job in jobs.values())
        self.is_interleaved &= interleave.fit_together(stored, 0 if is_spread else free)
        while self.verdict is Verdict.UNCLEAR and self._has_time():
            start_s = session.elapsed_s
            try:
                with session.until(self.budget_s):
                    self._round(jobs)
            except JobError as error:
                if error.status != "timeout":
                    raise
                break
            self.round_s = session.elapsed_s - start_s
        if self.count == before:
            raise JobError(
                f"No round ended within {self.budget_s:.0f} s. Raise --budget-s.", "timeout"
            )

    def _has_time(self) -> bool:
        """Goes by the last round, since the first may have had to export or compile."""
        return self.session.elapsed_s + self.round_s < self.budget_s

    def _round(self, jobs: dict[str, Job]) -> None:
        """Each side is first as often as any other."""
        names, shift = list(jobs), self.count % len(jobs)
        jobs = {name: jobs[name] for name in names[shift:] + names[:shift]}
        measured: dict[str, Measurement] = {}
        calls = self._timed_calls(jobs, measured)
        if calls:
            measured |= self._time(calls)
        if self.is_interleaved and not all(m.took_turns for m in measured.values()):
            self.is_interleaved = False
            if calls:  # their Bench has no team, so they ran at the same time
                return
        for name, side in self.sides.items():
            side.check(measured[name])
        metric = self.contest.metric
        costs = [samples.costs(measured[name], metric, side) for name, side in self.sides.items()]
        for rounds, own in zip(self.rounds.values(), samples.paired(costs), strict=True):
            rounds.append(own)

    def _timed_calls(
        self, jobs: dict[str, Job], measured: dict[str, Measurement]
    ) -> dict[str, _Call]:
        """Lets each workload get ready. One that times itself in its own way fills `measured`."""
        deferring: Any = copy.copy(self.session)
        deferring.repeat, deferring.result = _defer, copy.deepcopy(self.session.result)
        if isinstance(jobs[self._leader].workload, Agreement):
            return self._agreement_calls(jobs, deferring)
        deferred = {}
        for name, job in jobs.items():
            job = job.updated({"timing.processes": 1})
            try:
                measured[name] = job.workload.run(deferring.open_inputs(job), deferring)
            except _Deferred as call:
                deferred[name] = call.args[0]
        return deferred

    def _agreement_calls(self, jobs: dict[str, Job], session: Session) -> dict[str, _Call]:
        """Times the candidates themselves, on the work that an agreement times."""
        narrowed = {}
        for name, job in jobs.items():
            assert isinstance(job.workload, Agreement)
            workload, job = job.workload, session.open_inputs(job)
            job = workload.narrow(job, inference.task_of(job, session), session)
            narrowed[name] = job.as_baseline() if self.sides[name].is_baseline else job
        amounts = map(jobs[self._leader].get, ("workload.timed_items", "workload.timed_tokens"))
        timed, items = inference.of(narrowed[self._leader]).for_timing(narrowed, *amounts)
        return {n: _Call(job, inference.measure, {"max_items": items}) for n, job in timed.items()}

    def _time(self, calls: dict[str, _Call]) -> dict[str, Measurement]:
        pace = pace_of({name: side.run_s or TIMED_S for name, side in self.sides.items()})
        # Workers wait for each other after a turn, which must not happen more often than in a job.
        has_workers = any(call.job.workload.worker_count > 1 for call in calls.values())
        stage, measured = f"round {self.count + 1}", dict[str, Measurement]()
        for names in [list(calls)] if self.is_interleaved else [[name] for name in calls]:
            jobs = {name: _timed(calls[name].job, pace.runs) for name in names}
            call = calls[names[0]]
            measured |= self.session.call_sides(
                jobs,
                interleave.paced,
                stage,
                timed=path_of(call.function),
                passes=pace.passes,
                turns=1 if has_workers else pace.turns,
                options=call.options,
            )
        return measured

    def _conclude(self) -> Measurement:
        measurement, earlier = self.measurement, self.contest.earlier
        attempt = 1 + (earlier.observed["attempt"] if earlier else 0)
        ranked = self.standings(attempt if self.verdict is Verdict.UNCLEAR else None)
        rival = confirmation.deciding(ranked)
        measurement.trials = [side.row() for side in ranked]
        measurement.samples |= samples.to_store(self.rounds)
        lead = rival.metrics
        interval = (lead["speedup_low"], lead["speedup_high"]) if "speedup_low" in lead else None
        measurement.record(LEAD, lead["speedup"], interval)
        measurement.record(ROUNDS, self.count)
        measurement.observed |= {
            "attempt": attempt,
            "fastest": ranked[0].setting,
            "rival": rival.setting,
            "verdict": str(rival.verdict),
            "conclusion": confirmation.in_words(ranked),
            "turns": "run by run" if self.is_interleaved else "process by process",
        } | ({"continues": earlier.id} if earlier else {})
        if rival.verdict is Verdict.UNCLEAR:
            cost = f" A round takes {self.round_s:.0f} s." if self.round_s else ""
            measurement.warn(
                f"The budget ran out after round {self.count}.{cost} Confirm again to add "
                "rounds, or raise --budget-s."
            )
        environments = [side.result.environment for side in self.sides.values()]
        for name in _INTERPRETER_KEYS:  # each side's own result holds these
            if any(env.get(name) != environments[0].get(name) for env in environments):
                self.session.result.environment.pop(name, None)
        return measurement


def _timed(job: Job, runs: int) -> Job:
    """A job that asked for no warm-up gets the usual one, since every round is a cold start."""
    return dataclasses.replace(job, timing=Timing(runs=runs, warmup=job.timing.warmup or None))
