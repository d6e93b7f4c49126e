"""A metric is declared once, and a plug-in's shows in every view."""

import json
import tarfile
from pathlib import Path

import pytest
from conftest import ROOT, command, make_bert, make_wordpiece, mlflow_runs, results, save
from test_deciding import timed

from runner.execution import summary
from runner.job import Workload
from runner.metric import BUILT_IN, Metric
from runner.reporting import markdown, page, ranking, tables
from runner.result import Measurement
from runner.tracking import ui


def test_every_metric_of_a_released_result_is_declared():
    with tarfile.open(ROOT / "tests/released/0.2.0/outputs.tar.xz") as archive:
        files = [archive.extractfile(m) for m in archive if m.name.endswith("/result.json")]
        names = {name for file in files for name in json.load(file)["metrics"]}
    for side in ("baseline.", "candidate."):
        names = {
            name.removeprefix(side).removesuffix("_low").removesuffix("_high") for name in names
        }
    assert len(names) > 50
    assert names <= BUILT_IN.keys()


@pytest.mark.parametrize(("pooling", "value"), [("max", 9), ("median", 2), ("peak", 18)])
def test_the_declaration_and_not_the_spelling_decides_the_pooling(pooling, value):
    def worker(value):
        part = Measurement(samples={name: [[1.0]] for name in ("latency_ms", "run_ms", "items")})
        part.record(Metric("peak_wait_s", "wait", pooling=pooling), value)
        return part

    processes = [summary.merge_workers([worker(v), worker(v)]) for v in (1, 2, 9)]
    assert summary.pool(processes).metrics["peak_wait_s"] == value


def own(size, batch_size=1, swaps=3):
    result = timed(size / 1000)
    result.config["workload"] = {"name": "sorting", "size": size, "batch_size": batch_size}
    result.layout = Workload.layout()
    result.record(Metric("swaps", "swaps a number", better="lower"), swaps)
    result.metrics["undeclared"] = 4321
    return result


def test_different_work_is_never_ranked():
    rows = ranking.best_settings([own(1000), own(100_000)]).rows
    assert [row[1] for row in rows] == ["sorting size=1000", "sorting size=100000"]
    assert {row[-1] for row in rows} == {"The only setting measured."}


def test_a_workload_is_ranked_by_its_first_column_in_that_metrics_direction():
    rivals = [own(10, 1, swaps=7), own(10, 2, swaps=5)]
    for result in rivals:
        result.layout["columns"] = ["swaps"]
    assert ranking.best_settings(rivals).rows[0][2:4] == [
        "eager fp32 batch_size=2",
        "5 swaps a number",
    ]


def test_a_plug_ins_metrics_show_in_every_table_declared_or_not():
    one, two = [own(10)], [own(10), own(20)]
    views = [tables.detail(one[0]).as_text(), tables.sweep(two).as_text()]
    views += [render(some) for render in (markdown.report, page.render) for some in (one, two)]
    for view in views:
        assert all(words in view for words in ("swaps a number", "undeclared", "4,321"))


@pytest.mark.slow
def test_the_example_task_and_back_end_run_from_the_command_line_and_report_without_them(plugin):
    model = save("model", make_bert(head="MaskedLM"), make_wordpiece())
    given = (
        "workload=agreement",
        f"model.name={model}",
        "optimization=torchscript",
        "hardware=cpu",
    )
    given += ("optimization.freeze=false", "task.top_k=2", "data.limit=4", "timing.processes=1")
    done = command(*given, "timing.runs=1", "timing.warmup=0")
    observed = results()[0]["observed"]
    assert (observed["task"], observed["engine"]) == ("fill-mask", "TorchScript")
    assert all(words in done.stdout for words in ("top-k overlap", "token at the mask"))
    assert "metrics.`top_k_overlap`" in ui._table(mlflow_runs()[1])["selectedColumns"]
    assert command("report", PYTHONPATH="").returncode == 0
    assert "top-k overlap" in Path("outputs/report/report.html").read_text()
