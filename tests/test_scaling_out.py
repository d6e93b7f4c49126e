"""Locks on cores and GPUs, and Hydra's launchers."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, command, eventually, mlflow_runs, one_job, results, start

from runner.errors import RefusedError
from runner.execution import locks
from runner.job import Hardware

STUNT = ("workload=stunt", "timing.runs=40")
SWEEP = ("-m", *STUNT, "precision=fp32,bf16,fp16")
pytestmark = pytest.mark.usefixtures("stunt")


@pytest.mark.slow
def test_a_second_command_waits_for_the_first_and_says_so():
    first = start(*STUNT, "workload.act=hang")
    eventually(Path("pids").exists)
    second = start(*STUNT, "output_dir=other", "timing.timeout=60")
    assert any("Waiting: another timed job is using this CPU" in line for line in second.stderr)
    assert not Path("turns").exists()
    first.kill()
    first.communicate(), second.communicate(timeout=120)
    assert (second.returncode, "waited_s" in results("other")[0]["environment"]) == (0, True)


@pytest.fixture
def two_gpus(monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU-aa, H100'; echo 'GPU-bb, H100'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def clash(first, second):
    return any(first[name] or second[name] for name in first.keys() & second.keys())


def test_only_jobs_on_different_gpus_may_run_together(two_gpus, monkeypatch):
    zero, one = (locks.required(Hardware(device="cuda", device_index=i)) for i in (0, 1))
    assert not clash(zero, one)
    assert clash(zero, locks.required(Hardware(device="cuda")))
    assert clash(one, locks.required(Hardware(device="cuda", device_map="auto")))
    assert clash(one, locks.required(Hardware(device="cpu")))
    for visible in ("1", "GPU-b"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert locks.required(Hardware(device="cuda")) == one


def assert_complete(done, launcher):
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" ok") == 3
    for result in results():
        facts = result["environment"]
        assert (facts["host"], facts["launcher"]) == (platform.node(), launcher)
        assert (facts.get("nice", 0), result["observed"]["omp"]) == (os.nice(0), "2")
    assert len(list(Path("outputs").glob("*/report.html"))) == 1
    assert [run.info.status for run in mlflow_runs()[1]] == ["FINISHED"] * 3
    turns = Path("turns").read_text()
    assert all(f"({name})" * 40 in turns for name in ("fp32", "bf16", "fp16"))


@pytest.mark.slow
def test_submitit_runs_a_sweep_as_complete_as_a_local_one_and_resumes_it():
    launcher = ("hydra/launcher=submitit_local", "hydra.launcher.timeout_min=9")
    assert_complete(command(*SWEEP, *launcher, OMP_NUM_THREADS="2"), "submitit_local")
    again = command(*SWEEP, *launcher, "resume=true")
    assert (again.stderr.count("resumed from"), len(results())) == (3, 3)


@pytest.mark.slow
def test_a_task_that_is_killed_is_a_failed_job_and_costs_no_other():
    done = command("-m", *STUNT, "workload.act=kill_task,work", "hydra/launcher=submitit_local")
    assert [result["status"] for result in results()] == ["failed", "ok"]
    assert (done.returncode, "lost this job" in done.stderr, len(mlflow_runs()[1])) == (1, True, 2)


@pytest.mark.slow
def test_ray_runs_a_sweep_as_complete_as_a_local_one():
    """Ray asks cloud metadata addresses as it starts, so it gets a network of loopback alone."""
    alone = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("ip") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("needs a network namespace")
    shutil.copy(ROOT / "tests/stunts.py", ".")
    ray = ("hydra/launcher=ray", "+hydra.launcher.ray.init.include_dashboard=false")
    done = subprocess.run(
        [*alone, sys.executable, "-m", "runner", *SWEEP, *ray],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        timeout=600,
    )
    assert_complete(done, "ray")


@pytest.mark.slow
def test_slurm_gets_its_settings_and_its_absence_is_a_reason_for_each_job():
    Path("sbatch").write_text(
        '#!/bin/sh\ncat "$1" > submitted\necho no such partition >&2\nexit 1\n'
    )
    Path("sbatch").chmod(0o755)
    Path("srun").symlink_to("sbatch")
    slurm = ("hydra/launcher=submitit_slurm", "hydra.launcher.partition=fast")
    done = command(*SWEEP, *slurm, PATH=f"{Path.cwd()}:{os.environ['PATH']}")
    assert {"#SBATCH --partition=fast", "#SBATCH --array=0-2%3"} < set(
        Path("submitted").read_text().splitlines()
    )
    assert done.returncode == 1
    assert ["no such partition" in result["error"] for result in results()] == [True] * 3


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ("hydra/launcher=slurm", "submitit_slurm"),
        ("hydra/launcher=submitit_slurm hydra.launcher.partiton=a", "hydra.launcher.partition"),
        ("hydra/launcher=submitit_local hydra.launcher._target_=mine.Own", "has no effect"),
        ("hydra/launcher=basic,ray", "one launcher"),
    ],
)
def test_a_wrong_launcher_is_refused_with_a_cure(words, cure):
    with pytest.raises(RefusedError, match=cure):
        one_job(*words.split())
