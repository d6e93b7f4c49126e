import subprocess
import sys
from pathlib import Path

import pytest
from conftest import PROMPTS, command, one_job
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config import options
from runner.config.compose import compose_jobs
from runner.errors import RefusedError
from runner.job import Model
from runner.schema import hints, locate


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("workload.batchsize=2", "Did you mean 'workload.batch_size'"),
        ("+workload.batchsize=2", "Did you mean 'batch_size'"),
        ("++timing.run=2", "Did you mean 'runs'"),
        ("+sed=1", "Did you mean 'seed'"),
        ("+baseline.model.nam=x", "Did you mean 'name'"),
        ("precison=fp16", "Did you mean 'precision'"),
        ("+experiment=flan_nf", "Did you mean 'flan_nf4'"),
        ("precision=fp32,bf61", "Did you mean 'bf16'"),
        ("model=google/flan-t5-small", "model.name="),
        ("baseline.precision=fp23", "Unknown precision 'fp23'"),
        ("precision.name=bf16", "use precision=bf16"),
        ("precision.format=bf16", "Use precision=bf16"),
        ("timing.runs=1,0", "timing.runs must be a whole number of 1 or more"),
        ("precision.block_size=48", "must be one of 32, 64, 128, 256"),
        ("precision.block_size=32.0", "must be one of 32, 64, 128, 256"),
        ("timing.runs=1.5", "timing.runs must be"),
        ("timing.max_seconds=nan", "timing.max_seconds must be"),
        ("workload.batch_size=true", "workload.batch_size must be"),
        ("workload.top_p=2", "at most 1"),
        ("workload=agreement workload.min_agreement=99", "from 0 to 1"),
        ("~workload", "missing"),
        ("data.path=nothing.txt", "nothing.txt"),
        ("data.path=empty.txt", "empty.txt"),
        ("data.path=empty.txt workload.input_tokens=5", "would not read data.path"),
        ("hardware.python=/no/python", "not a program"),
        ("hardware.device_map=auto hardware.device_index=0", "not both"),
        ("model.name=. model.revision=main", "no revisions"),
        ("hydra.sweep.subdir=x", "no effect"),
        ("seed=${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"),
        ("seed=range(0,1000000)", "10,000"),
        ("hardware.memory_limit=lots", "such as 2GiB"),
        ("hardware.memory_limit=2", "such as 2GiB"),
        ("workload=batch_search workload.min_batch_size=9 workload.max_batch_size=8", "is above"),
        ("workload=training workload.save_to=.", "not empty"),
        ("workload=training workload.save_to=new seed=1,2", "its own folder"),
        ("workload=training workload.save_to=new output_dir=new/results", "where the results go"),
        ("seed=[1", "Cannot read"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_fix(overrides, message):
    write("empty.txt", "\n  \n")
    with pytest.raises(RefusedError) as refusal:
        compose_jobs(overrides.split())
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_refusal_comes_before_torch_mlflow_and_any_job():
    script = (
        "import sys; from runner.__main__ import main;"
        "print(main(['-m', 'timing.runs=1,0']), {'torch', 'mlflow', 'pandas'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "2 set()\n"
    assert len(done.stderr.splitlines()) == 1
    assert not Path("outputs").exists()


def test_a_sweep_needs_the_flag_which_may_stand_anywhere():
    assert "Add -m" in command("precision=fp32,bf16").stderr
    shown = command("precision=fp32,bf16", "-m", "seed=1,2", "--cfg", "job").stdout
    assert shown.count("output_dir:") == 4


@pytest.mark.parametrize("name", ["März.txt", "comments (1).txt", "a,b.txt", "it's=[1].txt"])
def test_file_names_need_no_quotes(name):
    write(name, "hello\n")
    assert one_job(f"data.path={name}").data.path == name


@settings(max_examples=15)
@given(st.text("0123456789abcdef_.-", min_size=1, max_size=8))
@pytest.mark.slow
def test_a_revision_stays_text(revision):
    assert one_job(f"model.revision={revision}").model.revision == revision


def test_a_revision_that_looks_like_a_number_stays_text_or_is_refused():
    assert one_job("model.revision=123e456").model.revision == "123e456"
    write("experiments/old.yaml", "model:\n  revision: 123e456\n")
    with pytest.raises(RefusedError, match="quotes"):
        one_job("+experiment=old")


@pytest.mark.parametrize("group", ["model", "precision", "optimization", "hardware"])
def test_every_option_has_all_of_its_groups_keys(group):
    usual = type(getattr(one_job(), group))
    for option in (options.load(group, name) for name in options.files(group)):
        keys = hints(locate(option["_target_"]) if "_target_" in option else usual)
        assert set(option) == set(keys) - {"scheme_keys"}


@pytest.mark.parametrize("name", options.files("experiment"))
def test_every_experiment_opens_with_its_question_and_composes(name):
    assert "?" in options.files("experiment")[name].read_text().split("\ndefaults")[0]
    assert compose_jobs([f"+experiment={name}"])


def test_a_users_experiments_are_found_and_a_broken_one_breaks_only_itself():
    write("experiments/broken.yaml", "a: [")
    write("experiments/mine.yaml", "defaults: [flan_nf4, _self_]\nseed: 7\n")
    job = one_job("+experiment=mine")
    assert (job.seed, job.precision.name, job.workload.name) == (7, "nf4", "agreement")
    with pytest.raises(RefusedError, match=r"broken\.yaml"):
        one_job("+experiment=broken")


def test_a_comma_in_a_tasks_sentence_makes_no_sweep():
    (job,) = compose_jobs(["workload=encoder", "task.hypothesis=a photo of a {}, a type of pet."])
    assert job.task["hypothesis"] == "a photo of a {}, a type of pet."
    assert [job.task["language"] for job in compose_jobs(["task.language=de,fr"])] == ["de", "fr"]


def test_an_experiment_may_sweep_and_the_command_line_wins():
    params = "      precision: fp32,bf16\n      seed: 1,2,3\n"
    write("experiments/grid.yaml", f"hydra:\n  sweeper:\n    params:\n{params}")
    assert len(compose_jobs(["+experiment=grid"], multirun=False)) == 6
    assert [job.seed for job in compose_jobs(["+experiment=grid", "seed=9"])] == [9, 9]


def test_an_experiments_cases_are_each_swept():
    jobs = compose_jobs(["+experiment=go_emotions_gpu"])
    assert len(jobs) == 4 * 6 * 3
    assert {(job.optimization.name, job.precision.name, job.model.file) for job in jobs} == {
        ("eager", "fp32", None),
        ("compile", "tf32", None),
        ("onnx", "fp32", "onnx/model.onnx"),
        ("onnx", "fp16", "model.onnx"),
    }


def test_a_users_own_option_can_be_the_baseline_and_takes_none_of_the_jobs_overrides():
    write("conf/precision/small.yaml", "defaults: [nf4, _self_]\ndouble_quant: true\n")
    job = one_job(
        "+experiment=flan_nf4", "baseline.precision=small", "precision.compute_dtype=bf16"
    )
    precision = job.as_baseline().precision
    assert vars(precision).items() >= {"name": "small", "format": "nf4"}.items()
    assert (precision.scheme_keys["double_quant"], precision.compute_dtype) == (True, None)


def test_another_baseline_checkpoint_inherits_no_revision_or_subfolder():
    given = ("workload=agreement", "model.name=a/b", "model.revision=v2", "model.subfolder=nf4")
    assert one_job(*given).as_baseline().model == one_job(*given).model
    other = one_job(*given, "baseline.model.name=c/d").as_baseline().model
    assert (other.name, other.revision, other.subfolder) == ("c/d", None, None)


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2**31), ("1.5gb", 15 * 10**8), ("'512 MiB'", 2**29), (10**9, 10**9)]
)
def test_a_memory_limit_is_read_with_its_unit(text, size):
    assert one_job(f"hardware.memory_limit={text}").hardware.limit_bytes == size


def test_another_baseline_checkpoint_takes_none_of_the_candidates_changes():
    job = one_job("workload=agreement", "model=gpt_nano", "baseline.model.name=c/d")
    assert job.as_baseline().model == Model(name="c/d")


def test_a_users_model_takes_the_place_of_those_that_an_experiment_sweeps():
    (job,) = compose_jobs(["+experiment=gpt_inference", "model.name=a/b"])
    assert job.model.config is None


def test_a_preset_is_the_label_only_while_the_model_is_that_preset():
    assert one_job("model=gpt_nano").model.preset == "gpt_nano"
    changed = one_job("model=gpt_nano", "model.config.n_layer=9").model
    assert (changed.preset, changed.config["n_layer"], changed.config["n_embd"]) == (None, 9, 48)
    assert one_job("model.config.n_layer=2").model.config == {"n_layer": 2}


def test_there_are_32_distinct_prompts():
    assert len(set(PROMPTS)) >= 32


def test_a_case_keeps_the_spaces_of_a_quoted_value():
    Path("own.yaml").write_text("""cases:\n  - task.system="Be brief, Ann's friend" seed=3\n""")
    job = one_job("+experiment=own.yaml")
    assert (job.task["system"], job.seed) == ("Be brief, Ann's friend", 3)
