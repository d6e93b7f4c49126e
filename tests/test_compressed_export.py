"""export --format compressed-tensors, against transformers with the makers' package."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from conftest import channel_for, make_gpt, one_job, require, save
from exporting import config, names_in
from test_published import TOKENIZER, error_of, llama

from runner.__main__ import main
from runner.backends.base import open_backend
from runner.errors import RefusedError, UnsupportedError
from runner.export import compressed

pytestmark = pytest.mark.usefixtures("exports_here")
USUAL = "model.name=model hardware=cpu workload.new_tokens=4 optimization=onnx precision=int4"


def written(model, overrides):
    save("model", model, TOKENIZER)
    job = one_job(*USUAL.split(), "precision.rounding=nearest", *overrides.split())
    return job, compressed.write(job, channel_for(job), "out")


def by_the_library():
    require("compressed_tensors")
    return transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)


@pytest.mark.slow
def test_transformers_gives_the_logits_of_our_own_integers():
    layers = "+precision.layers={0.qkv:int8,1.down:float}"
    model = llama(tie_word_embeddings=True, attention_bias=True)
    job, _ = written(model, f"precision.recipe=weight_only {layers}")
    job.workload.load_task(harness := open_backend(job, channel_for(job)))
    harness.load()
    assert (
        error_of(harness.loaded, by_the_library()) < 1e-4 < 0.05 < error_of(harness.loaded, model)
    )
    saved = json.loads(Path("out/config.json").read_text())["quantization_config"]
    qkv = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
    targets = [group["targets"] for group in saved["config_groups"].values()]
    assert targets == [["Linear"], [*qkv, "lm_head"]]
    assert saved["ignore"] == ["model.layers.1.mlp.down_proj"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("Llama", {"mlp_bias": True, "tie_word_embeddings": True}),
        ("Gemma", {"head_dim": 16}),
        ("Qwen3Moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_smoothing_is_written_into_the_norms(kind, changes):
    """With a factor lost, int8 would be far from the model."""
    model = llama(kind, **changes)
    written(model, "precision=int8 precision.recipe=smooth precision.float_head=true")
    ids = torch.arange(5, 45)[None]
    with torch.no_grad():
        wanted, found = model(ids).logits, by_the_library()(ids).logits
    assert 0 < (found - wanted).abs().median() < 0.05 * wanted.std()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "overrides", "reason"),
    [
        (llama, "precision.recipe=weight_only precision.block_size=64", "160 inputs, no multiple"),
        (lambda: llama("Gemma2", head_dim=16), "precision.recipe=weight_only", "for its head"),
        (make_gpt, "precision.recipe=weight_only", "plain linear layers"),
    ],
)
def test_a_model_that_the_format_cannot_hold_is_refused(make, overrides, reason):
    with pytest.raises(UnsupportedError, match=reason):
        written(make(), overrides)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("precision.recipe=rotated", r"run `python -m runner \+experiment=best.yaml \S+=smooth`"),
        ("precision.block_size=256", "groups of up to 128"),
        ("precision=fp32", "and this is onnx fp32"),
        ("optimization=native precision=int10", "has no int10"),
        ("optimization=native precision.layers={up:int10}", "has no int10"),
        ("optimization=eager", "and this is eager int4"),
    ],
)
def test_a_setting_that_the_format_cannot_hold_is_refused_at_once(overrides, reason):
    with pytest.raises(RefusedError, match=reason):
        compressed.check_job(one_job(*USUAL.split(), *overrides.split()), Path("best.yaml"), None)


@pytest.mark.slow
def test_the_command_writes_a_checked_checkpoint(capsys, monkeypatch):
    monkeypatch.setattr("runner.system.progress._LOG_INTERVAL_S", 0)
    require("compressed_tensors")
    save("model", llama(), TOKENIZER)
    job = config(USUAL, "workload.num_beams=1")
    assert main(["export", job, "--out", "out", "--format", "compressed-tensors"]) == 0
    assert "s: check: the checkpoint in FP32 answers" in capsys.readouterr().err
    assert {"config.json", "model.safetensors", "tokenizer.json"} < set(names_in("out"))
    card = Path("out/README.md").read_text()
    assert (
        "by GPTQ" in card and "gave all the answers" in card and "cannot hold workload.num" in card
    )
