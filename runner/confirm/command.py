"""Chooses what `confirm` and `compare --confirm` measure, and stores and logs their verdicts."""

import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from runner.confirm.rounds import Confirm, Contest
from runner.confirm.sides import Side
from runner.errors import RefusedError
from runner.execution import locks
from runner.job import Hardware, Job
from runner.metric import lookup
from runner.reporting import confirmation, load, naming
from runner.reporting.comparison import Comparison
from runner.reporting.groups import Group, groups_of
from runner.reporting.stored import NAME, Stored
from runner.reporting.view import View
from runner.result import Result
from runner.session import run_job
from runner.sweep import folders
from runner.system.progress import say
from runner.tracking import sync

BUDGET_S = 300  # for each group, where none is given
_CODE_KEYS = ("runner_version", "runner_commit")


def of_groups(stored: Stored) -> list[Contest]:
    """Each timed group that no confirmation has settled."""
    groups = [
        g for g in groups_of(stored.results) if g.is_timed and (g.is_unsure or not g.confirmed)
    ]
    return [_of_group(group) for group in groups]


def _of_group(group: Group) -> Contest:
    sides = [Side(s.label, s.result, s.is_baseline) for s in group.contenders]
    title = f"{group.model} {group.workload}".removeprefix("- ")
    host = sides[0].result
    # These two follow from the rate, which is known for each run.
    metric = View(host).rate if group.score.name in ("speedup", "ms_per_token") else group.score
    earlier = confirmation.newest_of({side.key for side in sides}, group.confirmations)
    return Contest(title, sides, host, metric, earlier)


def of_pairs(comparison: Comparison) -> list[Contest]:
    contests = []
    for pair, label in zip(comparison.pairs, comparison.labels, strict=True):
        old, new = pair.old[-1], pair.new[-1]
        if pair.is_timed and not pair.is_settled:
            sides = [Side("OLD", old), Side("NEW", new)]
            metric = lookup("latency_p50_ms") if load.is_load_test(new) else View(new).rate
            refusal = _other_code(old, new)
            contests.append(Contest(label, sides, new, metric, pair.confirmation, refusal))
    return contests


def _other_code(old: Result, new: Result) -> str | None:
    """Today's runner would run both sides, and so hide a change that it has made itself."""
    for key in _CODE_KEYS:
        then, now = (result.environment.get(key) for result in (old, new))
        if then and now and str(then).removesuffix("-dirty") != str(now).removesuffix("-dirty"):
            return (
                f"OLD ran with {key} {then}, and NEW with {now}, and only one runner can run "
                "here. Run both again, and choose their libraries with hardware.python."
            )
    return None


def run(
    contests: Sequence[Contest], stored: Stored, budget_s: float | None, trust: bool = False
) -> list[Result]:
    """Adds each confirmation to `stored`. Time that one does not need goes to the later ones."""
    if not trust:
        for side in (side for contest in contests for side in contest.sides):
            side.check_trust(stored.folders[side.result.id])
    homes = [stored.folders[contest.host.id] for contest in contests]
    for home in homes:
        if not os.access(home, os.W_OK):
            raise RefusedError(f"Cannot write to '{home}'. Copy the results to a folder of yours.")
    folders.remove_leftovers(homes)
    left_s = budget_s or BUDGET_S * len(contests)
    memo: dict[str, object] = {}
    results = []
    for number, (contest, home) in enumerate(zip(contests, homes, strict=True)):
        names = ", ".join(side.label for side in contest.sides)
        say(naming.printable(f"[{number + 1}/{len(contests)}] {contest.title}: {names}"))
        folder = home / f"confirm-{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(4)}"
        share_s = round(max(0.0, left_s) / (len(contests) - number), 1)
        try:
            result = _confirm(contest, folder, share_s, memo)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(_what_is_kept(folder))
            raise
        results.append(result)
        left_s -= result.duration_s
        stored.results.append(result)
        stored.folders[result.id] = folder
        outcome = result.error or result.facts.conclusion
        say(naming.printable(f"  {result.status} after {result.duration_s:.0f} s: {outcome}"))
        for warning in result.warnings:
            say(f"  Warning: {warning}")
        sync.log(result, folder)
    return results


def _what_is_kept(folder: Path) -> str:
    if (folder / NAME).exists():
        return "The finished rounds are kept. The same command goes on from them."
    return "No new round had ended."


def _confirm(contest: Contest, folder: Path, budget_s: float, memo: dict[str, object]) -> Result:
    target = f"{Confirm.__module__}.{Confirm.__name__}"
    job = Job(Confirm(target, confirmation.NAME, budget_s))
    hardware = {side.result.config["hardware"].get("device") for side in contest.sides}
    needed = Hardware(device="cpu") if hardware == {"cpu"} else Hardware(device_map="auto")
    memo[confirmation.NAME] = contest
    with locks.held(needed):
        return run_job(job, folder, memo=memo)
