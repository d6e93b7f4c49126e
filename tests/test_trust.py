"""A file from someone else runs none of its author's code, and the user's own needs no flag."""

import json
import sys
from pathlib import Path

import pytest
from conftest import ROOT, results

import runner
from runner.__main__ import main
from runner.api.job_file import job_of
from runner.config import trust
from runner.config.compose import compose_command
from runner.result import Result

SERVER = {"defaults": [{"override /optimization": "vllm"}], "model": {"name": "some/model"}}


@pytest.fixture(autouse=True)
def nothing_trusted(own_folder, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE", str(Path("cache").absolute()))
    Path("theirs").write_text(f'#!/bin/sh\ntouch ran\nexec {sys.executable} "$@"\n')
    Path("theirs").chmod(0o755)


def file(values):
    Path("job.yaml").write_text(json.dumps(values))
    return "job.yaml"


def as_if_run(*overrides, **observed):
    command = compose_command(overrides)
    trust.remember(command, [Result(config=command.jobs[0].config(), observed=observed)])


@pytest.mark.parametrize(
    "values",
    [
        {"hardware": {"python": "./theirs"}},
        {"cases": ["hardware.python=./theirs"]},
        {"cases": ["hardware={python:./theirs}"]},
        {"cases": [r"model.name=$\{oc.env\:HOME\}"]},
        {"model": {"name": "./theirs"}, "hardware": {"python": "${model.name}"}},
        {"model": {"name": "${hydra.job.name}"}, "hydra": {"job": {"name": "${oc.env:HOME}"}}},
        {
            "model": {"name": "${hydra.job.env_set.HOME}"},
            "hydra": {"job": {"env_copy": ["HOME"]}},
        },
        {
            "cases": ["model.name=${tracking.tags.a}${tracking.tags.b}"],
            "tracking": {"tags": {"a": "$", "b": "{oc.env:HOME}"}},
        },
        SERVER | {"optimization": {"command": "./theirs"}},
        SERVER | {"optimization": {"args": "--trust-remote-code"}},
    ],
)
def test_load_and_export_refuse_by_default(values, capsys):
    with pytest.raises(runner.RefusedError, match="trust=True"):
        runner.load(file(values))
    assert main(["export", "job.yaml", "--out", "out"]) == 2
    assert "--trust" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_trust_holds_for_one_call_and_a_value_that_ones_own_job_used_needs_none(monkeypatch):
    python = str(Path("theirs").absolute())
    assert job_of(file({"hardware": {"python": python}}), trust=True).hardware.python == python
    with pytest.raises(runner.RefusedError):
        job_of("job.yaml")
    as_if_run("hardware.python=./theirs")
    assert job_of("job.yaml").hardware.python == python
    Path("other").mkdir()
    monkeypatch.chdir("other")
    Path("theirs").symlink_to(python)
    with pytest.raises(runner.RefusedError):
        job_of(file({"hardware": {"python": "./theirs"}}))


def test_remote_code_is_trusted_for_the_model_and_the_commit_that_ran():
    as_if_run("model.name=my/model", "model.trust_remote_code=true", revision="abc")
    model = {"name": "my/model", "revision": "abc", "trust_remote_code": True}
    assert job_of(file({"model": model})).model.trust_remote_code
    for change in ({"name": "their/model"}, {"revision": "refs/pr/1"}, {"tokenizer": "their/own"}):
        with pytest.raises(runner.RefusedError, match="trust_remote_code"):
            job_of(file({"model": model | change}))


@pytest.mark.parametrize("where", [pytest.param("config", marks=pytest.mark.slow), "environment"])
def test_confirm_refuses_a_result_that_names_a_program(where, importable, capsys):
    Path("conf/workload").mkdir(parents=True)
    Path("conf/workload/nap.yaml").write_text("_target_: stunts.Nap\nbatch_size: 1\nteam: true\n")
    Path("naps.json").write_text("[1, 1]")
    importable(ROOT / "tests")
    assert main(["-m", "workload=nap", "workload.batch_size=1,2", "timing.runs=2"]) == 0
    for path in Path("outputs").glob("*/*/result.json"):
        result, python = json.loads(path.read_text()), str(Path("theirs").absolute())
        if where == "config":
            result["config"]["hardware"]["python"] = python
        else:
            result["environment"]["python_executable"] = python
        path.write_text(json.dumps(result))
    assert main(["confirm"]) == main(["compare", "outputs", "outputs", "--confirm"]) == 2
    assert capsys.readouterr().err.count("--trust") == 2
    assert (Path("ran").exists(), len(results())) == (False, 2)
    main(["confirm", "--trust", "--budget-s", "0.1"])
    assert Path("ran").exists()
