"""Turns a stored result back into the job that made it, and finds what that job times."""

import contextlib
import copy
import dataclasses
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from runner.config import trust
from runner.config.compose import command_of
from runner.config.composer import Composer
from runner.config.options import job_yaml
from runner.errors import JobError, RefusedError, UnsupportedError
from runner.execution import speedup, summary
from runner.job import Job, Timing
from runner.metric import Metric
from runner.reporting.confirmation import Key
from runner.result import Measurement, Result
from runner.session import Session
from runner.sweep.resume import Matcher
from runner.workloads import inference, rounds
from runner.workloads.agreement import Agreement
from runner.workloads.timed import TimedCall, TimedWorkload

# What must read back as it did in the stored job.
_FACTS = ("device", "dtype", "threads", "quantization", "revision", "model_digest", "served_model")


@dataclass
class Side:
    label: str
    result: Result
    is_baseline: bool = False

    @property
    def key(self) -> Key:
        return Key(self.result.id, self.is_baseline)

    @property
    def stored(self) -> Measurement:
        if "speedup" not in self.result.metrics:
            return self.result
        return self.result.side("baseline" if self.is_baseline else "candidate")

    @property
    def run_s(self) -> float | None:
        runs = [ms for process in self.stored.samples.get("run_ms", ()) for ms in process]
        return median(runs) / 1000 if runs else None

    def job(self, matcher: Matcher) -> Job:
        """Raises UnsupportedError unless it would run here as it did then."""
        try:
            with self._composer(self._interpreter) as composer:
                job = command_of(composer).jobs[0]
            changes = matcher.changes(job, self.result)
        except RefusedError as error:
            raise UnsupportedError(
                f"{self.label} cannot run here. Confirm from the folder where it ran. ({error})"
            ) from None
        changes.pop("runner_version", None)  # today's runs every side
        if changes:
            raise UnsupportedError(
                f"{self.label} would not run as it did: {'; '.join(changes.values())}. "
                "Run the jobs again here."
            )
        return job

    def check_trust(self, folder: Path) -> None:
        """Raises RefusedError if the result in `folder` would run code that the user has not."""
        with self._composer(None) as composer:
            trust.check(composer, f"The result in '{folder}'", self._interpreter)

    @property
    def _interpreter(self) -> str | None:
        """The one that it ran in, if that is another than ours and still exists."""
        python = self.result.environment.get("python_executable")
        if python and python != sys.executable and Path(str(python)).exists():
            return str(python)
        return None

    @contextlib.contextmanager
    def _composer(self, interpreter: str | None) -> Iterator[Composer]:
        config = copy.deepcopy(self.result.config)
        config["profile"] = False
        if "save_to" in config["workload"]:
            config["workload"]["save_to"] = None
        if interpreter:
            config["hardware"]["python"] = interpreter
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.yaml")).write_text(job_yaml(config), encoding="utf-8")
            yield Composer([f"+experiment={path}"], multirun=True)

    def check(self, measurement: Measurement) -> None:
        """A variable such as OMP_NUM_THREADS may have changed what runs, and so may new weights."""
        for name in _FACTS:
            then, now = getattr(self.stored.facts, name), getattr(measurement.facts, name)
            if then is not None and then != now:
                raise UnsupportedError(
                    f"{self.label} ran with the {name} {then}, and now has {now}. "
                    "Run the jobs again here."
                )

    def costs(self, measurement: Measurement, metric: Metric) -> speedup.Costs:
        """In milliseconds for a unit of the metric's work: of each turn, or else of the whole."""
        if by_turn := speedup.costs(measurement.samples, metric.name.removesuffix("_per_s")):
            return by_turn
        if metric.name not in measurement.metrics and "run_ms" in measurement.samples:
            measurement = summary.pool([measurement])
        if not (value := measurement.metrics.get(metric.name)):
            raise JobError(f"{self.label} gave no {metric.label} this time. Run the job again.")
        return [[1000 / value if metric.unit == "per_s" else value]]


def driver(sides: dict[str, Side], session: Session) -> rounds.Rounds:
    """Lets each side's workload get ready, and paces the rounds by the stored runs."""
    matcher = session.memo.setdefault("matcher", Matcher())
    jobs = {name: side.job(matcher) for name, side in sides.items()}
    calls: dict[str, TimedCall | Job] = {}
    options = {}
    if isinstance(next(iter(jobs.values())).workload, Agreement):
        timed, options["max_items"] = _as_in_agreement(sides, jobs, session)
        calls = {name: TimedCall(job, inference.measure) for name, job in timed.items()}
    else:
        for name, job in jobs.items():
            job = session.open_inputs(job.updated({"timing.processes": 1}))
            calls[name] = _timed_call(job, session) if sides[name].run_s else job
    stored = [side.stored for side in sides.values()]
    free = min(side.result.environment.get("gpu_free_bytes", 0) for side in sides.values())
    can_take_turns = all(isinstance(call, TimedCall) for call in calls.values())
    together = can_take_turns and rounds.fit_together(list(jobs.values()), stored, free)
    pace = rounds.pace_of({name: side.run_s or rounds.TIMED_S for name, side in sides.items()})
    return rounds.Rounds(session, calls, together, options, pace)


def _timed_call(job: Job, session: Session) -> TimedCall | Job:
    """A workload that does not say its timed call runs once, briefly, and so shows it."""
    if isinstance(job.workload, TimedWorkload):
        return job.workload.timed_call(job, session)
    session.repeated.clear()
    job.workload.run(dataclasses.replace(job, timing=Timing(warmup=0, runs=1)), session)
    if len(session.repeated) != 1:
        return job
    repeated, function = session.repeated[0]
    return TimedCall(dataclasses.replace(repeated, timing=job.timing), function)


def _as_in_agreement(
    sides: dict[str, Side], jobs: dict[str, Job], session: Session
) -> tuple[dict[str, Job], int]:
    """The candidates themselves, on the work that the leader's agreement timed."""
    narrowed = {}
    for name, job in jobs.items():
        workload, job = job.workload, session.open_inputs(job)
        assert isinstance(workload, Agreement)
        job = workload.narrow(job, inference.task_of(job, session), session)
        narrowed[name] = job.as_baseline() if sides[name].is_baseline else job
    leader = next(iter(jobs))
    items, tokens = map(jobs[leader].get, ("workload.timed_items", "workload.timed_tokens"))
    return inference.of(narrowed[leader]).for_timing(narrowed, items, tokens)
