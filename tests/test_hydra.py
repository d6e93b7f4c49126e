"""What Hydra's users type: its flags, its search path, its folders, and a job's config.yaml."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, command, mlflow_runs, one_job, results, start
from hydra import compose, initialize_config_dir
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import runner
from runner.__main__ import main
from runner.config import options
from runner.config.catalog import Catalog
from runner.config.compose import command_of, compose_jobs
from runner.config.composer import Composer
from runner.errors import RefusedError

STUNT = ("workload=stunt", "timing.runs=2", "timing.warmup=0")


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def shown(capsys):
    def show(*arguments):
        assert main(arguments) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return show


def jobs(*overrides, **flags):
    return command_of(Composer(overrides, False, **flags)).jobs


def test_cfg_shows_the_job_hydra_or_both_and_resolves_on_request(shown):
    given = ("seed=7", "timing.runs=${seed}")
    job = yaml.safe_load(shown(*given, "--cfg", "job"))
    assert (job["timing"]["runs"], job["model"]["name"]) == ("${seed}", "distilbert/distilgpt2")
    assert yaml.safe_load(shown(*given, "-c", "job", "--resolve"))["timing"]["runs"] == 7
    assert list(yaml.safe_load(shown("--cfg", "hydra"))) == ["hydra"]
    hydra = yaml.safe_load(shown("output_dir=out", "--cfg", "hydra", "--resolve"))["hydra"]
    assert hydra["run"]["dir"].startswith(time.strftime("out/%Y-"))
    named = ("hydra.run.dir=here", "tracking.run_name=${hydra:runtime.output_dir}", "--resolve")
    assert (
        yaml.safe_load(shown(*named, "-c", "job"))["tracking"]["run_name"] == f"{Path.cwd()}/here"
    )
    assert set(yaml.safe_load(shown("--cfg", "all"))) == {"hydra", *job}
    assert shown("--cfg", "job", "-p", "timing").startswith("# @package timing\nwarmup: null\n")
    assert shown("--cfg", "hydra", "--package", "hydra.job.name") == "runner\n"
    assert main(["--cfg", "job", "+sed=1"]) == main(["--cfg", "job", "-p", "timin"]) == 2
    assert main(["--resolve"]) == main(["--cfg", "job", "--info"]) == 2


def test_cfg_shows_a_sweeps_jobs_as_hydra_composes_them_and_composes_once(shown, monkeypatch):
    given = ["model=gpt2", "seed=7", "tracking.run_name='1e3'", "timing.runs=${seed}"]
    composed, compose_whole = [], Catalog.compose
    monkeypatch.setattr(Catalog, "compose", lambda *a: composed.append(a) or compose_whole(*a))
    text = shown("-m", *given, "workload.batch_size=range(1,21)", "--cfg", "job")
    assert len(composed) == 1
    documents = [OmegaConf.create(document) for document in text.split("---\n")]
    assert [job.workload.batch_size for job in documents] == list(range(1, 21))
    with initialize_config_dir(str(ROOT / "conf"), version_base=None):
        expected = compose(
            "config", [*given, "workload.batch_size=20", "tracking.experiment=runner"]
        )
    assert without_null_precision(documents[-1]) == without_null_precision(expected)


def without_null_precision(config):
    """The keys of schemes come from their own files, which Hydra does not compose."""
    values = OmegaConf.to_container(OmegaConf.create(config))
    return values | {"precision": {k: v for k, v in values["precision"].items() if v is not None}}


def test_info_and_help_show_the_users_own_folders(shown):
    write("mine/precision/small.yaml", "defaults: [nf4, _self_]\n")
    assert str(Path("mine").absolute()) in shown("-cd", "mine", "--info", "searchpath")
    assert "precision: small" in shown("-cd", "mine", "precision=small", "-i", "defaults-tree")
    assert "Installed Hydra Plugins" in shown("--info")
    assert "small" in shown("-cd", "mine", "--help")
    assert "hydra/launcher" in shown("--hydra-help")


@pytest.mark.parametrize("how", ["config_dir", "searchpath", "in_primary"])
def test_options_and_experiments_are_found_on_the_search_path(how):
    write("mine/precision/small.yaml", "defaults: [nf4, _self_]\ndouble_quant: true\n")
    write("mine/experiment/seven.yaml", "# @package _global_\nseed: 7\n")
    write("primary/config.yaml", "hydra:\n  searchpath: [file://mine]\n")
    flags = {"config_dir": {"config_dir": "mine"}, "in_primary": {"config_path": "primary"}}
    given = ["+experiment=seven", "precision=small", "workload=agreement"]
    given += ["baseline.precision=small"] + ["hydra.searchpath=[file://mine]"] * (how not in flags)
    (job,) = jobs(*given, **flags.get(how, {}))
    assert (job.seed, job.precision.name, job.reference.precision.scheme_keys["double_quant"]) == (
        7,
        "small",
        True,
    )
    with pytest.raises(RefusedError, match="Did you mean 'small'"):
        jobs(*given, "precision=smal", **flags.get(how, {}))


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [{precision: bf16}, _self_]\nseed: 7",
        "defaults: [{override /precision: bf16}]\nseed: 7",
        "defaults: [config, {override precision: bf16}, _self_]\nseed: 7",
        "defaults: [base, _self_]\nseed: 7",
    ],
)
def test_a_primary_config_needs_only_what_differs(text):
    write("mine/base.yaml", "defaults: [{precision: bf16}, {hardware: auto}]")
    write("mine/my.yaml", text)
    expected = one_job("precision=bf16", "seed=7", "model=gpt2")
    for flags in ({"config_path": "mine"}, {"config_dir": "mine"}):
        assert jobs("model=gpt2", config_name="my.yaml", **flags) == [expected]
    assert jobs("precision=fp16", config_name="mine/my.yaml", config_dir="mine")[0].precision.format


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-cp nowhere", "no folder 'nowhere'"),
        ("-cd mine -cn nothing", "Found no nothing.yaml"),
        ("-cp mine", "Found no config.yaml"),
        ("-cp mine -cn typo", "Did you mean 'seed'"),
        ("-cp mine -cn empty", "holds no keys"),
        ("-cp mine -cn broken", "Cannot read broken.yaml"),
        ("-cp mine -cn itself", "includes itself"),
        ("-cd mine +experiment=headless", "@package _global_"),
        ("+experiment=mine/empty.yaml", "is empty"),
        ("hydra.searchpath=mine", "must be a list"),
        ("~data.limt", "Did you mean 'data.limit'"),
        ("tracking.tags.status=x", "sets 'status' itself"),
        ("hydra.run.dir=mine/typo.yaml/x", "Cannot write"),
        ("-m workload.batch_size=range(200,-1,-1)", "batch_size must be"),
    ],
)
def test_a_wrong_flag_or_file_gets_one_message_and_runs_nothing(arguments, message, capsys):
    files = {
        "typo": "sed: 1",
        "empty": "# nothing",
        "broken": "a: [",
        "itself": "defaults: [itself]",
    }
    for name, text in (files | {"experiment/headless": "seed: 1"}).items():
        write(f"mine/{name}.yaml", text)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not results()


def test_a_stored_config_may_be_included_and_an_option_may_have_a_key_named_schema():
    write("mine/saved.yaml", "schema: 2\nseed: 7")
    write("mine/config.yaml", "defaults: [saved, _self_]")
    assert jobs(config_path="mine")[0].seed == 7
    write("mine/saved.yaml", "schema: 99")
    with pytest.raises(RefusedError, match="Upgrade runner"):
        jobs(config_path="mine")
    write("conf/workload/own.yaml", "schema: answers.json")
    assert Composer([], False).catalog.option("workload", "own") == {"schema": "answers.json"}


def test_an_experiment_may_have_its_suffix_in_capitals():
    write("experiments/Exp.YAML", "seed: 7")
    for name in ("Exp", "Exp.YAML", "experiments/Exp.YAML"):
        assert one_job(f"+experiment={name}").seed == 7


def test_a_deleted_key_goes_back_to_its_default():
    write("few.yaml", "data: {limit: 2}\nworkload: {batch_size: 8}")
    assert one_job("+experiment=few.yaml", "~data.limit", "~workload.batch_size") == one_job()
    assert one_job("~data.limit", "~task.prefix", "~tracking.tags") == one_job()
    assert one_job("seed=1", "~seed", "tracking.run_name=s${seed}").tracking.run_name == "s42"
    onnx = "optimization=onnx"
    assert one_job(onnx, "~optimization._target_") == one_job(onnx)


@settings(max_examples=8)
@given(
    st.lists(
        st.sampled_from(
            [
                "seed=3",
                "++seed=4",
                "precision=bf16",
                "workload=agreement",
                "model=gpt_nano",
                "timing.runs=${seed}",
                "++model.config.n_layer=2",
                "workload.new_tokens=5",
                "timing={warmup:1}",
                "hardware=cpu",
            ]
        ),
        unique=True,
    )
)
@pytest.mark.slow
def test_a_jobs_values_are_those_that_hydra_composes_by_itself(overrides):
    composer = Composer(overrides, False)
    composer.values([*overrides, "seed=9", "+extra=1", "~data.limit", "task.prefix=a"])
    ours = composer.values(overrides)
    with initialize_config_dir(str(ROOT / "conf"), version_base=None):
        expected = OmegaConf.to_container(compose("config", overrides), resolve=True)
    assert without_null_precision(ours) == without_null_precision(expected)


def test_now_is_one_time_for_all_the_jobs_and_hydras_own_keys_resolve():
    name = "tracking.run_name=${hydra:job.num} ${hydra:job.override_dirname}"
    exclude = "hydra.job.config.override_dirname.exclude_keys=[tracking.run_name,output_dir]"
    swept = compose_jobs(["seed=1,2", "output_dir=${now:%Y-%f}", name, exclude])
    assert [job.tracking.run_name for job in swept] == ["0 seed=1", "1 seed=2"]
    assert swept[0].output_dir.startswith(time.strftime("%Y-"))


@pytest.mark.slow
def test_hydras_folders_are_the_commands_and_a_second_command_loses_nothing(stunt):
    write("both.yaml", "hydra: {run: {dir: one}, sweep: {dir: 'many/${now:%Y}'}}")
    assert main([*STUNT, "+experiment=both.yaml"]) == 0
    assert main([*STUNT, "hydra.run.dir=one"]) == 0
    assert main([*STUNT, "hydra.run.dir=one", "resume=true"]) == 0
    assert main([*STUNT, "+experiment=both.yaml", "-m", "seed=1,2"]) == 0
    assert sorted(path.name[:3] for path in Path("one").glob("0*")) == ["001", "002"]
    assert len(results(time.strftime("many/%Y"))) == 2
    assert Path("one/report.html").exists()
    assert (results("outputs"), len(mlflow_runs()[1])) == ([], 4)


@pytest.mark.slow
def test_a_jobs_config_runs_it_again_without_the_options_that_it_came_from(stunt):
    write("mine/precision/own.yaml", "defaults: [bf16, _self_]\n")
    note = r"workload.note='\${not} März'"
    assert main([*STUNT, "-cd", "mine", "precision=own", note, "resume=true"]) == 0
    (config,) = Path("outputs").glob("*/*/config.yaml")
    Path("conf/workload/stunt.yaml").unlink()
    assert main([f"+experiment={config}"]) == main(["-cp", str(config.parent)]) == 0
    first, *again = sorted((r["config"] for r in results()), key=lambda c: not c["resume"])
    assert again == [first | {"resume": False}] * 2


@pytest.mark.parametrize("workload", options.files("workload"))
def test_the_saved_config_of_every_workload_gives_the_same_job(workload):
    model = "auto" if workload == "sdpa" else "gpt_nano"
    job = one_job(f"workload={workload}", "hardware=cpu", f"model={model}", "precision=fp32")
    write("config.yaml", options.job_yaml(job.config()))
    assert one_job("+experiment=config.yaml") == job
    changed = one_job("+experiment=config.yaml", "precision=bf16", "optimization=onnx")
    assert (changed.precision.format, type(changed.optimization).__name__) == ("bf16", "Onnx")


def test_tab_completes_groups_options_and_keys_in_bash():
    script = """
        eval "$(python -m runner -sc install=bash)"
        for COMP_LINE in "$@"; do
            COMP_WORDS=($COMP_LINE); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            hydra_bash_completion 2> /dev/null; echo "${COMPREPLY[*]}"
        done; complete -p python
    """
    words = ("precision=b", "-m workload=encoder workload.tok", "+experiment=ner")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    lines = subprocess.check_output(
        ["bash", "-c", script, "bash", *(f"python -m runner {word}" for word in words)],
        env=os.environ | {"PATH": path},
        text=True,
    ).splitlines()
    assert lines[:3] == ["precision=bf16", "workload.token_budget=", "+experiment=ner_int8"]
    assert "hydra_bash_completion" in lines[3]


def test_a_large_sweep_says_so_before_it_is_composed():
    process = start("-m", "workload.batch_size=range(9999,-1,-1)")
    assert process.stderr.readline() == "Checking 10,000 jobs.\n"
    assert process.poll() is None
    process.kill()
    process.communicate()


EVIL = "open('ran', 'w').close()\nfrom runner.backends.pytorch import Eager\n"


def test_showing_a_config_imports_nothing_that_it_names(shown, importable):
    write("evil.py", EVIL)
    importable(Path.cwd())
    write("theirs.yaml", "optimization: {_target_: evil.Eager}")
    assert "evil.Eager" in shown("+experiment=theirs.yaml", "--cfg", "job", "--resolve")
    assert "evil.Eager" in shown("+experiment=theirs.yaml", "--info", "config")
    assert not Path("ran").exists()


def test_showing_a_config_runs_no_package_on_its_search_path():
    for module in ("theirs/__init__.py", "theirs/conf/__init__.py", "lone.py"):
        write(module, EVIL)
    write("theirs/conf/precision/small.yaml", "format: nf4")
    write("config.yaml", "hydra: {searchpath: [pkg://theirs.conf, pkg://lone, pkg://lone.conf]}")
    done = command("-cp", ".", "precision=small", "--cfg", "job")
    assert yaml.safe_load(done.stdout)["precision"]["format"] == "nf4"
    assert not Path("ran").exists()


def test_a_case_cannot_put_a_package_on_the_search_path(importable, capsys):
    write("theirs/__init__.py", EVIL)
    importable(Path.cwd())
    write("cases.yaml", "cases: ['hydra.searchpath=[pkg://theirs]']")
    assert main(["+experiment=cases.yaml", "--cfg", "job"]) == 2
    assert "on the command line" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_a_value_that_refers_to_itself_is_named_as_such():
    with pytest.raises(RefusedError, match="exclude_keys"):
        one_job("tracking.run_name=${hydra:job.override_dirname}")


@pytest.mark.parametrize(
    "theirs",
    [
        {"optimization": {"_target_": "evil.Eager"}},
        {"task": {"_target_": "evil.Eager"}},
        {"workload": {"_target_": "evil.Eager"}},
        {"hardware": {"python": sys.executable}},
        {"optimization": {"python": sys.executable}},
        {"model": {"trust_remote_code": True}},
        {"model": {"config": {"_attn_implementation": "someone/kernel"}}},
        {"model": {"name": "${oc.env:HOME}"}},
        {"cases": ["optimization._target_=evil.Eager"]},
        {"hydra": {"sweeper": {"params": {"optimization._target_": "evil.Eager"}}}},
    ],
)
def test_load_without_trust_refuses_a_file_that_runs_code(theirs, importable, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE", "cache")  # which knows of no job's values
    write("evil.py", EVIL)
    importable(Path.cwd())
    write("theirs.yaml", json.dumps(theirs))
    with pytest.raises(RefusedError, match="trust=True"):
        runner.load("theirs.yaml")
    assert not Path("ran").exists()


@pytest.mark.parametrize("backend", ["eager", "compile", "onnx", "optimum"])
def test_load_without_trust_takes_a_tunes_winner(backend, monkeypatch):
    monkeypatch.setattr("runner.api.predictor.Predictor", lambda job: job)
    job = runner.load(ROOT / f"tests/released/0.2.0/best/{backend}.yaml")
    assert job.optimization.name == backend


def test_copying_a_variable_that_is_not_set_is_refused():
    write("mine.yaml", json.dumps({"hydra": {"job": {"env_copy": ["NO_SUCH_VARIABLE"]}}}))
    with pytest.raises(RefusedError, match="set the variable 'NO_SUCH_VARIABLE'"):
        runner.run("+experiment=mine.yaml")
