"""The order of a search's work.

It first validates the likeliest winner, so that it holds an answer. Then it tries each family
once, climbs from the better half, times the better half of those again, and validates what beats
the answer. A family that leads but would fail is repaired. There are a dozen families, and a score
has one peak along each key, so this needs fewer trials than a search library takes to leave its
random start.
"""

import math
from collections.abc import Callable, Sequence
from statistics import median

from runner.search.problem import Candidate, Constraint, Exit, Family, Objective, S, Space, Start
from runner.search.standings import Standings
from runner.search.trials import Trials

OVERRUN = 1.05  # a validation's round may end this much after the budget
# Shares of the budget. Until the first answer, climbs end at the first, and from the second on,
# safe starts go first.
_EARLY, _LATE = 0.25, 0.4
_CLOSE = 1.5  # a noisy trial or a climb may make up for this factor
_COSTLY = 4  # in the unit of `Start.cost`
_WORTH_REPAIR = 1.1  # the least lead over the best that is likely to pass
_REPAIR_COST = 4  # of the time of the first trial of what it repairs
_RUN_OFF = 5  # settings beside the baseline, of which the better half is timed again
_NO_TIME = Exit("Too little time was left to try it.", "timeout")


class Search(Standings[S]):
    """`answer` is the best that has been shown, at any moment and however `run` ends."""

    def __init__(
        self,
        space: Space[S],
        objective: Objective[S],
        constraints: Sequence[Constraint],
        trials: Trials,
        on_round: Callable[[], object] = lambda: None,
    ) -> None:
        """`on_round` is called after each round of a validation, which may change the answer."""
        super().__init__(space, objective, constraints, trials)
        self.is_cut_short = False  # whether the budget kept it from a trial
        self._on_round = on_round
        self._had_repair: list[Family] = []
        self._waiting: list[Start[S]] = []
        self._tried: list[tuple[Start[S], Candidate[S]]] = []
        self._skipped: dict[str, tuple[S, Exit]] = {}  # by family

    def run(self) -> None:
        if self.trials.left_s > 0:
            self.measure(self.baseline, self.trials.left_s)
        if not self.baseline.trials:
            self.is_cut_short = True
            return
        self.baseline = self._climb(self.baseline, until=_EARLY)
        self._waiting = self.space.starts(self.baseline)
        self._find_first_answer()
        self._improve(skips_unlikely=True)
        self.with_doubted = True
        self._improve(skips_unlikely=True)
        if not self._has_gain():
            self._improve(skips_unlikely=False)
        self._finish()
        self._list_skipped()

    def _find_first_answer(self) -> None:
        """Takes the starts in the space's order, until one has been validated as a gain."""
        likely = [start for start in self._waiting if start.cost <= _COSTLY and not start.doubt]
        while likely and not self._has_gain():
            if self._has_spent(_LATE):
                likely.sort(key=lambda start: not start.is_safe)
                self.with_doubted = not likely[0].is_safe  # nothing surer is left to wait for
                if self._validate_challenger():
                    continue
            first = self._try(likely.pop(0), skips_unlikely=True)
            if first and first.is_running and not first.doubt:
                self._climb(first, until=_EARLY)
                if not self.challenger():
                    self._climb(first)
            self._validate_challenger()
        if not self._has_gain():
            self.with_doubted = True

    def _improve(self, skips_unlikely: bool) -> None:
        """A validation that misses may leave other families worth a trial or a climb."""
        while True:
            self._repair_leaders()
            self._halve()
            for is_costly in (False, True):
                starts = [one for one in self._waiting if (one.cost > _COSTLY) == is_costly]
                while starts:
                    starts.remove(start := max(starts, key=self._promise))
                    self._try(start, skips_unlikely)
                    self._repair_leaders()
                self._halve()
            self._run_off()
            if not self._validate_challenger():
                return

    def _finish(self) -> None:
        """Gives the best its remaining rounds. If these undo it, the next best gets them."""
        while True:
            if best := self._short_of_rounds():
                needed_s = self.trials.round_s if best.rounds else 0
                if self.trials.left_s <= needed_s:
                    return
                if not self._run_round(best) and not best.exit:
                    return
            elif not self._validate_challenger():
                return

    def _short_of_rounds(self) -> Candidate[S] | None:
        """The answer, or before it one that leads and that more rounds may show to be a gain."""
        ahead = [one for one in self.validated if one.figures.score > 1]
        for candidate in (*ahead[:1], self.answer):
            if candidate and not candidate.exit and len(candidate.rounds) < self.objective.rounds:
                return candidate
        return None

    def _list_skipped(self) -> None:
        for setting, reason in self._skipped.values():
            candidate = self.candidate(setting)
            if not (candidate.trials or candidate.exit):
                candidate.exit = reason

    # Trials of the search

    def _try(self, start: Start[S], skips_unlikely: bool) -> Candidate[S] | None:
        """Runs a family's first trial, unless it is unlikely to win or there is no time."""
        setting, leader = start.setting, self._leader()
        if leader:
            setting = self.space.adapted(setting, leader.setting)
        skip = None
        if skips_unlikely and (reason := self._why_unlikely(start, setting, leader)):
            skip = Exit(f"Not tried: {reason}.")
        elif not self._has_time(self._expected_s(start)):
            skip = _NO_TIME
        family = self.space.family(setting)
        if skip:
            self._skipped[family] = setting, skip
            return None
        self._skipped.pop(family, None)
        self._waiting.remove(start)
        candidate = self.candidate(setting)
        if not (candidate.trials or candidate.exit):
            self._run_trial(candidate)
        self._tried.append((start, candidate))
        return candidate

    def _repair_leaders(self) -> None:
        """Tries a repair of each family that leads with answers that fail, or are likely to."""
        for start, first in self._tried:  # to which each repair is added
            own = [one for one in self.candidates if one.family is first.family and one.trials]
            has_failed = first.family.exit or first.doubt
            if not own or not has_failed or first.family in self._had_repair:
                continue
            if any(one.is_validated for one in own):
                continue
            best = max(own, key=lambda one: (bool(one.rounds), one.score))
            rival = self._leader() or (self.baseline if self.baseline_may_win else None)
            lead = best.score / rival.score if rival else math.inf
            if lead < _WORTH_REPAIR or not self._has_time(_REPAIR_COST * first.first_trial_s):
                continue
            self._had_repair.append(first.family)
            if setting := self.repaired(best, lead, self.trials.left_s - self._reserve_s()):
                self._waiting.append(repaired := Start(setting, start.group, start.cost))
                self._try(repaired, skips_unlikely=False)

    def _why_unlikely(self, start: Start[S], setting: S, leader: Candidate[S] | None) -> str | None:
        if start.doubt or not leader:
            return start.doubt
        tried = [(first.setting, self.ratio(first)) for _, first in self._tried if first.trials]
        return self.space.outclassed(setting, tried, (leader.setting, self.ratio(leader)))

    def _promise(self, start: Start[S]) -> float:
        """Each group gets one turn, and then more in proportion to the score that it has shown."""
        ratios = [self.ratio(first) for other, first in self._tried if other.group == start.group]
        return max(ratios) / len(ratios) if ratios else math.inf

    def _halve(self) -> None:
        """Climbs from the best setting of each family that is in the better half."""
        ranked = self.ranked(self.with_doubted)
        # A start may be the baseline itself, whose family has other settings too.
        ranked += [first for _, first in self._tried if first.is_baseline and first.is_running]
        best_of_family: dict[str, Candidate[S]] = {}
        for candidate in sorted(ranked, key=Candidate.rank, reverse=True):
            best_of_family.setdefault(self.space.family(candidate.setting), candidate)
        for candidate in _better_half(list(best_of_family.values())):
            self._climb(candidate)

    def _run_off(self) -> None:
        """Times the better half of the leaders again, and then the better half of those."""
        leaders = [*self.ranked(self.with_doubted)[:_RUN_OFF], self.baseline]
        for count in (2, 3):
            leaders = [one for one in leaders if one.is_running and not one.misses]
            leaders = _better_half(sorted(leaders, key=Candidate.rank, reverse=True))
            if len(leaders) < 2:
                return
            for candidate in leaders:
                if len(candidate.trials) < count and self._has_time(candidate.first_trial_s):
                    self._run_trial(candidate)

    def _climb(self, best: Candidate[S], until: float = 1) -> Candidate[S]:
        """Steps to the first neighbour that is better, while there is one. Returns the last."""
        visited = [best]
        while better := self._better_neighbor(best, until, visited):
            visited.append(best := better)
        return best

    def _better_neighbor(
        self, best: Candidate[S], until: float, visited: list[Candidate[S]]
    ) -> Candidate[S] | None:
        is_settling = best.is_baseline and not (self._waiting or self._tried)
        if is_settling:
            settings = self.space.baseline_neighbors(best)
        else:
            settings = self.space.neighbors(best.setting)
        for setting in settings:
            if all(setting != known.setting for known in self.candidates):
                if best.family.exit:
                    return None
                if self._has_spent(until) or not self._has_time(best.first_trial_s):
                    self.is_cut_short |= is_settling or until == 1
                    continue
                self._run_trial(self.candidate(setting, is_baseline=is_settling))
            other = self.candidate(setting)
            if other.is_running and other not in visited and other.beats(best):
                return other
        return None

    def _run_trial(self, candidate: Candidate[S]) -> None:
        """A trial may take the rest of the budget: it may be a conversion that is nearly done.

        It is stopped sooner only for a challenger, and when it is too late to be validated itself.
        """
        limit_s = self.trials.left_s
        if self.challenger():
            limit_s -= self._reserve_s()
        self.measure(candidate, limit_s)

    # Validations

    def _validate_challenger(self) -> bool:
        """Runs two rounds, which give an interval. False where there is none, or no time."""
        if not (challenger := self.challenger()):
            return False
        needed_s = self._reserve_s() if self._has_gain() else 0
        if self.trials.left_s <= 0 or self._limit_s() <= needed_s:
            self.is_cut_short = True
            return False
        self._run_round(challenger)
        has_time = self._limit_s() > self.trials.round_s
        if challenger.is_validated and self.objective.rounds > 1 and has_time:
            self._run_round(challenger)
        return True

    def _run_round(self, candidate: Candidate[S]) -> bool:
        has_ended = self.validate(candidate, self._limit_s())
        self._on_round()
        return has_ended

    def _leader(self) -> Candidate[S] | None:
        ranked = self.ranked(with_doubted=False)
        return ranked[0] if ranked and not ranked[0].misses else None

    def _has_gain(self) -> bool:
        answer = self.answer
        return bool(answer and answer.rounds and answer.figures.is_gain)

    # Time, which goes by what earlier trials took

    def _has_spent(self, share: float) -> bool:
        return self.trials.spent_s >= share * self.trials.budget_s

    def _has_time(self, trial_s: float) -> bool:
        return self.trials.left_s > trial_s + self._reserve_s()

    def _limit_s(self) -> float:
        return OVERRUN * self.trials.budget_s - self.trials.spent_s

    def _reserve_s(self) -> float:
        """The time that is kept for a validation of two rounds."""
        if first_round_s := self.trials.first_round_s:
            return first_round_s + (self.trials.round_s or first_round_s)
        return self.trials.budget_s * (0.5 if self.challenger() else 0.1)

    def _expected_s(self, start: Start[S]) -> float:
        """Goes by the first trials of its own group, or else by those of the others."""
        tried = [
            (one, first) for one, first in self._tried if first.trials and not first.is_baseline
        ]
        tried = [(one, first) for one, first in tried if one.group == start.group] or tried
        if not tried:
            return 0
        return start.cost * median(first.first_trial_s / one.cost for one, first in tried)


def _better_half(ranked: list[Candidate[S]]) -> list[Candidate[S]]:
    """Keeps two at least, but none that is far behind a leader that meets the constraints."""
    half = ranked[: max(2, math.ceil(len(ranked) / 2))]
    if not half or half[0].misses:
        return half
    return [candidate for candidate in half if _CLOSE * candidate.score > half[0].score]
