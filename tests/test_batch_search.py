import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from conftest import QUICK, call, command, edit_json, make_gpt, mlflow_runs, one_job, results, save
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.backends.decoding import resolve
from runner.errors import JobError
from runner.models import memory
from runner.reporting import grids
from runner.result import Measurement, Result
from runner.session import Session, run_job
from runner.system import machine
from runner.workloads import batch_search, forward, inference
from runner.workloads.batch_search import estimate, size_search


def search(capacity, guess, lowest=1, highest=10_000, tolerance=0.0):
    tried = []

    def passes(size, _):
        tried.append(size)
        return size <= capacity

    return size_search.largest(passes, lambda: guess, lowest, highest, tolerance), tried


@settings(max_examples=500)
@given(st.data(), st.integers(1, 50), st.integers(0, 10_000), st.sampled_from([0, 0.05, 0.5]))
def test_any_capacity_is_found_whatever_the_guess(data, lowest, span, tolerance):
    highest = lowest + span
    capacity = data.draw(st.integers(0, highest + 5))
    guess = data.draw(st.floats(-10, 20_000) | st.just(math.inf))
    found, tried = search(capacity, guess, lowest, highest, tolerance)
    best = min(capacity, highest) if capacity >= lowest else 0
    assert found <= best <= found * (1 + tolerance)
    assert found == highest or capacity < highest
    assert all(lowest <= size <= highest for size in tried)
    assert tried.count(found) == (2 if found else 0)
    assert len(tried) <= 45


def test_a_good_guess_settles_in_three_trials():
    assert search(1000, 1000, tolerance=0.05) == (980, [980, 1030, 980])


def test_a_size_that_fails_its_confirmation_is_not_the_answer():
    def passes(size, confirming):
        return size <= (97 if confirming else 100)

    assert size_search.largest(passes, lambda: 100, 1, 1000, 0) == 97


class Rehearsal(Session):
    """Runs the estimate for real, and trials on a device that holds 40 items at 10 ms each."""

    capacity, fault = 40, None

    def call(self, job, function, stage="", **_):
        if function is batch_search.measure_estimate:
            return call(function, job)
        size = job.workload.batch_size
        if self.fault or size > self.capacity:
            raise JobError("no", self.fault or "oom")
        samples = {"latency_ms": [[10.0 * size]], "run_ms": [[10.0 * size]], "items": [[size]]}
        peak = job.hardware.limit_bytes * size // self.capacity
        return Measurement(metrics={"peak_limited_bytes": peak}, samples=samples)


def rehearse(model, *overrides, **changes):
    job = one_job("workload=batch_search", f"model.name={model}", "hardware=cpu", *overrides)
    session = Rehearsal(job, Path(), Path())
    vars(session).update(changes)
    return job.workload.run(job, session)


@pytest.mark.parametrize(
    ("override", "size", "bound"),
    [
        ("max_batch_size=10000", 40, "memory"),
        ("max_batch_size=30", 30, "ceiling"),
        ("max_latency_ms=255", 25, "latency"),
    ],
)
def test_the_answer_names_its_bound_and_the_estimate_ignores_the_trials(gpt, override, size, bound):
    found = rehearse(gpt, f"workload.{override}", "workload.tolerance=0")
    assert (found.metrics["max_batch_size"], found.observed["limited_by"]) == (size, bound)
    assert found.metrics["safe_batch_size"] == math.floor(0.95 * size)
    assert found.metrics["estimated_batch_size"] > 1000
    assert found.trials[-1].items() >= {"batch_size": size, "confirming": True}.items()


def test_where_even_the_minimum_does_not_fit_the_answer_is_0_and_oom(gpt):
    with pytest.raises(JobError) as caught:
        rehearse(gpt, "workload.min_batch_size=50")
    assert (caught.value.status, caught.value.found.metrics["max_batch_size"]) == ("oom", 0)


def test_a_trial_that_fails_for_another_reason_is_no_smaller_answer(gpt):
    with pytest.raises(JobError) as caught:
        rehearse(gpt, fault="failed")
    assert caught.value.status == "failed"
    assert "max_batch_size" not in caught.value.found.metrics


@pytest.mark.parametrize("limit", ["null", "900GiB"])
def test_a_search_never_takes_more_than_is_free(gpt, limit, monkeypatch):
    monkeypatch.setattr(machine, "available_bytes", lambda: 10 * 2**30)
    assert (
        rehearse(gpt, f"hardware.memory_limit={limit}").metrics["memory_limit_bytes"] == 9 * 2**30
    )


@pytest.mark.parametrize(
    "names", [("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")]
)
def test_free_memory_is_within_a_containers_limit(names, monkeypatch):
    for name, text in zip(
        (*names, "memory.stat"), ("1000\n", "700\n", "inactive_file 50\n"), strict=True
    ):
        Path(name).write_text(text)
    monkeypatch.setattr(machine, "_control_groups", lambda _: [Path()])
    assert machine.available_bytes() == 350


def cache_bytes(cache):
    parts = (
        (cache.self_attention_cache, cache.cross_attention_cache)
        if hasattr(cache, "cross_attention_cache")
        else (cache,)
    )
    return sum(layer.keys.nbytes + layer.values.nbytes for part in parts for layer in part.layers)


@pytest.mark.parametrize("kind", ["grouped", "cross"])
def test_the_estimated_cache_is_the_real_one(kind, t5):
    if kind == "cross":
        model, task = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5), "Seq2SeqLM"
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 3}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2)
        model, task = transformers.LlamaForCausalLM(config), "CausalLM"
    # The last token is not fed back, so a causal cache holds one less than the estimate allows.
    steps = 100 + (kind == "grouped")
    lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
    out = model.generate(torch.full((1, 7), 5), **lengths, return_dict_in_generate=True)
    decoding = resolve(one_job("workload.new_tokens=100").workload, {})
    parts = estimate.per_item(memory.shape_of(model.config), 7, 4, task, decoding)
    assert parts["kv_cache"] == cache_bytes(out.past_key_values)


@pytest.mark.slow
def test_a_dry_run_plans_an_8b_model_for_a_gpu_from_its_config_alone():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    heads = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, **heads, architectures=["LlamaForCausalLM"]).save_pretrained(
        "8b"
    )
    plan = ("workload=batch_search", "model.name=8b", "precision=bf16", "dry_run=true")
    done = command(*plan, "hardware=cuda", "hardware.memory_limit=80GB")
    rows = dict(line.split("  ", 1) for line in done.stdout.splitlines() if "  " in line)
    assert done.returncode == 0
    assert rows["estimated weights"].strip() == f"{8_030_261_248 * 2 / 2**20:,.0f} MiB"
    assert rows["estimated KV cache an item"].strip() == "16.0 MiB"
    assert 1500 < int(rows["estimate"].replace(",", "")) < 3000
    assert not Path("outputs").exists()


def test_a_resident_model_is_held_and_counted(gpt, bert):
    given = (f"model.name={gpt}", "hardware=cpu", f"workload.resident={bert}")
    held = call(inference.measure, one_job(*given, *QUICK, "data.limit=1")).metrics
    planned = call(batch_search.measure_estimate, one_job(*given, "workload=batch_search"))
    planned = planned.measurement.metrics
    assert held["resident_bytes"] == pytest.approx(planned["estimate.resident_bytes"], rel=0.05)
    assert held["weights_bytes"] == planned["estimate.weights_bytes"]


@pytest.mark.parametrize("kind", ["bert", "gpt", "t5"])
def test_a_forward_pass_takes_any_kind_of_model(kind, request):
    given = (
        f"model.name={request.getfixturevalue(kind)}",
        "workload.batch_size=3",
        "timing.runs=1",
    )
    found = call(forward.measure, one_job("workload=forward", "hardware=cpu", *given))
    assert found.samples["input_tokens"] == [[3 * 128]]


def test_batch_sizes_keep_apart_what_differs():
    def found(precision, length, size):
        workload = {"name": "batch_search", "input_tokens": length}
        config = {"model": {"name": "a/b"}, "precision": {"name": precision}, "workload": workload}
        return Result(config=config, observed=workload, metrics={"max_batch_size": size})

    jobs = [found("fp32", 5, 90), found("fp32", 55, 0), found("bf16", 5, 170)]
    assert grids.batch_sizes(jobs[:2]) == {"a/b": {"5": 90, "55": 0}}
    jobs[1].config["model"]["preset"] = "gpt_nano"
    assert grids.batch_sizes(jobs[1:2]) == {"gpt_nano": {"55": 0}}
    assert grids.batch_sizes(jobs)["a/b precision=bf16"] == {"5": 170}


@pytest.mark.slow
def test_a_real_search_finds_a_size_that_runs_at_full_length_where_more_does_not():
    model = save("model", make_gpt(vocab_size=50_000))
    # It would stop at its first token, if it were let.
    edit_json(Path("model/generation_config.json"), eos_token_id=list(range(300)))
    job = one_job(f"model.name={model}", "hardware=cpu", "workload=batch_search", "dry_run=true")
    limit = run_job(job, Path("plan")).metrics["estimate.runtime_bytes"] + 400 * 2**20
    usual = (f"model.name={model}", "hardware=cpu", f"hardware.memory_limit={limit}")
    usual += ("workload.input_tokens=5", "workload.new_tokens=3", "workload.fixed_length=false")
    done = command("workload=batch_search", *usual, "workload.tolerance=0.3")
    (result,) = results()
    metrics = result["metrics"]
    size = metrics["max_batch_size"]
    assert (done.returncode, result["observed"]["limited_by"]) == (0, "memory")
    assert metrics["output_tokens"] == 3 * size
    assert metrics["peak_limited_bytes"] == pytest.approx(limit, rel=0.15)
    assert "oom" in [trial["result"] for trial in result["trials"]]
    assert json.loads(next(Path("outputs").glob("*/batch_sizes.json")).read_text()) == {
        "model": {"5": size}
    }
    assert len(mlflow_runs()[1]) == 1 + metrics["trials"]
    again = one_job(*usual, f"workload.batch_size={size}", "timing.runs=2")
    assert run_job(again, Path("again")).status == "ok"
