"""What a search knows of one setting."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Generic, NamedTuple

from runner.result import Status
from runner.search.problem import Figures, Miss, S

_GAIN = 1.03


class Exit(NamedTuple):
    """Why a candidate is out of the search."""

    reason: str
    status: Status = "ok"  # of the trial that ended it; `timeout` too where there was no time


@dataclass(eq=False)
class Family:
    first: Figures | None = None  # of its first trial
    exit: Exit | None = None  # of all its settings that no validation has passed


@dataclass(eq=False)
class Candidate(Generic[S]):
    setting: S
    name: str
    family: Family
    is_baseline: bool = False  # or one of the baseline's other settings that were tried
    trials: list[Figures] = field(default_factory=list)  # of the search
    rounds: list[Figures] = field(default_factory=list)  # of the validation, each with all before
    misses: list[Miss] = field(default_factory=list)  # by `figures`
    exit: Exit | None = None
    ratio: float = 0.0  # its score in the search over the baseline's
    seconds: float = 0.0
    first_trial_s: float = 0.0

    @property
    def key(self) -> str:
        """The baseline may be another model, with a name that a candidate has too."""
        return f"baseline: {self.name}" if self.is_baseline else self.name

    @property
    def figures(self) -> Figures:
        """The validation's, or else those of the latest trial."""
        return (self.rounds or self.trials)[-1]

    @property
    def score(self) -> float:
        """In the search."""
        return geometric_mean([figures.score for figures in self.trials])

    @property
    def excess(self) -> float:
        return sum(miss.excess for miss in self.misses)

    @property
    def is_running(self) -> bool:
        """Whether it has been measured, and is not out. A neighbour may meet what it misses."""
        return bool(self.trials) and not (self.exit or self.family.exit)

    @property
    def is_validated(self) -> bool:
        return bool(self.rounds) and not (self.misses or self.exit)

    @property
    def doubt(self) -> str | None:
        return self.family.first.doubt if self.family.first else None

    def rank(self) -> tuple[bool, float, float]:
        """More is better: meeting the constraints, then being near them, then the score."""
        return not self.misses, -self.excess, self.score

    def beats(self, other: Candidate[S]) -> bool:
        """Whether it ranks higher in the search, by more than noise."""
        return self.rank() > (not other.misses, -other.excess, _GAIN * other.score)
