"""What a search is given: the settings, how to measure them, and what they must meet."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from runner.result import Status

if TYPE_CHECKING:
    from runner.search.candidate import Candidate

S = TypeVar("S")  # a setting: any value that can be compared with ==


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

    def outclassed(self, setting: S, tried: list[Candidate[S]], leader: Candidate[S]) -> str | None:
        """Returns why a start is not worth a trial, given the starts that were tried."""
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

    def rules_out(self, missed: Candidate[S], other: Candidate[S]) -> str | None:
        """Returns why `other` would fail too, where a validation spoiled the family of `missed`."""
        return None
