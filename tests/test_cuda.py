import pytest
import torch
from conftest import QUICK, call, command, one_job, results

from runner.errors import UnsupportedError
from runner.workloads import generation, sdpa

pytestmark = pytest.mark.cuda


def measure(model, *overrides):
    job = one_job(f"model.name={model}", "hardware=cuda", "data.limit=2", *QUICK, *overrides)
    return call(generation.measure, job)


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
