"""Says what won a tune, and why each other candidate lost."""

import math
from typing import Any

from runner.errors import JobError
from runner.job import Job
from runner.metric import figure, number
from runner.result import Measurement
from runner.search.halving import Search
from runner.search.problem import Candidate, Exit
from runner.workloads import agreement, gate
from runner.workloads.tune.keys import verdict_of

_OF_ANSWERS = ("top1_agreement", "score_change")
_SHOWN = ("speedup", *_OF_ANSWERS, "items_per_s", "output_tokens_per_s", "latency_p50_ms")
_RAISE_BUDGET = "Raise workload.budget_s"


def add_to(measurement: Measurement, search: Search[Job]) -> None:
    """`measurement` holds the winner's figures. Raises JobError where no setting can run."""
    winner, baseline, observed = search.answer, search.baseline, measurement.observed
    if not baseline.trials and baseline.exit and baseline.exit.status != "timeout":
        raise JobError(f"The baseline cannot run. {baseline.exit.reason}", baseline.exit.status)
    exits = [candidate.exit for candidate in search.candidates if candidate.exit]
    is_short = search.is_cut_short or any(one.status == "timeout" for one in exits)
    measurement.trials = rows(search)
    measurement.metrics["gate_passed"] = int(winner is not None)
    observed["baseline_setting"] = baseline.name
    if is_short:
        measurement.warn(
            f"The budget ran out before the search had ended, so a better setting may exist. "
            f"{_RAISE_BUDGET}."
        )
    if lacking := _lacked_evidence(search):
        measurement.warn(lacking)
    if winner is None:
        observed |= _without_winner(search, is_short)
    else:
        text = _of_baseline(search, is_short) if winner is baseline else _of_winner(winner)
        observed |= {"winner": winner.name, "conclusion": text}


def _of_baseline(search: Search[Job], is_short: bool) -> str:
    if not search.baseline.trials:
        return "The budget ended before any trial did. The winner is the baseline, which never ran."
    text = "Nothing beats the baseline, so that is the winner."
    if is_short:
        text = "The budget ended before anything was shown to beat the baseline, so that wins."
    if not search.baseline.rounds:
        text += " There was no time to measure it in a fresh process."
    untested = [one for one in search.candidates if not (one.rounds or one.misses)]
    fastest = max(untested, key=search.ratio, default=search.baseline)
    if is_short and search.ratio(fastest) > 1:
        text += f" {_in_the_search(fastest, search)}"
    return text


def _in_the_search(candidate: Candidate[Job], search: Search[Job]) -> str:
    ratio = search.ratio(candidate)
    return f"In the search, {candidate.name} had {ratio:.2f} times the baseline's speed."


def _of_winner(winner: Candidate[Job]) -> str:
    metrics = winner.figures.metrics
    speed = f"{figure(metrics, 'speedup')} times as fast as the baseline"
    if "top1_agreement" in metrics:
        speed += f", at {figure(metrics, 'top1_agreement')} agreement"
        if "exact_match_rate" in metrics:
            speed += f" and {figure(metrics, 'exact_match_rate')} exact matches"
    else:
        speed += f", at {figure(metrics, 'exact_match_rate')} exact matches"
    if "score_change" in metrics:
        speed += f", with a change in score of {figure(metrics, 'score_change')}"
    if not winner.figures.is_gain:
        text = (
            f"Nothing beats the baseline. Within your bounds and given values, the best is {speed}."
        )
    elif metrics.get("speedup_low", 0) > 1:
        text = f"The winner is {speed}."
    elif len(winner.rounds) == 1:
        text = f"The winner is {speed}. One round is too few to be sure of a gain."
    else:
        text = f"The winner is {speed}. The rounds are too noisy to be sure of a gain."
    misses = winner.figures.notes.get("earlier_misses")
    if misses and not gate.is_rounding(metrics):
        text += (
            f" Since {misses} had missed the gate on the same inputs before it, it was held to a "
            f"risk of {gate.RISK / 2**misses:.2%}, in place of {gate.RISK:.0%}."
        )
    return text


def _without_winner(search: Search[Job], is_short: bool) -> dict[str, str]:
    allowed = [one for one in search.candidates if search.space.allows(one.setting)]
    if missing := [candidate for candidate in allowed if candidate.misses]:
        nearest = min(missing, key=lambda candidate: candidate.excess)
        lead = "Nothing that the budget had time for" if is_short else "Nothing"
        text = f"{lead} meets these bounds. The nearest miss is {nearest.name}: {_missed(nearest)}."
        return {"nearest_miss": nearest.name, "conclusion": text}
    if is_short:
        text = (
            "The budget ended before a setting within your bounds and given values was validated."
        )
        if measured := [candidate for candidate in allowed if candidate.trials]:
            text += f" {_in_the_search(max(measured, key=Candidate.rank), search)}"
        return {"conclusion": f"{text} {_RAISE_BUDGET}."}
    errors = [one.exit for one in allowed if one.exit and one.exit.status != "ok"]
    reason, status = errors[0] if errors else Exit("No setting is left.", "failed")
    raise JobError(f"No setting with the values that you gave can run. {reason}", status)


def _lacked_evidence(search: Search[Job]) -> str | None:
    """Names the fastest that met the bound, and lost only for want of held-out inputs."""
    to_beat = search.ratio(search.answer) if search.answer else 0
    for candidate in sorted(search.candidates, key=search.ratio, reverse=True):
        verdict = verdict_of(candidate.figures) if candidate.rounds else None
        if verdict and verdict.needed and search.ratio(candidate) > to_beat:
            fix = agreement.how_to_get_evidence(candidate.setting, verdict)
            if candidate.figures.notes["is_cut_short"] and math.isfinite(verdict.needed):
                fix = _RAISE_BUDGET
            return f"{candidate.name} did not pass: {verdict.reason}. {fix}."
    return None


def rows(search: Search[Job]) -> list[dict[str, Any]]:
    winner = search.answer
    ranked = sorted(search.candidates, key=lambda one: (one is not winner, -search.ratio(one)))
    return [_row(candidate, search) for candidate in ranked]


def _row(candidate: Candidate[Job], search: Search[Job]) -> dict[str, Any]:
    stage, metrics = "not run", {}
    if candidate.trials and candidate.family.first:
        stage = "proof" if candidate.rounds else "search"  # results store a validation as "proof"
        of_family = candidate.family.first.metrics
        metrics = {name: of_family[name] for name in of_family if name.startswith(_OF_ANSWERS)}
        metrics |= {"speedup": search.ratio(candidate)} | candidate.figures.metrics
    names = [*(name + end for name in _SHOWN for end in ("", "_low", "_high")), "memory_bytes"]
    row = {"candidate": candidate.name, "stage": stage, "outcome": _outcome(candidate, search)}
    figures = {name: metrics[name] for name in names if name in metrics}
    return row | figures | {"seconds": round(candidate.seconds, 1)}


def _outcome(candidate: Candidate[Job], search: Search[Job]) -> str:
    winner = search.answer
    if candidate is winner:
        return "Won."
    if candidate.exit:
        reason, status = candidate.exit
        return reason if status == "ok" else f"{status}: {reason}"
    if candidate.misses:
        return f"{'In the validation,' if candidate.rounds else 'Its'} {_missed(candidate)}."
    if candidate is search.baseline:
        return "The baseline."
    if candidate.is_baseline:
        return "Another setting served the baseline better."
    if candidate.rounds:
        speedup = figure(candidate.figures.metrics, "speedup")
        rival = "baseline" if winner is search.baseline else "winner"
        return f"No faster than the {rival} when validated: {speedup}."
    if candidate.family.exit:
        return candidate.family.exit.reason
    if winner and not candidate.beats(winner):
        ratio = number(search.ratio(winner))
        return f"No faster than the winner in the search, where that had {ratio}."
    if any(candidate.family is one.family and not candidate.beats(one) for one in search.validated):
        return "No faster than a setting of its engine that was validated."
    return f"Not validated: too little time was left. {candidate.doubt or ''}".strip()


def _missed(candidate: Candidate[Job]) -> str:
    return "; ".join(miss.text for miss in candidate.misses)
