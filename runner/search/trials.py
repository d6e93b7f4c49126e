"""Runs trials against the budget's clock, and stores each as it ends.

A search decides by its trials and by `spent_s` alone. So a search that is given the file of an
interrupted one makes the same decisions again, finds their trials there, and then goes on.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from runner import migrations
from runner.result import Status, write_whole
from runner.search.problem import Figures, TrialError

Stage = Literal["search", "repair", "validation"]


@dataclass(frozen=True)
class Trial:
    candidate: str
    stage: Stage
    number: int  # among that candidate's trials of that stage, from 1
    seconds: float
    ended_at_s: float  # of the budget
    figures: Figures | None
    status: Status = "ok"
    error: str = ""


class Trials:
    def __init__(
        self,
        path: Path,
        identity: dict[str, Any],
        budget_s: float,
        clock: Callable[[], float] = time.monotonic,
        spent_s: float = 0.0,
    ) -> None:
        """`identity` holds, as JSON values, all that the figures depend on."""
        self.budget_s = budget_s
        self.spent_s = spent_s  # when the last trial ended
        self.ended: list[Trial] = []
        self._path, self._identity = path, json.loads(json.dumps(identity))
        self._clock, self._counted_until = clock, clock()
        self._stored: dict[tuple[str, Stage, int], Trial] = {}

    @property
    def left_s(self) -> float:
        return self.budget_s - self.spent_s

    @property
    def first_round_s(self) -> float:
        """The longest that a validation has taken to the end of its first round, or 0."""
        firsts = [one for one in self.ended if one.stage == "validation" and one.number == 1]
        return max((one.seconds - one.figures.shared_s for one in firsts if one.figures), default=0)

    @property
    def round_s(self) -> float:
        """The longest that a later round has taken, or 0."""
        later = [one for one in self.ended if one.stage == "validation" and one.number > 1]
        return max((one.seconds for one in later), default=0)

    def load(self) -> None:
        """Reads the stored trials. Raises ValueError where they cannot be used."""
        values = migrations.upgraded("trials", json.loads(self._path.read_bytes()))
        try:
            then, trials = dict(values["identity"]), list(map(_trial_of, values["trials"]))
        except (KeyError, TypeError) as error:
            raise ValueError("the file is damaged") from error
        now = self._identity
        if changed := [key for key in now | then if now.get(key) != then.get(key)]:
            raise ValueError(f"they were measured with another {', '.join(changed)}")
        self._stored = {(trial.candidate, trial.stage, trial.number): trial for trial in trials}

    def run(self, candidate: str, stage: Stage, work: Callable[[], Figures]) -> Trial:
        """Returns the candidate's next trial of this stage: the stored one, if there is one."""
        number = 1 + sum((one.candidate, one.stage) == (candidate, stage) for one in self.ended)
        key = (candidate, stage, number)
        if key in self._stored:
            self._counted_until = self._clock()  # its time was counted when it ran
        else:
            self._stored[key] = self._timed(*key, work)
            self._save()
        trial = self._stored[key]
        self.ended.append(trial)
        self.spent_s = trial.ended_at_s
        return trial

    def _save(self) -> None:
        trials = list(self._stored.values())
        values = migrations.stamped("trials", {"identity": self._identity, "trials": trials})
        write_whole(self._path, json.dumps(values, default=vars) + "\n")

    def _timed(
        self, candidate: str, stage: Stage, number: int, work: Callable[[], Figures]
    ) -> Trial:
        status: Status = "ok"
        figures, reason = None, ""
        try:
            figures = work()
        except TrialError as error:
            status, reason = error.status, str(error)
        start, self._counted_until = self._counted_until, self._clock()
        seconds = self._counted_until - start
        return Trial(
            candidate, stage, number, seconds, self.spent_s + seconds, figures, status, reason
        )


def _trial_of(values: dict[str, Any]) -> Trial:
    if values["figures"]:
        values["figures"] = Figures(**values["figures"])
    return Trial(**values)
