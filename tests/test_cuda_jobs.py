"""One small job of each workload and each back end, as a command."""

from pathlib import Path

import pytest
from conftest import (
    DEVICE,
    PROMPTS,
    QUICK,
    ROOT,
    agree,
    command,
    make_vit,
    make_whisper,
    require,
    require_backend,
    results,
    save_image_model,
    save_whisper,
)

import runner

pytestmark = pytest.mark.cuda

RUNS = "timing.runs=2 timing.warmup=1"
# A model, the overrides, and a metric that the job must give. A new option needs a line here.
WORKLOADS = {
    "tune": (
        "bert",
        f"optimization=eager timing.processes=2 data.limit=32 workload.budget_s=200 {RUNS}",
        "top1_agreement",
    ),
    "agreement": (
        "t5",
        f"precision=bf16 timing.processes=1 data.limit=2 {' '.join(QUICK)}",
        "speedup",
    ),
    "batch_search": ("gpt", "workload.max_batch_size=4", "max_batch_size"),
    "encoder": ("bert", "data.limit=64 timing.runs=2 workload.workers=2", "items_per_s"),
    "forward": ("gpt", RUNS, "input_tokens_per_s"),
    "generation": ("t5", "data.limit=2 timing.runs=2 workload.new_tokens=4", "ttft_ms"),
    "pipeline": ("gpt", f"data.limit=2 {' '.join(QUICK)}", "output_tokens_per_s"),
    "sdpa": (None, RUNS, "flops_per_s"),
    "tokenizer": ("gpt", f"hardware=cpu {RUNS}", "bytes_per_s"),
    "training": ("gpt", RUNS, "loss_last"),
}
BACKENDS = {
    "compile": ("bert", "workload=encoder", "compile_s"),
    "ctranslate2": ("gpt", "workload.new_tokens=4", "weights_bytes"),
    "eager": ("gpt", "workload.new_tokens=4", "load_s"),
    "onnx": ("bert", "workload=encoder", "weights_bytes"),
    "openvino": ("bert", "workload=encoder hardware=cpu", "weights_bytes"),
    "optimum": ("bert", "workload=encoder", "weights_bytes"),
}


def options(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def run(request, option, model, overrides, metric):
    given = [f"model.name={request.getfixturevalue(model)}"] if model else []
    hardware = [] if "hardware=" in overrides else [f"hardware={DEVICE}"]
    done = command(option, *given, *hardware, *overrides.split())
    assert results(), done.stderr
    (result,) = results()
    assert (result["error"], result["status"], done.returncode) == (None, "ok", 0)
    assert result["observed"]["device"].partition(":")[0] == (DEVICE if hardware else "cpu")
    assert result["metrics"][metric] > 0
    assert "hub_kernels" not in result["observed"]


@pytest.mark.parametrize("name", options("workload"))
def test_workload(name, request):
    run(request, f"workload={name}", *WORKLOADS[name])
    if name == "tune":
        with runner.load(next(Path("outputs").rglob("best.yaml"))) as loaded:
            assert len(loaded(PROMPTS[:3])) == 3


@pytest.mark.parametrize("name", options("optimization"))
def test_back_end(name, request):
    require_backend(name)
    model, overrides, metric = BACKENDS[name]
    run(request, f"optimization={name}", model, f"{overrides} data.limit=2 {RUNS}", metric)


@pytest.mark.parametrize("backend", ["eager", "onnx"])
def test_images(backend):
    require("PIL")
    require_backend(backend)
    assert_agrees(save_image_model("vit", make_vit()), backend)


@pytest.mark.parametrize("backend", ["eager", "ctranslate2"])
def test_speech(backend):
    require("soundfile", "soxr")
    require_backend(backend)
    assert_agrees(save_whisper("whisper", make_whisper()), backend, "workload.new_tokens=4")


def assert_agrees(model, backend, *overrides):
    given = (f"optimization={backend}", f"hardware={DEVICE}", "data.limit=2", *overrides)
    result = agree(model, model, *given)
    assert (result.error, result.metrics["top1_agreement"]) == (None, 1)
    assert result.observed["device"].partition(":")[0] == DEVICE
