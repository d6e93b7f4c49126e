"""report, compare, and the reading of stored results."""

import copy
import functools
import json
import math
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, mlflow_runs, one_job
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

import runner
from runner.__main__ import main
from runner.execution import summary
from runner.reporting import difference, plots, ranking, stored
from runner.reporting import page as html
from runner.reporting.charts import Point
from runner.reporting.difference import Difference
from runner.result import Measurement, Result
from runner.workloads.agreement import Agreement
from runner.workloads.generation import Generation

RELEASED = ROOT / "tests/released/schema-1"


@functools.cache
def usual_config():
    return one_job().config()


def timed(ms, processes=5, seed=0, size=1, precision="fp32", model="m", **environment):
    """A result as a job would pool it, from processes that differ by about 2%."""
    chance, parts = random.Random(seed), []
    for _ in range(processes):
        times = [own * chance.gauss(1, 0.01) for own in [ms * chance.gauss(1, 0.02)] * 6]
        samples = {
            "latency_ms": times,
            "run_ms": times,
            "items": [size] * 6,
            "output_tokens": [8 * size] * 6,
        }
        parts.append(
            Measurement(
                samples={k: [v] for k, v in samples.items()},
                metrics={"peak_rss_bytes": (400 + size) << 20},
            )
        )
    config = copy.deepcopy(usual_config())
    config["workload"]["batch_size"], config["model"]["name"] = size, model
    config["precision"]["name"] = precision
    return Result(
        config=config,
        environment={"cpu_model": "A"} | environment,
        layout=Generation.layout(),
        **vars(summary.pool(parts)),
    )


def put(folder, *found):
    for result in found:
        result.save(Path(folder, result.id, "result.json"))
    return folder


def compare(capsys, old, new, *more):
    status = main(["compare", put("old", *old), put("new", *new), *more])
    return status, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("ms", "word", "status"),
    [(80, "faster", 0), (100, "cannot tell", 0), (106, "slower", 0), (120, "slower", 1)],
)
def test_the_gate_fails_only_a_slowdown_that_the_data_supports(capsys, ms, word, status):
    found = compare(capsys, [timed(100)], [timed(ms, seed=0)], "--max-slowdown", "5")
    assert (found[0], word in found[1]) == (status, True)


@pytest.mark.parametrize(("ms", "is_doubted"), [(90, False), (106, True), (130, False)])
def test_a_pass_that_the_data_does_not_show_gets_a_warning(capsys, ms, is_doubted):
    said = compare(capsys, [timed(100)], [timed(ms)], "--max-slowdown", "5")[1]
    assert ("cannot rule out 5% more time" in said) == is_doubted


def test_one_process_a_side_gives_no_verdict_and_passes_no_gate(capsys):
    status, said = compare(capsys, [timed(100, 1)], [timed(300, 1)], "--max-slowdown", "5")
    assert (status, "cannot tell" in said, "timing.processes=5" in said) == (1, True, True)
    assert main(["compare", "old", "new"]) == 0


def test_like_jobs_pair_across_machines_and_the_rest_are_listed(capsys):
    old = [timed(100, libraries={"torch": "2.1"}), timed(100, size=4), timed(100, size=2)]
    new = [timed(50, cpu_model="B", libraries={"torch": "2.2"}), timed(9, size=8), timed(9, size=2)]
    new[0].config["hardware"]["python"], new[0].config["timing"]["runs"] = "other/python", 7
    new[2].observed["data_sha256"] = "other texts"
    lines = [line.split() for line in compare(capsys, old, new)[1].splitlines()]
    assert [line[-1] for line in lines if "fp32" in line] == ["faster", "OLD", "OLD", "NEW", "NEW"]
    assert ["libraries.torch", "2.1", "2.2"] in lines
    assert ["cpu_model", "A", "B"] in lines


def test_a_job_that_no_longer_runs_fails_the_gate(capsys):
    broken = Result(status="oom", error="full", config=timed(1, size=2).config)
    old = [timed(100), timed(100, size=2)]
    old[1].observed["data_sha256"] = "texts that the broken job never came to"
    status, said = compare(capsys, old, [timed(100), broken], "--max-slowdown", "5%")
    assert (status, "batch_size=2 no longer runs" in said) == (1, True)


def test_the_interval_is_welchs(monkeypatch):
    monkeypatch.setattr(difference, "DRIFT", 0)
    first, second = [0.1, 0.3, 0.2, 0.25, 0.15], [0.0, 0.2, 0.1, 0.15, 0.05]
    expected = scipy_stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    found = Difference(first, second).metrics
    assert [math.log(found[f"speedup_{end}"]) for end in ("low", "high")] == pytest.approx(
        list(expected), abs=1e-4
    )


def test_the_best_setting_is_sure_only_where_processes_show_it():
    def best(*found):
        (row,) = ranking.best_settings(found).rows
        return row[2], row[-1].partition(":")[0]

    assert best(timed(100), timed(50, precision="bf16")) == ("eager bf16", "Sure")
    assert best(timed(100, 1), timed(50, 1, precision="bf16")) == ("eager bf16", "Unconfirmed")
    assert best(timed(100), timed(101, precision="bf16")) == ("eager fp32", "Cannot tell")
    gated = timed(10, precision="int8")
    gated.metrics["gate_passed"] = 0
    assert best(timed(100), gated)[0] == "eager fp32"
    slower = timed(100, precision="nf4")
    slower.layout = Agreement.layout()
    slower.metrics |= {"speedup": 0.5, "speedup_low": 0.4, "speedup_high": 0.6}
    assert best(slower) == ("the baseline", "Sure")
    del slower.metrics["speedup_low"], slower.metrics["speedup_high"]
    assert best(slower) == ("the baseline", "Cannot tell")
    shorter = timed(10)
    shorter.config["workload"]["new_tokens"] = 2
    assert len(ranking.best_settings([timed(100), shorter]).rows) == 2


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_the_pareto_front_is_what_nothing_beats(pairs):
    front = {(p.x, p.y) for p in plots.pareto_front([Point(x, y, "") for x, y in pairs])}
    beaten = {a for a in pairs for b in pairs if a != b and b[0] >= a[0] and b[1] >= a[1]}
    assert front == set(pairs) - beaten


DAMAGE = {
    "cut": lambda text: text[:200],
    "empty": lambda text: "",
    "list": lambda text: "[]",
    "deep": lambda text: "[" * 100_000,
    "newer": lambda text: text.replace('"schema": ', '"schema": 9'),
    "nan": lambda text: text.replace('"runs": 30', '"runs": NaN'),
    "text": lambda text: text.replace('"runs": 30', '"runs": "30"'),
    "no config": lambda text: json.dumps(json.loads(text) | {"config": {}}),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_or_newer_result_is_named_and_the_rest_load(kind, capsys):
    put("outputs", timed(10))
    Path("outputs/bad").mkdir()
    Path("outputs/bad/result.json").write_text(DAMAGE[kind](timed(20).to_json()))
    with pytest.warns(UserWarning, match="outputs/bad/result.json"):
        assert len(runner.load_results("outputs")) == 1
    assert main(["report"]) == 0
    assert "outputs/bad/result.json" in capsys.readouterr().err
    assert len(pd.read_csv("outputs/report/results.csv")) == 1


def test_a_copy_counts_once_in_any_encoding_and_no_results_is_refused():
    put("a", result := timed(10))
    for encoding in ("utf-8-sig", "utf-16"):
        Path(encoding).mkdir()
        Path(encoding, "result.json").write_text(result.to_json(), encoding, newline="\r\n")
        assert len(runner.load_results(encoding)) == len(runner.load_results(encoding, "a")) == 1
    Path("empty").mkdir()
    assert main(["report", "empty"]) == main(["compare", "a", "missing"]) == 2


def test_what_the_first_release_stored_opens_whole_and_pairs_with_todays_jobs(capsys):
    shutil.copytree(RELEASED, "outputs")
    paths = sorted(Path("outputs").rglob("result.json"))
    for path in paths:
        then, now = json.loads(path.read_text()), vars(stored.load(path))
        assert all(now[key] == then[key] for key in then if key not in ("config", "environment"))
        assert now["environment"].items() >= then["environment"].items()
        assert now["config"]["workload"].items() >= then["config"]["workload"].items()
    assert main(["report"]) == main(["sync"]) == 0
    assert len([r for r in mlflow_runs()[1] if "mlflow.parentRunId" not in r.data.tags]) == len(
        paths
    )
    old = stored.load(paths[0])
    job = one_job("model=gpt_nano", "workload.input_tokens=4", "workload.new_tokens=2")
    assert difference.setting_of(old) == difference.setting_of(Result(config=job.config()))


def many(count):
    settings = [(m, p, s) for m in range(99) for p in ("fp32", "bf16") for s in (1, 2, 4, 8, 16)]
    return [timed(90 + 9 * s, 1, 0, s, p, f"model-{m}") for m, p, s in settings[:count]]


def test_the_page_shows_only_settings_that_vary_and_every_text_as_text():
    found = many(10)
    found[0].status, found[0].error = "failed", "<script>alert(1)</script>"
    text = html.render(found)
    assert (">batch_size</th>" in text, ">new_tokens</th>" in text) == (True, False)
    assert (text.count("<script"), text.count("<svg")) == (1, 3)
    assert "&lt;script&gt;alert(1)" in text


@pytest.mark.parametrize(
    ("workload", "key", "cell"),
    [("batch_search", "input_tokens", "40 (memory)"), ("training", "batch_size", ", 401 MiB")],
)
def test_the_page_has_the_search_and_training_grids(workload, key, cell):
    found = [timed(10), timed(20)]
    for value, result in enumerate(found, 1):
        result.config["workload"] |= {"name": workload, key: value}
        result.metrics["max_batch_size"], result.observed["limited_by"] = 40, "memory"
    assert html.render(found).count(f"{cell}</td>") == 2


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 500])
def test_the_page_works_offline_fits_the_window_and_sorts(page, count):
    problems = []
    page.on("pageerror", problems.append)
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    Path("report.html").write_text(html.render(many(count)))
    page.goto(Path("report.html").absolute().as_uri())
    assert page.locator("h2").first.inner_text() == "What to choose"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("document.documentElement.scrollHeight") < 6000
    heading = page.locator(".jobs th", has_text="tokens out/s")
    heading.click(), heading.click()
    cells = page.locator(f".jobs td:nth-child({heading.evaluate('h => h.cellIndex') + 1})")
    rates = [float(text.split()[0].replace(",", "")) for text in cells.all_text_contents()]
    assert (len(rates), problems) == (count, [])
    assert rates == sorted(rates, reverse=True)


@pytest.mark.slow
def test_the_notebook_runs_on_the_reference_results_and_the_users_own():
    import nbclient
    import nbformat

    shutil.copytree(ROOT / "reference", "reference")
    put("outputs", timed(1e-3, model="HuggingFaceTB/SmolLM2-135M-Instruct", cpu_model="My own CPU"))
    Path("examples").mkdir()
    notebook = nbformat.read(ROOT / "examples/best_optimization.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": "examples"}}).execute()
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert ("My own CPU" in shown, "compile" in shown) == (True, True)
