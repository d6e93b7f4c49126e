"""Our own kernels, in each build. test_graph_generation.py has what every decoder shares."""

import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import make_gpt, make_llama, one_job, run_here, save, trained
from test_graph_generation import MODELS, NATIVE, ROWS, job_for, loaded, logits_of

from runner.backends.candidates import Target, Tried
from runner.backends.decoder import parts
from runner.backends.native import builder, compiler, library
from runner.backends.native.engine import WEIGHTS, Engine
from runner.backends.scheme import NATIVE_DECODER
from runner.errors import JobError
from runner.reporting import naming
from runner.schemes.dynamic import Dynamic
from runner.schemes.rotated import Rotated
from runner.schemes.weight_only import WeightOnly
from runner.session import run_job
from runner.system import machine

pytestmark = pytest.mark.usefixtures("exports_here")
# No size is a multiple of a tile or a block.
ODD = {"hidden_size": 90, "intermediate_size": 147, "vocab_size": 333, "head_dim": 40}
ODD |= {"num_attention_heads": 5, "num_key_value_heads": 1}
SHAPES = MODELS | {
    "odd": lambda: make_llama(**ODD, attention_bias=True, mlp_bias=True),
    "window": lambda: make_llama("Mistral", sliding_window=45, hidden_size=80, head_dim=6),
}
LONG = random.Random(0).choices(range(2, 320), k=230)  # more than one pass takes


@pytest.fixture(params=library.BUILDS)
def build(request, monkeypatch):
    flags = library.BUILDS[request.param]
    if not set(flags) <= set(machine.instruction_sets()):
        pytest.skip(f"needs {request.param}")
    monkeypatch.setattr(machine, "instruction_sets", lambda: list(flags))
    return request.param


def engine_of(model, scheme=None, threads=2):
    folder = Path(f"engine-{len(list(Path().iterdir()))}")
    folder.mkdir()
    compiler.copy_to(folder, compiler.identity())
    builder.write(parts.read(model), folder, scheme)
    return Engine(folder, threads)


def all_logits(engine, row):
    engine.reserve(len(row), kept=0)
    return engine.extend(row, 0, len(row)).copy()


def scheme_of(kind, bits, size, **keys):
    return kind("", "", NATIVE_DECODER, f"int{bits}", size, **keys)


@pytest.mark.parametrize("kind", SHAPES)
def test_fp32_gives_transformers_logits_at_every_position(kind, build):
    engine = engine_of(model := trained(SHAPES[kind]()))
    assert engine.build == build
    with torch.no_grad():
        expected = model(torch.tensor([LONG])).logits[0]
    np.testing.assert_allclose(all_logits(engine, LONG), expected, atol=2e-3)


def test_weights_that_fit_bf16_take_half_the_bytes_and_change_no_bit(build, monkeypatch):
    model = trained(SHAPES["odd"]()).bfloat16().float()
    narrow = engine_of(model)
    monkeypatch.setattr(torch, "equal", lambda *_: False)
    wide = engine_of(model)
    np.testing.assert_array_equal(all_logits(narrow, LONG), all_logits(wide, LONG))
    odd_rows = 2 * 90 * 147  # the down projections, whose inputs do not pair up
    matrices = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
    assert narrow.notes["bytes_by_dtype"]["bfloat16"] == 2 * (matrices - odd_rows)
    assert "bfloat16" not in wide.notes["bytes_by_dtype"]


def with_rounded_products(model, scheme):
    """transformers' model, each of whose products is PyTorch's of the rounded values."""
    model = copy.deepcopy(model)
    for linear in parts.read(model).matrices:
        weights, first = scheme.quantize(linear, is_head=False), 0
        for module in linear.modules if weights else ():
            own = slice(first, first := first + module.out_features)

            def product(module, inputs, output, weights=weights, own=own):
                if not output.numel():
                    return output
                y = weights.times(inputs[0].flatten(0, -2), scheme.int8_activations)[:, own]
                return y.reshape(output.shape) + (0 if module.bias is None else module.bias)

            module.register_forward_hook(product)
    return model


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("odd", scheme_of(Dynamic, 8, 32)),
        ("odd", scheme_of(WeightOnly, 4, 64, layers={"0": "int8"})),
        (
            "odd",
            scheme_of(Rotated, 4, 64, layers={"0.up": "int8", "down": "int10", "1.out": "float"}),
        ),
        ("window", scheme_of(Rotated, 8, 256, float_head=True)),
        ("qwen3", scheme_of(Rotated, 4, 32)),
        ("odd", scheme_of(Rotated, 10, 64, layers={"1.out": "float"})),
    ],
)
def test_integers_give_the_logits_of_the_rounded_model(kind, scheme, build):
    model, row = trained(SHAPES[kind]()), LONG[:13]
    actual = all_logits(engine_of(model, scheme), row)
    expected, floats = (
        logits_of(one, row[:1], [*row[1:], 0])
        for one in (with_rounded_products(model, scheme), model)
    )
    # A last bit can tip an activation's rounding, which moves that token and those after it.
    errors = np.abs(actual - expected).max(1)
    assert errors[0] < 1e-3
    assert np.median(errors) < np.median(np.abs(floats - expected).max(1)) / 5


def test_int10_errs_less_than_a_third_as_much_as_int8(build):
    model, row = trained(SHAPES["odd"]()), LONG[:40]
    expected = logits_of(model, row[:1], [*row[1:], 0])
    eight, ten = (
        np.linalg.norm(all_logits(engine_of(model, scheme_of(Rotated, bits, 64)), row) - expected)
        for bits in (8, 10)
    )
    assert 0 < ten < eight / 3


@pytest.mark.parametrize("size", [32, 64, 128, 256])
def test_the_largest_products_of_int10_do_not_overflow(size, build):
    model = make_gpt(n_embd=256, n_layer=1)
    model.lm_head.weight.data.fill_(-1)
    model.transformer.ln_f.weight.data.zero_()
    model.transformer.ln_f.bias.data.fill_(-3)
    logits = all_logits(engine_of(model, scheme_of(Dynamic, 10, size)), LONG[:1])
    np.testing.assert_allclose(logits, 3 * 256, rtol=1e-6)


@pytest.mark.parametrize(
    "scheme",
    [
        *(None, scheme_of(Rotated, 8, 64), scheme_of(Rotated, 10, 32)),
        *(scheme_of(Dynamic, 4, 32), scheme_of(WeightOnly, 4, 64)),
    ],
)
@pytest.mark.parametrize("kind", ["odd", "window"])
def test_no_pass_batch_or_thread_count_changes_a_bit(kind, scheme, build):
    model, draw = trained(SHAPES[kind]()), random.Random(1)
    whole = all_logits(engine_of(model, scheme, threads=1), LONG)
    engine, start = engine_of(model, scheme, threads=3), 0
    while start < len(LONG):
        tokens = LONG[start : start + draw.choice([1, 1, 2, 5, 7, 16, 40])]
        engine.reserve(start + len(tokens), kept=start)
        engine.extend([9] * len(tokens), start, 1)  # as a draft that is turned down
        own = engine.extend(tokens, start, len(tokens))
        np.testing.assert_array_equal(own, whole[start : start + len(tokens)])
        start += len(tokens)
    lengths = np.array([200, 1, 37, 190, 2])
    first = engine.prefill([LONG[:length] for length in lengths], 2)
    np.testing.assert_array_equal(first, whole[lengths - 1])
    np.testing.assert_array_equal(engine.step(np.array(LONG)[lengths]), whole[lengths])


def test_engines_in_several_threads_keep_their_own_answers():
    model = trained(make_llama())
    engines = [engine_of(model, threads=2) for _ in range(3)]
    rows = [LONG[first : first + 60] for first in range(3)]
    expected = [all_logits(engines[0], row) for row in rows]
    with ThreadPoolExecutor(3) as pool:
        for _ in range(10):
            np.testing.assert_array_equal(list(pool.map(all_logits, engines, rows)), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rounding_hides_no_nan_or_infinity(value, build):
    model = make_gpt()
    model.transformer.wpe.weight.data[2, 7] = value
    logits = all_logits(engine_of(model, scheme_of(Dynamic, 8, 32)), LONG[:3])
    assert np.isnan(logits[2]).all()


def test_the_kernels_get_nothing_that_lies_outside_their_memory():
    engine = engine_of(make_llama())
    with pytest.raises(IndexError, match="room for 0 rows"):
        engine.extend([5], 0, 1)
    engine.reserve(32, kept=0)
    with pytest.raises(IndexError, match="1 rows of 32 tokens"):
        engine.extend([5, 6], 31, 1)
    with pytest.raises(IndexError):
        engine.extend([320], 0, 1)
    (path,) = Path().glob(f"*/{WEIGHTS}")
    path.write_bytes(path.read_bytes()[:-64])
    with pytest.raises(JobError, match="is not whole"):
        Engine(path.parent, 1)


def test_a_quantized_job_reads_back_what_it_holds():
    folder = save("model", model := trained(make_llama()))
    engine = loaded(folder, NATIVE, "precision=int4", "precision.block_size=64")
    (actual,), expected = engine.teacher_force(ROWS[:1], ROWS[2:]), logits_of(model, *ROWS[::2])
    assert 0.01 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.7
    observed = engine.observe()
    assert (observed["quantization"], observed["quantized_layers"]) == ("int4", 9)
    inner = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    assert observed["bytes_by_dtype"]["int4"] == inner / 2
    assert observed["bytes_by_dtype"]["int8"] == model.lm_head.weight.numel()


def test_int10_has_its_bits_in_the_head_too():
    folder = save("model", model := make_llama())
    observed = loaded(folder, NATIVE, "precision=int10", "precision.rounding=nearest").observe()
    matrices = [*model.model.layers.parameters(), model.lm_head.weight]
    weights = sum(weight.numel() for weight in matrices if weight.ndim == 2)
    assert observed["quantization"] == "int10"
    assert observed["bytes_by_dtype"]["int10"] == weights * 10 / 8


@pytest.mark.parametrize(
    ("leader", "is_tried"), [("native int8", False), ("native fp32", True), ("onnx int8", True)]
)
def test_a_tune_tries_int10_unless_fewer_bits_lead_in_the_same_kernels(gpt, leader, is_tried):
    backend, precision = leader.split()
    leader = Tried(job_for(gpt, f"optimization={backend}", f"precision={precision}"), 2)
    job, target = job_for(gpt, NATIVE, "precision=int10"), Target("generate", False, [])
    offered = [setting.precision for setting in job.optimization.settings(job, target)]
    assert offered[:3] == ["int8", "int10", "fp32"]
    assert (job.optimization.outclassed(job, target, [], leader) is None) == is_tried


def test_a_table_counts_the_layers_of_each_type(gpt):
    given = (NATIVE, "precision=int4", "precision.layers={down: int8, 1.up: float}", "data.limit=1")
    result = run_here(job_for(gpt, *given))
    assert "5 int4 + 3 int8 + 1 float layers" in naming.ran_as(result.facts)
    assert result.observed["quantized_layers"] == 8


@pytest.mark.parametrize(
    ("overrides", "variables", "flags", "reason"),
    [
        ("precision=bf16", {}, None, "has no bf16"),
        ("precision=int8 precision.compute_dtype=bf16", {}, None, "Unset precision.compute_dtype"),
        ("precision=int8 precision.recipe=weight_only", {}, None, "dynamic or rotated or smooth"),
        ("precision=int10 precision.layers={up:int8}", {}, None, "wider than int10"),
        ("precision=int8 precision.layers={up:int10} optimization=onnx", {}, None, "has: float."),
        ("precision=int10 optimization=onnx", {}, None, "generation optimization=native"),
        ("workload.num_beams=2", {}, None, "no beam search"),
        ("", {"CXX": "no-such-compiler"}, None, "Install g++"),
        ("", {"CXX": "false"}, None, "cannot compile the kernels"),
        ("", {}, ["sse4_2", "avx"], "x86 CPU with AVX2"),
    ],
)
def test_what_it_lacks_is_unsupported(gpt, overrides, variables, flags, reason, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if flags:
        monkeypatch.setattr(machine, "instruction_sets", lambda: flags)
    result = run_here(job_for(gpt, NATIVE, "data.limit=1", *overrides.split()))
    assert (result.status, reason in result.error) == ("unsupported", True), result.error


def test_an_agreement_refuses_its_candidate_before_it_looks_for_the_baselines_weights():
    (Path(save("model", make_gpt())) / "model.safetensors").unlink()
    result = run_here(one_job("workload=agreement", "model.name=model", NATIVE, "precision=bf16"))
    assert (result.status, "has no bf16" in result.error) == ("unsupported", True), result.error


@pytest.mark.slow
def test_a_profile_splits_the_time_among_the_phases(gpt):
    given = (NATIVE, "data.limit=1", "workload.new_tokens=5", "profile=true")
    result = run_job(job_for(gpt, *given), Path("job"))
    assert result.status == "ok", result.error
    (trace,) = Path("job/profile").rglob("trace.json")
    times = {one["name"]: one["dur"] for one in json.loads(trace.read_bytes())["traceEvents"]}
    assert times.keys() >= {"attention", "qkv", "down", "head", "Python"}
    assert min(times.values()) > 0
