"""What is particular to OpenVINO. test_graph_generation.py has its decoders."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from conftest import (
    QUICK,
    agree,
    command,
    make_bert,
    make_resnet,
    one_job,
    results,
    run_here,
    save,
    save_image_model,
    trained,
)

from runner.system import machine

pytestmark = pytest.mark.usefixtures("exports_here")
OPENVINO = "optimization=openvino"
ENCODER = ("workload=encoder", "hardware=cpu", "timing.runs=2", "timing.warmup=0", "data.limit=8")
has_bf16 = pytest.mark.skipif(
    "avx512_bf16" not in machine.instruction_sets(), reason="needs AVX-512 with bf16"
)


def run(model, *overrides):
    return run_here(one_job(f"model.name={model}", OPENVINO, *ENCODER, *overrides))


def matrices(model, *kinds):
    return [layer.weight.numel() for layer in model.modules() if isinstance(layer, kinds)]


def test_fp32_is_fp32_on_any_cpu():
    result = agree(save("model", trained(make_bert())), "model", OPENVINO, "data.limit=16")
    assert result.metrics["kl_mean"] < 1e-8
    assert result.observed.items() >= {"dtype": "float32", "quantized_layers": 0}.items()
    expected = 4 * make_bert().num_parameters()
    assert result.metrics["candidate.weights_bytes"] == pytest.approx(expected, rel=1e-3)


@has_bf16
@pytest.mark.parametrize("name", ["bert", "gpt"])
def test_bf16_halves_the_weights_and_rounds_the_answers(request, name):
    model = request.getfixturevalue(name)
    given = (OPENVINO, "precision=bf16", "data.limit=8", "workload.new_tokens=4")
    result = agree(model, model, *given)
    assert result.observed["dtype"] == "bfloat16"
    assert 1e-7 < result.metrics["kl_mean"] < 0.05
    sizes = [result.metrics[f"{side}.weights_bytes"] for side in ("candidate", "baseline")]
    assert sizes[0] == pytest.approx(sizes[1] / 2, rel=0.03)


@pytest.mark.slow
def test_int8_quantizes_every_layer_of_a_transformer(bert):
    result = agree(bert, bert, OPENVINO, "precision=int8", "data.limit=32")
    expected = {"recipe": "static", "quantization": "int8", "dtype": "float32"}
    expected["quantized_layers"] = len(matrices(model := make_bert(), torch.nn.Linear))
    assert result.observed.items() >= expected.items()
    assert 1e-7 < result.metrics["kl_mean"] < 0.05
    share = sum(matrices(model, torch.nn.Linear, torch.nn.Embedding)) / model.num_parameters()
    assert result.metrics["candidate.quantized_share"] == pytest.approx(share, abs=0.01)


@pytest.mark.slow
def test_int8_keeps_most_labels_of_distilbert():
    """Quantized as a convolutional network, with no smoothing, it keeps three in four."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    result = agree(name, name, OPENVINO, "precision=int8", "data.limit=48")
    assert result.metrics["top1_agreement"] > 0.88
    assert result.metrics["kl_mean"] < 0.12


@pytest.mark.parametrize(("flags", "largest"), [(["avx2"], 64), (["avx2", "avx_vnni"], 127)])
def test_int8_weights_have_7_bits_where_8_would_overflow(flags, largest, monkeypatch):
    from runner.backends.openvino import graph
    from runner.backends.openvino.library import ov

    monkeypatch.setattr(machine, "instruction_sets", lambda: flags)
    monkeypatch.setenv("RUNNER_CACHE", "cache")
    run(save("model", make_bert(num_hidden_layers=1)), "precision=int8")
    (path,) = Path("cache").rglob(graph.FILE)
    paths = graph._paths(ov.Core().read_model(path))
    found = [abs(path[-1].data.astype(int)).max() for path, kind in paths if kind == "MatMul"]
    assert found == pytest.approx([largest] * 8, abs=1)


def test_int8_quantizes_every_convolution():
    folder = save_image_model("resnet", model := make_resnet())
    result = agree(folder, folder, OPENVINO, "precision=int8", "data.limit=8")
    layers = matrices(model, torch.nn.Conv2d, torch.nn.Linear)
    assert result.observed["quantized_layers"] == len(layers)
    assert 0 < result.metrics["kl_mean"] < 0.01


def test_a_classifiers_last_layer_runs_on_the_first_token_alone(bert):
    from runner.backends.openvino import graph
    from runner.backends.openvino.library import ov
    from runner.system import cache

    before = set(cache.root().rglob(graph.FILE))
    run(bert, "+model.config.num_hidden_layers=1")
    (path,) = set(cache.root().rglob(graph.FILE)) - before
    nodes = ov.Core().read_model(path).get_ordered_ops()
    shapes = [n.get_output_partial_shape(0) for n in nodes if n.get_type_name() == "MatMul"]
    # The queries, keys and values are for all tokens, and the output and the MLP for one at most.
    assert [s[1].get_max_length() for s in shapes if len(s) == 3] == [-1, -1, -1, 1, 1, 1]


def test_no_timed_call_is_the_first_of_its_shape(bert, monkeypatch):
    from runner.backends.openvino.encoder import OpenVinoEncoder

    forward, shapes = OpenVinoEncoder.forward, []

    def noted(self, inputs):
        shapes.append(inputs["input_ids"].shape)
        return forward(self, inputs)

    monkeypatch.setattr(OpenVinoEncoder, "forward", noted)
    run(bert, "workload.batch_size=1")
    assert set(shapes[: -2 * 8]) == set(shapes[-2 * 8 :])


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("precision=fp16", "has no fp16"),
        ("precision=int4", "int4 only for generation"),
        ("precision=int8 precision.recipe=dynamic", "only the recipe static"),
        ("precision=int8 precision.block_size=64", "is for generation"),
        ("model.file=model.xml", "Unset model.file"),
        ("hardware.threads=999", "threads here, not 999"),
    ],
)
def test_what_it_lacks_is_unsupported_with_the_reason(bert, overrides, reason):
    threads = torch.get_num_threads()
    result = run(bert, *overrides.split())
    torch.set_num_threads(threads)
    assert (result.status, reason in result.error) == ("unsupported", True), result.error


def test_a_trace_that_freezes_a_length_is_unsupported(bert, monkeypatch):
    forward = transformers.models.bert.modeling_bert.BertPooler.forward
    monkeypatch.setattr(
        "transformers.models.bert.modeling_bert.BertPooler.forward",
        lambda self, hidden: forward(self, hidden) * int(hidden.shape[1]),
    )
    result = run(bert, "+model.config.num_hidden_layers=1", "+model.config.layer_norm_eps=1e-9")
    assert (result.status, "gives other answers" in result.error) == ("unsupported", True)


@pytest.mark.slow
def test_its_telemetry_is_never_imported():
    script = (
        "import sys; from runner.backends.openvino import library; library.import_nncf();"
        "print([n for n, module in sys.modules.items() if module and 'openvino_telemetry' in n])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.slow
def test_without_vnni_and_bf16_nothing_runs_under_their_names(gpt):
    cases = ["precision=int8", "precision=int8 precision.recipe=dynamic", "precision=bf16"]
    Path("sweep.yaml").write_text(json.dumps({"cases": cases}))
    given = (f"model.name={gpt}", OPENVINO, "hardware=cpu", "data.limit=1", *QUICK)
    command("+experiment=sweep.yaml", *given, ONEDNN_MAX_CPU_ISA="AVX2", OV_CPU_MAX_ISA="AVX2")
    default, dynamic, bf16 = results()
    assert (default["status"], default["observed"]["recipe"]) == ("ok", "weight_only")
    assert "cannot generate with dynamic" in dynamic["error"]
    assert "cannot compute in bf16" in bf16["error"]


@pytest.mark.slow
def test_a_profile_counts_each_layer_at_each_step(gpt):
    given = (f"model.name={gpt}", OPENVINO, "hardware=cpu", "data.limit=1", *QUICK)
    command(*given, "workload.new_tokens=5", "workload.fixed_length=true", "profile=true")
    (table,) = Path("outputs").glob("2*/**/operators.csv")
    rows = {row["operator"]: row for row in csv.DictReader(table.read_text().splitlines())}
    assert int(rows["FullyConnected"]["calls"]) == 5 * (2 * 4 + 1)
    assert json.loads(table.with_name("trace.json").read_text())["traceEvents"]
