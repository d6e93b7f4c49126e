"""The decoders that we build for onnx, openvino and native. test_contract.py has more rules."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    PROMPTS,
    QUICK,
    agree,
    channel_for,
    edit_json,
    make_gpt,
    make_llama,
    make_tokenizer,
    one_job,
    run_here,
    save,
    trained,
)
from scipy.linalg import hadamard

from runner.backends.base import open_backend
from runner.backends.decoder import calibration, rotation
from runner.backends.interface import Decoding
from runner.errors import JobError
from runner.system import machine

pytestmark = pytest.mark.usefixtures("exports_here")
ONNX, OPENVINO, NATIVE = "optimization=onnx", "optimization=openvino", "optimization=native"
ROTATED = "precision=int8 precision.recipe=rotated"
both = pytest.mark.parametrize("backend", [ONNX, OPENVINO])
each = pytest.mark.parametrize("backend", [ONNX, OPENVINO, NATIVE])
ROWS = [[7, 30, 200, 41, 9, 9, 120, 66, 15, 301, 77], [5], [250, 8, 19]]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
MODELS = {
    "gpt2": make_gpt,
    "llama3": lambda: make_llama(rope_parameters=LLAMA3, mlp_bias=True, attention_bias=True),
    "mistral": lambda: make_llama("Mistral", sliding_window=4, rope_parameters=YARN),
    "qwen2": lambda: make_llama(
        "Qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1
    ),
    "qwen3": lambda: make_llama("Qwen3", head_dim=32, tie_word_embeddings=True),
    "smollm3": lambda: make_llama("SmolLM3", no_rope_layer_interval=2, pad_token_id=0),
    "phi3": lambda: make_llama("Phi3", pad_token_id=0),
    "gemma": lambda: make_llama("Gemma", head_dim=16),
}


def job_for(model, *overrides):
    return one_job(f"model.name={model}", "hardware=cpu", *QUICK, *overrides)


def loaded(model, *overrides):
    job = job_for(model, *overrides)
    job.workload.load_task(harness := open_backend(job, channel_for(job)))
    harness.load()
    return harness.loaded


def decoding(**changes):
    usual = {"new_tokens": 9, "fixed_length": False, "num_beams": 1, "do_sample": False}
    return Decoding(**usual | dict.fromkeys(("top_k", "top_p", "temperature")) | changes)


@torch.no_grad()
def logits_of(model, row, target):
    return model(torch.tensor([row + target[:-1]])).logits[0, len(row) - 1 :].numpy()


@each
@pytest.mark.parametrize("kind", MODELS)
def test_each_row_of_a_padded_batch_gets_its_own_logits_and_text(kind, backend):
    folder = save("model", model := trained(MODELS[kind]()))
    engine = loaded(folder, backend, f"model.tokenizer={save('gpt', make_gpt())}")
    generated = engine.generate(ROWS, decoding(), lambda: None, True)
    targets = [[40, 41, 42, 43, 44, 45, 46], [9, 1, 10], [300]]
    forced = engine.teacher_force(ROWS, targets)
    for index, row in enumerate(ROWS):
        (text,) = model.generate(torch.tensor([row]), max_new_tokens=9)[:, len(row) :].tolist()
        assert generated.tokens[index] == text
        own = generated.logits[index][: len(text)]
        np.testing.assert_allclose(own, logits_of(model, row, text), atol=1e-3)
        np.testing.assert_allclose(forced[index], logits_of(model, row, targets[index]), atol=1e-3)


@each
@pytest.mark.parametrize("fixed", ["true", "false"])
@pytest.mark.slow
def test_tokens_are_counted_as_eager_counts_them(fixed, backend):
    model = save("model", make_llama())
    edit_json(Path("model/generation_config.json"), eos_token_id=list(range(1, 50)))
    given = (f"workload.fixed_length={fixed}", "workload.batch_size=3", "data.limit=6")
    given += ("workload.new_tokens=12",)
    ours, eager = (run_here(job_for(model, *given, own)) for own in (backend, "optimization=eager"))
    assert ours.outputs == eager.outputs
    for name in ("output_tokens", "input_tokens", "weights_bytes", "step_bytes"):
        assert ours.metrics[name] == pytest.approx(eager.metrics[name], abs=256 * ("bytes" in name))
    assert (ours.metrics["output_tokens"] == 72) == (fixed == "true")
    assert 0 < ours.metrics["ttft_ms"] < ours.metrics["latency_mean_ms"]


@each
@pytest.mark.parametrize("keys", ["", "top_k=5 temperature=2.0", "top_p=0.7"])
def test_a_seed_samples_eagers_text(gpt, keys, backend):
    given = [f"workload.{key}" for key in ("do_sample=true", *keys.split())]
    engines = [loaded(gpt, own) for own in (backend, "optimization=eager")]
    texts = []
    for engine, seed in zip([*engines, engines[0]], (3, 3, 4), strict=True):
        engine.seed(seed)
        settings = engine.harness.decoding(job_for(gpt, *given).workload)
        texts.append(engine.generate(engine.place_prompts(ROWS), settings, list, False).tokens)
    assert texts[0] == texts[1] != texts[2]


def rounded(weight, bits, size):
    """Each block of weights, on a grid whose lowest level is the largest of them."""
    for block in weight.data.view(-1, min(size, weight.shape[1])):
        step = -block[block.abs().argmax()] / 2 ** (bits - 1)
        block.copy_((block / step).round().clamp(max=2 ** (bits - 1) - 1) * step)


@both
@pytest.mark.parametrize(("bits", "size", "head"), [(8, 32, 8), (4, 64, 8), (4, 128, None)])
def test_weight_only_is_the_model_with_rounded_weights_and_a_wider_head(bits, size, head, backend):
    folder = save("model", model := trained(make_llama()))
    given = (f"precision=int{bits}", "precision.recipe=weight_only", f"precision.block_size={size}")
    given += ("precision.rounding=nearest",)
    engine = loaded(folder, backend, *given, f"precision.float_head={not head}")
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    layers = layers if head else layers[:-1]
    for layer in layers:
        rounded(layer.weight, head if layer is model.lm_head else bits, size)
    (actual,) = engine.teacher_force(ROWS[:1], [ROWS[2]])
    np.testing.assert_allclose(actual, logits_of(model, ROWS[0], ROWS[2]), atol=2e-3)
    share = sum(layer.weight.numel() for layer in layers) / model.num_parameters()
    assert engine.harness.measurement.metrics["quantized_share"] == pytest.approx(share, rel=1e-3)
    assert engine.observe().items() >= {"quantization": f"int{bits}", "block_size": size}.items()


@each
@pytest.mark.parametrize("kind", ["llama3", "gpt2"])
@pytest.mark.slow
def test_smoothing_saves_a_model_with_outlying_channels(kind, backend):
    if backend == OPENVINO and not machine.has_vnni():
        pytest.skip("needs VNNI")
    model = trained(MODELS[kind]())
    for name, weight in model.named_parameters():  # the same function, with two channels enlarged
        if "input_layernorm" in name or "ln_1" in name:
            weight.data[[3, 40]] *= 100
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weight.data[:, [3, 40]] /= 100
        elif name.endswith("c_attn.weight"):
            weight.data[[3, 40]] /= 100
    given = (save("model", model), "model", backend, "precision=int8", "workload.new_tokens=4")
    smooth, plain = (
        agree(*given, "data.limit=8", *more) for more in ((), ["precision.recipe=dynamic"])
    )
    assert (smooth.observed["recipe"], plain.observed["recipe"]) == ("smooth", "dynamic")
    assert 20 * smooth.metrics["kl_mean"] < plain.metrics["kl_mean"]
    assert 0 < smooth.metrics["kl_mean"] < 0.05


@pytest.mark.parametrize(("kind", "size"), [*((kind, None) for kind in MODELS), ("gpt2", 32)])
def test_rotated_int8_is_near_the_model_and_gives_a_row_the_same_logits_in_any_batch(kind, size):
    folder = save("model", model := trained(MODELS[kind]()))
    given = (*ROTATED.split(), f"precision.block_size={size or 'null'}")
    engine = loaded(folder, ONNX, *given, f"model.tokenizer={save('gpt', make_gpt())}")
    targets = [[40, 41, 42, 43], [9, 1, 10], [300]]
    for row, target, actual in zip(ROWS, targets, engine.teacher_force(ROWS, targets), strict=True):
        expected = logits_of(model, row, target)
        assert 1e-3 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.2
        np.testing.assert_allclose(actual, engine.teacher_force([row], [target])[0], atol=1e-4)
    observed = engine.observe()
    assert (observed["quantization"], observed.get("block_size")) == ("int8", size)
    assert observed["quantized_layers"] == 4 * model.config.num_hidden_layers + 1


@pytest.mark.parametrize("inputs", [64, 48, 7])
@pytest.mark.parametrize(("bits", "top"), [(7, 63), (8, 127)])
def test_a_rotation_is_hadamards_and_its_levels_fill_their_bits(bits, top, inputs):
    torch.manual_seed(0)
    weight = torch.randn(5, inputs)
    weight[2], weight[3] = 0, weight[3].abs()
    found, size = rotation.quantize(weight, bits, None), {64: 32, 48: 16, 7: 1}[inputs]
    np.testing.assert_allclose(found.rotation, hadamard(size) / size**0.5, rtol=1e-5)
    rows = found.integers
    assert (rows.levels.min(), rows.levels.max()) == (-top - 1, top)
    mixed = (rows.levels.float() - rows.zeros[:, None]) * rows.scales[:, None]
    restored = mixed.view(-1, size) @ found.rotation.T
    assert (restored.view(5, -1) - weight).norm() < weight.norm() / top


@each
def test_a_tied_float_head_takes_its_share_of_the_smoothing(backend):
    folder = save("model", model := trained(make_llama(tie_word_embeddings=True)))
    engine = loaded(folder, backend, "precision=int8", "precision.float_head=true")
    (actual,), expected = engine.teacher_force(ROWS[:1], ROWS[2:]), logits_of(model, *ROWS[::2])
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
    assert engine.observe()["quantized_layers"] == 4 * model.config.num_hidden_layers


def test_calibration_sees_none_of_the_built_in_prompts(gpt):
    engine = loaded(gpt, ONNX, "precision=int8")
    texts = engine.harness.tokenizer.batch_decode(
        calibration.prompts(engine.harness, engine.scheme)
    )
    assert len(set(texts)) == 32
    assert not set(texts) & set(PROMPTS)


def test_calibration_is_the_same_on_any_day_and_a_call_gets_todays_date():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "\n{{ strftime_now('%B %d, %Y') + '.' }} {{ messages[0].content }}"
    engine = loaded(save("model", make_llama(), tokenizer), ONNX, "precision=int8")
    texts = tokenizer.batch_decode(calibration.prompts(engine.harness, engine.scheme))
    assert {text.partition(".")[0] for text in texts} == {"\nJanuary 01, 2025"}
    chat = [{"role": "user", "content": "Hello"}]
    assert engine.harness.task.render(chat) == tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    ("make", "overrides", "reason"),
    [
        (lambda: make_llama("Olmo"), "", "this model is olmo"),
        (lambda: make_llama(head_dim=20), "", "no multiple of 8"),
        (lambda: make_llama(hidden_act="relu"), "", "hidden_act=relu"),
        (lambda: make_gpt(scale_attn_by_inverse_layer_idx=True), "", "inverse_layer_idx=True"),
        (make_gpt, "workload.num_beams=2", "no beam search"),
        (make_gpt, "precision=bf16", "has no bf16"),
        (make_gpt, "precision=int8 precision.compute_dtype=bf16", "Unset precision.compute_dtype"),
        (
            make_gpt,
            "precision=int4 precision.recipe=static",
            "dynamic or rotated or smooth or weight_only",
        ),
        (make_gpt, "precision.float_head=true", "precision.float_head is for generation"),
        (
            make_gpt,
            f"{ROTATED} optimization=compile",
            "generation with optimization=native or onnx.",
        ),
        (make_gpt, f"{ROTATED} {OPENVINO}", "set precision.recipe to dynamic or smooth"),
        (make_gpt, "precision.block_size=64", "in int8 or int4"),
        (make_gpt, "precision=int8 precision.block_size=64 optimization=eager", "Unset it"),
        (make_gpt, "model.file=model.onnx", "Unset model.file"),
        (lambda: make_llama("Olmo"), OPENVINO, "openvino generates with llama"),
        (lambda: make_gpt(scale_attn_by_inverse_layer_idx=True), OPENVINO, "layer_idx=True"),
        (make_gpt, f"{OPENVINO} precision=int8 precision.compute_dtype=fp16", "compute in fp16"),
        (make_gpt, f"{OPENVINO} precision=int8 precision.recipe=static", "weight_only"),
    ],
)
def test_what_it_lacks_is_unsupported_with_the_reason(make, overrides, reason):
    result = run_here(job_for(save("model", make()), ONNX, "data.limit=1", *overrides.split()))
    assert (result.status, reason in result.error) == ("unsupported", True), result.error


@each
def test_an_encoder_decoder_is_sent_to_another_back_end(t5, backend):
    assert "causal models only" in run_here(job_for(t5, backend)).error


def test_nan_in_a_calibration_is_blamed_on_the_weights():
    model = make_gpt()
    model.transformer.wpe.weight.data[30] = torch.nan  # past what the export's check reaches
    result = run_here(job_for(save("model", model), ONNX, *ROTATED.split()))
    assert result.error == "The model gives NaN or infinity in fp32. Check its weights."


def test_a_recipe_that_does_not_apply_is_named(gpt):
    result = run_here(job_for(gpt, ONNX, "data.limit=1", "precision.recipe=rotated"))
    assert "precision.recipe is for quantized models, and does not apply here." in result.warnings


@each
@pytest.mark.parametrize("sampled", [False, True])
def test_logits_that_are_not_finite_fail_and_name_the_precision(sampled, backend):
    model = make_gpt()
    model.transformer.wpe.weight.data[30] = torch.nan  # past what the export's check reaches
    engine = loaded(save("model", model), backend)
    settings = decoding(new_tokens=24, do_sample=sampled, fixed_length=True)
    with pytest.raises(JobError, match="NaN or infinity in fp32"):
        engine.generate(ROWS, settings, list, False)
