"""A confirmation's verdicts, and how its stored result is read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from runner.metric import figure
from runner.reporting.difference import Verdict
from runner.result import Result

NAME = "confirm"  # stands for the workload in a confirmation's config


class Key(NamedTuple):
    """Names what was measured again: a stored job, or the baseline of a stored agreement."""

    result_id: str
    is_baseline: bool = False


class Standing(NamedTuple):
    """One side, with the fastest side's speedup over it."""

    key: Key
    setting: str
    metrics: dict[str, float]

    @property
    def verdict(self) -> Verdict:
        return Verdict.confirmed(self.metrics)

    def row(self) -> dict[str, Any]:
        verdict = {"verdict": str(self.verdict)} if self.metrics else {}
        return {"setting": self.setting, **self.key._asdict(), **self.metrics, **verdict}


def deciding(ranked: Sequence[Standing]) -> Standing:
    """The rival whose verdict is the group's: an unsettled one, else a tie, else the nearest."""
    order = (Verdict.UNCLEAR, Verdict.SAME, Verdict.FASTER)
    return min(ranked[1:], key=lambda rival: order.index(rival.verdict))


def in_words(ranked: Sequence[Standing]) -> str:
    best, rival = ranked[0].setting, deciding(ranked)
    speedup = f"The speedup is {figure(rival.metrics, 'speedup')}"
    if rival.verdict is Verdict.UNCLEAR:
        why = "" if "speedup_low" in rival.metrics else ", but one round gives no interval"
        return f"Cannot tell whether {best} is faster than {rival.setting}. {speedup}{why}."
    link = "as" if rival.verdict is Verdict.SAME else "than"
    return f"{best} is {rival.verdict} {link} {rival.setting}. {speedup}."


def is_confirmation(result: Result) -> bool:
    return bool(result.config["workload"]["name"] == NAME)


def jobs_of(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if not is_confirmation(result)]


def finished(results: Sequence[Result]) -> list[Result]:
    """The confirmations that have a verdict, the newest first."""
    return [r for r in reversed(results) if is_confirmation(r) and len(stored_standings(r)) > 1]


def newest_of(keys: set[Key], confirmations: Sequence[Result]) -> Result | None:
    """Takes what `finished` returns, and finds the one of exactly these sides."""
    return next((r for r in confirmations if {s.key for s in stored_standings(r)} == keys), None)


def stored_standings(result: Result) -> list[Standing]:
    names = ("speedup", "speedup_low", "speedup_high")
    return [
        Standing(
            Key(str(row.get("result_id")), bool(row.get("is_baseline"))),
            str(row.get("setting")),
            {name: row[name] for name in names if isinstance(row.get(name), float)},
        )
        for row in (result.trials if result.status == "ok" else ())
    ]
