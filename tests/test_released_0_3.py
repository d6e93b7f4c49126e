"""What commit e2442c0 stored opens whole. tests/released/write.py made it, in /tmp/bench/work.

The archive is as that commit wrote it, less lock files, with "host" as the machine's name.
`outputs` points best.yaml at the new folder, and `as_if_measured_here` says what it replaces.
"""

import csv
import json
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, eventually, mlflow_runs, one_job, start

import runner
from runner import migrations
from runner.__main__ import main
from runner.errors import RefusedError
from runner.job import Model
from runner.models.files import Files
from runner.reporting import stored
from runner.result import flatten
from runner.system import environment
from runner.tracking import ui

BEST = Path("outputs/tune/001-bert-fp32/best.yaml")
WORKLOADS = {
    *("agreement", "batch_search", "confirm", "encoder", "forward", "generation", "load_test"),
    *("pipeline", "sdpa", "tokenizer", "training", "tune"),
}


@pytest.fixture(autouse=True)
def outputs():
    """Each result's JSON, by its path."""
    with tarfile.open(ROOT / "tests/released/0.3.0/stored.tar.xz") as archive:
        archive.extractall(filter="data")
    BEST.write_text(BEST.read_text().replace("/tmp/bench/work", str(Path.cwd())))
    paths = sorted(Path("outputs").rglob("result.json"))
    return {path: json.loads(path.read_text()) for path in paths}


def as_if_measured_here(outputs):
    """Replaces the machine, the versions and the models' file times, which must be today's."""
    today = environment.of_machine() | environment.of_interpreter()
    for path, then in outputs.items():
        recorded = then["environment"] | today
        for key in {"model_files", "baseline_model_files"} & recorded.keys():
            recorded[key] = Files(Model(then["config"]["model"]["name"])).version["model_files"]
        path.write_text(json.dumps(then | {"environment": recorded}))


def lost(then, now):
    """What `then` held and `now` does not, by dotted key."""
    now = flatten(now)
    return {key: value for key, value in flatten(then).items() if now.get(key, ...) != value}


def assert_same_answers(answer):
    then = json.loads(Path("answers.json").read_text())
    for now, expected in zip(answer(then["texts"]), then["answers"], strict=True):
        assert {key: now[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def answers_of_export(folder):
    script = (
        "import json, sys, mlflow.pyfunc\n"
        "print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(sys.argv[2:])))"
    )
    return lambda texts: json.loads(
        subprocess.check_output([sys.executable, "-c", script, folder, *texts])
    )


def test_every_result_and_every_part_of_one_loads_with_all_that_it_held(outputs):
    assert {then["config"]["workload"]["name"] for then in outputs.values()} == WORKLOADS
    for path in [*outputs, *Path("outputs").rglob("inner/*.json")]:
        then, now = json.loads(path.read_text()), vars(stored.load(path))
        for key in ("config", "environment"):
            assert not lost(then.pop(key), now[key])
        assert {key: now[key] for key in then} == then


def test_load_results_and_the_report_hold_every_metric_and_setting(outputs):
    frame = runner.load_results().set_index("id")
    assert main(["report"]) == 0
    with Path("outputs/report/results.csv").open(newline="") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    assert len(frame) == len(rows) == len(outputs)
    for then in outputs.values():
        assert {name: frame.at[then["id"], name] for name in then["metrics"]} == then["metrics"]
        written = {name: float(rows[then["id"]][name]) for name in then["metrics"]}
        assert written == pytest.approx(then["metrics"])
        for key, value in flatten(then["config"]).items():
            shown = json.dumps(value) if isinstance(value, list) else value
            assert value is None or frame.at[then["id"], key] == shown
    page = Path("outputs/report/report.html").read_text()
    assert all(f"<h3>{name}</h3>" in page for name in WORKLOADS - {"confirm"})
    assert "1.01 [0.938, 1.09]" in page  # the confirmation's speedup


def test_compare_pairs_each_job_with_its_repeat(outputs, capsys):
    jobs = [then for then in outputs.values() if then["config"]["workload"]["name"] != "confirm"]
    for number, then in enumerate(jobs):
        (folder := Path("new", str(number))).mkdir(parents=True)
        again = then | {"id": f"again-{number}", "schema": migrations.VERSIONS["result"]}
        (folder / "result.json").write_text(json.dumps(again))
    assert main(["compare", "outputs", "new"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in WORKLOADS - {"confirm"})
    assert "only in" not in printed.lower()


def runs_in(uri=None):
    client, runs = mlflow_runs(uri)
    return {
        run.data.tags["result_id"]: (
            run.data.metrics,
            run.data.params,
            run.data.tags,
            {file.path for file in client.list_artifacts(run.info.run_id)},
        )
        for run in runs
    }


def test_the_mlflow_store_lacks_nothing_and_a_new_store_gets_all_that_it_has(outputs, capsys):
    assert main(["sync"]) == 0
    assert f"logged 0 of {len(outputs)}" in capsys.readouterr().out
    assert ui.first_page(Path("outputs/mlflow.db").absolute()).startswith("#/experiments/1/runs")
    old, uri = runs_in(), f"sqlite:///{Path('new/mlflow.db').absolute()}"
    assert len(old) == len(outputs) + len(list(Path("outputs").rglob("inner/*.json")))
    for then in outputs.values():
        assert old[then["id"]][0] == pytest.approx(then["metrics"])
        assert Path(old[then["id"]][2]["folder"], "result.json").exists()

    assert main(["sync", "--uri", uri]) == 0
    new = runs_in(uri)
    for result_id, (metrics, params, tags, artifacts) in old.items():
        tags = {k: v for k, v in tags.items() if k != "report" and not k.startswith("mlflow.")}
        assert new[result_id][0] == metrics
        assert not lost(params, new[result_id][1])
        assert not lost(tags, new[result_id][2])
        assert new[result_id][3] >= artifacts >= {"config.yaml", "report.md", "samples.json"}


def test_each_config_gives_the_job_that_it_gave(outputs):
    for path in Path("outputs").glob("*/*/config.yaml"):
        then, now = yaml.safe_load(path.read_text()), one_job(f"+experiment={path}").config()
        assert set(then["workload"].pop("hold", [])) <= set(now["workload"].get("hold", []))
        assert not lost(then, now)


def test_a_resume_finds_the_stored_jobs(outputs):
    as_if_measured_here(outputs)
    configs = [path.with_name("config.yaml") for path in outputs if "confirm" not in str(path)]
    given = f"+experiment={','.join(map(str, configs))}"
    frame = runner.run(given, "resume=true", "dry_run=true")
    assert list(frame.status) == ["done"] * len(configs)


@pytest.mark.slow
def test_confirm_adds_rounds_to_the_stored_confirmation(outputs):
    as_if_measured_here(outputs)
    (earlier,) = Path("outputs/sdpa").glob("*/confirm-*/result.json")

    def later():
        found = set(Path("outputs/sdpa").glob("*/confirm-*/result.json")) - {earlier}
        return [result for result in map(stored.load, found) if result.samples]

    process = start("confirm", "outputs/sdpa", "--budget-s", "900")
    try:
        eventually(lambda: later() or process.poll() is not None, seconds=900)
    finally:
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    assert later(), said
    for name, rounds in outputs[earlier]["samples"].items():
        assert len(later()[0].samples[name]) > len(rounds)
        assert later()[0].samples[name][: len(rounds)] == rounds


def test_the_export_gives_the_answers_that_it_gave():
    shutil.rmtree("models")
    assert_same_answers(answers_of_export("export"))


@pytest.mark.slow
def test_the_winner_loads_and_exports_with_its_answers_and_its_figures(outputs):
    as_if_measured_here(outputs)
    with runner.load(BEST) as predict:
        assert_same_answers(predict)
    assert main(["export", str(BEST), "--out", "again"]) == 0
    assert_same_answers(answers_of_export("again"))
    assert "| agreement | 100.0%" in Path("again/README.md").read_text()


@pytest.mark.parametrize("version", [99, "2", 0])
def test_a_file_of_an_unknown_version_is_named_with_the_cure(outputs, version):
    cure = "Upgrade runner" if version == 99 else "must be a whole number"
    BEST.write_text(f"schema: {version!r}\n{BEST.read_text()}")
    with pytest.raises(RefusedError, match=rf"best\.yaml: .*{cure}"):
        runner.load(BEST)
    path = BEST.with_name("result.json")
    path.write_text(json.dumps(outputs[path] | {"schema": version}))
    with pytest.warns(UserWarning, match=rf"result\.json: .*{cure}"):
        assert len(runner.load_results()) == len(outputs) - 1


def test_a_file_with_no_version_is_of_version_1(outputs):
    BEST.write_text(BEST.read_text().replace("compute_dtype: null", "compute_dtype: bfloat16"))
    assert one_job(f"+experiment={BEST}").precision.compute_dtype == "bf16"
    path = BEST.with_name("result.json")
    layout = outputs[path].pop("layout")
    del outputs[path]["schema"]
    path.write_text(json.dumps(outputs[path]))
    assert stored.load(path).layout["columns"][0] == layout["columns"][0]
