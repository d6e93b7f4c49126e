"""What ships answers as the model's own library does, and claims only what was measured."""

import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import transformers
import yaml
from conftest import (
    PROMPTS,
    channel_for,
    edit_json,
    make_bert,
    make_gpt,
    make_t5,
    make_tokenizer,
    make_wordpiece,
    one_job,
    run_here,
    save,
)
from exporting import assert_right_after_forks, config, exported_here, load, prepared_here
from test_deciding import timed

import runner
from runner import stats
from runner.__main__ import main
from runner.api.job_file import job_of
from runner.config.options import job_yaml
from runner.errors import UnsupportedError
from runner.export import command, figures, worker
from runner.models import digest
from runner.models.files import Files
from runner.reporting import confirmation, ranking
from runner.reporting.confirmation import Key, Standing
from runner.result import Result
from runner.system import cublas

slow = pytest.mark.slow
SAVED = {"num_beams": 3, "min_length": 9, "no_repeat_ngram_size": 2, "max_length": 14}


def summarizer():
    (model := make_t5().eval()).generation_config.update(**SAVED)
    save("model", model, tokenizer := make_tokenizer(pad_token="<pad>"))

    def summaries(**options):
        rows = (model.generate(**tokenizer(p, return_tensors="pt"), **options) for p in PROMPTS[:6])
        return [tokenizer.decode(row[0], skip_special_tokens=True) for row in rows]

    return summaries


@slow
def test_an_export_keeps_the_generation_config_and_takes_a_limit_in_a_request():
    from mlflow.pyfunc.scoring_server import invocations

    summaries = summarizer()
    model = load(
        exported_here("model.name=model", "+model.generation_config.repetition_penalty=1.5")
    )
    expected = summaries(repetition_penalty=1.5)
    assert model.predict(PROMPTS[:6]) == expected != summaries()

    def post(new_tokens):
        body = json.dumps({"inputs": PROMPTS[:6], "params": {"new_tokens": new_tokens}})
        return json.loads(invocations(body, "application/json", model, None).response)

    assert post(30)["predictions"] == summaries(repetition_penalty=1.5, max_new_tokens=30)
    assert post(30)["predictions"] != expected
    for new_tokens in (0, 10**9):
        with pytest.raises(Exception, match="new_tokens") as refusal:
            post(new_tokens)
        assert refusal.value.get_http_status_code() == 400
    with pytest.raises(Exception, match="max_prompt_tokens is 4,096"):
        model.predict(["Hi.", "a b " * 5000])

    edit_json(Path("moved/model/generation_config.json"), num_beams=1, repetition_penalty=1.0)
    with pytest.raises(Exception, match="answers differ here"):
        load("moved")


@slow
def test_the_check_sees_a_fault_that_runner_load_shares(monkeypatch, capsys):
    summarizer()
    dropped = {"model.generation_config": {"num_beams": 1, "no_repeat_ngram_size": 0}}
    monkeypatch.setattr(command, "_in_one_process", lambda job: job.updated(dropped))
    assert main(["export", config("model.name=model", "hardware=cpu"), "--out", "out"]) == 1
    assert "differ from those of transformers' generate" in capsys.readouterr().err
    assert not Path("out").exists()


@slow
def test_a_model_of_pairs_reads_no_single_column_of_a_frame():
    import pandas as pd

    labels = {0: "entailment", 1: "neutral", 2: "contradiction"}
    save("model", make_bert(id2label=labels), make_wordpiece())
    model = load(exported_here("model.name=model", "workload=encoder"))
    pair = ("Is it late?", "It is noon.")
    assert model.predict(pd.DataFrame([pair], columns=["text", "text_pair"])) == model.predict(
        [pair]
    )
    with pytest.raises(Exception, match="sentence1 and sentence2"):
        model.predict(pd.DataFrame([pair], columns=["question", "answer"]))


@slow
def test_runner_load_is_right_after_a_fork_and_takes_a_limit():
    summaries = summarizer()
    assert_right_after_forks(config("model.name=model", "hardware=cpu"), PROMPTS[:6], summaries())
    with runner.load("job.yaml") as predict:
        assert predict(PROMPTS[:6], new_tokens=30) == summaries(max_new_tokens=30)
        with pytest.raises(TypeError, match="whole number"):
            predict(PROMPTS[:1], new_tokens=0)


def measured(*overrides):
    """Leaves a job's result.json and config.yaml in job/, as the command does."""
    job = one_job(
        "model.name=model", "hardware=cpu", "timing.runs=2", "timing.warmup=0", *overrides
    )
    result = run_here(job)
    Path("job/config.yaml").write_text(job_yaml(job.config()))
    return result


@slow
@pytest.mark.usefixtures("exports_here")
def test_an_agreement_gives_an_int8_export_its_figures(monkeypatch):
    save("model", make_bert(), make_wordpiece())
    given = ("optimization=onnx", "precision=int8", "data.limit=32", "timing.processes=1")
    result = measured("workload=agreement", *given)
    assert main(["export", "job/config.yaml", "--out", "out"]) == 0
    card = Path("out/README.md").read_text()
    assert f"{result.metrics['top1_agreement']:.1%}" in card
    assert "In FP32, the same back end gave all of that library" in card

    model = load("out")
    package = model.metadata.flavors["python_function"]["loader_module"].partition(".")[0]
    machine = sys.modules[f"{package}.runner.system.machine"]
    was_made_with_vnni = not machine.int8_overflows()
    monkeypatch.setattr(machine, "int8_overflows", lambda: True)
    if was_made_with_vnni:
        with pytest.raises(Exception, match="made for a CPU with VNNI"):
            load("out")
    else:
        assert load("out").predict(PROMPTS) == model.predict(PROMPTS)


def figures_of(path="job/config.yaml"):
    job = job_of(path)
    result = figures.of_setting(Path(path), job)
    return result and figures.of_weights(result, prepared_here(job))


def test_a_tune_that_had_no_time_to_measure_its_winner_gives_no_figures(capsys):
    save("model", make_bert(), make_wordpiece())
    result = measured("workload=encoder", "data.limit=4")
    result.observed = {"winner": "eager fp32, batch 1, file order"}
    result.save(Path("job/result.json"))
    assert figures_of() is None
    assert "The tune had no time to measure its winner" in capsys.readouterr().err


@pytest.mark.slow
def test_a_release_that_ignored_the_generation_config_gives_no_figures(capsys):
    save("model", make_gpt())
    result = measured("workload.new_tokens=2", "data.limit=1")
    dataclasses.replace(result, schema=1).save(Path("job/result.json"))
    assert figures_of().id == result.id

    edit_json(Path("model/generation_config.json"), repetition_penalty=1.5)
    result = measured("workload.new_tokens=2", "data.limit=1")
    assert figures_of().id == result.id
    dataclasses.replace(result, schema=1).save(Path("job/result.json"))
    assert figures_of() is None
    assert "without the generation config's repetition_penalty" in capsys.readouterr().err


@pytest.mark.parametrize("workload", ["encoder", "generation"])
def test_a_reduced_precision_is_refused_where_one_example_in_eight_has_changed(workload):
    save("model", make_bert() if workload == "encoder" else make_gpt())
    given = ("workload.new_tokens=2",) if workload == "generation" else ("workload.max_length=32",)
    given += ("model.name=model", f"workload={workload}")
    exported_here(*given, "precision=bf16")
    job = one_job("hardware=cpu", *given)
    worker.answer_in_fp32(job, channel_for(job), "moved", PROMPTS[:1], None)
    examples = json.loads(Path("moved/examples.json").read_text())
    assert examples["allowance"] == 0.1
    # As at a near-tie: another answer, from the same numbers.
    edit_json(Path("moved/examples.json"), answers=["other", *examples["answers"][1:]])
    assert len(load().predict(PROMPTS[:2])) == 2

    edit_json(Path("moved/examples.json"), inputs=["Quite another text.", *examples["inputs"][1:]])
    with pytest.raises(Exception, match="the model's outputs by"):
        load()


def test_figures_stay_with_the_weights_and_the_setting_that_were_measured(capsys):
    save("model", make_bert(), make_wordpiece())
    result = measured("workload=encoder", "data.limit=4")
    shutil.copytree("model", "copy", copy_function=shutil.copyfile)
    shutil.rmtree("model")
    Path("copy").rename("model")
    Path("model/README.md").write_text("Only the times and this card are new.")
    assert figures_of().id == result.id

    for group, change in [
        ("workload", {"max_length": 16}),
        ("precision", {"name": "bf16", "format": "bf16"}),
        ("model", {"config": {"hidden_act": "relu"}}),
    ]:
        values = yaml.safe_load(Path("job/config.yaml").read_text())
        values[group] |= change
        Path("job/edited.yaml").write_text(yaml.safe_dump(values))
        assert figures_of("job/edited.yaml") is None

    before = Path("model/model.safetensors").stat()
    make_bert(seed=1).save_pretrained("model")
    os.utime("model/model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert figures_of() is None
    assert "measured another model" in capsys.readouterr().err

    del result.observed["model_digest"]
    result.save(Path("job/result.json"))
    assert figures_of() is None
    assert "does not record which weights" in capsys.readouterr().err


def test_an_adapter_counts_for_a_models_digest():
    peft = pytest.importorskip("peft")
    model, digests = dataclasses.replace(one_job().model, name="model", adapter="lora"), set()
    save("model", make_bert())
    for seed in (0, 0, 1):
        base = make_bert()
        transformers.set_seed(seed)
        peft.get_peft_model(base, peft.LoraConfig(target_modules=["query"])).save_pretrained("lora")
        digests.add(digest.observe(Files(model))["model_digest"])
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("lead", "factor", "mebibytes", "chosen"),
    [
        (1.01, 1.01, 500, "bf16"),
        (1.04, 1.2, 500, "bf16"),
        (1.01, 1.01, 980, "fp32"),
        (1.3, 1.1, 500, "fp32"),
    ],
)
def test_of_two_that_confirm_cannot_tell_apart_it_chooses_the_cheaper(
    lead, factor, mebibytes, chosen
):
    first, second = timed(100, 1), timed(101, 1, precision="bf16")
    first.metrics["peak_rss_bytes"] = 1000 * 2**20
    second.metrics["peak_rss_bytes"] = mebibytes * 2**20
    ranked = [Standing(Key(first.id), "a", {})]
    ranked.append(Standing(Key(second.id), "b", stats.with_factor("speedup", lead, factor)))
    confirmed = Result(config=first.config | {"workload": {"name": confirmation.NAME}})
    confirmed.trials = [side.row() for side in ranked]
    (row,) = ranking.best_settings([first, second, confirmed]).rows
    assert (chosen in row[2], "less memory" in row[-1]) == (True, chosen == "bf16")


def test_cublas_is_found_in_pips_folder_or_named_as_missing(importable, monkeypatch):
    """A library of another name stands in for NVIDIA's, which needs a GPU's driver to be of use."""
    monkeypatch.setattr(cublas, "PACKAGE", "stand-in")
    monkeypatch.setattr(cublas, "_LIBRARY", "libstandin.so.12")
    with pytest.raises(UnsupportedError, match="pip install stand-in"):
        cublas.load()
    (info := Path("site/stand_in-1.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (info / "RECORD").write_text("libstandin.so.12,,\n")
    maps = Path("/proc/self/maps")
    real = next(word for word in maps.read_text().split() if "/libz." in word or "/libm." in word)
    shutil.copyfile(real, "site/libstandin.so.12")
    importable(Path("site").absolute())
    cublas.load()
    assert "site/libstandin.so.12" in maps.read_text()
