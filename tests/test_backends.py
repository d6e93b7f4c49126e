"""ONNX Runtime, Optimum and torch.compile."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from conftest import QUICK, ROOT, call, channel_for, make_bert, one_job, save
from test_encoder import failure, fidelity, job_for, measure

from runner.backends import scheme_choice
from runner.backends.base import open_backend
from runner.backends.ort import graph as onnx_graph
from runner.backends.ort.encoder import OnnxGpuEncoder
from runner.backends.ort.runtime import Onnx
from runner.errors import UnsupportedError
from runner.session import run_job
from runner.system import cache
from runner.workloads import inference
from runner.workloads.shard import Shard

ONNX = "optimization=onnx"


@pytest.mark.parametrize(
    ("overrides", "dtype", "layers", "most_kl"),
    [
        ("precision=fp32", "float32", 0, 1e-8),
        ("precision=fp16", "float16", 0, 1e-3),
        ("precision=int8", "float32", 12, 0.02),
        ("precision=int8 precision.recipe=dynamic", "float32", 14, 0.05),
        ("precision=int8 precision.recipe=weight_only", "float32", 12, 0.02),
    ],
)
def test_an_export_is_fused_and_keeps_the_answers(
    bert, exports_here, overrides, dtype, layers, most_kl
):
    candidate = (ONNX, *overrides.split())
    assert fidelity(job_for(bert), job_for(bert, *candidate)).metrics["kl_mean"] < most_kl
    expected = {"provider": "CPUExecutionProvider", "dtype": dtype, "quantized_layers": layers}
    expected["fused_attention_layers"] = 2
    assert measure(bert, *candidate).observed.items() >= expected.items()


def test_the_default_int8_gives_the_same_answers_in_any_batching(bert, exports_here):
    int8 = (ONNX, "precision=int8")
    found = fidelity(job_for(bert, *int8), job_for(bert, *int8, "workload.batch_size=1"))
    assert found.metrics["kl_mean"] < 1e-4


def test_a_classifiers_last_layer_runs_on_the_first_token_only(exports_here):
    measure(save("model", make_bert()), ONNX)
    graph = onnx.load(max(cache.root().rglob("model.onnx"), key=os.path.getmtime)).graph
    # The last attention's output, and the residual that is added to it.
    assert len([node for node in graph.node if "first_token.zero" in node.input]) == 2


def test_an_export_is_cached_until_the_model_changes(exports_here):
    model = save("model", make_bert())
    assert measure(model, ONNX).metrics["export_s"] > 0
    assert "export_s" not in measure(model, ONNX).metrics
    save("model", make_bert(seed=1))
    assert measure(model, ONNX).outputs == measure(model).outputs


def write_first(source, folder):
    (folder / "name").write_text("first")


def write_second(source, folder):
    (folder / "name").write_text("second")


def test_two_conversions_in_one_module_have_their_own_folders(bert, exports_here):
    harness = open_backend(job := job_for(bert), channel_for(job))
    folders = [harness.export(convert) for convert in (write_first, write_second)]
    assert [(folder / "name").read_text() for folder in folders] == ["first", "second"]


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (RuntimeError("no such operator"), UnsupportedError),
        (RuntimeError("std::bad_alloc"), RuntimeError),
        (OSError(errno.ENOSPC, "No space left on device"), OSError),
    ],
)
def test_a_lack_of_memory_or_disk_in_an_export_is_not_blamed_on_the_model(
    error, raised, exports_here, monkeypatch
):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(torch.onnx, "export", fail)
    with pytest.raises(raised, match=error.args[-1]):
        measure(save("model", make_bert()), ONNX)


def test_the_encoder_for_gpus_hands_torch_the_same_output(exports_here, monkeypatch):
    model = save("model", make_bert().bert)
    monkeypatch.setattr(Onnx, "load_encoder", lambda _, *given: OnnxGpuEncoder(*given))
    found = fidelity(job_for(model), job_for(model, ONNX))
    assert found.metrics["cosine_mean"] == pytest.approx(1, abs=1e-5)


def test_an_export_that_is_killed_leaves_no_broken_entry():
    def make(folder):
        (folder / "model").write_text("whole")

    script = (
        "import os; from runner.system import cache\n"
        "cache.entry('test', 1, lambda f: [(f / 'half').touch(), os.kill(os.getpid(), 9)])"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    names = {path.name for path in cache.entry("test", 1, make).iterdir()}
    assert names == {"model", "key.json", "manifest.json"}


@pytest.mark.slow
def test_a_worker_exports_in_a_process_of_its_own():
    model = save("model", make_bert().bert)
    result = run_job(job_for(model, ONNX), Path("job"))
    assert (result.error, result.observed["head"]) == (None, "embedding")
    assert result.metrics["export_s"] > 0


@pytest.fixture
def ready_made():
    """A graph that needs token_type_ids, in a folder with no tokenizer."""
    model = make_bert().eval()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("ready")
    names, ids = (
        ["input_ids", "attention_mask", "token_type_ids"],
        torch.ones(2, 5, dtype=torch.long),
    )
    torch.onnx.export(
        model,
        (ids, torch.tril(ids, 3), 0 * ids),
        "ready/model.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "b", 1: "s"} for name in names} | {"logits": {0: "b"}},
        dynamo=False,
    )
    assert "token_type_ids" in [one.name for one in onnx.load("ready/model.onnx").graph.input]
    return "ready"


def test_a_ready_made_file_gets_zeros_for_token_types_and_must_match_its_label(bert, ready_made):
    given = (ONNX, "model.file=model.onnx", f"model.tokenizer={bert}")
    assert measure(ready_made, *given).outputs == measure(bert).outputs
    for precision in ("fp16", "int8"):
        status, reason = failure(ready_made, *given, f"precision={precision}")
        assert status == "unsupported"
        assert "holds fp32" in reason
    assert "Check model.file" in failure(ready_made, *given, "model.file=other.onnx")[1]
    assert "optimization=onnx" in failure(ready_made, *given[1:])[1]


def test_a_ready_made_file_may_take_its_mask_as_booleans(bert, ready_made):
    model = onnx.load("ready/model.onnx")
    for node in model.graph.node:
        node.input[:] = ["mask" if name == "attention_mask" else name for name in node.input]
    cast = onnx.helper.make_node("Cast", ["attention_mask"], ["mask"], to=onnx.TensorProto.INT64)
    model.graph.node.insert(0, cast)
    model.graph.input[1].type.tensor_type.elem_type = onnx.TensorProto.BOOL
    onnx.save(model, "ready/model.onnx")
    given = (ONNX, "model.file=model.onnx", f"model.tokenizer={bert}")
    assert measure(ready_made, *given).outputs == measure(bert).outputs


def test_two_4_bit_weights_of_a_ready_made_file_take_one_byte():
    weight = onnx.helper.make_tensor("weight", onnx.TensorProto.INT4, [8, 8], np.ones(64, int))
    node = onnx.helper.make_node("DequantizeLinear", ["weight", "scale"], ["floats"])
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [], [weight])), "m")
    contents = onnx_graph.inspect([Path("m")])
    assert (contents.format, contents.bytes_by_dtype) == ("int4", {"int4": 32})


def test_a_compute_dtype_that_a_ready_made_file_ignores_is_named():
    job = one_job(ONNX, "model.file=model.onnx", "precision=int8", "precision.compute_dtype=fp16")
    warning = "precision.compute_dtype does not apply to int8 by optimization=onnx."
    assert scheme_choice.unused_keys(job, []) == [warning]


def test_one_thread_is_one_thread(bert, exports_here):
    job = job_for(bert, ONNX, "hardware.threads=1")
    shard = Shard(open_backend(job, channel_for(job)), job.workload)
    for batch in shard.batches:
        batch.place()
    wall, cpu = time.perf_counter(), time.process_time()
    for batch in shard.batches * 20:
        batch.run()
    assert time.process_time() - cpu < 1.25 * (time.perf_counter() - wall)
    assert shard.harness.loaded.observe()["threads"] == 1
    assert measure(bert, ONNX, "hardware.threads=2").observed["threads"] == 2


def test_a_fall_back_from_cuda_is_unsupported_and_names_the_provider(bert, exports_here):
    backend = open_backend(job := job_for(bert, ONNX), channel_for(job))
    backend.load("SequenceClassification")
    backend.loaded.provider = "CUDAExecutionProvider"
    with pytest.raises(UnsupportedError, match="gave CPUExecutionProvider"):
        backend.loaded.check_sessions()


@pytest.mark.parametrize(
    ("overrides", "cure"),
    [
        (f"{ONNX} precision=bf16", "fp32, fp16 or int8"),
        ("precision=int8 precision.recipe=smooth", ONNX),
        (f"{ONNX} precision=int8 precision.recipe=rotated", "is for generation"),
        ("optimization=compile precision=nf4", "optimization=eager"),
        ("optimization=optimum", "make optimum"),
    ],
)
def test_what_a_back_end_cannot_do_is_unsupported_with_a_cure(bert, overrides, cure):
    status, reason = failure(bert, *overrides.split())
    assert status == "unsupported"
    assert cure in reason


def test_a_compile_that_compiles_nothing_fails(bert, monkeypatch):
    monkeypatch.setitem(os.environ, "TORCHDYNAMO_DISABLE", "1")
    assert "Nothing was compiled" in failure(bert, "optimization=compile")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "optimization"),
    [("bert", "compile"), ("gpt", "compile"), ("bert", "optimum"), ("t5", "optimum")],
)
def test_a_fast_back_end_gives_the_eager_answers(kind, optimization, request):
    assert (ROOT / ".venv-optimum").exists(), "Run make optimum first."
    usual = ("workload=encoder",) if kind == "bert" else QUICK
    given = (f"model.name={request.getfixturevalue(kind)}", "hardware=cpu", "data.limit=5", *usual)
    given += ("workload.batch_size=2", "timing.runs=2")
    eager = call(inference.measure, one_job(*given))
    result = run_job(one_job(*given, f"optimization={optimization}", "profile=true"), Path("job"))
    assert result.error is None
    assert Path("job/profile/operators.csv").read_text().count("\n") > 5
    assert result.outputs == eager.outputs
    assert not [warning for warning in result.warnings if "compiled after" in warning]
    if optimization == "compile":
        assert result.observed["compiled_graphs"] >= 1
        assert result.metrics["compile_s"] > result.metrics["latency_max_ms"] / 1000
    else:
        assert result.observed["provider"] == "CPUExecutionProvider"
        assert result.environment["libraries"]["transformers"].startswith("4.")


@pytest.mark.slow
def test_a_compile_in_the_timed_region_is_flagged(bert, monkeypatch):
    from runner.backends.compiled.model import CompiledModel

    prime = CompiledModel.prime
    monkeypatch.setattr(CompiledModel, "prime", lambda backend, _: prime(backend, []))
    assert "compiled after the set-up" in measure(bert, "optimization=compile").warnings[0]
