"""The search, on a made-up problem with a clock of its own."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from runner.search import trials as trials_module
from runner.search.halving import OVERRUN, Search
from runner.search.problem import Figures, Miss, Objective, Space, Start, TrialError
from runner.search.trials import Trials

FILE, SIZES = Path("trials.json"), (1, 2, 4, 8, 16)


@dataclass
class Engine:
    speed: float
    best_size: int = 4
    setup_s: float = 10
    cost: float = 2
    fault: str = ""  # "fails" or "hangs", or either with " late", in its validation
    errs_in: str = ""  # the first stage that shows its wrong answers
    doubt: str | None = None
    flatters: float = 1  # its speed in the search over the true one


class Problem(Space, Objective):
    """A setting is an engine's name and a size. A call's latency is its size over its speed."""

    rounds = 4

    def __init__(self, engines, max_latency=None, allows_baseline=True, noise=0, stop_at=None):
        self.engines, self.max_latency = {"base": Engine(1, 2, 0)} | engines, max_latency
        self.allows_baseline, self.noise, self.stop_at = allows_baseline, noise, stop_at
        self.now, self.calls, self.shown = 0.0, [], {}

    def name(self, setting):
        return "{} {}".format(*setting)

    def family(self, setting):
        return setting[0]

    def baseline(self):
        return "base", 1

    def starts(self, baseline):
        others = [(name, one) for name, one in self.engines.items() if name != "base"]
        return [Start((name, baseline.setting[1]), name[0], one.cost) for name, one in others]

    def neighbors(self, setting):
        name, size = setting
        return [(name, other) for other in (2 * size, size // 2) if other in SIZES]

    def baseline_neighbors(self, baseline):
        return self.neighbors(baseline.setting)

    def allows(self, baseline):
        return self.allows_baseline

    def speed(self, setting):
        engine, size = self.engines[setting[0]], setting[1]
        return engine.speed * 0.85 ** abs(SIZES.index(size) - SIZES.index(engine.best_size))

    def measure(self, candidate, baseline, limit_s):
        engine, call = self.engines[candidate.setting[0]], len(candidate.trials)
        seconds = 2 + (0 if candidate.family.first else engine.setup_s)
        figures = self._work(candidate, ("search", call), seconds, limit_s, engine.fault)
        score = self.speed(candidate.setting) * engine.flatters * self._noise(candidate, call)
        wrong = {"wrong": engine.errs_in == "search"}
        return Figures(score, figures | wrong, doubt=engine.doubt)

    def validate(self, candidate, baseline, limit_s):
        engine, call = self.engines[candidate.setting[0]], len(candidate.rounds)
        fault = engine.fault.removesuffix(" late")
        figures = self._work(candidate, ("validation", call), 8 if call else 20, limit_s, fault)
        score = self.speed(candidate.setting) / self.speed(baseline.setting)
        score *= self._noise(candidate, -1 - call)
        found = Figures(score, figures | {"wrong": bool(engine.errs_in)}, is_gain=score > 1.1)
        self.shown[candidate.setting] = found
        return found

    def _noise(self, candidate, call):
        return random.Random(f"{candidate.name} {call}").lognormvariate(0, self.noise)

    def _work(self, candidate, call, seconds, limit_s, fault):
        if len(self.calls) == self.stop_at:
            raise KeyboardInterrupt
        assert limit_s > 0
        self.calls.append((candidate.name, *call))
        if fault == "hangs" or seconds > limit_s:
            self.now += limit_s
            raise TrialError("Stopped.", "timeout")
        self.now += seconds
        if fault == "fails":
            raise TrialError("Broken.")
        return {"latency": candidate.setting[1] / self.speed(candidate.setting)}

    def latency_miss(self, figures):
        latency = figures.metrics.get("latency", 1e9)
        if self.max_latency and latency > self.max_latency:
            return Miss("too slow", latency / self.max_latency - 1)
        return None

    def search(self, budget_s=600, resume=False):
        trials = Trials(FILE, {"model": "one"}, budget_s, clock=lambda: self.now)
        if resume:
            trials.load()
        return Search(self, self, [wrong_answers, self.latency_miss], trials)

    def answer(self, budget_s=600):
        (search := self.search(budget_s)).run()
        return search.answer and search.answer.name

    def validated(self):
        return list(dict.fromkeys(name for name, stage, _ in self.calls if stage == "validation"))


def wrong_answers(figures):
    return Miss("wrong", 1, spoils_family=True) if figures.metrics.get("wrong") else None


def drawn(seed, **given):
    """Returns a problem with any faults, and a budget."""
    draw = random.Random(seed)
    engines = {
        f"{draw.choice('abc')}{number}": Engine(
            speed=draw.lognormvariate(0.5, 0.7),
            best_size=draw.choice(SIZES),
            setup_s=draw.choice([0, 10, 100]),
            cost=draw.choice([1, 2, 2, 10]),
            fault=draw.choice([""] * 10 + ["fails", "hangs", "fails late", "hangs late"]),
            errs_in=draw.choice(["", "", "", "search", "validation"]),
            doubt=draw.choice([None, None, None, "It is near the bound."]),
            flatters=draw.choice([1, 1, 3]),
        )
        for number in range(draw.randrange(8))
    }
    bounds = draw.choice([None, None, 0.5, 2]), draw.random() < 0.8
    return Problem(engines, *bounds, noise=0.1, **given), draw.choice([1, 30, 100, 300, 3000])


def check_answer(problem, search):
    """The oracle is the problem's own list of the validations that have ended."""
    answer, baseline = search.answer, search.baseline.setting
    passed = {
        setting: figures.score
        for setting, figures in problem.shown.items()
        if setting[0] != "base" and not (wrong_answers(figures) or problem.latency_miss(figures))
    }
    latency = baseline[1] / problem.speed(baseline) if problem.now >= 2 else 1e9
    if problem.allows_baseline and latency <= (problem.max_latency or 1e9):
        passed = {setting: score for setting, score in passed.items() if score > 1.1}
        passed[baseline] = 1
    assert (answer and answer.setting) == max(passed, key=passed.get, default=None)


@pytest.fixture
def without_fsync(monkeypatch):
    monkeypatch.setattr(trials_module, "write_whole", Path.write_text)


def test_for_any_budget_and_faults_it_gives_the_best_that_it_has_shown(monkeypatch):
    monkeypatch.setattr(Trials, "_save", lambda self: None)
    for seed in range(400):
        problem, budget_s = drawn(seed)
        (search := problem.search(budget_s)).run()
        check_answer(problem, search)
        assert problem.now <= OVERRUN * budget_s + 1e-6
        assert all(one.trials or one.exit for one in search.candidates)


def test_wherever_it_is_interrupted_it_has_that_answer_and_goes_on_as_if_it_were_not(without_fsync):
    for seed in range(40):
        whole, budget_s = drawn(seed)
        expected = whole.answer(budget_s)
        FILE.unlink()
        stop_at = random.Random(seed).randrange(len(whole.calls))
        first, second = drawn(seed, stop_at=stop_at)[0], drawn(seed)[0]
        with pytest.raises(KeyboardInterrupt):
            (search := first.search(budget_s)).run()
        check_answer(first, search)
        (search := second.search(budget_s, resume=FILE.exists())).run()
        assert first.calls + second.calls == whole.calls
        assert (search.answer and search.answer.name) == expected


def test_with_time_and_no_noise_it_finds_the_best_of_an_exhaustive_sweep(monkeypatch):
    monkeypatch.setattr(Trials, "_save", lambda self: None)
    for seed in range(100):
        draw = random.Random(seed)
        engines = {
            f"e{number}": Engine(
                draw.uniform(1.3, 8),
                draw.choice(SIZES[1:4]),
                errs_in=draw.choice(["", "validation"]),
            )
            for number in range(6)
        }
        problem = Problem(engines)
        (search := problem.search(1000)).run()
        best = max([1, *(one.speed for one in engines.values() if not one.errs_in)])
        assert problem.speed(search.answer.setting) > 0.9 * best


def test_the_likeliest_winner_is_validated_before_any_other_is_prepared():
    problem = Problem({"a": Engine(2), "b": Engine(5), "c": Engine(0.5)})
    assert problem.answer() == "b 4"
    assert problem.calls.index(("a 4", "validation", 1)) < problem.calls.index(("b 2", "search", 0))
    assert problem.validated() == ["a 4", "b 4"]
    assert sum(name.startswith("c") for name, *_ in problem.calls) == 1
    assert problem.calls[-1] == ("b 4", "validation", 3)


def test_a_long_preparation_is_not_stopped_while_nothing_else_needs_the_time():
    assert Problem({"a": Engine(3, 2, setup_s=150)}).answer(200) == "a 2"


def test_a_trial_that_hangs_leaves_a_better_candidate_the_time_for_its_validation():
    problem = Problem({"a": Engine(2), "b": Engine(4), "c": Engine(9, fault="hangs")})
    assert problem.answer() == "b 2"
    assert ("b 2", "validation", 1) in problem.calls  # two rounds, for an interval


def test_what_only_seemed_better_in_the_search_is_no_answer():
    assert Problem({"a": Engine(0.7, flatters=4)}).answer() == "base 2"
    assert Problem({"a": Engine(0.7, flatters=4)}, allows_baseline=False).answer() == "a 4"


def test_a_doubted_family_is_validated_after_the_others():
    problem = Problem({"a": Engine(9, doubt="It is near the bound."), "b": Engine(2)})
    assert (problem.answer(), problem.validated()) == ("a 4", ["b 4", "a 4"])


def test_where_every_family_is_doubted_one_is_still_validated_in_time():
    engines = {f"a{n}": Engine(3, 2, setup_s=30, doubt="It is near the bound.") for n in range(9)}
    problem = Problem(engines, allows_baseline=False)
    assert problem.answer(200) == "a0 2"
    assert problem.calls.index(("a0 2", "validation", 0)) < 8


def test_a_constraint_leads_the_climb():
    assert Problem({"a": Engine(4, 16)}, max_latency=0.9).answer() == "a 2"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"identity": {"model": "two"}}, "another model"),
        ({"schema": 99}, "a newer runner"),
        ({"trials": [{"stage": "search"}]}, "damaged"),
    ],
)
def test_trials_of_another_problem_or_format_are_refused(change, reason):
    Problem({}).answer()
    FILE.write_text(json.dumps(json.loads(FILE.read_text()) | change))
    with pytest.raises(ValueError, match=reason):
        Problem({}).search(resume=True)
