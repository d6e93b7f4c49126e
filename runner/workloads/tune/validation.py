"""Measures a candidate beside the baseline, in fresh processes and on held-out inputs.

Each step is kept in the workspace as it ends: the baseline's answers, which all candidates share,
a candidate's comparison with them, and each round.
"""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from runner.execution import summary
from runner.job import Job
from runner.result import Measurement
from runner.search.problem import Candidate, Figures
from runner.search.trials import Trials
from runner.tasks.task import Comparison
from runner.workloads import agreement, gate, inference, speed
from runner.workloads.rounds import Round
from runner.workloads.tune.inputs import Inputs, Plan
from runner.workloads.tune.keys import bounded_metrics, verdict_of
from runner.workloads.tune.workspace import Workspace

# A speedup whose interval still holds 1 is a gain only from this size on.
CLEAR_GAIN = 1.1


class Validation:
    def __init__(self, workspace: Workspace, inputs: Inputs, trials: Trials) -> None:
        self._workspace, self._inputs, self._trials = workspace, inputs, trials
        self._session, self._tune = workspace.session, inputs.tune

    def run_round(self, candidate: Candidate[Job], baseline: Candidate[Job], plan: Plan) -> Figures:
        """The first round comes after the gate, and not at all where that is missed."""
        jobs = self._jobs(candidate, baseline)
        with self._workspace.on("held-out", self._inputs.held_out[: plan.count]):
            start_s = self._session.elapsed_s
            alone = {"baseline": self._answers(baseline, jobs["baseline"].updated(plan.keys))}
            shared_s = self._session.elapsed_s - start_s
            job = jobs["candidate"].updated(plan.keys)
            alone["candidate"] = self._answers(candidate, job)
            comparison = self._comparison(candidate, job, alone)
            notes = candidate.rounds[0].notes if candidate.rounds else self._judge(comparison, plan)
            judged = Figures(0, comparison.metrics, notes, shared_s=shared_s)
            if (verdict := verdict_of(judged)) and not verdict.passed:
                return judged
            self._time(candidate, baseline, alone, plan)
        both = self._joined(candidate, baseline, len(candidate.rounds) + 1)
        speedup = both.metrics["speedup"]
        metrics = bounded_metrics(both.side("candidate")) | both.metrics
        is_gain = both.metrics.get("speedup_low", 0) > 1 or speedup > CLEAR_GAIN
        return dataclasses.replace(judged, score=speedup, metrics=metrics, is_gain=is_gain)

    def time_baseline(self, baseline: Candidate[Job]) -> Figures:
        """As the answer, it has no speedup, and no answers to differ from."""
        with self._workspace.on("alone", self._inputs.held_out):
            self._time(baseline, baseline, {}, self._inputs.most_held_out)
        timed = self._pooled_baseline(baseline, len(baseline.rounds) + 1)
        return Figures(1, bounded_metrics(timed) | {"speedup": 1.0})

    def result(self, winner: Candidate[Job], baseline: Candidate[Job]) -> Measurement:
        """Returns the figures of all the winner's rounds."""
        if not winner.rounds:
            return Measurement()
        if not winner.is_baseline:
            return self._joined(winner, baseline, len(winner.rounds))
        timed = self._pooled_baseline(winner, len(winner.rounds))
        both = Measurement(observed=timed.observed | {"baseline": timed.observed})
        for side in speed.SIDES:
            both.include(timed, f"{side}.")
        return both

    def restore_profile(self, winner: Candidate[Job]) -> None:
        if self._profile(winner).exists():
            shutil.move(self._profile(winner), self._session.folder / "profile")

    def _profile(self, candidate: Candidate[Job]) -> Path:
        return self._workspace.folder / f"profile-{self._workspace.file_name(candidate.key)}"

    def _jobs(self, candidate: Candidate[Job], baseline: Candidate[Job]) -> dict[str, Job]:
        """Synthetic prompts are made with another seed than the search's."""
        seed = self._inputs.job.seed
        if self._tune.input_tokens:
            seed = (seed + 1) % 2**32
        profile = self._inputs.job.profile and not candidate.rounds
        jobs = {"baseline": dataclasses.replace(baseline.setting, seed=seed, profile=profile)}
        if not candidate.is_baseline:
            jobs["candidate"] = dataclasses.replace(candidate.setting, seed=seed, profile=profile)
        return jobs

    def _answers(self, candidate: Candidate[Job], job: Job) -> Measurement:
        side = "baseline" if candidate.is_baseline else "candidate"
        stage = f"held-out answers of {candidate.name}"
        return self._workspace.kept(
            f"answers of {candidate.key}",
            Measurement,
            lambda: agreement.answer(self._session, side, job, stage),
        )

    def _comparison(
        self, candidate: Candidate[Job], job: Job, alone: dict[str, Measurement]
    ) -> Comparison:
        def compare() -> Comparison:
            task, scratch = self._inputs.task, self._session.scratch
            found = agreement.compare(task, job, scratch, alone["baseline"], alone["candidate"])
            agreement.check_comparable(found, self._tune.min_agreement)
            return dataclasses.replace(found, changed=(), details={})

        return self._workspace.kept(f"comparison of {candidate.key}", Comparison, compare)

    def _judge(self, comparison: Comparison, plan: Plan) -> dict[str, Any]:
        """Each miss gives another candidate a turn on the same inputs, and so halves the risk.

        The risks of any number of turns then add up to less than twice that of one.
        """
        if not (bound := self._tune.min_agreement):
            return {}
        ended = [trial.figures for trial in self._trials.ended if trial.figures]
        misses = sum(not verdict.passed for verdict in filter(None, map(verdict_of, ended)))
        inputs = f"held-out {comparison.inputs}"
        verdict = gate.judge(comparison.metrics, bound, inputs, gate.RISK / 2**misses)
        is_cut_short = plan.count < len(self._inputs.held_out)
        return {"verdict": list(verdict), "earlier_misses": misses, "is_cut_short": is_cut_short}

    def _for_timing(self, jobs: dict[str, Job], items: int | None) -> tuple[dict[str, Job], int]:
        return inference.of(self._inputs.job).for_timing(jobs, items, self._tune.timed_tokens)

    def _time(
        self,
        candidate: Candidate[Job],
        baseline: Candidate[Job],
        alone: dict[str, Measurement],
        plan: Plan,
    ) -> None:
        """Runs the candidate's next round, in which all sides get the same inputs."""
        wanted = self._inputs.timed_items(baseline, plan)
        jobs, items = self._for_timing(self._jobs(candidate, baseline), wanted)
        if items > plan.count:  # round down to whole batches, where there is one
            unit = self._for_timing(jobs, 1)[1]
            items = max(unit, items - unit)
        driver = speed.driver(self._session, jobs, alone, max_items=items, fill=True)
        done, profile = len(candidate.rounds), self._session.folder / "profile"

        def run() -> Round:
            try:
                return driver.run(done, f"validation of {candidate.name}, round {done + 1}")
            finally:
                if profile.exists():  # only the winner's goes back
                    shutil.rmtree(self._profile(candidate), ignore_errors=True)
                    shutil.move(profile, self._profile(candidate))

        self._workspace.kept(f"round {done} of {candidate.key}", dict, run)

    def _rounds(self, candidate: Candidate[Job], count: int) -> list[Round]:
        names = [f"round {done} of {candidate.key}" for done in range(count)]
        stored: list[dict[str, Any]] = [self._workspace.kept(name, dict) for name in names]
        return [{side: Measurement(**part) for side, part in one.items()} for one in stored]

    def _pooled_baseline(self, baseline: Candidate[Job], rounds: int) -> Measurement:
        timed = summary.pool([measured["baseline"] for measured in self._rounds(baseline, rounds)])
        jobs, _ = self._for_timing(self._jobs(baseline, baseline), None)
        self._session.save_inner("baseline", jobs["baseline"], timed)
        return timed

    def _joined(
        self, candidate: Candidate[Job], baseline: Candidate[Job], rounds: int
    ) -> Measurement:
        kept, sides = self._workspace.kept, {"baseline": baseline, "candidate": candidate}
        jobs, _ = self._for_timing(self._jobs(candidate, baseline), None)
        timed = speed.compare(self._session, jobs, self._rounds(candidate, rounds))
        alone = {side: kept(f"answers of {one.key}", Measurement) for side, one in sides.items()}
        return agreement.join(timed, kept(f"comparison of {candidate.key}", Comparison), alone)
