"""`make test-lowest` runs this file, in an environment that holds each lower bound exactly."""

import tomllib
from importlib import metadata
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from conftest import PROMPTS, QUICK, ROOT, command, mlflow_runs, results
from packaging.requirements import Requirement
from packaging.version import Version

import runner

RUNS = "hardware=cpu timing.runs=2 timing.warmup=0"


def test_each_library_is_at_its_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["ctranslate2"]]
    for requirement in map(Requirement, needed):
        (bound,) = (rule.version for rule in requirement.specifier if rule.operator == ">=")
        installed = Version(metadata.version(requirement.name)).public
        assert Version(installed) == Version(bound), requirement.name


def test_the_main_job_runs_and_is_logged_in_a_folder_with_a_space():
    done = command("+experiment=flan_nf4", "hardware=cpu", "output_dir=my runs")
    (result,) = results("my runs")
    assert (result["error"], done.returncode) == (None, 0)
    assert result["observed"]["quantized_layers"] == 128
    assert result["metrics"]["top1_agreement"] > 0.85
    assert "MLflow" not in done.stderr
    client, runs = mlflow_runs(f"sqlite:///{Path('my runs/mlflow.db').absolute()}")
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert all(client.list_artifacts(run.info.run_id) for run in runs)
    assert [path.name for path in Path().iterdir()] == ["my runs"]
    assert list(runner.load_results("my runs").status) == ["ok"]


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("bert", "workload=encoder optimization=onnx precision=int8 precision.recipe=weight_only"),
        ("bert", "workload=encoder optimization=onnx precision=int8 precision.recipe=smooth"),
        ("bert", "workload=encoder optimization=compile"),
        ("gpt", "workload.new_tokens=4 optimization=compile"),
        ("gpt", "workload.new_tokens=4 optimization=ctranslate2"),
        ("gpt", "workload.new_tokens=4 optimization=onnx precision=int8"),
        ("gpt", "workload.new_tokens=4 precision=int8"),
        ("gpt", "workload=tokenizer workload.library=tiktoken"),
    ],
)
def test_each_library_runs_a_job(model, overrides, request):
    given = f"{overrides} {RUNS} data.limit=2".split()
    command(f"model.name={request.getfixturevalue(model)}", *given)
    assert [(result["status"], result["error"]) for result in results()] == [("ok", None)]


def test_a_parquet_file_is_read(gpt):
    pyarrow.parquet.write_table(pyarrow.table({"text": PROMPTS[:2]}), "texts.parquet")
    command(f"model.name={gpt}", "hardware=cpu", "data.path=texts.parquet", *QUICK)
    assert [row["prompt"] for row in results()[0]["outputs"]] == PROMPTS[:2]
