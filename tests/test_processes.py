import json
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
import stunts
from conftest import QUICK, ROOT, command, eventually, mlflow_runs, one_job, results, start

from runner.session import Session, run_job

pytestmark = pytest.mark.usefixtures("stunt")
STUNT = ("workload=stunt", "timing.runs=3")


@pytest.fixture(autouse=True)
def workers_find_the_stunts(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))


def hanging_processes_are_gone():
    def gone(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, Path("pids").read_text().split()))


@pytest.mark.slow
def test_each_way_to_end_gets_a_status_and_a_reason_and_the_sweep_goes_on():
    done = command("-m", *STUNT, "workload.act=segfault,exhaust,hang,work", "timing.timeout=4")
    found = results()
    assert [result["status"] for result in found] == ["failed", "oom", "timeout", "ok"]
    assert "SIGSEGV" in found[0]["error"]
    assert [bool(result["metrics"]) for result in found] == [False, False, False, True]
    assert done.returncode == 1
    assert hanging_processes_are_gone()
    runs = {run.data.tags["status"]: run.info.status for run in mlflow_runs()[1]}
    assert runs == {"failed": "FAILED", "oom": "FAILED", "timeout": "FAILED", "ok": "FINISHED"}


@pytest.mark.parametrize(("acts", "status"), [("exhaust,work", 0), ("exhaust", 1)])
@pytest.mark.slow
def test_running_out_of_memory_fails_a_command_only_where_nothing_is_ok(acts, status):
    assert command("-m", *STUNT, f"workload.act={acts}").returncode == status


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_parent_that_is_ended_keeps_what_is_finished_and_leaves_no_process(sent):
    parent = start("-m", *STUNT, "workload.act=work,hang")
    eventually(Path("pids").exists)
    parent.send_signal(sent)
    out, err = parent.communicate(timeout=60)
    eventually(hanging_processes_are_gone, 10)
    assert [result["status"] for result in results()] == ["ok"]
    assert len(list(Path("outputs").glob("*/results.csv"))) == 1
    assert [run.info.status for run in mlflow_runs()[1]] == ["FINISHED"]
    if sent != signal.SIGKILL:
        assert (parent.returncode, "latency" in out, "Traceback" in err) == (130, True, False)


def test_a_worker_that_dies_before_it_is_ready_is_named():
    Path("python").write_text("#!/bin/sh\nkill -ABRT $$\n")
    Path("python").chmod(0o755)
    result = run_job(one_job(*STUNT, "hardware.python=./python"), Path("job"))
    assert result.status == "failed"
    assert "SIGABRT" in result.error


def test_a_workers_peak_holds_none_of_its_parents_memory():
    touched = b"x" * 400_000_000
    result = run_job(one_job(*STUNT), Path("job"))
    assert result.metrics["peak_rss_bytes"] < len(touched) / 4


def test_processes_are_pooled_into_one_result():
    result = run_job(one_job(*STUNT, "timing.processes=3"), Path("job"))
    assert [len(values) for values in result.samples["latency_ms"]] == [3, 3, 3]
    assert json.loads(Path("job/result.json").read_text())["metrics"]["runs"] == 9


def test_two_sides_take_turns_and_never_overlap():
    jobs = {name: one_job(*STUNT, f"precision={name}") for name in ("fp32", "bf16")}
    found = Session(jobs["fp32"], Path(), Path()).call_sides(jobs, stunts.perform)
    assert Path("turns").read_text() == "(fp32)(bf16)" * 3
    assert found["fp32"].observed["pid"] != found["bf16"].observed["pid"]


def test_another_interpreter_uses_its_own_libraries():
    venv.create("other")
    result = run_job(one_job(*STUNT, "hardware.python=other/bin/python"), Path("job"))
    assert (result.status, result.environment["libraries"]) == ("ok", {})
    assert result.environment["python_executable"].endswith("other/bin/python")
    result = run_job(one_job("hardware.python=other/bin/python"), Path("needs-torch"))
    assert result.status == "unsupported"
    assert "lacks a library" in result.error


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        (
            "runner.sweep.sweep, runner.workloads.tune, runner.backends.ctranslate2",
            "torch transformers",
        ),
        ("runner.backends.openvino", "torch openvino nncf"),
        (
            "runner.execution.worker_main, runner.workloads.tune",
            "hydra omegaconf mlflow pandas psutil",
        ),
    ],
)
def test_the_parent_and_the_worker_keep_their_imports_apart(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not set(unwanted.split()) & set(loaded)


@pytest.mark.slow
def test_missing_models_fail_in_one_line_each_and_the_job_between_them_finishes(gpt):
    models = f"model.name=nobody/nothing,{gpt},./no/folder"
    done = command("-m", models, "data.limit=2", *QUICK, HF_HUB_OFFLINE="1")
    first, second, third = results()
    assert [first["status"], second["status"], third["status"]] == ["failed", "ok", "failed"]
    assert done.returncode == 1
    assert done.stderr.count("is not in the cache") == done.stdout.count("failed") == 2
    assert len(mlflow_runs()[1]) == 3
    assert {"cpu_model", "cpu_instruction_sets", "memory_bytes", "os"} < set(second["environment"])
    assert second["environment"]["libraries"]["torch"]
    assert second["metrics"]["output_tokens"] == 8
