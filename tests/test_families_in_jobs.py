"""The families of test_families.py as a job loads them: checked, rounded, drafted and exported."""

import random
import shutil

import numpy as np
import pytest
import torch
from conftest import make_gpt, make_tokenizer, run_here, save, trained
from exporting import exported_here, load
from test_conversion_checks import assert_transformers_text, loaded, make_longrope
from test_families import FAMILIES, MIXTURES, NATIVE, ONNX, OPENVINO, forced, truth
from test_graph_generation import job_for
from test_speculation import decoding, generate, library

pytestmark = pytest.mark.usefixtures("exports_here")
slow = pytest.mark.slow
TEXT = random.Random(0).choices(range(5, 300), k=200)


def assert_transformers_answer(model, engine, prompt, new_tokens=12):
    """Returns the tally of the call."""
    ids, options = torch.tensor([prompt]), {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, max_new_tokens=new_tokens, **options)
    generated = generate(engine, prompt, decoding(new_tokens=new_tokens), keep_logits=True)
    assert generated.tokens == expected.sequences[:, len(prompt) :].tolist()
    np.testing.assert_allclose(generated.logits[0], torch.cat(expected.logits), atol=2e-3)
    return generated.tally


@slow
@pytest.mark.parametrize(
    ("kind", "backend"), list(zip(FAMILIES, [NATIVE, ONNX] * len(FAMILIES), strict=False))
)
def test_a_smoothed_copy_drafts_transformers_text_after_a_cached_prefix(kind, backend):
    model = trained(FAMILIES[kind]())
    engine = loaded(model, backend, "optimization.draft=int8", "optimization.prefix_cache=true")
    first, second = (assert_transformers_answer(model, engine, TEXT[:n]) for n in (70, 80))
    assert second.cached_tokens == 64
    assert first.accepted_tokens + second.accepted_tokens > 0


@slow
@pytest.mark.parametrize(("kind", "backend"), [("mixtral", NATIVE), ("qwen3_moe", ONNX)])
def test_a_mixture_in_calibrated_int4_stays_near_transformers_logits(kind, backend):
    model, lengths = trained(FAMILIES[kind]()), list(range(1, 60, 2))
    engine, expected = loaded(model, backend, "precision=int4"), truth(model, lengths)
    assert engine.observe()["quantization"] == "int4"
    error = np.abs(forced(engine.engine, lengths) - expected).mean()
    assert 0.01 < error / expected.std() < 0.7  # unrelated logits give 1.13


@pytest.mark.parametrize("backend", [NATIVE, ONNX, pytest.param(OPENVINO, marks=slow)])
def test_longrope_gives_transformers_text_before_across_and_past_its_original_length(backend):
    model = trained(make_longrope(64, 256))
    engine = loaded(model, backend)
    assert engine.limit is None
    assert_transformers_text(model, engine, 3, 57, 60, 64, 65, 100)
    assert_transformers_answer(model, engine, TEXT[:60])


@pytest.mark.parametrize(
    ("backend", "draft"),
    [(NATIVE, "int8"), *(pytest.param(ONNX, one, marks=slow) for one in ("int8", "model"))],
)
def test_neither_a_draft_nor_a_prefix_changes_an_answer_around_longropes_length(backend, draft):
    model = trained(make_longrope(100, 400))
    given = (f"optimization.draft={draft}", "optimization.draft_tokens=5")
    engine = loaded(model, backend, *given, "optimization.prefix_cache=true")
    lengths = [70, 80, 97, 150, 140, 70, 100, 101, 95]
    tallies = [assert_transformers_answer(model, engine, TEXT[:length]) for length in lengths]
    assert [tally.cached_tokens for tally in tallies] == [0, 64, 64, 0, 128, 0, 64, 0, 0]


@slow
@pytest.mark.parametrize("backend", [NATIVE, ONNX])
def test_a_step_of_a_mixture_counts_only_the_experts_that_it_reads(backend):
    model = trained(MIXTURES["mixtral"]())
    folder = save("model", model)
    given = (f"optimization={backend}", f"model.tokenizer={save('gpt', make_gpt())}")
    given += ("data.limit=4", "workload.new_tokens=4")
    one, four = (run_here(job_for(folder, *given, f"workload.batch_size={n}")) for n in (1, 4))
    experts = sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name)
    others = 4 * model.num_parameters() - experts - model.get_input_embeddings().weight.nbytes
    cache = 2 * 2 * 5 * 32 * 4  # the keys and values of two layers, within their window
    # Native pads each matrix to whole tiles.
    assert 0 <= one.metrics["step_bytes"] - (others + experts / 4 + cache) < experts / 10
    assert one.metrics["step_bytes"] + 3 * cache < four.metrics["step_bytes"] < others + experts
    assert one.metrics["bandwidth_share"] > 0


@slow
@pytest.mark.parametrize(
    ("make", "backend"), [(MIXTURES["olmoe"], NATIVE), (lambda: make_longrope(8, 256), ONNX)]
)
def test_an_export_gives_transformers_text(make, backend):
    model, tokenizer = trained(make()), make_tokenizer()
    save("model", model)
    given = (f"optimization={backend}", f"model.tokenizer={save('gpt', make_gpt())}")
    exported_here("model.name=model", "workload.new_tokens=12", *given)
    shutil.rmtree("model")
    expected = library(model, tokenizer.encode("a b"), max_new_tokens=12)
    assert load().predict(["a b"]) == [tokenizer.decode(expected, skip_special_tokens=True)]
