"""A scheme is one module and one YAML file, and owns its keys, packages and candidates."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    PROMPTS,
    edit_json,
    install_example,
    make_llama,
    one_job,
    run_here,
    save,
    trained,
)
from exporting import exported, packages
from test_graph_generation import ROWS, job_for, loaded, logits_of, rounded
from transformers import AutoTokenizer

import runner
from runner.backends import scheme_choice
from runner.backends.base import Target
from runner.config import options
from runner.errors import RefusedError
from runner.session import run_job
from runner.system import machine

pytestmark = pytest.mark.usefixtures("exports_here")
CLIPPED = ("precision=int4", "precision.recipe=clipped", "precision.clip=0.8")
FLOAT8 = """
from dataclasses import dataclass

from runner.backends.scheme import EAGER, TorchScheme


@dataclass(frozen=True)
class Float8(TorchScheme):
    keep: str | None = None

    formats = {EAGER: ("e4m3",)}
    packages = ("scipy",)

    def convert(self, model, harness):
        import torch

        class Linear8(torch.nn.Linear):
            def forward(self, x):
                return torch.nn.functional.linear(x, self.weight.to(x.dtype), self.bias)

        for name, layer in model.named_modules():
            if type(layer) is torch.nn.Linear and name != self.keep:
                layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), False)
                layer.__class__ = Linear8
"""


@pytest.fixture
def my_scheme(monkeypatch, importable):
    importable(site := install_example("my_scheme"))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    options._packages.cache_clear()
    yield
    options._packages.cache_clear()


@pytest.fixture
def float8(importable):
    """A scheme for PyTorch with a format of its own, in the user's folder."""
    files = {
        "float8_scheme.py": FLOAT8,
        "conf/scheme/float8.yaml": "_target_: float8_scheme.Float8\nkeep: null\n",
        "conf/precision/e4m3.yaml": "defaults: [fp32, _self_]\nformat: e4m3\nrecipe: float8\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    importable(Path.cwd())


def llama_and_its_clipped_copy():
    folder = save("model", model := trained(make_llama()))
    for layer in (layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)):
        for block in layer.weight.data.view(-1, 32):
            if layer is not model.lm_head:
                block.clamp_(-0.8 * block.abs().max(), 0.8 * block.abs().max())
        rounded(layer.weight, 8 if layer is model.lm_head else 4, 32)
    return folder, model


def llama_and_its_float8_copy():
    folder = save("model", model := trained(make_llama()))
    for layer in (layer for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)):
        layer.weight.data = layer.weight.to(torch.float8_e4m3fn).float()
    return folder, model


def texts_of(model, prompts, new_tokens):
    tokenizer, texts = AutoTokenizer.from_pretrained("model"), []
    for ids in (torch.tensor([tokenizer(prompt)["input_ids"]]) for prompt in prompts):
        row = model.generate(ids, max_new_tokens=new_tokens)[0, ids.shape[1] :]
        texts.append(tokenizer.decode(row, skip_special_tokens=True))
    return texts


def test_a_packages_scheme_rounds_a_jobs_weights_as_its_key_says(my_scheme):
    folder, expected = llama_and_its_clipped_copy()
    model = loaded(folder, "optimization=onnx", *CLIPPED)
    (actual,) = model.teacher_force(ROWS[:1], [ROWS[2]])
    np.testing.assert_allclose(actual, logits_of(expected, ROWS[0], ROWS[2]), atol=2e-3)
    assert model.harness.measurement.observed["recipe"] == "clipped"
    assert model.job.config()["precision"].items() >= {"clip": 0.8, "block_size": None}.items()


def test_a_scheme_in_the_users_folder_brings_a_format_to_pytorch(float8):
    folder, expected = llama_and_its_float8_copy()
    model = loaded(folder, "precision=e4m3", "precision.keep=lm_head")
    (actual,) = model.teacher_force(model.place_prompts(ROWS[:1]), [ROWS[2]])
    np.testing.assert_allclose(actual, logits_of(expected, ROWS[0], ROWS[2]), atol=1e-4)
    assert model.observe().items() >= {"quantization": "e4m3", "quantized_layers": 14}.items()
    assert "has no e4m3" in run_here(job_for(folder, "precision=e4m3", "optimization=onnx")).error


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("precision.recipe=smoth", "must be one of bitsandbytes, dynamic, published"),
        ("precision.clip=2", "precision.clip must be a number from 0 to 1"),
        ("precision.clipp=1", "Did you mean 'precision.clip'"),
        ("+precision.clipp=1", "Did you mean 'clip'"),
        ("precision.format=int3", "must be one of bf16, fp16"),
    ],
)
def test_a_name_a_key_or_a_value_that_no_scheme_has_is_refused(my_scheme, override, message):
    with pytest.raises(RefusedError, match=message):
        one_job(override)


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("precision.clip=0.5", "precision.clip is for quantized models"),
        (
            "precision=int8 precision.recipe=weight_only precision.double_quant=true",
            "precision.double_quant does not apply to int8 by weight_only",
        ),
        (
            "precision=nf4 precision.recipe=weight_only",
            "precision.recipe does not apply to nf4 by bitsandbytes",
        ),
    ],
)
def test_a_key_that_the_scheme_does_not_take_is_named(my_scheme, gpt, overrides, warning):
    result = run_here(job_for(gpt, "data.limit=1", *overrides.split()))
    assert result.status == "ok"
    assert any(warning in text for text in result.warnings)


@pytest.mark.parametrize(
    ("backend", "mode", "is_cuda", "expected"),
    [
        ("onnx", "forward", False, "int8 smooth, fp32, int8 dynamic, int8 weight_only"),
        ("onnx", "forward", True, "fp16, tf32, fp32, int8 weight_only"),
        ("onnx", "generate", True, "fp16, int8 weight_only, int4 weight_only"),
        ("eager", "generate", True, "bf16, fp16, tf32, fp32, int8 bitsandbytes, nf4"),
        ("eager", "generate", False, "fp32, bf16, fp16, int8 weight_only, nf4"),
        ("compile", "generate", False, "int8 weight_only, bf16, fp32"),
        (
            "openvino",
            "generate",
            False,
            "int8 weight_only in blocks of 64 computed in bf16, int8 smooth in blocks of 64, "
            "int8 weight_only in blocks of 32, bf16, fp32",
        ),
    ],
)
def test_a_tune_is_offered_the_schemes_settings_among_the_floats(
    backend, mode, is_cuda, expected, monkeypatch
):
    monkeypatch.setattr(machine, "has_vnni", lambda: True)
    job = one_job(f"optimization={backend}")
    settings = job.optimization.settings(job, Target(mode, is_cuda, []))
    jobs = [
        setting.applied_to(job).updated({"precision.rounding": "nearest"}) for setting in settings
    ]
    names = [" ".join(scheme_choice.describe(one, job.optimization.engine(mode))) for one in jobs]
    assert ", ".join(names) == expected


@pytest.mark.parametrize(
    ("overrides", "saved", "reason"),
    [
        ("precision=int8 precision.recipe=rotated", {}, "is for generation with"),
        ("optimization=onnx", {"model_type": "olmo"}, "this model is olmo"),
        ("optimization=ctranslate2", {"model_type": "olmo"}, "no olmo models"),
        ("", {"quantization_config": {"quant_method": "gptq"}}, "holds gptq weights"),
    ],
)
def test_what_the_configs_rule_out_is_said_with_no_torch(overrides, saved, reason, monkeypatch):
    edit_json(Path(save("model", make_llama()), "config.json"), **saved)
    Path("site").mkdir()
    Path("site/torch.py").write_text("raise SystemExit('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=os.pathsep)
    result = run_job(job_for("model", *overrides.split()), Path("job"))
    assert (result.status, reason in result.error) == ("unsupported", True), result.error


@pytest.mark.slow
def test_a_tune_tries_a_packages_scheme_and_hands_it_over(my_scheme):
    folder, expected = llama_and_its_clipped_copy()
    given = (f"model.name={folder}", "optimization=onnx", "precision=int4", "precision.clip=0.8")
    given += ("workload.batch_size=1", "workload.new_tokens=5", "workload.fixed_length=true")
    given += ("workload.min_agreement=0.01", "data.limit=32", "timing.processes=2", "hardware=cpu")
    given += ("timing.runs=2", "timing.warmup=0")
    job = one_job("workload=tune", *given)
    settings = job.optimization.settings(job, Target("generate", False, []))
    assert [s.recipe for s in settings if s.precision == "int4"] == ["clipped", "smooth"]
    result = run_here(one_job("workload=tune", *given, "precision.recipe=clipped"))
    # Its blocks have that size whether or not the winner names it.
    assert result.facts.winner.replace(" in blocks of 32", "").startswith(
        "onnx int4 clipped clip=0.8"
    )
    with runner.load("job/best.yaml") as predict:
        assert predict(PROMPTS[:3]) == texts_of(expected, PROMPTS[:3], 5)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["my_scheme", "float8"])
def test_an_export_holds_its_scheme_and_asks_for_its_packages(scheme, request):
    request.getfixturevalue(scheme)
    if scheme == "float8":
        folder, expected = llama_and_its_float8_copy()
        given = ("precision=e4m3", "precision.keep=lm_head")
    else:
        (folder, expected), given = llama_and_its_clipped_copy(), ("optimization=onnx", *CLIPPED)
    texts = texts_of(expected, PROMPTS[:3], 5)  # the export removes the model's folder
    model = exported(f"model.name={folder}", *given, "workload.new_tokens=5")
    assert model.predict(PROMPTS[:3]) == texts
    assert ({"torch", "scipy"} <= packages()) == (scheme == "float8")
    assert "bitsandbytes" not in packages()
