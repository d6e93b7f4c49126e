import functools
import os
import shutil
import time
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from conftest import PROMPTS, QUICK, call, channel_for, edit_json, make_gpt, one_job, save

from runner.backends.base import open_backend
from runner.errors import JobError
from runner.execution import summary
from runner.models.checkpoint import Checkpoint
from runner.session import run_job
from runner.system import machine
from runner.workloads import inference


def measure(model, *overrides):
    job = one_job(f"model.name={model}", "hardware=cpu", *QUICK, *overrides)
    return summary.pool([call(inference.measure, job)])


def failure(model, *overrides):
    with pytest.raises(JobError) as caught:
        measure(model, *overrides)
    return caught.value.status, str(caught.value)


def prompts_file(*prompts):
    Path("prompts.txt").write_text("\n".join(prompts))
    return "data.path=prompts.txt"


def tokens(model, *overrides):
    job = one_job(f"model.name={model}", "hardware=cpu", *overrides)
    harness = open_backend(job, channel_for(job))
    job.workload.load_task(harness)
    rows = [question.prompt for question in job.workload.questions(harness)]
    harness.load()
    placed = harness.loaded.place_prompts(rows)
    return harness.loaded.generate(
        placed, job.workload.decoding(harness), lambda: None, False
    ).tokens


@pytest.mark.parametrize("kind", ["gpt", "t5"])
def test_padding_and_the_decoder_start_are_not_counted_and_the_end_token_is(kind, request):
    model = shutil.copytree(request.getfixturevalue(kind), "model")
    free = ("workload.new_tokens=16", "workload.fixed_length=false")
    rows = dict(zip(PROMPTS, tokens(model, *free), strict=True))
    short, long = next(
        (a, b)
        for a in PROMPTS
        for b in PROMPTS
        if len(rows[a]) == len(rows[b]) == 16 and rows[a][2] not in rows[a][:2] + rows[b]
    )
    edit_json(Path(model, "generation_config.json"), eos_token_id=rows[short][2])
    both = (prompts_file(short, long), "workload.batch_size=2")
    assert measure(model, *both, *free).metrics["output_tokens"] == 19
    assert measure(model, *both, "workload.new_tokens=16").metrics["output_tokens"] == 32


@pytest.mark.parametrize("kind", ["gpt", "t5"])
def test_each_row_of_a_padded_batch_matches_its_run_alone(kind, request):
    model, data = request.getfixturevalue(kind), prompts_file("Hi", PROMPTS[3])
    alone, batched = measure(model, data), measure(model, data, "workload.batch_size=2")
    assert alone.outputs == batched.outputs
    assert alone.metrics["input_tokens"] == batched.metrics["input_tokens"]


def test_outputs_are_those_of_plain_generate_without_the_prompt(gpt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    inputs = tokenizer(PROMPTS[0], return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt)
    ids = model.generate(inputs["input_ids"], max_new_tokens=4, min_new_tokens=4)[0, -4:]
    expected = [{"prompt": PROMPTS[0], "output": tokenizer.decode(ids, skip_special_tokens=True)}]
    assert measure(gpt, "data.limit=1").outputs == expected


def test_every_run_gives_the_model_the_same_50_synthetic_ids(gpt):
    seen = []

    def note(module, arguments):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == 320:
            seen.append(arguments[0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        found = measure(gpt, "workload.input_tokens=50", "workload.batch_size=3")
    assert [len(row) for row in seen[0]] == [50] * 3
    assert seen[4] == seen[0]
    assert (found.metrics["input_tokens"], found.metrics["output_tokens"]) == (150, 12)


def test_a_job_past_the_models_positions_is_unsupported(gpt, t5):
    status, reason = failure(gpt, "workload.input_tokens=1024", "workload.new_tokens=128")
    assert status == "unsupported"
    assert "limit of 1,024" in reason
    assert (
        measure(gpt, "workload.input_tokens=1000", "workload.new_tokens=24").metrics["items"] == 1
    )
    assert measure(t5, "workload.input_tokens=600").metrics["input_tokens"] == 600


def test_sampling_follows_the_seed_and_beams_change_the_text(gpt):
    def said(*overrides):
        return measure(gpt, "data.limit=6", *overrides).outputs

    sample = "workload.do_sample=true"
    assert said(sample) == said(sample, "timing.runs=3") != said(sample, "seed=1")
    assert said(sample, "workload.top_k=1") == said() != said("workload.num_beams=4")


def test_a_batch_is_never_smaller_than_its_label(gpt):
    found = measure(gpt, "data.limit=3", "workload.batch_size=8")
    assert (found.observed["batch_size"], found.metrics["items"], len(found.outputs)) == (8, 8, 3)
    assert "repeated" in found.warnings[0]


@pytest.mark.parametrize("how", ["seed=1", "workload.do_sample=true", "workload.num_beams=2"])
def test_outputs_that_are_not_finite_fail_and_name_the_precision(how):
    model = make_gpt()
    model.transformer.h[0].mlp.c_proj.weight.data *= 1e5
    save("model", model)
    assert measure("model", "data.limit=1", how).outputs
    status, reason = failure("model", "precision=fp16", "data.limit=1", how)
    assert status == "failed"
    assert "NaN or infinity in fp16" in reason


@pytest.mark.parametrize(
    ("precision", "dtype", "size"), [("fp32", "float32", 4), ("bf16", "bfloat16", 2)]
)
def test_observed_and_sizes_come_from_the_model(t5, precision, dtype, size):
    found = measure(t5, f"precision={precision}", "data.limit=1", "hardware.threads=1")
    assert found.observed.items() >= {"device": "cpu", "dtype": dtype, "threads": 1}.items()
    assert found.observed["quantized_layers"] == 0
    assert found.metrics["weights_bytes"] == size * found.metrics["parameters"]
    assert found.metrics["bits_per_weight"] == 8 * size


def test_an_emulated_dtype_is_flagged(gpt, monkeypatch):
    monkeypatch.setattr(machine, "instruction_sets", lambda: ["avx2"])
    assert "emulated" in measure(gpt, "precision=bf16", "data.limit=1").warnings[0]


@pytest.mark.parametrize(
    ("precision", "bytes_a_weight"), [("int8", 1 + 4 / 64), ("nf4", 0.5625), ("fp4", 0.5625)]
)
def test_quantized_weights_are_counted_with_their_scales(precision, bytes_a_weight):
    model = save("model", make_gpt(n_inner=64))
    plain, found = (measure(model, f"precision={p}", "data.limit=1") for p in ("fp32", precision))
    assert (found.observed["quantized_layers"], found.observed["quantization"]) == (8, precision)
    assert found.metrics["parameters"] == plain.metrics["parameters"]
    saved = 2 * 6 * 64 * 64 * (4 - bytes_a_weight)
    assert found.metrics["weights_bytes"] == plain.metrics["weights_bytes"] - saved


def test_a_compute_dtype_and_double_quantization_are_binding(t5):
    nf4 = ("precision=nf4", "data.limit=1")
    found = measure(t5, *nf4, "precision.compute_dtype=fp32")
    assert found.observed["quantized_compute_dtype"] == "float32"
    assert measure(t5, *nf4, "precision.double_quant=true").observed["double_quant"]


def test_a_quantized_precision_that_converts_no_layer_fails():
    status, reason = failure(save("model", make_gpt(n_layer=0)), "precision=nf4")
    assert status == "failed"
    assert "converted no layer" in reason


@pytest.mark.parametrize(("held", "asked"), [("nf4", "fp32"), ("int8", "nf4"), ("fp4", "nf4")])
def test_a_saved_quantized_checkpoint_runs_only_under_its_own_label(t5, held, asked):
    bits = {"load_in_4bit": True, "bnb_4bit_quant_type": held}
    config = transformers.BitsAndBytesConfig(**{"load_in_8bit": True} if held == "int8" else bits)
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    load(t5, quantization_config=config, device_map="cpu").save_pretrained("model/small")
    transformers.AutoTokenizer.from_pretrained(t5).save_pretrained("model")
    saved = measure("model", "model.subfolder=small", f"precision={held}", "data.limit=2")
    at_load = measure(t5, f"precision={held}", "data.limit=2")
    assert saved.outputs == at_load.outputs
    assert saved.metrics["weights_bytes"] == at_load.metrics["weights_bytes"]
    status, reason = failure("model", "model.subfolder=small", f"precision={asked}")
    assert status == "unsupported"
    assert f"holds {held}" in reason


def test_a_checkpoint_with_missing_parts_fails(gpt):
    make_gpt().save_pretrained("bare")
    assert "model.tokenizer" in failure("bare")[1]
    assert measure("bare", f"model.tokenizer={gpt}", "data.limit=1").outputs
    edit_json(Path(shutil.copytree(gpt, "deeper"), "config.json"), n_layer=3)
    assert "would be random" in failure("deeper")[1]


def test_an_encoder_is_not_taken_for_a_generator():
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = save("model", transformers.BertForMaskedLM(transformers.BertConfig(**sizes)))
    assert failure(model)[0] == "unsupported"


def test_the_load_time_holds_none_of_the_download(gpt, monkeypatch):
    now, fetch, skipped = time.perf_counter, Checkpoint.find, []
    monkeypatch.setattr(time, "perf_counter", lambda: now() + 1000 * len(skipped))
    monkeypatch.setattr(Checkpoint, "find", lambda *given: skipped.append(given) or fetch(*given))
    assert measure(gpt, "data.limit=1").metrics["load_s"] < 1000
    assert "model.safetensors" in [name for _, name in skipped]


def test_tf32_on_the_cpu_is_unsupported(gpt):
    assert failure(gpt, "precision=tf32")[0] == "unsupported"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("asked", ["hardware=cuda", "hardware.device_index=0"])
def test_cuda_with_no_gpu_is_unsupported(gpt, asked):
    status, reason = failure(gpt, "hardware=auto", asked)
    assert status == "unsupported"
    assert "hardware=cpu" in reason


@pytest.mark.parametrize(
    ("model", "setting", "reason"),
    [
        ("bert", "seed=1", "Use workload=encoder"),
        ("t5", "optimization=onnx", "optimization=onnx"),
    ],
)
def test_what_the_config_rules_out_is_said_before_torch_is_imported(
    model, setting, reason, request, monkeypatch
):
    Path("site").mkdir()
    Path("site/torch.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=os.pathsep)
    given = (f"model.name={request.getfixturevalue(model)}", setting, prompts_file("Hello"))
    result = run_job(one_job(*given), Path("job"))
    assert (result.status, reason in result.error) == ("unsupported", True)


def test_only_a_file_that_is_not_cached_is_said_to_be_fetched(gpt, monkeypatch):
    repository, commit = Path("hub/models--org--gpt").absolute(), "a" * 40
    snapshot = shutil.copytree(gpt, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    job, stages = one_job("model.name=org/gpt", "hardware=cpu"), []
    (channel := channel_for(job)).stage = stages.append
    (harness := open_backend(job, channel)).load()
    assert "loading the model" in stages and "fetching" not in " ".join(stages)

    from_cache = functools.partial(huggingface_hub.hf_hub_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", from_cache)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    harness.checkpoint.fetch_weights()
    assert "fetching" not in " ".join(stages)
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(JobError, match="Cannot fetch"):
        harness.checkpoint.fetch_weights()
    assert "fetching model.safetensors of org/gpt" in stages


def test_a_baselines_answers_serve_a_candidate_of_any_batch_size(gpt):
    other = save("other", make_gpt(seed=1))
    given = ("hardware=cpu", "data.limit=5", "workload.new_tokens=4", "workload.fixed_length=false")

    def answers(model, side, size):
        job = one_job(f"model.name={model}", *given, f"workload.batch_size={size}")
        return call(inference.answer, job, side=side).outputs

    answers(gpt, "baseline", 2)
    same, larger = (answers(other, "candidate", size) for size in (2, 3))
    assert [row["kl_mean"] for row in larger] == pytest.approx(
        [row["kl_mean"] for row in same], rel=1e-3
    )
    assert min(row["kl_mean"] for row in same) > 0.1
