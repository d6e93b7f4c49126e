"""What `make` and the API say on a machine that will not do."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import test_cuda_jobs
import torch
from conftest import ROOT

import runner
from runner.__main__ import main


@pytest.fixture
def checkout():
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "constraints-optimum.txt"):
        shutil.copy(ROOT / name, name)
    Path("runner").symlink_to(ROOT / "runner")
    Path("tests").symlink_to(ROOT / "tests")


def make(*arguments, **variables):
    own = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "MFLAGS", "PYTHON"))}
    return subprocess.run(["make", *arguments], capture_output=True, text=True, env=own | variables)


def posing(change):
    """An interpreter that takes itself for another."""
    Path("pose").mkdir()
    Path("pose/sitecustomize.py").write_text(f"import sys; sys.{change}")
    return f"PYTHON=PYTHONPATH=pose {sys.executable}"


@pytest.mark.parametrize("target", ["run", "optimum", "test-cuda", "test-lowest"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("version_info = (3, 10, 9)", "this is 3.10"),
        ("version_info = (3, 14, 0)", "this is 3.14"),
        ("platform = 'darwin'", "this is macOS"),
        (None, "'none' is no Python"),
    ],
)
def test_make_refuses_in_one_line_and_creates_nothing(checkout, target, change, words):
    done = make(target, posing(change) if change else "PYTHON=none")
    (line,) = (done.stdout + done.stderr).splitlines()
    assert (done.returncode, words in line, list(Path().glob(".venv*"))) == (2, True, [])


def test_make_replaces_an_environment_that_will_not_do_and_keeps_one_that_does(checkout):
    Path(".venv/bin").mkdir(parents=True)
    assert "venv --clear" in make("-n", "install", f"PYTHON={sys.executable}").stdout
    venv.create(".venv", symlinks=True)
    kept = make("-n", "install", "PYTHON=none")
    assert (kept.returncode, "-m venv" in kept.stdout) == (0, False)


def test_the_api_and_the_command_name_an_unsupported_system(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(runner.RefusedError, match="needs Linux"):
        runner.run()
    assert main(["--version"]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_test_cuda_names_the_libraries_that_it_cannot_do_without(checkout):
    venv.create("bare", symlinks=True)
    done = make("test-cuda", f"PYTHON={Path('bare/bin/python').absolute()}")
    line = done.stderr.splitlines()[0]
    assert (done.returncode, "lacks pytest" in line, "hydra-core" in line) == (2, True, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_test_cuda_with_no_gpu_is_no_pass(checkout):
    done = make("test-cuda", f"PYTHON={sys.executable}")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: no test ran. CUDA was asked for")
    assert "DEVICE=cpu" in done.stderr


def test_test_cuda_has_a_job_for_each_workload_and_back_end():
    assert sorted(test_cuda_jobs.WORKLOADS) == test_cuda_jobs.options("workload")
    assert sorted(test_cuda_jobs.BACKENDS) == test_cuda_jobs.options("optimization")
