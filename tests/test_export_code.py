"""The code in an export: what it may hold, and how it keeps apart from other copies."""

import importlib
import pickle
import sys
from pathlib import Path

import pytest
import yaml
from conftest import ROOT

import runner
from runner.export.code import Code

WORKLOADS = {"forward": "runner.runtime.encoder.X", "generate": "runner.runtime.generation.X"}
# No export holds a module whose path starts with one of these.
NEVER = (
    *("__main__", "api/", "bench", "config/", "confirm/", "execution/", "export/", "migrations"),
    *("reporting/", "rounds", "search/", "session", "sweep/", "tracking/", "workloads/"),
    *("inputs/arrow", "inputs/json_rows", "inputs/reader", "inputs/spool", "inputs/synthetic"),
    *("inputs/spreadsheet", "inputs/tables", "models/adapter", "models/digest"),
    *("backends/conversions", "backends/logit_check", "backends/server/", "backends/tracing"),
    *("backends/twin", "backends/ctranslate2/converter", "backends/decoder/parts"),
    "backends/native/compiler",
)
ENGINES = {"onnx": "ort", "openvino": "openvino", "ctranslate2": "ctranslate2", "eager": "pytorch"}
ENGINES |= {"native": "native"}


def targets(group):
    options = {
        p.stem: yaml.safe_load(p.read_text()) for p in (ROOT / "conf" / group).glob("*.yaml")
    }
    return {name: option["_target_"] for name, option in options.items() if "_target_" in option}


def held(mode, *classes):
    code = Code([WORKLOADS[mode], *classes], mode)
    return {str(path).removeprefix("runner/"): data for path, data in code.files.items()}


@pytest.mark.parametrize("mode", WORKLOADS)
def test_no_task_scheme_or_back_end_brings_code_that_measures_reads_files_or_converts(mode):
    backends = [targets("optimization")[name] for name in (*ENGINES, "compile", "optimum")]
    files = held(mode, *backends, *targets("task").values(), *targets("scheme").values())
    assert [path for path in files if path.startswith(NEVER)] == []
    assert [path for path in files if path.endswith(("/export.py", "/builder.py"))] == []


@pytest.mark.parametrize("backend", ENGINES)
def test_an_export_holds_unchanged_copies_of_one_task_and_one_back_end(backend):
    task = targets("task")["text-generation"]
    files = held("generate", targets("optimization")[backend], task)
    engines = {path.split("/")[1] for path in files if path.startswith("backends/")}
    assert engines & {*ENGINES.values(), "compiled"} == {ENGINES[backend]}
    modules = {f"runner.{path.removesuffix('.py').replace('/', '.')}" for path in files}
    tasks = [other for other in targets("task").values() if other.rpartition(".")[0] in modules]
    assert tasks == [task]
    assert files["job.py"] == (ROOT / "runner/job.py").read_bytes()


PLUGIN = """\
import runner.errors
import own.data as data
from runner import stats
from runner.schema import locate
from . import data as relative

class Thing:
    prefix = "runner.up own.data"

def later():
    from own.data import RELEASE
    return RELEASE
"""


def test_two_releases_and_the_installed_one_live_in_one_process(importable):
    Path("own").mkdir()
    Path("own/__init__.py").write_text(PLUGIN)
    Path("own/template.py").write_text("{% this is no Python %}")
    importable(Path.cwd())
    names = []
    for release in (1, 2):
        Path("own/data.py").write_text(f"RELEASE = {release}")
        names.append(Code(["own.Thing"], "forward").write(Path("code")).name)
    importable(Path("code").absolute())

    for release, name in enumerate(names, 1):
        own = importlib.import_module(f"{name}.own")
        assert own.later() == own.data.RELEASE == own.relative.RELEASE == release
        assert own.runner.errors is sys.modules[f"{name}.runner.errors"]
        assert own.runner.errors.JobError is not runner.JobError
        assert own.stats is sys.modules[f"{name}.runner.stats"]
        assert own.locate("own.Thing") is own.Thing is type(pickle.loads(pickle.dumps(own.Thing())))
        assert own.Thing.prefix == "runner.up own.data"
    assert "own" not in sys.modules
