"""The search's repairs, on the made-up problem of test_search.py."""

import contextlib

import pytest
from test_search import Engine, Problem

from runner.search.halving import OVERRUN

DOUBT = "It is near the bound."


class Repairable(Problem):
    """An engine named with one more + is its repair, which takes 30 s to find."""

    def starts(self, baseline):
        return [start for start in super().starts(baseline) if "+" not in start.setting[0]]

    def repair(self, candidate, lead, limit_s):
        self._work(candidate, ("repair", 0), 30, limit_s, "")
        name = f"{candidate.setting[0]}+"
        return {"engine": name} if name in self.engines else {}

    def changed(self, setting, changes):
        return changes["engine"], setting[1]


def problem(**given):
    engines = {"a": Engine(2), "b": Engine(4, errs_in="search"), "c": Engine(2.1, errs_in="search")}
    engines |= {"b+": Engine(3.5, errs_in="validation"), "b++": Engine(3), "c+": Engine(2)}
    return Repairable(engines, **given)


def test_only_a_clear_leader_is_repaired_and_then_until_it_passes():
    tuned = problem()
    assert tuned.answer() == "b++ 4"
    assert [name.split()[0] for name, stage, _ in tuned.calls if stage == "repair"] == ["b", "b+"]


def test_a_doubted_leader_is_repaired_before_it_spends_a_validation():
    engines = {"a": Engine(2), "b": Engine(4, doubt=DOUBT, errs_in="validation"), "b+": Engine(3)}
    tuned = Repairable(engines)
    assert tuned.answer() == "b+ 4"
    assert tuned.validated()[:2] == ["a 4", "b+ 4"]


@pytest.mark.parametrize("budget_s", range(100, 400, 20))
def test_a_repair_counts_against_the_budget(budget_s):
    tuned = problem()
    assert tuned.answer(budget_s).split()[0] in ("a", "b++")
    assert tuned.now <= OVERRUN * budget_s


def test_an_interrupted_search_finds_no_repair_twice():
    (whole := problem()).answer()
    stop_at = 1 + [stage for _, stage, _ in whole.calls].index("repair")
    with contextlib.suppress(KeyboardInterrupt):
        (first := problem(stop_at=stop_at)).answer()
    (second := problem()).search(resume=True).run()
    assert first.calls + second.calls == whole.calls
