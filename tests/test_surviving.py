"""Dry runs, resuming, kills, a full disk, and sync."""

import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from conftest import ROOT, command, eventually, make_gpt, mlflow_runs, results, save, start

import runner
from runner.__main__ import main

STUNT = ("workload=stunt", "timing.runs=3")
pytestmark = pytest.mark.usefixtures("stunt")


@pytest.mark.slow
def test_a_dry_run_marks_what_cannot_run_and_reads_no_weights(capsys):
    Path(save("model", make_gpt()), "model.safetensors").write_text("no weights")
    cases = {
        "precision=bf16": "planned",
        "precision=tf32": "TF32 needs",
        "optimization=onnx precision=bf16": "has no bf16",
        "optimization=compile precision=nf4": "has no nf4",
        "optimization.attention=cudnn": "needs CUDA",
        "workload.input_tokens=1024": "limit of 1,024",
        "workload=agreement precision=tf32": "TF32 needs",
        "workload=tune": "planned",
        "workload=training precision=int8": "cannot be trained",
        "model.random_weights=true model.config.n_embd=65536": "the weights take",
    }
    Path("cases.yaml").write_text(json.dumps({"cases": list(cases)}))
    assert main(["+experiment=cases.yaml", "model.name=model", "hardware=cpu", "dry_run=true"]) == 0
    rows = capsys.readouterr().out.splitlines()[2:]
    for row, words in zip(rows, cases.values(), strict=False):
        assert words in row
    assert len(rows) >= len(cases)
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_a_resume_runs_only_what_failed_and_shows_old_and_new_together():
    sweep = (*STUNT, "workload.act=work,exhaust,flaky", "resume=true")
    first = runner.run(*sweep)
    assert list(first.status) == ["ok", "oom", "failed"]
    assert list(runner.run(*sweep, "dry_run=true").status) == ["done", "done", "planned"]
    Path("mended").touch()
    second = runner.run(*sweep, "timing.timeout=500")
    assert list(second.status) == ["ok", "oom", "ok"]
    assert list(second.id == first.id) == [True, True, False]
    assert len(results()) == len(mlflow_runs()[1]) == 4
    assert not set(runner.run(*STUNT).id) & set(first.id)


@pytest.mark.slow
def test_a_resume_measures_again_when_anything_that_matters_has_changed():
    save("model", make_gpt())
    Path("texts.txt").write_text("one\ntwo\n")
    job = ("workload=tokenizer", "model.name=model", "data.path=texts.txt", "resume=true")
    job += ("timing.runs=2", "timing.warmup=0")
    runner.run(*job)
    (path,) = Path("outputs").rglob("result.json")
    stored = path.read_text()

    def is_done(*more):
        return runner.run(*job, *more, "dry_run=true").status[0] == "done"

    shutil.copy("texts.txt", "moved.txt")
    assert is_done("data.path=moved.txt")
    assert not is_done("workload.batch_size=1")
    Path("moved.txt").write_text("one\nthree\n")
    assert not is_done("data.path=moved.txt")
    for change in ({"cpu_model": "another"}, {"libraries": {"torch": "1"}}, {"gpus": "H100"}):
        values = json.loads(stored)
        values["environment"] |= change
        path.write_text(json.dumps(values))
        assert not is_done()
    path.write_text(stored)
    assert is_done()
    save("model", make_gpt(seed=1))
    assert not is_done()


def assert_each_result_is_one_whole_run():
    client, runs = mlflow_runs()
    assert Counter(run.data.tags["result_id"] for run in runs) == {r["id"]: 1 for r in results()}
    for run in runs:
        assert run.info.status == "FINISHED"
        assert len(client.get_metric_history(run.info.run_id, "runs")) == 1
        assert (
            len(client.load_table(run.info.experiment_id, "outputs.json", [run.info.run_id])) == 1
        )


@pytest.mark.slow
def test_kills_at_many_moments_lose_nothing_and_repeat_nothing():
    sweep = ("-m", *STUNT, "seed=range(0,14)", "resume=true")
    chance, seen = random.Random(0), set()
    for number in range(12):
        parent = start(*sweep)
        # The first kills come while the store is made; the rest, in a job or its logging.
        while number >= 3 and (line := parent.stderr.readline()) and " after " not in line:
            pass
        time.sleep(chance.uniform(0.5, 4) if number < 3 else chance.uniform(0, 0.7) ** 2)
        parent.kill()
        parent.communicate()
        found = {result["id"] for result in results()}
        assert found >= seen
        seen = found
    assert command(*sweep).returncode == 0
    assert sorted(result["config"]["seed"] for result in results()) == list(range(14))
    assert_each_result_is_one_whole_run()


@pytest.mark.parametrize("step", ["create_run", "log_batch", "log_artifacts", "set_tag"])
@pytest.mark.slow
def test_a_kill_after_each_step_of_logging_is_mended_by_a_resume(step):
    script = (
        "import os, runner, mlflow\n"
        f"step = mlflow.MlflowClient.{step}\n"
        f"mlflow.MlflowClient.{step} = lambda *a, **k: [step(*a, **k), os.kill(os.getpid(), 9)]\n"
        f"runner.run(*{STUNT})"
    )
    shutil.copy(ROOT / "tests/stunts.py", ".")
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert [run.info.status for run in mlflow_runs()[1]] == ["RUNNING"]
    runner.run(*STUNT, "resume=true")
    assert len(results()) == 1
    assert_each_result_is_one_whole_run()


@pytest.mark.slow
def test_a_resume_clears_the_scratch_of_a_killed_job_and_not_that_of_a_live_one():
    from runner.sweep import folders

    parent = start(*STUNT, "workload.act=hang")
    eventually(Path("pids").exists)
    folders.remove_leftovers([Path("outputs")])
    (folder,) = Path("outputs").glob("*/*/.scratch-*")
    parent.kill()
    parent.communicate()
    runner.run(*STUNT, "resume=true")
    assert not folder.exists()


@pytest.mark.slow
def test_a_full_disk_gives_one_clear_error_and_harms_no_result():
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    shutil.copy(ROOT / "tests/stunts.py", ".")
    job = f"{sys.executable} -m runner -m {' '.join(STUNT)} resume=true"
    script = (
        f"mkdir outputs && mount -t tmpfs -o size=4m none outputs && {job} && cp -r outputs before"
        f" && ! cat /dev/zero > outputs/filler; {job} seed=42,1 2> said; echo $? > status;"
        f" rm outputs/filler; {job} seed=42,1 && cp -r outputs after"
    )
    subprocess.run(["unshare", "-rm", "sh", "-c", script], check=True, capture_output=True)
    said = Path("said").read_text()
    assert ("The disk is full" in said, "Traceback" in said) == (True, False)
    assert Path("status").read_text() == "1\n"
    assert results("after")[:1] == results("before")
    assert [result["status"] for result in results("after")] == ["ok", "ok"]


@pytest.mark.slow
def test_sync_logs_what_an_outage_left_out_and_changes_nothing_the_second_time(capsys):
    Path("outputs").mkdir()
    Path("outputs/mlflow.db").write_text("not a database" * 100)
    runner.run(*STUNT, "seed=1,2")
    assert main(["sync"]) == 1
    Path("outputs/mlflow.db").unlink()
    assert main(["sync"]) == 0
    assert_each_result_is_one_whole_run()
    client, runs = mlflow_runs()
    assert "sweep/report.html" in [
        f.path for f in client.list_artifacts(runs[0].info.run_id, "sweep")
    ]
    client.delete_run(runs[0].info.run_id)
    before = {path: path.read_bytes() for path in Path("outputs").rglob("*") if path.is_file()}
    assert main(["sync"]) == 0
    assert "logged 0 of 2" in capsys.readouterr().out
    assert before == {path: path.read_bytes() for path in before}
    team = f"sqlite:///{Path('team.db').absolute()}"
    assert main(["sync", "--uri", team]) == 0
    assert len(mlflow_runs(team)[1]) == 2
