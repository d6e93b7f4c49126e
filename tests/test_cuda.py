"""What each CUDA path must do. With DEVICE=cpu, the tests that need no GPU run on the CPU."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import (
    DEVICE,
    PROMPTS,
    QUICK,
    ROOT,
    agree,
    call,
    channel_for,
    command,
    make_bert,
    make_llama,
    make_wordpiece,
    one_job,
    predict,
    require,
    require_backend,
    results,
    run_here,
    save,
)

import runner
from runner.backends.pytorch import packed
from runner.errors import UnsupportedError
from runner.system import gpus, profiling
from runner.workloads import forward, inference, sdpa

pytestmark = pytest.mark.cuda

IS_CUDA = DEVICE == "cuda"
HARDWARE, NAME = f"hardware={DEVICE}", "cuda:0" if IS_CUDA else "cpu"
gpu_only = pytest.mark.skipif(not IS_CUDA, reason="needs a GPU")


def require_ampere():
    if not IS_CUDA or torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs a GPU, Ampere or newer")


def require_kernel(precision):
    if reason := packed.missing_kernel(precision, torch.device(NAME)):
        pytest.skip(reason)


def last_gpu_alone():
    visible = gpus.visible()
    return {"CUDA_VISIBLE_DEVICES": visible[-1].uuid} if len(visible) > 1 else {}


def measure(model, *overrides):
    torch.compiler.reset()  # as in a fresh process
    torch._dynamo.utils.counters.clear()
    job = one_job(f"model.name={model}", HARDWARE, "data.limit=2", *QUICK, *overrides)
    return call(inference.measure, job)


@pytest.fixture(autouse=True)
def tf32_stays_off():
    """A job in this process would leave it on for the next test."""
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "nf4", "fp4"])
def test_each_precision_runs(gpt, precision):
    is_quantized = precision in ("int8", "nf4", "fp4")
    require(*["bitsandbytes"] if is_quantized else [])
    found = measure(gpt, f"precision={precision}")
    assert found.observed["device"] == NAME
    assert bool(found.observed["quantized_layers"]) == is_quantized
    if IS_CUDA:
        assert found.observed["tf32"] is False
        allocated, reserved = (
            found.metrics[f"peak_cuda_{k}_bytes"] for k in ("allocated", "reserved")
        )
        assert found.metrics["weights_bytes"] <= allocated <= reserved


def test_tf32_is_switched_on_where_the_gpu_has_it(gpt):
    require_ampere()
    assert measure(gpt, "precision=tf32").observed["tf32"]


@gpu_only
def test_a_device_map_that_fits_is_not_flagged(gpt):
    assert measure(gpt, "hardware.device_map=auto").observed["offloaded"] is False


@gpu_only
def test_a_device_map_offloads_what_the_limit_leaves_no_room_for():
    model = make_llama(hidden_size=1024, intermediate_size=3072, num_hidden_layers=24)  # 1.1 GiB
    given = ("hardware=cuda", "hardware.device_map=sequential", "hardware.memory_limit=1GiB")
    given += (f"model.name={save('model', model)}", "data.limit=1", *QUICK)
    command(*given, **last_gpu_alone())
    (result,) = results()
    assert (result["error"], result["observed"].get("offloaded")) == (None, True)
    assert result["metrics"]["peak_limited_bytes"] <= 2**30


@gpu_only
def test_a_gpu_that_is_not_there_is_unsupported(gpt):
    with pytest.raises(UnsupportedError, match="no GPU 99"):
        measure(gpt, "hardware.device_index=99")


@gpu_only
def test_the_parent_lists_the_gpus_as_pytorch_does():
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    assert gpus.visible() == [(f"GPU-{card.uuid}", card.name) for card in cards]


@gpu_only
def test_the_only_visible_gpu_is_the_one_reported(gpt):
    gpu = torch.cuda.get_device_properties(torch.cuda.device_count() - 1)
    command(f"model.name={gpt}", "hardware=auto", "data.limit=2", *QUICK, **last_gpu_alone())
    found = results()[0]["environment"]
    assert found["gpu"] == found["gpus"] == gpu.name
    assert found["gpu_memory_bytes"] == gpu.total_memory
    assert {"gpu_driver", "cuda", "cudnn"} < set(found)


@pytest.mark.parametrize(
    ("backend", "precision"),
    [("compile", "tf32"), ("onnx", "fp32"), ("onnx", "fp16"), ("onnx", "int8")],
)
def test_an_encoder_agrees_with_eager_fp32(bert, backend, precision, exports_here):
    require_backend(backend)
    if precision == "tf32":
        require_ampere()
    given = (HARDWARE, f"optimization={backend}", f"precision={precision}", "data.limit=64")
    result = agree(bert, bert, *given)
    assert (result.error, result.observed.get("device")) == (None, NAME)
    assert result.metrics["kl_mean"] < 0.02
    provider = f"{DEVICE.upper()}ExecutionProvider" if backend == "onnx" else None
    assert result.observed.get("provider") == provider


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.01), ("int8", 0.05), ("int4", 2)])
def test_onnx_generation_agrees_with_eager_fp32(precision, limit, exports_here):
    require_backend("onnx")
    given = (HARDWARE, "optimization=onnx", f"precision={precision}", "workload.new_tokens=6")
    model = save("model", make_llama())
    result = agree(model, model, *given, "workload.batch_size=3", "data.limit=6")
    assert (result.error, result.observed.get("device")) == (None, NAME)
    assert 0 < result.metrics["kl_mean"] < limit
    assert result.observed["provider"] == f"{DEVICE.upper()}ExecutionProvider"


@gpu_only
def test_a_search_stays_within_its_limit(gpt):
    command(
        f"model.name={gpt}", "workload=batch_search", "hardware=cuda", "hardware.memory_limit=1GiB"
    )
    (result,) = results()
    assert (result["error"], result["observed"]["limited_by"]) == (None, "memory")
    metrics = result["metrics"]
    assert 2**29 < metrics["peak_limited_bytes"] == metrics["peak_cuda_reserved_bytes"] <= 2**30


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_training_lowers_the_loss(gpt, precision):
    given = ("workload=training", HARDWARE, f"precision={precision}", "workload.input_tokens=32")
    result = run_here(one_job(f"model.name={gpt}", *given, "workload.learning_rate=0.003"))
    assert result.error is None
    assert result.metrics["loss_last"] < result.metrics["loss_first"]
    if IS_CUDA:
        assert result.metrics["peak_cuda_allocated_bytes"] > 3 * result.metrics["weights_bytes"]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_lora_over_nf4_lowers_the_loss(dtype):
    require("bitsandbytes", "peft")
    Path("text.txt").write_text(PROMPTS[0])
    given = ("workload=training", HARDWARE, "precision=nf4", f"precision.compute_dtype={dtype}")
    given += ("workload.lora_rank=8", "workload.gradient_checkpointing=true", "data.path=text.txt")
    given += ("workload.input_tokens=16", "workload.learning_rate=0.01")
    result = run_here(one_job(f"model.name={save('llama', make_llama())}", *given))
    assert (result.error, result.observed["gradient_checkpointing"]) == (None, True)
    assert result.metrics["loss_last"] < 0.9 * result.metrics["loss_first"]


@pytest.mark.parametrize("kind", [pytest.param("gpt", marks=gpu_only), "t5"])
def test_compiled_generation_says_what_eager_does(kind, request):
    require_backend("compile")
    model = request.getfixturevalue(kind)
    found = measure(model, "optimization=compile")
    assert (found.observed["decode_loop"], found.outputs) == ("runner", measure(model).outputs)
    if IS_CUDA:
        assert found.observed["cuda_graphs"]
        assert found.metrics["memory_bandwidth_bytes_per_s"] > 5e10


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param("precision=fp32", marks=gpu_only),
        "workload.batch_size=2",
    ],
)
def test_a_compiled_llama_agrees_with_eager_under_teacher_forcing(overrides):
    require_backend("compile")
    torch._dynamo.utils.counters.clear()
    model, given = save("llama", make_llama()), (HARDWARE, "optimization=compile", "data.limit=4")
    result = agree(model, model, *given, "workload.new_tokens=4", overrides)
    assert (result.error, result.observed.get("decode_loop")) == (None, "runner")
    assert result.observed.get("cuda_graphs") == (IS_CUDA or None)
    assert result.metrics["kl_mean"] < 1e-6


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("backend", ["eager", pytest.param("compile", marks=gpu_only)])
@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.1), ("int4", 2), ("fp8", 1)])
def test_narrow_weights_agree_with_eager_fp32(precision, limit, backend, rows):
    require_backend(backend)
    require_kernel(precision)
    torch._dynamo.utils.counters.clear()
    given = (HARDWARE, f"optimization={backend}", f"precision={precision}", "data.limit=6")
    given += ("workload.new_tokens=4", f"workload.batch_size={rows}")
    if precision == "int8":
        given += ("precision.recipe=weight_only",)
    model = save("llama", make_llama())
    result = agree(model, model, *given)
    assert (result.error, result.observed.get("quantization")) == (None, precision)
    assert result.observed.get("cuda_graphs") == (backend == "compile" or None)
    assert 0 < result.metrics["kl_mean"] < limit


@gpu_only
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("precision", packed.FORMATS)
def test_a_compiled_layer_makes_no_copy_of_its_weights(precision, rows):
    require_backend("compile")
    require_kernel(precision)
    place = {"device": "cuda", "dtype": torch.bfloat16}
    model, x = torch.nn.Sequential(torch.nn.Linear(8192, 8192, **place)), torch.ones(rows, 8192)
    with runner.optimize(model, precision=precision, compile=True) as fast:
        fast(x.to(**place))
        torch.cuda.reset_peak_memory_stats()
        fast(x.to(**place))
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 8192**2 / 2


@gpu_only
def test_the_compiled_loop_drains_the_gpu_no_more_often_for_a_longer_text():
    require_backend("compile")
    model, ids = make_llama().cuda().eval(), torch.tensor([[5, 6, 7, 8]], device="cuda")

    def waits(tokens):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                fast.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    with runner.optimize(model, compile=True) as fast:
        fast.generate(ids, min_new_tokens=8, max_new_tokens=8)
        assert 0 < waits(40) == waits(8)


@gpu_only
@pytest.mark.parametrize("do_sample", [False, True])
def test_a_compiled_text_ends_where_that_of_transformers_does(do_sample):
    require_backend("compile")
    model, ids = make_llama().cuda().eval(), torch.tensor([[5, 6, 7, 8]], device="cuda")

    def generate(generator, end):
        torch.manual_seed(0)
        options = {"max_new_tokens": 20, "do_sample": do_sample, "eos_token_id": end}
        return generator.generate(ids, **options)[0].tolist()

    with runner.optimize(model, compile=True) as fast:
        generate(fast, 320)  # the compiler draws random numbers as it tunes
        for end in generate(model, 320)[4::6]:
            assert generate(fast, end) == generate(model, end)


@gpu_only
def test_a_compiled_encoder_replays_graphs_and_gives_eagers_answers(bert):
    require_backend("compile")
    torch._dynamo.utils.counters.clear()
    result = agree(bert, bert, HARDWARE, "optimization=compile", "workload.token_budget=1024")
    assert (result.error, result.observed.get("cuda_graphs")) == (None, True)
    assert result.observed["attention"] == "efficient"
    assert result.metrics["kl_mean"] < 1e-6


@gpu_only
def test_the_benchmark_runs_at_its_tiny_size():
    require_backend("compile")
    require_ampere()
    given = ["-m", "benchmarks.cuda", "--tiny", "--rounds", "1", "--formats", "int4"]
    done = subprocess.run([sys.executable, *given], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("CUDA graphs: True") == 3


@gpu_only
def test_compiled_beam_search_gives_eagers_text(gpt):
    require_backend("compile")
    found = measure(gpt, "optimization=compile", "workload.num_beams=2")
    assert found.observed["decode_loop"] == "transformers"
    assert found.outputs == measure(gpt, "workload.num_beams=2").outputs


@gpu_only
def test_a_model_that_cannot_be_traced_whole_still_generates():
    require_backend("compile")
    model, ids = make_llama().cuda().eval(), torch.tensor([[5, 6, 7, 8]], device="cuda")
    model.model.norm.register_forward_hook(lambda _, __, out: out if out.sum() > 0 else out + 0)
    with runner.optimize(model, compile=True) as fast:
        found = fast.generate(ids, max_new_tokens=4)
    assert found.tolist() == model.generate(ids, max_new_tokens=4).tolist()


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn", "math"])
def test_each_attention_kernel_runs_under_its_own_name(kernel):
    if IS_CUDA or kernel in ("efficient", "cudnn"):
        require_ampere()
    given = ("workload=sdpa", HARDWARE, "timing.runs=2", f"optimization.attention={kernel}")
    found = call(sdpa.measure, one_job(*given, "precision=fp16"))
    assert (found.observed["attention"], found.metrics["max_abs_error"] < 0.01) == (kernel, True)
    if kernel == "flash" and IS_CUDA:
        with pytest.raises(UnsupportedError, match="flash kernel cannot"):
            call(sdpa.measure, one_job(*given))


@pytest.mark.parametrize("workload", ["generation", "pipeline", "encoder", "forward"])
def test_a_profile_holds_the_devices_own_events(gpt, bert, workload):
    given = (f"model.name={bert if workload == 'encoder' else gpt}", f"workload={workload}")
    job = one_job(*given, HARDWARE, "timing.runs=1", "timing.warmup=0", "data.limit=2")
    (forward if workload == "forward" else inference).measure(job, channel := channel_for(job))
    profiling.add_to_job(job, channel)
    events = json.loads(Path("profile/trace.json").read_text())["traceEvents"]
    assert ("kernel" if IS_CUDA else "cpu_op") in {event.get("cat") for event in events}


@gpu_only
def test_a_tune_of_generation_hands_over_a_winner_that_loads(gpt):
    given = ("workload=tune", "hardware=cuda", "optimization=eager", "timing.processes=2", *QUICK)
    command(f"model.name={gpt}", *given, "data.limit=32", "workload.budget_s=200")
    (result,) = results()
    assert (result["error"], result["observed"].get("device")) == (None, "cuda:0")
    with runner.load(next(Path("outputs").rglob("best.yaml"))) as loaded:
        assert len(loaded(PROMPTS[:3])) == 3


@pytest.mark.parametrize("precision", ["tf32", "bf16", "int8", "fp8", "nf4"])
def test_optimize_keeps_a_model_near_its_logits(precision):
    if precision == "fp8":
        require_kernel(precision)
    require("pandas", *["bitsandbytes"] if precision == "nf4" else [])
    if precision == "tf32":
        require_ampere()
    model, ids = make_llama().to(DEVICE).eval(), torch.tensor([[5, 6, 7, 8]], device=DEVICE)
    with runner.optimize(model, precision=precision) as fast:
        logits = fast(ids).logits.float().flatten()
        assert runner.benchmark(lambda: fast(ids), runs=2)["observed.device"][0] == DEVICE
    assert torch.cosine_similarity(logits, model(ids).logits.flatten(), dim=0) > 0.8
    assert not torch.backends.cuda.matmul.allow_tf32


def test_optimize_computes_in_fp32_after_the_user_has_chosen_tf32():
    require_ampere()
    layer, x = torch.nn.Linear(512, 512, device="cuda"), torch.randn(512, 512, device="cuda")
    exact = layer(x)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with runner.optimize(layer, precision="fp32") as plain:
        assert (plain(x) - exact).abs().max() < 1e-5 < (layer(x) - exact).abs().max()


@pytest.mark.parametrize("backend", ["eager", "compile"])
def test_entities_are_those_of_the_pipeline(backend):
    require_backend(backend)
    labels = dict(enumerate(["O", "B-PER", "I-PER"]))
    model = save("model", make_bert(head="TokenClassification", id2label=labels), make_wordpiece())
    job = one_job(f"model.name={model}", "workload=encoder", HARDWARE, f"optimization={backend}")
    tagger = transformers.pipeline("ner", model, aggregation_strategy="simple", device="cpu")
    for ours, theirs in zip(predict(job, PROMPTS), tagger(PROMPTS), strict=True):
        assert ours == [pytest.approx(entity, abs=1e-3) for entity in theirs]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_pooling_and_dense_layers_give_the_vectors_of_encode(precision):
    require("sentence_transformers")
    library = pytest.importorskip("sentence_transformers", minversion="6")
    modules = library.sentence_transformer.modules
    stack = [modules.Transformer(save("base", make_bert().bert, make_wordpiece()))]
    stack += [modules.Pooling(64, modules.Pooling.POOLING_MODES), modules.Dense(6 * 64, 8)]
    model = library.SentenceTransformer(modules=[*stack, modules.Normalize()], device="cpu")
    model.save("model", create_model_card=False)
    job = one_job("model.name=model", "workload=encoder", HARDWARE, f"precision={precision}")
    error = np.abs(predict(job, PROMPTS) - model.encode(PROMPTS)).max()
    assert error < (1e-4 if precision == "fp32" else 0.05)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=gpu_only), "int8"])
def test_ctranslate2_reads_its_compute_type_back(gpt, precision, exports_here):
    require_backend("ctranslate2")
    given = (HARDWARE, "optimization=ctranslate2", f"precision={precision}", "data.limit=4")
    result = agree(gpt, gpt, *given, "workload.new_tokens=4")
    assert (result.error, result.observed.get("device")) == (None, NAME)
    assert result.observed["compute_type"].startswith(precision.replace("fp", "float"))
    # int8 reaches 0.35 on AVX2 with these large random weights. Another seed's model is above 3.
    assert result.metrics["kl_mean"] < {"fp32": 1e-6, "fp16": 0.2, "int8": 1}[precision]
    assert "candidate.peak_cuda_allocated_bytes" not in result.metrics
