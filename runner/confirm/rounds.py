"""A confirmation: rounds of fresh processes, until every verdict is settled or time is up."""

import dataclasses
import itertools
import uuid
from dataclasses import dataclass

from runner import stats
from runner.confirm import sequential, sides
from runner.confirm.sides import Side
from runner.errors import JobError
from runner.execution import speedup
from runner.inputs.batches import chunks
from runner.job import Job, Workload
from runner.metric import Metric
from runner.reporting import confirmation, stored
from runner.reporting.confirmation import Key, Standing
from runner.reporting.difference import Verdict
from runner.result import Measurement, Result, Samples
from runner.session import Session
from runner.workloads.rounds import Round, turns_of

LEAD = Metric("lead", "times the speed of the nearest rival", better="higher")
ROUNDS = Metric("rounds", "rounds")
_INTERPRETER_KEYS = ("python", "python_executable", "libraries")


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
        return _Confirmation(contest, session, self.budget_s).run()


class _Confirmation:
    def __init__(self, contest: Contest, session: Session, budget_s: float) -> None:
        self.contest, self.session, self.budget_s = contest, session, budget_s
        self.sides = {f"{side.label} (side {n})": side for n, side in enumerate(contest.sides, 1)}
        self.path = session.folder / stored.NAME
        self.record = Measurement(
            observed={"confirms": contest.title, "metric": contest.metric.name}
        )
        self.spent_budgets = contest.earlier.facts.attempt if contest.earlier else 0
        self.costs: dict[Key, list[speedup.Costs]] = {side.key: [] for side in contest.sides}
        self.round_s = 0.0
        if contest.earlier:
            self._go_on_from(contest.earlier)

    def _go_on_from(self, earlier: Result) -> None:
        """That confirmation, too, checked each side against its stored job."""
        if earlier.environment.get("host") != self.session.result.environment.get("host"):
            self.record.warn("The earlier rounds ran on another machine, and are left out.")
        elif earlier.facts.metric != self.contest.metric.name:
            self.record.warn("The earlier rounds measured another figure, and are left out.")
        else:
            self.record.observed["continues"] = earlier.id
            for key in self.costs:
                rounds = zip(earlier.samples[_name(key)], earlier.samples["turns"], strict=True)
                self.costs[key] = [chunks(values, int(turns)) for values, (turns,) in rounds]

    def _samples(self) -> Samples:
        """A flat list for each side and round, and in `turns` how many of its values make a run."""
        samples: Samples = {}
        for key, rounds in self.costs.items():
            samples[_name(key)] = [list(itertools.chain(*runs)) for runs in rounds]
        samples["turns"] = [[len(runs[0])] for runs in next(iter(self.costs.values()))]
        return samples

    @property
    def count(self) -> int:
        return min(map(len, self.costs.values()))

    def run(self) -> Measurement:
        try:
            self._run_rounds()
        except Exception as error:
            if self.path.exists():  # the failure's result will take its place
                (folder := self.session.folder / "rounds").mkdir()
                self.path.rename(folder / stored.NAME)
            if isinstance(error, JobError):
                error.found = self.record
            raise
        attempt = self.spent_budgets + 1
        ranked = self._standings(None if self._is_settled() else attempt)
        measurement = self._measurement(ranked, attempt)
        if confirmation.deciding(ranked).verdict is Verdict.UNCLEAR:
            measurement.warn(
                f"The budget ran out after round {self.count}. A round takes {self.round_s:.0f} s. "
                "Confirm again to add rounds, or raise --budget-s."
            )
        return measurement

    def _run_rounds(self) -> None:
        if self.contest.refusal:
            raise JobError(self.contest.refusal, "unsupported")
        before = self.count
        try:
            with self.session.until(self.budget_s):
                driver = sides.driver(self.sides, self.session)
                for measured in driver.each(before, ends_at=self.budget_s):
                    self.round_s = driver.last_s
                    self._add(measured)
                    self._store()
                    if self._is_settled():
                        break
        except JobError as error:
            if error.status != "timeout":
                raise
        if self.count == before:
            raise JobError(
                f"No round ended within {self.budget_s:.0f} s. Raise --budget-s.", "timeout"
            )

    def _add(self, measured: Round) -> None:
        costs = []
        for name, side in self.sides.items():
            side.check(measured[name])
            costs.append(side.costs(measured[name], self.contest.metric))
        for rounds, latest in zip(self.costs.values(), speedup.paired(costs), strict=True):
            rounds.append(latest)
        self.record.observed["turns"] = turns_of(measured)

    def _store(self) -> None:
        """Writes the result that stands if this process ends now. It has spent no budget."""
        result = self.session.result
        result.layout = Confirm.layout()  # a side's workload may have set its own
        environments = [side.result.environment for side in self.contest.sides]
        for key in _INTERPRETER_KEYS:  # where they differ, each side's own result holds them
            if any(other.get(key) != environments[0].get(key) for other in environments):
                result.environment.pop(key, None)
        so_far = self._measurement(self._standings(), self.spent_budgets)
        so_far.warn("This confirmation has not ended. These are its rounds so far.")
        result = dataclasses.replace(result, **vars(so_far))
        # Not the final result's id, or MLflow could take that one for logged.
        result.id, result.duration_s = uuid.uuid4().hex, self.session.elapsed_s
        result.save(self.path)

    def _standings(self, attempt: int | None = None) -> list[Standing]:
        labels = {side.key: side.label for side in self.contest.sides}
        return sequential.standings(labels, self.costs, attempt)

    def _is_settled(self) -> bool:
        return confirmation.deciding(self._standings()).verdict is not Verdict.UNCLEAR

    def _measurement(self, ranked: list[Standing], attempt: int) -> Measurement:
        rival = confirmation.deciding(ranked)
        measurement = Measurement(warnings=self.record.warnings, samples=self._samples())
        measurement.trials = [side.row() for side in ranked]
        lead = rival.metrics
        measurement.record(LEAD, lead["speedup"], stats.interval_of(lead, "speedup"))
        measurement.record(ROUNDS, self.count)
        measurement.observed = self.record.observed | {
            "attempt": attempt,
            "fastest": ranked[0].setting,
            "rival": rival.setting,
            "verdict": str(rival.verdict),
            "conclusion": confirmation.in_words(ranked),
        }
        return measurement


def _name(key: Key) -> str:
    side = ".baseline" if key.is_baseline else ""
    return f"{key.result_id}{side}.cost_ms"
