"""`confirm` and `compare --confirm`: their verdicts, and what is stored and shown of them."""

import itertools
import json
import math
import random
import shlex
import signal
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from conftest import QUICK, ROOT, command, eventually, mlflow_runs, results, start
from scipy import integrate
from scipy import stats as scipy_stats
from serving import at
from test_deciding import put, timed

from benchmarks import mock_server
from runner import stats
from runner.__main__ import main
from runner.bench import Bench
from runner.channel import Alone
from runner.confirm import sequential
from runner.confirm.sides import Side
from runner.errors import JobError
from runner.execution import speedup
from runner.job import Timing
from runner.metric import figure
from runner.reporting import confirmation, groups, markdown, page, ranking, stored
from runner.reporting.confirmation import Key
from runner.reporting.difference import Verdict
from runner.result import Measurement, Result
from runner.workloads import rounds
from runner.workloads.agreement import Agreement

LOGS = [0.02, 0.07, 0.04, 0.03, 0.08]


def test_a_rounds_interval_ends_where_the_t_tests_bayes_factor_reaches_fifty():
    count, edge = len(LOGS), fmean(LOGS) + sequential.running_margin(LOGS)
    t = scipy_stats.ttest_1samp(LOGS, edge).statistic
    prior = scipy_stats.norm(0, sequential._PRIOR_PRECISION**-0.5)
    mixed, _ = integrate.quad(
        lambda d: scipy_stats.nct.pdf(t, count - 1, d * count**0.5) * prior.pdf(d), -14, 1
    )
    assert mixed / scipy_stats.t.pdf(t, count - 1) == pytest.approx(50, rel=2e-3)
    assert sequential.running_margin(LOGS[:2]) == math.inf


def test_all_the_intervals_at_a_budgets_end_share_three_percent():
    edges = (fmean(LOGS) + sequential.final_margin(LOGS, attempt) for attempt in range(1, 9))
    spent = sum(scipy_stats.ttest_1samp(LOGS, edge).pvalue for edge in edges)
    assert 0.0299 < spent < 0.03


def test_a_ratio_is_that_of_whole_runs_whatever_the_turns_and_one_spike_does_not_move_it():
    first, second = [[10, 1, 1], [10, 90, 1], [11, 1.1, 1.1]], [[2, 2, 2], [2, 2, 2], [2.2] * 3]
    assert speedup.ratio(first, second) == pytest.approx(2, rel=0.02)
    assert speedup.ratio(first, second) * speedup.ratio(second, first) == pytest.approx(1)


def simulated(chance, slowdowns, noise):
    """Looks after each round, stops at the first verdict, and tries three budgets of 5 rounds."""
    rounds = {Key(str(number)): [] for number in range(len(slowdowns))}
    for count in range(1, 16):
        drift = chance.uniform(1, 2)
        for own, slowdown in zip(rounds.values(), slowdowns, strict=True):
            own.append([[drift * slowdown * chance.lognormvariate(0, noise)]])
        attempt = None if count % 5 else count // 5
        ranked = sequential.standings(dict.fromkeys(rounds, ""), rounds, attempt)
        if (verdict := confirmation.deciding(ranked).verdict) is not Verdict.UNCLEAR:
            break
    return verdict


@pytest.mark.parametrize(
    ("slowdowns", "noise", "false"),
    [
        ((1, 1), 0.05, Verdict.FASTER),
        ((1, 1, 1, 1), 0.05, Verdict.FASTER),
        ((1, 1, 1.5), 0.05, Verdict.FASTER),
        ((1, 1.031), 0.01, Verdict.SAME),
    ],
)
@pytest.mark.slow
def test_stopping_early_keeps_false_verdicts_under_one_in_twenty(slowdowns, noise, false):
    chance = random.Random(0)
    assert Counter(simulated(chance, slowdowns, noise) for _ in range(300))[false] <= 15


def test_true_gaps_and_ties_are_called_through_any_drift():
    chance = random.Random(0)
    assert {simulated(chance, (1, 1.2), 0.02) for _ in range(50)} == {Verdict.FASTER}
    assert Counter(simulated(chance, (1, 1), 0.003) for _ in range(50))[Verdict.SAME] >= 48


def test_short_runs_are_repeated_in_a_turn_and_long_ones_are_split():
    def turns(batches, **pace):
        team, calls = Alone(), []
        vars(team).update(pace, gather_side=lambda value: [calls.append("|") or value])
        Bench(Timing(runs=1), calls.append, lambda *_: {"items": 1}, team=team).run(batches)
        return "".join(calls)

    assert turns("ab", passes=3) == "ababab|"
    assert turns("abcdef", turns=3) == "ab|cd|ef|"
    assert turns("ab", turns=9) == "a|b|"


@pytest.mark.parametrize(("parts", "loads"), [(1, ["abcd"]), (2, ["ab", "cd"] * 3)])
def test_a_repeated_run_loads_no_more_inputs_at_once_than_a_single_one(parts, loads):
    team, loaded = Alone(), []
    team.passes = 3
    bench = Bench(Timing(runs=1), str, lambda *_: {"items": 1}, team=team, parts=parts)
    bench.load = lambda part: loaded.append("".join(part))
    assert len(bench.run("abcd")["items"]) == 12
    assert loaded == loads


def test_every_side_is_timed_for_seconds_in_a_round_however_unequal_their_runs():
    chance = random.Random(0)
    for _ in range(2000):
        run_s = {name: 10 ** chance.uniform(-4.5, 2) for name in "abc"[: chance.randint(2, 3)]}
        pace = rounds.pace_of(run_s)
        for name, own in run_s.items():
            assert 3 <= own * pace.passes[name] * pace.runs <= max(18, own)


def test_close_sides_do_the_same_work_in_a_round():
    assert rounds.pace_of({"a": 0.04, "b": 0.07}) == (19, 1, {"a": 4, "b": 4})
    assert rounds.pace_of({"a": 0.8, "b": 1.5}) == (4, 5, {"a": 1, "b": 1})


@pytest.fixture
def naps(own_folder, importable, monkeypatch):
    """Runs jobs of workload=nap, whose time follows a file that a test can change."""
    Path("conf/workload").mkdir(parents=True)
    Path("conf/workload/nap.yaml").write_text("_target_: stunts.Nap\nbatch_size: 1\nteam: true\n")
    importable(ROOT / "tests")
    monkeypatch.setattr(rounds, "TURN_S", 0.02)
    monkeypatch.setattr(rounds, "TIMED_S", 0.05)

    def run(milliseconds, *overrides):
        set_naps(milliseconds)
        sizes = ",".join(str(size) for size in range(1, len(milliseconds) + 1))
        given = ("workload=nap", f"workload.batch_size={sizes}", "timing.runs=4", "hardware=cpu")
        assert main(["-m", *given, *overrides]) == 0

    return run


def set_naps(milliseconds):
    Path("naps.json").write_text(json.dumps(milliseconds))


def stop_after(count, patch, error=None):
    """Ends each confirmation after so many new rounds: as its budget would, or by an error."""
    each = rounds.Rounds.each

    def few(*arguments, **options):
        yield from itertools.islice(each(*arguments, **options), count)
        if error:
            raise error

    patch.setattr(rounds.Rounds, "each", few)


def confirmations(folder="outputs"):
    found = [r for r in results(folder) if r["config"]["workload"]["name"] == "confirm"]
    return sorted(found, key=lambda result: result["metrics"].get("rounds", 0))


@pytest.mark.slow
def test_a_sweep_prints_the_command_that_overturns_its_leader(naps, capsys):
    naps([10, 12, 40])
    line = capsys.readouterr().err.rpartition("To settle it: python -m runner ")[2]
    set_naps([20, 10, 1])  # the first job had been lucky
    assert main(shlex.split(line)) == 0
    assert "batch_size=2  " in (row := capsys.readouterr().out.splitlines()[2])
    assert "Confirmed: faster than eager fp32 batch_size=1" in row

    (own,) = confirmations()
    assert [side["setting"][-1] for side in own["trials"]] == ["2", "1"]
    assert own["metrics"]["lead"] == pytest.approx(2, rel=0.25)
    assert own["observed"]["turns"] == "run by run"
    pids = Counter(Path("pids").read_text().split())
    # This workload does not say its timed call, so each side first runs once to show it.
    assert len(pids) == 3 + 2 + 2 * own["metrics"]["rounds"]
    (run,) = (r for r in mlflow_runs()[1] if r.data.tags["result_id"] == own["id"])
    assert run.data.tags["observed.verdict"] == "faster"
    assert run.data.metrics["lead_low"] == own["metrics"]["lead_low"] > 1

    assert main(["report"]) == main(["confirm"]) == main(["sync"]) == 0
    assert len(confirmations()) == 1
    html = Path("outputs/report/report.html").read_text()
    assert ("Confirmed: faster" in html, "3 jobs" in html, ">Confirmations<" in html) == (True,) * 3


@pytest.mark.slow
def test_a_short_run_beside_a_long_one_is_repeated_and_the_speedup_is_still_for_an_item(naps):
    naps([10, 12])
    for path in Path("outputs").rglob("result.json"):
        result = json.loads(path.read_text())
        if result["config"]["workload"]["batch_size"] == 2:
            result["samples"]["run_ms"] = [[100] * 4]
            path.write_text(json.dumps(result))
    set_naps([10, 100])
    assert main(["confirm"]) == 0
    (own,) = confirmations()
    assert own["metrics"]["lead"] == pytest.approx(10, rel=0.25)
    # The long side's one pass fills the round, so neither takes a second run.
    assert {len(runs) for rounds in own["samples"].values() for runs in rounds} == {1}


@pytest.mark.slow
def test_a_second_attempt_goes_on_from_the_first_ones_rounds(naps, monkeypatch):
    naps([10, 12])
    set_naps([10, 30])
    with monkeypatch.context() as patch:
        stop_after(1, patch)
        assert main(["confirm"]) == 0
    (first,) = confirmations()
    assert (first["observed"]["verdict"], "lead_low" in first["metrics"]) == ("cannot tell", False)
    assert main(["confirm"]) == 0
    second = confirmations()[-1]
    assert (second["observed"]["verdict"], second["observed"]["continues"]) == (
        "faster",
        first["id"],
    )
    assert {name: own[:1] for name, own in second["samples"].items()} == first["samples"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_goes_on_from_the_rounds_of_one_that_was_ended(naps, ending):
    naps([10, 12])
    set_naps([10, 30])
    process = start("confirm")
    eventually(lambda: list(Path("outputs").glob("*/*/confirm-*/result.json")), seconds=300)
    process.send_signal(ending)
    _, err = process.communicate()
    assert ("The finished rounds are kept" in err) == (ending == signal.SIGINT)
    (first,) = confirmations()
    done = first["metrics"]["rounds"]
    assert (first["observed"]["verdict"], first["observed"]["attempt"]) == ("cannot tell", 0)

    Path("pids").unlink()
    assert main(["confirm"]) == 0
    second = confirmations()[-1]
    assert (second["observed"]["verdict"], second["observed"]["attempt"]) == ("faster", 1)
    assert {name: own[:done] for name, own in second["samples"].items()} == first["samples"]
    assert len(Path("pids").read_text().split()) == 2 + 2 * (second["metrics"]["rounds"] - done)
    assert not list(Path("outputs").rglob(".scratch-*"))


@pytest.mark.slow
def test_rounds_outlast_a_failure_but_those_of_another_machine_are_left_out(naps, capsys):
    def confirm(count, error=None):
        with pytest.MonkeyPatch.context() as patch:
            stop_after(count, patch, error)
            return main(["confirm"]), capsys.readouterr().err

    naps([10, 12])
    status, err = confirm(0, KeyboardInterrupt())
    assert (status, "No new round had ended" in err, "rounds are kept" in err) == (130, True, False)
    assert confirm(1, JobError("It broke."))[0] == 1
    failed, kept = confirmations()
    assert (failed["status"], kept["status"], kept["metrics"]["rounds"]) == ("failed", "ok", 1)

    (path,) = Path("outputs").glob("*/*/confirm-*/rounds/result.json")
    path.write_text(json.dumps(kept | {"environment": kept["environment"] | {"host": "other"}}))
    assert "ran on another machine" in confirm(1)[1]
    assert [own["metrics"].get("rounds") for own in confirmations()] == [None, 1, 1]


@pytest.mark.parametrize("fact", ["model_digest", "revision", "threads"])
def test_a_round_with_other_weights_or_threads_is_refused(fact):
    side = Side("fp32", Result(observed={fact: "1"}))
    side.check(Measurement(observed={fact: "1"}))
    with pytest.raises(JobError, match=f"ran with the {fact} 1, and now has 2"):
        side.check(Measurement(observed={fact: "2"}))


@pytest.mark.slow
def test_a_bench_with_no_team_is_timed_process_by_process(naps):
    naps([10, 12], "workload.team=false")
    set_naps([10, 30])
    assert main(["confirm"]) == 0
    (own,) = confirmations()
    assert (own["observed"]["turns"], own["observed"]["verdict"]) == (
        "process by process",
        "faster",
    )


@pytest.mark.slow
def test_a_budget_that_holds_no_round_gives_no_verdict(naps, capsys):
    naps([10, 12])
    set_naps([10_000, 10_000])
    assert main(["confirm", "--budget-s", "2"]) == 1
    (own,) = confirmations()
    assert (own["status"], own["metrics"], own["duration_s"] < 10) == ("timeout", {}, True)
    assert "Confirmed" not in capsys.readouterr().out
    loaded = stored.read([Path("outputs")]).results
    assert "Raise --budget-s" in page.render(loaded)
    assert "Raise --budget-s" in markdown.report(list(filter(confirmation.is_confirmation, loaded)))


def edit(folder, **environment):
    (path,) = Path(folder).glob("*/*/result.json")
    values = json.loads(path.read_text())
    values["environment"] |= environment
    path.write_text(json.dumps(values))


@pytest.mark.slow
def test_compare_runs_each_side_in_its_own_interpreter(naps, capsys):
    naps([10], "output_dir=old"), naps([10], "output_dir=new")
    Path("python").write_text(f'#!/bin/sh\nNAP_FACTOR=2 exec {sys.executable} "$@"\n')
    Path("python").chmod(0o755)
    edit("new", python_executable=str(Path("python").absolute()))
    assert main(["compare", "old", "new", "--confirm", "--trust", "--max-slowdown", "20"]) == 1
    out, err = capsys.readouterr()
    assert ("interleaved  slower" in out, "takes more than 20% longer" in err) == (True, True)
    assert main(["compare", "new", "old", "--max-slowdown", "20"]) == 0
    assert "interleaved  faster" in capsys.readouterr().out
    assert (len(confirmations("old")), len(confirmations("new"))) == (0, 1)


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        ({"libraries": {"torch": "1.0"}}, "torch was 1.0"),
        ({"cpu_model": "Another"}, "cpu_model was Another"),
        ({"runner_version": "0.1"}, "only one runner"),
    ],
)
@pytest.mark.slow
def test_a_side_that_would_not_run_as_it_did_is_not_confirmed(naps, capsys, then, reason):
    naps([1], "output_dir=old"), naps([1], "output_dir=new")
    edit("old", **then)
    assert main(["compare", "old", "new", "--confirm"]) == 1
    out, err = capsys.readouterr()
    assert (reason in err, "interleaved " in out) == (True, False)
    assert [own["status"] for own in confirmations("new")] == ["unsupported"]


def agreement(speedup, factor, precision):
    result = timed(100, precision=precision)
    result.layout = Agreement.layout()
    result.metrics |= stats.with_factor("speedup", speedup, factor)
    return result


def contenders(*found):
    (group,) = groups.groups_of(found)
    return [setting.label for setting in group.contenders], group.is_unsure


def test_the_rivals_are_the_runner_up_and_all_that_may_be_ahead():
    sweep = [timed(ms * size, 1, size=size) for size, ms in enumerate([100, 140, 130, 170], 1)]
    labels, is_unsure = contenders(*sweep)
    assert ([label[-1] for label in labels], is_unsure) == (["1", "3", "2"], True)
    assert contenders(timed(100), timed(50, precision="bf16"))[1] is False
    near, far = agreement(1.05, 1.1, "bf16"), agreement(0.5, 1.1, "nf4")
    assert contenders(near, far) == (["eager bf16", "the baseline"], True)


def test_a_tune_whose_given_back_end_is_slower_says_to_keep_the_baseline():
    tune = agreement(0.3, 1.1, "int8")
    tune.observed["winner"] = "onnx int8"
    (row,) = ranking.best_settings([tune]).rows
    assert (row[2], row[-1].startswith("Sure"), "onnx int8" in row[-1]) == (
        "the baseline",
        True,
        True,
    )


def test_a_tune_that_had_no_time_for_figures_still_names_its_winner():
    observed = {"winner": "eager fp32, batch 8", "conclusion": "The budget ended."}
    tune = Result(config=timed(1).config, metrics={"gate_passed": 1}, observed=observed)
    tune.layout = Agreement.layout()
    tune.trials = [{"candidate": "onnx fp32", "stage": "not run", "outcome": "No time."}]
    (row,) = ranking.best_settings([tune]).rows
    assert row[2:] == [observed["winner"], "-", "The budget ended."]
    for text in (page.render([tune]), markdown.report([tune])):
        assert "onnx fp32" in text
        assert "The budget ended." in text


def test_no_interval_that_is_too_wide_stands_beside_a_verdict(capsys):
    assert figure(stats.with_factor("speedup", 40, 33), "speedup") == "~40 (at least 1.21)"
    assert figure(stats.with_factor("speedup", 2.0, 33), "speedup") == "~2.00"
    (row,) = ranking.best_settings([agreement(40.0, 33, "int8")]).rows
    assert ("faster" in row[-1], "[" in "".join(row)) == (True, False)
    old, new = timed(100, 2), timed(100, 2)
    old.samples["run_ms"][0] = [ms * 3 for ms in old.samples["run_ms"][0]]
    main(["compare", put("old", old), put("new", new)])
    assert not {"[", "%"} & set(capsys.readouterr().out.splitlines()[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "sweep",
    [
        "workload=encoder data.limit=16 workload.workers=1,2",
        "workload=agreement data.limit=4 timing.processes=1 precision=bf16",
    ],
)
def test_real_jobs_are_measured_again_as_they_ran(sweep, bert, gpt, monkeypatch):
    model = bert if "encoder" in sweep else gpt
    given = [key for key in QUICK if model == gpt or "tokens" not in key]
    assert (
        command("-m", f"model.name={model}", "hardware=cpu", *given, *sweep.split()).returncode == 0
    )
    monkeypatch.setattr(rounds, "TIMED_S", 0.3)
    stop_after(1, monkeypatch)
    assert main(["confirm"]) == 0
    (own,) = confirmations()
    assert (own["observed"]["turns"], own["metrics"]["rounds"]) == ("run by run", 1)
    assert [side["is_baseline"] for side in own["trials"]].count(True) == (model == gpt)


@pytest.mark.slow
def test_load_tests_are_confirmed_by_whole_tests_in_turn(monkeypatch):
    stop_after(1, monkeypatch)
    with mock_server.running(ttft_ms=5) as fast, mock_server.running(ttft_ms=300) as slow:
        given = ("workload=load_test", "workload.requests=3", "workload.new_tokens=2")
        assert main(["-m", *given, "timing.warmup=0", *at(f"'{slow.url}','{fast.url}'")]) == 0
        assert main(["confirm"]) == 0
        assert len(fast.seen()["requests"]) == len(slow.seen()["requests"])
    (own,) = confirmations()
    assert (own["observed"]["turns"], own["layout"]["columns"][0]) == ("process by process", "lead")
    assert fast.url in own["observed"]["fastest"]
