"""What a search is given, and what it knows of each setting."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, Generic, NamedTuple, TypeVar

from runner.result import Status

S = TypeVar("S")  # a setting: any value that can be compared with ==
_GAIN = 1.03


@dataclass(frozen=True)
class Figures:
    """What one trial found. It is stored as JSON."""

    # More is better. In the search it has any unit. A validation gives it over the baseline's.
    score: float
    metrics: dict[str, float] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)  # for the objective and its constraints
    is_gain: bool = False  # whether a validation has shown that it beats the baseline
    doubt: str | None = None  # why this family is unlikely to pass a validation
    shared_s: float = 0.0  # of the trial's time, what later validations need not spend again


class TrialError(Exception):
    """Ends one trial. The search goes on, which it does after no other exception."""

    def __init__(self, reason: str, status: Status = "failed") -> None:
        super().__init__(reason)
        self.status = status


class Miss(NamedTuple):
    text: str  # a clause, such as "latency is 14 ms, above 10"
    excess: float  # as a share of the bound
    spoils_family: bool = False  # whether the other settings of its family would miss it too


# One that lacks its figure must return a miss, unless the baseline meets it by definition.
Constraint = Callable[[Figures], Miss | None]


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
    def spoils_family(self) -> bool:
        return any(miss.spoils_family for miss in self.misses)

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


@dataclass(frozen=True)
class Start(Generic[S]):
    """The setting at which a family is first tried."""

    setting: S
    group: str = ""  # families of which one's score says something of the others'
    cost: float = 1  # the time of its first trial, where one that needs no preparation takes 1
    doubt: str | None = None  # why it is unlikely to win. It is then tried only if nothing gains.
    is_safe: bool = False  # whether it is all but sure to pass a validation


class Space(ABC, Generic[S]):
    """The settings. Those of one family differ only in ways that leave the answers as they are."""

    @abstractmethod
    def name(self, setting: S) -> str:
        """Tells settings apart, for the user and in the file of trials."""

    @abstractmethod
    def family(self, setting: S) -> str: ...

    @abstractmethod
    def baseline(self) -> S: ...

    @abstractmethod
    def starts(self, baseline: Candidate[S]) -> list[Start[S]]:
        """Returns a start for each family, the likeliest winner first."""

    @abstractmethod
    def neighbors(self, setting: S) -> Sequence[S]:
        """Returns the settings of the same family that lie one step away."""

    def baseline_neighbors(self, baseline: Candidate[S]) -> Sequence[S]:
        """Returns the steps by which the baseline is improved before anything is compared to it."""
        return ()

    def allows(self, baseline: S) -> bool:
        """Whether the baseline may be the answer."""
        return True

    def adapted(self, setting: S, leader: S) -> S:
        """Returns a start's setting with what has suited the leader, which saves it a climb."""
        return setting

    def changed(self, setting: S, changes: dict[str, Any]) -> S:
        """Applies what `Objective.repair` has returned."""
        raise NotImplementedError

    def outclassed(
        self, setting: S, tried: list[tuple[S, float]], leader: tuple[S, float]
    ) -> str | None:
        """Returns why a start is not worth a trial, given others' scores over the baseline's."""
        return None


class Objective(ABC, Generic[S]):
    """Runs trials. Each must end within `limit_s`, or raise a TrialError with status `timeout`."""

    rounds: int = 1  # that a full validation has

    @abstractmethod
    def measure(self, candidate: Candidate[S], baseline: Candidate[S], limit_s: float) -> Figures:
        """A quick trial, on the search's inputs."""

    @abstractmethod
    def validate(self, candidate: Candidate[S], baseline: Candidate[S], limit_s: float) -> Figures:
        """Runs one more round on held-out inputs, and returns the figures of all rounds so far.

        The candidate may be the baseline, which is then measured alone.
        """

    def repair(self, candidate: Candidate[S], lead: float, limit_s: float) -> dict[str, Any]:
        """Returns changes, as JSON, with which a candidate's answers would just pass, or none.

        They make a new family. `lead` is its score over that of the best that is likely to pass.
        """
        return {}

    def rules_out(self, missed: Candidate[S], other: Candidate[S]) -> str | None:
        """Returns why `other` would fail too, where a validation spoiled the family of `missed`."""
        return None
