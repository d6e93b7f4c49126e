"""A confirmation's verdicts, and how its stored result is read."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runner.metric import figure
from runner.reporting.difference import Verdict
from runner.result import Result

NAME = "confirm"  # stands for the workload in a confirmation's config
# A peak must be this much lower to count, since it wanders with the allocator.
_CHEAPER = 0.9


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


def choice(ranked: Sequence[Standing], results: Mapping[Key, Result]) -> tuple[Standing, str]:
    """Returns the side to choose, and a sentence on why if that is for its memory.

    Among the sides that cannot be told from the fastest, it is the one with the least memory.
    Where none needs clearly less, a baseline that ties wins, since a tie is no reason to change.
    """
    fastest = ranked[0]
    level = [
        side
        for side in ranked[1:]
        if side.verdict is not Verdict.FASTER and "speedup_low" in side.metrics
    ]
    baselines = (side for side in level if side.key.is_baseline and side.verdict is Verdict.SAME)
    default = next(baselines, fastest)
    peaks = {side.key: _peaks(side.key, results[side.key]) for side in (fastest, *level)}
    for name in ("peak_cuda_reserved_bytes", "peak_rss_bytes"):
        known = [side.get(name) for side in peaks.values()]
        if not any(known):
            continue
        if not all(known):
            break  # some back ends give no peak for the GPU
        cheapest = min((fastest, *level), key=lambda side: peaks[side.key][name])
        least, other = peaks[cheapest.key][name], peaks[default.key][name]
        if least <= _CHEAPER * other:
            sizes = f"{least / 2**20:,.0f} MiB against {other / 2**20:,.0f}"
            return cheapest, f" It needs less memory than {default.setting}: {sizes}."
        break
    return default, ""


def _peaks(key: Key, result: Result) -> dict[str, float]:
    return result.metrics | result.side("baseline" if key.is_baseline else "candidate").metrics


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
    found = [r for r in reversed(results) if is_confirmation(r) and len(stored_standings(r)) > 1]
    # Times are in whole seconds. Of two that began in one, the later has the other's rounds too.
    return sorted(found, key=lambda r: (r.started_at, r.metrics.get("rounds", 0)), reverse=True)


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
