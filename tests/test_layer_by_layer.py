"""A decoder is converted from its files, with few of its weights in memory at a time."""

from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from conftest import channel_for, make_gpt, make_llama, one_job, save, trained
from test_conversion_checks import NATIVE, ONNX, OPENVINO, loaded
from test_families import FAMILIES, MIXTURES

from runner import channel
from runner.backends import layer_types
from runner.backends.decoder import answers, check, original, parts
from runner.backends.decoder.calibration import Packed
from runner.backends.harness import Harness
from runner.errors import JobError, UnsupportedError

pytestmark = pytest.mark.usefixtures("exports_here")
MODELS = {"gpt2": make_gpt, "llama": make_llama} | FAMILIES | MIXTURES
ROWS = [[5, 9, 7, 11, 6, 30, 8], [12, 40], [7], [20, 21, 22, 23]]


def opened(folder):
    save("tokens", make_gpt())
    job = one_job(f"model.name={folder}", "model.tokenizer=tokens", "hardware=cpu")
    return original.Original(Harness(job, channel_for(job)))


@torch.no_grad()
def assert_same_logits(ours, folder):
    """Of packed rows, against each row by itself in the model as transformers loads it."""
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = torch.cat([theirs(torch.tensor([row])).logits[0] for row in ROWS])
    actual = parts.logits(ours.model, Packed.of(ROWS).hidden_states(ours.model))[0]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("kind", MODELS)
def test_the_matrices_stay_in_the_files_and_give_transformers_logits(kind, monkeypatch):
    monkeypatch.setattr(original, "_KEPT_PARAMETERS", 0)
    trained(MODELS[kind]()).bfloat16().save_pretrained("model", max_shard_size="40KB")
    ours = opened("model")
    assert_same_logits(ours, "model")
    assert all(linear.weight.is_meta for linear in parts.read(ours.model).matrices[:-1])
    assert not ours.source.measurement.warnings


@pytest.mark.parametrize("is_zip", [True, False])
def test_an_old_file_with_no_prefix_and_no_head_is_read(is_zip):
    model = trained(make_gpt())
    model.save_pretrained("model")
    Path("model/model.safetensors").unlink()
    weights = model.transformer.state_dict()
    torch.save(weights, "model/pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_same_logits(opened("model"), "model")


def changed(change):
    path = save(Path("model"), trained(make_llama(tie_word_embeddings=True))) / "model.safetensors"
    weights = {name: one.clone() for name, one in safetensors.torch.load_file(path).items()}
    change(weights)
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    return path.parent


def test_a_head_that_was_saved_with_other_values_is_not_tied():
    def add_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)

    assert_same_logits(opened(folder := changed(add_head)), folder)


def test_weights_that_are_missing_misshapen_unused_or_cut_short_are_named():
    name = "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(JobError, match=f"lacks 1 weights .* such as {name}"):
        opened(changed(lambda weights: weights.pop(name)))
    ours = opened(changed(lambda weights: weights.update({name: weights[name][:1].clone()})))
    with pytest.raises(JobError, match=rf"{name} has the shape \[1, "):
        parts.read(ours.model).layers[1].mlps[0].up.read()
    ours = opened(
        folder := changed(lambda weights: weights.update({"score.weight": torch.ones(2)}))
    )
    assert "unused, such as score.weight" in ours.source.measurement.warnings[0]
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(JobError, match=r"model\.safetensors is damaged"):
        opened(folder)


@pytest.fixture
def in_pieces(monkeypatch):
    """Of two layers, as a large model is checked. Returns how many layers each piece had."""
    sizes, piece = [], check._piece

    def counted(decoder, first, end):
        sizes.append(end - first)
        return piece(decoder, first, end)

    monkeypatch.setattr(check, "_PIECE_WEIGHTS", 0)
    monkeypatch.setattr(check, "_piece", counted)
    return sizes


@pytest.mark.parametrize(
    ("backend", "make"),
    [
        (NATIVE, lambda: make_llama(num_hidden_layers=5)),
        (ONNX, lambda: make_gpt(n_layer=5)),
        (OPENVINO, lambda: make_llama("Gemma", head_dim=16, num_hidden_layers=5)),
    ],
)
def test_a_right_graph_passes_in_pieces(backend, make, in_pieces):
    loaded(trained(make()), backend, "precision=int8", "precision.rounding=nearest")
    assert in_pieces == [2, 2, 1]


@pytest.mark.parametrize("number", range(5))
def test_a_fault_in_any_one_layer_of_the_real_weights_is_found(number, in_pieces, monkeypatch):
    def read(model):
        decoder = right(model)
        if len(decoder.layers) == 5:  # and so not in the twin
            norm = decoder.layers[number].mlp_norm
            norm.weight = norm.weight * 1.02
        return decoder

    right = parts.read
    monkeypatch.setattr(parts, "read", read)
    with pytest.raises(UnsupportedError, match="other logits"):
        loaded(trained(make_llama(num_hidden_layers=5)), NATIVE)


def test_recipes_that_prepare_alike_share_a_check_and_others_do_not(in_pieces, monkeypatch):
    def load(*given):
        job = one_job("model.name=model", f"optimization={NATIVE}", "hardware=cpu", *given)
        job.workload.load_task(harness := Harness(job, channel_for(job)))
        harness.load()

    save("model", trained(make_llama()))
    nearest = "precision.rounding=nearest"
    load("precision=int8", "precision.recipe=dynamic", nearest)
    load()
    assert len(in_pieces) == 1
    load("precision=int8", "precision.recipe=smooth", nearest)
    load("precision=int4", "precision.recipe=rotated", nearest)
    assert len(in_pieces) == 2
    monkeypatch.setattr("runner.backends.decoder.smoothing._divide", lambda norm, factor: None)
    with pytest.raises(UnsupportedError, match="other logits"):
        load("precision=int4", "precision.recipe=smooth")  # on other prompts


def test_answers_are_sampled_in_groups_whose_caches_fit(monkeypatch):
    ours = opened(save("model", model := trained(make_llama())))
    monkeypatch.setattr(answers, "_CACHE_BYTES", 0)
    monkeypatch.setattr(answers, "_TOKENS", 5)
    monkeypatch.setattr(answers, "_TEMPERATURE", 1e-6)
    config = model.config
    ours.parameters = 24 * 2 * 2 * config.num_key_value_heads * config.head_dim * 4  # 24 tokens
    assert answers._groups(ours, [len(row) + 5 for row in ROWS]) == [[1, 2], [0, 3]]
    for row, text in zip(ROWS, answers.answered(ours, ROWS), strict=True):
        greedy = model(torch.tensor([text[:-1]])).logits[0, len(row) - 1 :].argmax(-1)
        assert text == row + greedy.tolist()


def test_a_countdown_tells_the_share_that_is_done_and_the_time_left(monkeypatch):
    clock, said, alone = [1000.0], [], channel.Alone()
    monkeypatch.setattr(channel.time, "monotonic", lambda: clock[0])
    alone.send = lambda progress: said.append(progress)
    for _ in alone.steps("rounding", range(4)):
        clock[0] += 60
    shown = ["25%, about 3 min", "50%, about 2 min", "75%, about 60 s", "100%, about 0 s"]
    assert said == ["rounding", *(f"rounding: {text} left" for text in shown)]
    alone.countdown("writing", 400)(1)
    assert said[-1] == "writing"


@pytest.mark.parametrize(
    ("make", "settings", "is_by_layer"),
    [
        (make_llama, {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}, True),
        (make_llama, {"target_modules": "all-linear", "use_dora": True}, True),
        (make_gpt, {"target_modules": ["c_attn"], "fan_in_fan_out": True}, True),
        (MIXTURES["mixtral"], {"target_parameters": ["experts.down_proj"]}, True),
        (make_llama, {"target_modules": ["q_proj"], "init_lora_weights": "pissa"}, False),
    ],
)
@torch.no_grad()
def test_a_lora_is_merged_a_layer_at_a_time_to_pefts_logits(make, settings, is_by_layer):
    load = transformers.AutoModelForCausalLM.from_pretrained
    save("base", trained(make()).bfloat16())
    model = peft.get_peft_model(load("base", dtype=torch.float32), peft.LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn(weight.shape)
    model.eval().save_pretrained("lora")
    save("tokens", make_gpt())
    job = one_job("model.name=base", "model.adapter=lora", "model.tokenizer=tokens", "hardware=cpu")
    (source := Harness(job, channel_for(job))).merge_adapter()
    folder, ids = source.checkpoint.merged.name, torch.tensor(ROWS[:1])
    merged = load(folder, dtype=torch.float32)
    np.testing.assert_allclose(merged(ids).logits, model(ids).logits, atol=1e-3)
    assert_same_logits(original.Original(source), folder)
    shards = len(list(Path(folder).glob("*.safetensors")))
    assert shards == (merged.config.num_hidden_layers + 1 if is_by_layer else 1)


def test_a_mixture_is_smoothed_rounded_by_gptq_and_measured_by_layer(in_pieces):
    model = trained(MIXTURES["qwen3_moe"]())
    engine = loaded(model, NATIVE, "precision=int8", "precision.recipe=rotated")
    (actual,) = engine.teacher_force(ROWS[:1], [ROWS[3]])
    with torch.no_grad():
        expected = model(torch.tensor([ROWS[0] + ROWS[3][:-1]])).logits[0, len(ROWS[0]) - 1 :]
    assert np.median(np.abs(actual - expected.numpy())) < 0.05 * expected.std()
    harms, decoder = engine.layer_harms(), parts.read(model)
    assert list(harms) == layer_types.names(len(decoder.layers))
    assert all(steps[0][1] > 0 for steps in harms.values())
    float_bytes = sum(steps[-1][2] for steps in harms.values())
    assert float_bytes == sum(4 * linear.weight.numel() for linear in decoder.matrices)
