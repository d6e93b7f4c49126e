from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    QUICK,
    agree,
    call,
    command,
    make_bert,
    make_llama,
    make_wordpiece,
    one_job,
    predict,
    results,
    save,
)

import runner
from runner.errors import UnsupportedError
from runner.workloads import inference, sdpa

pytestmark = pytest.mark.cuda


def measure(model, *overrides):
    job = one_job(f"model.name={model}", "hardware=cuda", "data.limit=2", *QUICK, *overrides)
    return call(inference.measure, job)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "nf4", "fp4"])
def test_each_precision_runs_on_the_gpu(gpt, precision):
    found = measure(gpt, f"precision={precision}")
    assert (found.observed["device"], found.observed["tf32"]) == ("cuda:0", False)
    assert bool(found.observed["quantized_layers"]) == (precision in ("int8", "nf4", "fp4"))
    allocated = found.metrics["peak_cuda_allocated_bytes"]
    assert found.metrics["weights_bytes"] <= allocated <= found.metrics["peak_cuda_reserved_bytes"]


def test_tf32_is_switched_on_where_the_gpu_has_it(gpt):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere or newer")
    assert measure(gpt, "precision=tf32").observed["tf32"]


def test_a_device_map_that_fits_is_not_flagged(gpt):
    assert measure(gpt, "hardware.device_map=auto").observed["offloaded"] is False


def test_a_gpu_that_is_not_there_is_unsupported(gpt):
    with pytest.raises(UnsupportedError, match="no GPU 99"):
        measure(gpt, "hardware.device_index=99")


def test_the_only_visible_gpu_is_the_one_reported(gpt):
    last = torch.cuda.device_count() - 1
    gpu = torch.cuda.get_device_properties(last)
    command(f"model.name={gpt}", "hardware=cuda", *QUICK, CUDA_VISIBLE_DEVICES=f"GPU-{gpu.uuid}")
    found = results()[0]["environment"]
    assert (found["gpu"], found["gpu_memory_bytes"]) == (gpu.name, gpu.total_memory)
    assert {"gpu_driver", "cuda", "cudnn"} < set(found)


@pytest.mark.parametrize(
    "overrides",
    [
        "optimization=eager workload.workers=2",
        "optimization=compile precision=tf32",
        "optimization=onnx precision=fp32",
        "optimization=onnx precision=fp16",
        "optimization=onnx precision=int8",
    ],
)
def test_an_encoder_on_the_gpu_agrees_with_eager_fp32(bert, overrides):
    if "onnx" in overrides:
        providers = pytest.importorskip("onnxruntime").get_available_providers()
        if "CUDAExecutionProvider" not in providers:
            pytest.skip("needs onnxruntime-gpu")
    given = ("workload=agreement", "hardware=cuda", "timing.processes=1", "timing.runs=1")
    command(f"model.name={bert}", *given, *overrides.split())
    (result,) = results()
    assert (result["error"], result["observed"]["device"]) == (None, "cuda:0")
    assert result["metrics"]["kl_mean"] < 0.02
    assert ("onnx" in overrides) == (result["observed"].get("provider") == "CUDAExecutionProvider")


def test_a_search_on_the_gpu_stays_within_its_limit(gpt):
    command(
        f"model.name={gpt}", "workload=batch_search", "hardware=cuda", "hardware.memory_limit=1GiB"
    )
    (result,) = results()
    assert (result["error"], result["observed"]["limited_by"]) == (None, "memory")
    assert 2**29 < result["metrics"]["peak_cuda_reserved_bytes"] <= 2**30


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_training_on_the_gpu_lowers_the_loss(gpt, precision):
    command(f"model.name={gpt}", "workload=training", "hardware=cuda", f"precision={precision}")
    metrics = results()[0]["metrics"]
    assert metrics["loss_last"] < metrics["loss_first"]
    assert metrics["peak_cuda_allocated_bytes"] > 3 * metrics["weights_bytes"]


@pytest.mark.parametrize("kind", ["gpt", "t5"])
def test_compiled_generation_replays_cuda_graphs_and_says_what_eager_does(kind, request):
    model = request.getfixturevalue(kind)
    found = measure(model, "optimization=compile")
    assert (found.observed["cuda_graphs"], found.outputs) == (True, measure(model).outputs)
    assert found.metrics["memory_bandwidth_bytes_per_s"] > 5e10


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn", "math"])
def test_each_attention_kernel_runs_under_its_own_name(kernel):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere or newer")
    given = ("workload=sdpa", "hardware=cuda", "timing.runs=2", f"optimization.attention={kernel}")
    found = call(sdpa.measure, one_job(*given, "precision=fp16"))
    assert (found.observed["attention"], found.metrics["max_abs_error"] < 0.01) == (kernel, True)
    if kernel == "flash":
        with pytest.raises(UnsupportedError, match="flash kernel cannot"):
            call(sdpa.measure, one_job(*given))


@pytest.mark.parametrize("overrides", ["precision=fp32", "precision=int8", "workload.batch_size=2"])
def test_a_compiled_llama_agrees_with_eager_under_teacher_forcing(overrides):
    given = ("workload=agreement", "hardware=cuda", "optimization=compile", "data.limit=4", *QUICK)
    command(f"model.name={save('llama', make_llama())}", *given, "timing.processes=1", overrides)
    (result,) = results()
    assert (result["error"], result["observed"].get("cuda_graphs")) == (None, True)
    assert result["metrics"]["kl_mean"] < (0.1 if "int8" in overrides else 1e-6)


def test_compiled_beam_search_on_the_gpu_gives_eagers_text(gpt):
    found = measure(gpt, "optimization=compile", "workload.num_beams=2")
    assert found.observed["decode_loop"] == "transformers"
    assert found.outputs == measure(gpt, "workload.num_beams=2").outputs


@pytest.mark.parametrize("workload", ["generation", "pipeline", "encoder", "forward"])
def test_a_profile_on_the_gpu_holds_its_kernels(gpt, bert, workload):
    model = bert if workload == "encoder" else gpt
    given = (f"workload={workload}", "hardware=cuda", "timing.runs=1", "profile=true")
    command(f"model.name={model}", *given, "data.limit=2")
    assert results()[0]["error"] is None
    assert '"cat": "kernel"' in next(Path("outputs").rglob("trace.json")).read_text()


@pytest.mark.parametrize("kind", ["bert", "gpt"])
def test_a_tune_on_the_gpu_hands_over_a_winner_that_loads(kind, request):
    given = ("workload=tune", "hardware=cuda", "optimization=eager", "timing.processes=2", *QUICK)
    command(f"model.name={request.getfixturevalue(kind)}", *given, "data.limit=32")
    (result,) = results()
    assert (result["error"], result["observed"].get("device")) == (None, "cuda:0")
    with runner.load(next(Path("outputs").rglob("best.yaml"))) as loaded:
        assert len(loaded(PROMPTS[:3])) == 3


@pytest.mark.parametrize("precision", ["tf32", "bf16", "int8", "nf4"])
def test_optimize_keeps_a_model_on_the_gpu_near_its_logits(precision):
    model, ids = make_llama().cuda().eval(), torch.tensor([[5, 6, 7, 8]], device="cuda")
    with runner.optimize(model, precision=precision) as fast:
        logits = fast(ids).logits.float().flatten()
        assert runner.benchmark(lambda: fast(ids), runs=2)["observed.device"][0] == "cuda"
    assert torch.cosine_similarity(logits, model(ids).logits.flatten(), dim=0) > 0.8
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("backend", ["eager", "compile"])
def test_entities_on_the_gpu_are_those_of_the_pipeline(backend):
    labels = dict(enumerate(["O", "B-PER", "I-PER"]))
    model = save("model", make_bert(head="TokenClassification", id2label=labels), make_wordpiece())
    job = one_job(
        f"model.name={model}", "workload=encoder", "hardware=cuda", f"optimization={backend}"
    )
    tagger = transformers.pipeline("ner", model, aggregation_strategy="simple", device="cpu")
    for ours, theirs in zip(predict(job, PROMPTS), tagger(PROMPTS), strict=True):
        assert ours == [pytest.approx(entity, abs=1e-3) for entity in theirs]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_pooling_and_dense_layers_on_the_gpu_give_the_vectors_of_encode(precision):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    stack = [modules.Transformer(save("base", make_bert().bert, make_wordpiece()))]
    stack += [modules.Pooling(64, modules.Pooling.POOLING_MODES), modules.Dense(6 * 64, 8)]
    model = library.SentenceTransformer(modules=[*stack, modules.Normalize()], device="cpu")
    model.save("model", create_model_card=False)
    job = one_job("model.name=model", "workload=encoder", "hardware=cuda", f"precision={precision}")
    error = np.abs(predict(job, PROMPTS) - model.encode(PROMPTS)).max()
    assert error < (1e-4 if precision == "fp32" else 0.05)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_ctranslate2_on_the_gpu_reads_its_compute_type_back(gpt, precision, exports_here):
    pytest.importorskip("ctranslate2")
    given = ("hardware=cuda", "optimization=ctranslate2", f"precision={precision}", "data.limit=4")
    result = agree(gpt, gpt, *given, "workload.new_tokens=4")
    assert (result.error, result.observed.get("device")) == (None, "cuda:0")
    assert result.observed["compute_type"].startswith(precision.replace("fp", "float"))
    assert result.metrics["kl_mean"] < (1e-6 if precision == "fp32" else 0.2)
    assert "candidate.peak_cuda_allocated_bytes" not in result.metrics
