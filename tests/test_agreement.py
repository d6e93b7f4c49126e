import csv
import json
from pathlib import Path

import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    QUICK,
    agree,
    command,
    edit_json,
    make_gpt,
    make_tokenizer,
    mlflow_runs,
    one_job,
    results,
    save,
)

from runner.result import Measurement
from runner.session import run_job
from runner.tasks.generated import similarity
from runner.workloads import rounds


def job_for(model, *overrides):
    usual = ("workload=agreement", "hardware=cpu", "data.limit=4", *QUICK)
    return one_job(f"model.name={model}", *usual, *overrides)


def compare(model, baseline, *overrides):
    return agree(model, baseline, "data.limit=4", "workload.new_tokens=4", *overrides)


@pytest.mark.parametrize("kind", ["gpt", "t5"])
@pytest.mark.parametrize("how", ["batch_size=3", "num_beams=2", "do_sample=true"])
def test_a_model_agrees_with_itself(kind, how, request):
    found = compare(*[request.getfixturevalue(kind)] * 2, f"workload.{how}").metrics
    assert found["exact_match_rate"] == found["text_similarity"] == found["top1_agreement"] == 1
    assert found["kl_mean"] == 0


def test_top1_and_kl_are_those_of_both_models_on_the_baselines_text(gpt):
    other = save("other", make_gpt(seed=1))
    edit_json(Path("other/generation_config.json"), eos_token_id=list(range(200)))
    found = compare(other, gpt, "workload.batch_size=3").outputs
    assert len(found) == 4
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    old, new = map(transformers.AutoModelForCausalLM.from_pretrained, (gpt, other))
    for prompt, pair in zip(PROMPTS, found, strict=False):
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        text = old.generate(ids, max_new_tokens=4)
        p, q = (
            m(text).logits[0, ids.shape[1] - 1 : -1].log_softmax(-1).detach() for m in (old, new)
        )
        kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
        assert pair["kl_mean"] == pytest.approx(float(kl), rel=1e-3)
        assert pair["top1_matches"] == (p.argmax(-1) == q.argmax(-1)).sum()
        assert pair["tokens"] == len(p)


@pytest.mark.slow
def test_speed_is_timed_at_equal_lengths_though_one_side_stops_early(gpt):
    edit_json(Path(save("curt", make_gpt()), "generation_config.json"), eos_token_id=[*range(319)])
    given = (f"baseline.model.name={gpt}", "workload.timed_items=3", "timing.processes=1")
    result = run_job(job_for("curt", *given), Path("job"))
    assert result.metrics["exact_match_rate"] == 0
    assert (
        result.metrics["baseline.output_tokens"] == result.metrics["candidate.output_tokens"] == 12
    )


def test_another_vocabulary_gives_text_figures_only(gpt):
    other = save("other", make_gpt(), make_tokenizer(size=300))
    found = compare(other, gpt).metrics
    assert "text_similarity" in found
    assert not {"top1_agreement", "kl_mean"} & set(found)
    gated = compare(other, gpt, "workload.min_agreement=0.5")
    assert (gated.status, "vocabularies differ" in gated.error) == ("unsupported", True)


def test_long_texts_that_differ_in_one_character_are_similar():
    text = ("the cat sat on the mat " * 14)[:300]
    assert 0.99 < similarity(text, text[:150] + "X" + text[151:]) < 1


def test_two_sides_stay_loaded_together_only_where_both_fit():
    def fit(**peaks):
        return rounds.fit_together([], [Measurement(metrics=peaks)] * 2, gpu_free_bytes=100)

    assert fit(peak_rss_bytes=1000, peak_cuda_reserved_bytes=30)
    assert not fit(peak_rss_bytes=1000, load_peak_cuda_reserved_bytes=50)
    assert not fit(peak_rss_bytes=2**50)
    assert not rounds.fit_together([], [Measurement(observed={"device": "cuda:0"})] * 2, 100)


@pytest.mark.slow
def test_an_agreement_gives_one_table_one_result_and_nested_runs_and_a_missed_gate_exits_1(t5):
    done = command(
        *("+experiment=flan_nf4", f"model.name={t5}", "data.limit=6", "hardware=cpu", *QUICK),
        *("timing.processes=2", "workload.min_agreement=1"),
    )
    (result,) = results()
    metrics = result["metrics"]
    assert (done.returncode, result["status"], metrics["gate_passed"]) == (1, "ok", 0)
    assert metrics["speedup_low"] <= metrics["speedup"] <= metrics["speedup_high"]
    assert metrics["baseline.output_tokens"] == metrics["candidate.output_tokens"] == 8
    assert metrics["candidate.weights_bytes"] < metrics["baseline.weights_bytes"]
    assert metrics["kl_mean"] > 0
    assert (
        result["observed"]["quantized_layers"] > result["observed"]["baseline"]["quantized_layers"]
    )
    for words in ("speedup", "top-1 agreement", "MISSED", "not accuracy", "2 prompts at exactly 4"):
        assert words in done.stdout
    (folder,) = Path("outputs").glob("2*")
    assert all(prompt in (folder / "report.md").read_text() for prompt in PROMPTS[:6])
    (row,) = csv.DictReader((folder / "results.csv").read_text().splitlines())
    assert (row["baseline.precision"], float(row["speedup"])) == ("fp32", metrics["speedup"])
    assert not list(folder.rglob("*.npz"))

    client, runs = mlflow_runs()
    (top,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    assert {run.info.run_name for run in runs} == {
        "tiny-t5 agreement eager nf4",
        "baseline",
        "candidate",
    }
    table = json.loads(Path(client.download_artifacts(top.info.run_id, "outputs.json")).read_text())
    assert [row[2] for row in table["data"]] == [pair["candidate"] for pair in result["outputs"]]
