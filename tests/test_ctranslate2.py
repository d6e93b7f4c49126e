"""What is particular to CTranslate2. test_contract.py holds the rules of every back end."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    QUICK,
    agree,
    edit_json,
    make_bart,
    make_gpt,
    make_llama,
    make_t5,
    make_tokenizer,
    one_job,
    predict,
    run_here,
    save,
)

from runner.errors import UnsupportedError

ctranslate2 = pytest.importorskip("ctranslate2")
pytestmark = pytest.mark.usefixtures("exports_here")
CT2 = "optimization=ctranslate2"


def run(model, *overrides):
    return run_here(one_job(f"model.name={model}", "hardware=cpu", *QUICK, *overrides))


def prompts_file(*prompts):
    Path("prompts.txt").write_text("\n".join(prompts))
    return "data.path=prompts.txt"


@pytest.mark.parametrize("kind", ["gpt", "t5"])
@pytest.mark.parametrize("fixed", ["true", "false"])
def test_tokens_are_counted_as_eager_counts_them(kind, fixed, request):
    model = shutil.copytree(request.getfixturevalue(kind), "model")
    edit_json(Path(model, "generation_config.json"), eos_token_id=list(range(1, 320, 4)))
    given = (prompts_file("#", *PROMPTS[:7]), "workload.batch_size=4", "workload.new_tokens=6")
    given += (f"workload.fixed_length={fixed}",)
    eager, converted = run(model, *given), run(model, *given, CT2)
    assert (converted.error, converted.outputs) == (None, eager.outputs)
    for name in ("input_tokens", "output_tokens"):
        assert converted.samples[name] == eager.samples[name]
    assert (converted.metrics["output_tokens"] == 48) == (fixed == "true")


@pytest.mark.parametrize("kind", ["gpt", "t5"])
def test_the_first_token_and_the_later_steps_add_up_to_the_call_on_uneven_prompts(kind, request):
    model = request.getfixturevalue(kind)
    given = (prompts_file("#", "a b", PROMPTS[0]), "workload.batch_size=3", "workload.new_tokens=5")
    samples = {name: lists[0][0] for name, lists in run(model, CT2, *given).samples.items()}
    assert samples["ttft_ms"] + 4 * samples["inter_token_ms"] == pytest.approx(
        samples["latency_ms"]
    )
    assert "ttft_ms" not in run(model, CT2, "workload.num_beams=2", "data.limit=1").metrics


@pytest.mark.parametrize("kind", ["gpt", "t5"])
@pytest.mark.parametrize("prompts", [("#", "a b", PROMPTS[0]), PROMPTS[:3]])
def test_teacher_forcing_gives_eagers_figures_against_another_model(kind, prompts, request):
    baseline = request.getfixturevalue(kind)
    other = getattr(
        transformers, transformers.AutoConfig.from_pretrained(baseline).architectures[0]
    )
    other = other.from_pretrained(baseline)
    other.lm_head.weight.data[::2] *= 0.7
    save("other", other, transformers.AutoTokenizer.from_pretrained(baseline))
    given = (prompts_file(*prompts), "workload.batch_size=3", "workload.new_tokens=8")
    eager, converted = (agree("other", baseline, *given, how) for how in ("seed=42", CT2))
    assert eager.metrics["kl_mean"] > 0.01
    for ours, theirs in zip(converted.outputs, eager.outputs, strict=True):
        near = {"kl_mean": 1e-4, "expected_misses": 1e-2}
        assert ours == theirs | {k: pytest.approx(theirs[k], rel=1e-2, abs=near[k]) for k in near}


def test_a_forced_first_token_is_generated_and_counted():
    model = save(Path("model"), make_bart(), make_tokenizer(pad_token="<pad>"))
    edit_json(model / "generation_config.json", forced_bos_token_id=77)
    metrics = agree(model, model, CT2, "data.limit=4", "workload.new_tokens=5").metrics
    assert (metrics["exact_match_rate"], metrics["top1_agreement"]) == (1, 1)
    assert metrics["kl_mean"] < 1e-6


def test_int8_is_read_back_shares_the_conversion_of_fp32_and_is_the_stock_converters():
    model = save("model", make_llama(), make_tokenizer(bos_token="<pad>", unk_token="<pad>"))
    fp32, int8 = (run(model, CT2, f"precision={name}", "data.limit=2") for name in ("fp32", "int8"))
    assert (fp32.observed["compute_type"], int8.observed["compute_type"]) == (
        "float32",
        "int8_float32",
    )
    assert ("export_s" in fp32.metrics, "export_s" in int8.metrics) == (True, False)
    assert fp32.metrics["weights_bytes"] == pytest.approx(
        4 * make_llama().num_parameters(), rel=0.01
    )
    assert 0.25 < int8.metrics["weights_bytes"] / fp32.metrics["weights_bytes"] < 0.27
    assert int8.metrics["quantized_share"] > 0.99
    ctranslate2.converters.TransformersConverter(model).convert("stock", quantization="int8")
    stock, tokenizer = ctranslate2.Generator("stock"), make_tokenizer()
    for output in int8.outputs:
        lengths = {"min_length": 4, "max_length": 4, "include_prompt_in_result": False}
        (row,) = stock.generate_batch([tokenizer.tokenize(output["prompt"])], **lengths)
        assert output["output"] == tokenizer.decode(row.sequences_ids[0], skip_special_tokens=True)


def test_sampling_follows_the_seed_and_from_the_top_token_is_greedy(gpt):
    def texts(*overrides):
        return run(gpt, CT2, "data.limit=8", *overrides).outputs

    assert texts("workload.do_sample=true", "workload.top_k=1") == texts()
    sample = ("workload.do_sample=true", "workload.temperature=3")
    assert texts() != texts(*sample) == texts(*sample, "timing.runs=3") != texts(*sample, "seed=1")


@pytest.mark.parametrize("make", [make_gpt, make_bart, make_t5])
def test_an_empty_prompt_gets_eagers_text(make):
    model = save("model", make(), make_tokenizer(pad_token="<pad>"))
    given = (f"model.name={model}", "hardware=cpu", "workload.batch_size=3", *QUICK)
    texts = ["", "</s>", "a fine day"]
    expected = predict(one_job(*given), texts)
    assert predict(one_job(*given, CT2), texts) == expected
    assert expected[0]


@pytest.mark.parametrize(
    ("model", "overrides", "reason"),
    [
        (make_gpt, "precision=bf16", "no bfloat16 on cpu"),
        (make_gpt, "precision=nf4", "has no nf4"),
        (make_gpt, "precision=int8 precision.recipe=smooth", "precision.recipe"),
        (make_gpt, "optimization.attention=math", "its own attention"),
        (make_gpt, "workload=pipeline", "transformers model"),
        (lambda: make_llama("Olmo"), "", "no olmo models"),
        (lambda: make_gpt(scale_attn_by_inverse_layer_idx=True), "", "inverse_layer_idx=True"),
    ],
)
def test_what_it_cannot_do_is_unsupported_with_the_reason(model, overrides, reason):
    result = run(save("model", model()), CT2, *overrides.split())
    assert (result.status, reason in result.error) == ("unsupported", True)


@pytest.mark.parametrize(
    ("kind", "engine", "method"),
    [("gpt", "Generator", "generate_batch"), ("t5", "Translator", "translate_batch")],
)
def test_a_prediction_leaves_no_callback_to_abort_the_exit(
    kind, engine, method, request, monkeypatch
):
    callbacks, real = [], getattr(getattr(ctranslate2, engine), method)

    def recorded(*arguments, **options):
        callbacks.append(options.get("callback"))
        return real(*arguments, **options)

    monkeypatch.setattr(getattr(ctranslate2, engine), method, recorded)
    given = (f"model.name={request.getfixturevalue(kind)}", "hardware=cpu", *QUICK)
    assert predict(one_job(*given, CT2), PROMPTS[:2]) == predict(one_job(*given), PROMPTS[:2])
    assert set(callbacks) == {None}


def test_a_pad_token_in_a_source_is_refused_where_it_takes_no_position():
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.M2M100Config(**sizes, encoder_layers=1, decoder_layers=1, init_std=0.5)
    model = save("m2m", transformers.M2M100ForConditionalGeneration(config))
    eager, converted = (
        one_job(f"model.name={model}", "hardware=cpu", "workload.new_tokens=12", how)
        for how in ("optimization=eager", CT2)
    )
    assert predict(converted, PROMPTS[:2]) == predict(eager, PROMPTS[:2])
    pad = make_tokenizer().convert_ids_to_tokens(config.pad_token_id)
    with pytest.raises(UnsupportedError, match=f"A prompt holds {pad}"):
        predict(converted, [f"{pad} {PROMPTS[0]}"])
