"""Runs candidates' trials, and keeps what they have shown: the ranking and the answer."""

from collections.abc import Sequence
from functools import partial
from typing import Generic

from runner.search.problem import (
    Candidate,
    Constraint,
    Exit,
    Family,
    Figures,
    Miss,
    Objective,
    S,
    Space,
)
from runner.search.trials import Trial, Trials


class Standings(Generic[S]):
    def __init__(
        self,
        space: Space[S],
        objective: Objective[S],
        constraints: Sequence[Constraint],
        trials: Trials,
    ) -> None:
        self.space, self.objective, self.trials = space, objective, trials
        self._constraints = constraints
        self.with_doubted = False  # whether families that are unlikely to pass have their turn
        self._families: dict[str, Family] = {}
        self.candidates: list[Candidate[S]] = []
        self.baseline = self.candidate(space.baseline(), is_baseline=True)

    def candidate(self, setting: S, is_baseline: bool = False) -> Candidate[S]:
        """There is one for each setting, however the search comes to it."""
        for known in self.candidates:
            if known.setting == setting:
                return known
        family = Family()
        if not is_baseline:
            family = self._families.setdefault(self.space.family(setting), family)
        self.candidates.append(Candidate(setting, self.space.name(setting), family, is_baseline))
        return self.candidates[-1]

    @property
    def answer(self) -> Candidate[S] | None:
        """The validated candidate with the largest gain, or else the baseline.

        Where the baseline is ruled out, it is the best validated candidate, gain or not.
        """
        shown = self.validated
        if self.baseline_may_win:
            shown = [candidate for candidate in shown if candidate.figures.is_gain]
            shown.append(self.baseline)
        return shown[0] if shown else None

    @property
    def validated(self) -> list[Candidate[S]]:
        """Those that have met every constraint on held-out inputs, the best first."""
        passed = [one for one in self.candidates if one.is_validated and not one.is_baseline]
        return sorted(passed, key=lambda candidate: -candidate.figures.score)

    @property
    def baseline_may_win(self) -> bool:
        """Until its first trial ends, it meets only the constraints that need no figure."""
        baseline = self.baseline
        if not baseline.trials and self._misses(Figures(score=0)):
            return False
        has_failed = baseline.exit is not None and baseline.exit.status != "timeout"
        return self.space.allows(baseline.setting) and not (baseline.misses or has_failed)

    def ranked(self, with_doubted: bool) -> list[Candidate[S]]:
        """Those that are still running, by their figures in the search, the best first."""
        running = [one for one in self.candidates if one.is_running and not one.is_baseline]
        if not with_doubted:
            running = [one for one in running if one.is_validated or not one.doubt]
        return sorted(running, key=Candidate.rank, reverse=True)

    def challenger(self) -> Candidate[S] | None:
        """The best one that awaits a validation, and in the search has beaten the answer."""
        answer = self.answer
        for candidate in self.ranked(self.with_doubted):
            if candidate.rounds or candidate.misses:
                continue
            to_beat = [one for one in self.validated if one.family is candidate.family]
            if answer:
                to_beat.append(answer)
            if all(map(candidate.beats, to_beat)):
                return candidate
        return None

    def measure(self, candidate: Candidate[S], limit_s: float) -> None:
        work = partial(self.objective.measure, candidate, self.baseline, limit_s)
        trial = self.trials.run(candidate.key, "search", work)
        if trial.figures:
            candidate.first_trial_s = candidate.first_trial_s or trial.seconds
            candidate.family.first = candidate.family.first or trial.figures
            candidate.trials.append(trial.figures)
            if not candidate.rounds:
                candidate.misses = self._misses(trial.figures)
        elif not (candidate.is_validated or (candidate.trials and trial.status == "timeout")):
            candidate.exit = Exit(trial.error, trial.status)
        self._update(candidate, trial)

    def validate(self, candidate: Candidate[S], limit_s: float) -> bool:
        """Runs one round. False where it did not end."""
        work = partial(self.objective.validate, candidate, self.baseline, limit_s)
        trial = self.trials.run(candidate.key, "validation", work)
        if trial.figures:
            candidate.rounds.append(trial.figures)
            candidate.misses = self._misses(trial.figures)
        elif not (candidate.rounds and trial.status == "timeout"):
            candidate.exit = Exit(f"In the validation: {trial.error}", trial.status)
        self._update(candidate, trial)
        return trial.figures is not None

    def repaired(self, candidate: Candidate[S], lead: float, limit_s: float) -> S | None:
        """Finding a repair takes time, so it is a trial, whose notes hold the changes."""

        def work() -> Figures:
            return Figures(0, notes=self.objective.repair(candidate, lead, limit_s))

        trial = self.trials.run(candidate.key, "repair", work)
        candidate.seconds += trial.seconds
        if not (trial.figures and trial.figures.notes):
            return None
        return self.space.changed(candidate.setting, trial.figures.notes)

    def ratio(self, candidate: Candidate[S]) -> float:
        """Its score in the search over the baseline's, or 0 where it has none."""
        return candidate.score / self.baseline.score if candidate.trials else 0.0

    def _misses(self, figures: Figures) -> list[Miss]:
        """A trial may stop at a miss that spoils its family, and then lacks the other figures."""
        misses = [miss for constraint in self._constraints if (miss := constraint(figures))]
        return [miss for miss in misses if miss.spoils_family] or misses

    def _update(self, candidate: Candidate[S], trial: Trial) -> None:
        candidate.seconds += trial.seconds
        if candidate.spoils_family and not candidate.family.exit:
            candidate.family.exit = Exit(f"It gives the answers of {candidate.name}, which missed.")
        for missed in self.candidates:
            if missed.rounds and missed.spoils_family:
                self._rule_out_like(missed)

    def _rule_out_like(self, missed: Candidate[S]) -> None:
        for other in self.ranked(with_doubted=True):
            if not other.rounds and (reason := self.objective.rules_out(missed, other)):
                other.exit = Exit(reason)
