"""A draft and a prefix cache change how long an answer takes, and never the answer."""

import dataclasses
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    agree,
    channel_for,
    make_gpt,
    make_llama,
    make_tokenizer,
    one_job,
    run_here,
    save,
    trained,
)
from exporting import exported_here, load

import runner
from runner.backends.base import Decoding, open_backend
from runner.backends.speculation import drafts
from runner.backends.speculation.length import Costs, Length
from runner.errors import JobError
from runner.models.protocols import ignore_step
from runner.workloads import gate

pytestmark = pytest.mark.usefixtures("exports_here")
ONNX, EAGER, COMPILE = "optimization=onnx", "optimization=eager", "optimization=compile"
NATIVE = "optimization=native"
both = pytest.mark.parametrize("backend", [ONNX, EAGER])
ROWS = [[7, 30, 200, 41, 9, 9, 120, 7, 30, 200], [5]]
LIMIT = 20
ONCE = ("hardware=cpu", "timing.runs=1", "timing.warmup=0")


def repetitive():
    """Its texts repeat in part, so a lookup is right at times. Its positions end soon."""
    return make_gpt(initializer_range=0.1, n_positions=256).eval()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The target, and a model that is near it, with a padded vocabulary and fewer positions."""
    folder, near = tmp_path_factory.mktemp("models"), repetitive()
    for weight in near.parameters():
        weight.data += 0.01 * torch.randn(weight.shape)
    near.resize_token_embeddings(328, mean_resizing=False)
    near.transformer.wpe.weight.data = near.transformer.wpe.weight.data[:26].clone()
    near.config.n_positions = 26
    return {"target": save(folder / "target", repetitive()), "near": save(folder / "near", near)}


def loaded(model, *overrides):
    job = one_job(f"model.name={model}", "hardware=cpu", *overrides)
    job.workload.load_task(harness := open_backend(job, channel_for(job)))
    harness.load()
    return harness.loaded


def with_draft(models, backend, draft, *overrides):
    given = [backend, f"optimization.draft={models.get(draft, draft)}", *overrides]
    return loaded(models["target"], *given)


def decoding(**changes):
    return dataclasses.replace(Decoding(LIMIT, False, 1, False, None, None, None), **changes)


def generate(engine, row, settings, keep_logits=False):
    return engine.generate(engine.place_prompts([row]), settings, ignore_step, keep_logits)


def library(model, row, **arguments):
    ids = torch.tensor([row])
    text = model.generate(ids, attention_mask=torch.ones_like(ids), **arguments)
    return text[0, len(row) :].tolist()


def settings_that_bite(text, tokenizer):
    """Each changes this text in its middle, where a pass holds several tokens."""
    return [
        {},
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 3},
        {"bad_words_ids": [text[6:8]], "suppress_tokens": [text[-1]]},
        {"sequence_bias": [[[text[5], 1], 50.0]]},
        {"sequence_bias": [[[1], 50.0]], "min_new_tokens": 7},
        {"forced_eos_token_id": 1, "begin_suppress_tokens": [text[0]]},
        {"stop_strings": [tokenizer.decode(text[:12]).strip("\ufffd")[-2:]]},
    ]


def check_texts(engine, model, more_settings=()):
    tallies, tokenizer = [], engine.harness.tokenizer
    for row in ROWS:
        plain = library(model, row, max_new_tokens=LIMIT)
        for settings in [*settings_that_bite(plain, tokenizer), *more_settings]:
            generated = generate(engine, row, decoding(settings=settings))
            expected = library(model, row, max_new_tokens=LIMIT, tokenizer=tokenizer, **settings)
            assert generated.tokens == [expected], settings
            tallies.append(generated.tally)
    assert 0 < sum(t.accepted_tokens for t in tallies) < sum(t.drafted_tokens for t in tallies)


@pytest.mark.parametrize(
    ("backend", "draft", "length"),
    [
        *((ONNX, "lookup", "null"), (ONNX, "int4", "null"), (ONNX, "near", 5)),
        *((NATIVE, "lookup", "null"), (NATIVE, "int4", "null"), (NATIVE, "near", 5)),
        *((EAGER, "lookup", 4), (EAGER, "near", 3), (EAGER, "int4", 3)),
    ],
)
def test_greedy_search_gives_the_targets_text_under_every_setting(models, backend, draft, length):
    engine = with_draft(models, backend, draft, f"optimization.draft_tokens={length}")
    only_in_transformers = [{"exponential_decay_length_penalty": (4, 1.6)}]
    check_texts(engine, repetitive(), only_in_transformers if backend == EAGER else ())


@pytest.mark.parametrize("backend", [ONNX, NATIVE, EAGER])
def test_a_copy_drafts_in_the_targets_cache_past_a_sliding_window(backend):
    model = trained(make_llama("Mistral", sliding_window=4))
    given = (backend, "optimization.draft=int8", f"model.tokenizer={save('gpt', make_gpt())}")
    engine = loaded(save("model", model), *given)
    assert engine.harness.draft.loaded.owner is engine
    generated = generate(engine, ROWS[0], decoding(), keep_logits=True)
    (text,) = generated.tokens
    assert text == library(model, ROWS[0], max_new_tokens=LIMIT)
    assert generated.tally.accepted_tokens > LIMIT / 2
    expected = model(torch.tensor([ROWS[0] + text[:-1]])).logits[0, len(ROWS[0]) - 1 :].detach()
    for logits in (generated.logits[0], engine.teacher_force(ROWS[:1], [text])[0]):
        np.testing.assert_allclose(logits, expected, atol=1e-3)


@both
def test_any_limit_holds_up_to_the_last_position(models, backend):
    engine = with_draft(models, backend, "lookup", "optimization.draft_tokens=8")
    for limit in (1, 2, 3, 9):
        row = (ROWS[0] * 30)[: 256 - limit]
        expected = library(repetitive(), row, max_new_tokens=limit)
        assert generate(engine, row, decoding(new_tokens=limit)).tokens == [expected]


@pytest.mark.parametrize(("backend", "draft"), [(ONNX, "lookup"), (ONNX, "near"), (EAGER, "near")])
def test_each_seed_samples_the_text_that_transformers_samples_with_no_draft(models, backend, draft):
    """That shows more than a count would: the distributions are equal, draw by draw."""
    engine, model = with_draft(models, backend, draft, "optimization.draft_tokens=3"), repetitive()
    keys = {"do_sample": True, "top_k": 5, "top_p": 0.9, "temperature": 0.4}
    settings, texts, tallies = {"repetition_penalty": 1.05}, set(), []
    for seed in range(10):
        torch.manual_seed(seed)
        expected = library(model, ROWS[0], max_new_tokens=12, **keys, **settings)
        engine.seed(seed)
        generated = generate(engine, ROWS[0], decoding(new_tokens=12, **keys, settings=settings))
        assert generated.tokens == [expected]
        texts.add(tuple(expected))
        tallies.append(generated.tally)
    assert len(texts) > 5
    assert 0 < sum(t.accepted_tokens for t in tallies) < sum(t.drafted_tokens for t in tallies)


def test_a_lookup_finds_the_latest_of_the_longest_matches():
    draw = random.Random(0)
    for _ in range(300):
        ids = draw.choices(range(3), k=draw.randint(1, 14))
        found = [
            (length, after)
            for after in range(1, len(ids))
            for length in range(1, after + 1)
            if ids[after - length : after] == ids[-length:]
        ]
        assert drafts.longest_match(ids)[::-1] == max(found, default=(0, 0))


def steps_for(answer, prompt, costs):
    """What a lookup makes this answer cost, in plain steps."""
    draft, ids, steps = drafts.Lookup(Length(costs, 0, None)), list(prompt), 0.0
    while rest := answer[len(ids) - len(prompt) :]:
        proposed = draft.propose(ids, min(15, len(rest) - 1))
        kept = next((i for i, token in enumerate(proposed) if token != rest[i]), len(proposed))
        steps += 1 + bool(proposed) * costs.checking + len(proposed) * costs.token
        ids += rest[: kept + 1]
        draft.learn(len(proposed), rest[: kept + 1])
    return steps


@pytest.mark.parametrize("costs", [Costs(0.2, 0.08), Costs(0.15, 0.2), Costs(1.0, 0.06)])
def test_a_lookup_costs_little_where_it_misleads_and_gains_where_the_answer_quotes(costs):
    prompt = list(range(100))
    assert steps_for(list(range(1000, 1200)), prompt, costs) == 200
    # Every third token completes a match whose sequel is wrong.
    misleading = [token for n in range(66) for token in (n, n + 1, 1000 + n)]
    assert steps_for(misleading, prompt, costs) < 1.03 * len(misleading)
    assert steps_for(prompt, prompt, costs) < 50


@both
def test_a_model_that_is_always_wrong_is_given_up(models, backend):
    engine = with_draft(models, backend, save("far", make_gpt(seed=1, n_embd=32, n_layer=1)))
    generated = generate(engine, ROWS[0], decoding(new_tokens=100))
    assert len(generated.tokens[0]) == 100
    assert 0 < generated.tally.drafted_tokens < 30


def job_result(models, *overrides):
    return run_here(one_job(f"model.name={models['target']}", *ONCE, *overrides))


def test_a_draft_is_timed_on_natural_answers_and_its_share_has_an_interval(models):
    ends = f"model.generation_config.eos_token_id={list(range(1, 60))}".replace(" ", "")
    given = (ends, "data.limit=6", "workload.new_tokens=16")
    natural = job_result(models, *given, "workload.fixed_length=false")
    drafted = job_result(models, *given, f"optimization.draft={models['near']}")
    itself = job_result(models, *given, f"optimization.draft={models['target']}")
    assert drafted.outputs == itself.outputs == natural.outputs
    assert drafted.metrics["output_tokens"] == natural.metrics["output_tokens"] < 6 * 16
    metrics = itself.metrics
    assert metrics["accepted_share_low"] < metrics["accepted_share"] == 1
    assert metrics["tokens_per_step"] == metrics["output_tokens"] / sum(itself.samples["steps"][0])
    assert metrics["tokens_per_step"] > 1
    assert metrics["weights_bytes"] == 2 * natural.metrics["weights_bytes"]
    assert "bandwidth_share" not in metrics
    assert "accepted_share" not in natural.metrics


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("optimization.draft=lookup workload.batch_size=2", "one prompt at a time"),
        ("optimization.prefix_cache=true workload.batch_size=2", "one prompt at a time"),
        ("optimization.draft=lookup workload.num_beams=2", "no beam search"),
        ("optimization.draft=lookup workload.fixed_length=true", "held past its end"),
        ("optimization.draft=lookup workload.input_tokens=8", "no natural answer"),
        ("optimization.draft=lookup workload=pipeline", "pipeline"),
        ("optimization.prefix_cache=true workload=batch_search", "no batch"),
        ("optimization.draft=lookup workload=forward", "for text generation"),
        ("optimization.draft=lookup workload=encoder model.name={bert}", "for text generation"),
        ("optimization.draft=lookup model.name={t5}", "has an encoder"),
        ("optimization.draft={t5}", "no causal model"),
        ("optimization.draft=lokup", "Did you mean 'lookup'?"),
        ("optimization.draft=other", "another vocabulary"),
        ("optimization.draft=int8 precision=int8", "no smaller"),
    ],
)
def test_what_cannot_run_is_unsupported_with_its_reason(models, bert, t5, overrides, reason):
    if "other" in overrides:
        save("other", make_gpt(), make_tokenizer(300))
    result = job_result(models, *overrides.format(bert=bert, t5=t5).split())
    assert result.status == "unsupported"
    assert reason in result.error


def test_a_fault_of_the_draft_names_its_key(models):
    Path("empty").mkdir()
    with pytest.raises(JobError, match=r"^For optimization\.draft: "):
        with_draft(models, EAGER, "empty")


def check_prefix_cache(engine):
    """The logits are those of a first call to the last bit, whatever came before."""
    draw = random.Random(0)
    system, other = (draw.choices(range(2, 320), k=140) for _ in range(2))
    prompts = [[*system, 5, 6], system[:128], system + other[:90], system[:70] + other, other]
    prompts += [other, other[:129], [9]]
    alone = []
    for prompt in prompts:
        engine.forget_prefix(kept=0)
        alone.append(generate(engine, prompt, decoding(new_tokens=6), keep_logits=True))
    in_turn = [generate(engine, p, decoding(new_tokens=6), keep_logits=True) for p in prompts]
    assert [one.tally.cached_tokens for one in in_turn] == [0, 64, 128, 64, 0, 128, 128, 0]
    for prompt, first, later in zip(prompts, alone, in_turn, strict=True):
        assert first.tally.cached_tokens == 0
        assert later.tokens == [library(repetitive(), prompt, max_new_tokens=6)]
        np.testing.assert_array_equal(later.logits[0], first.logits[0])


@pytest.mark.parametrize(
    ("backend", "draft"), [(ONNX, "null"), (ONNX, "int4"), (NATIVE, "int4"), (EAGER, "null")]
)
def test_no_earlier_prompt_changes_an_answer(models, backend, draft):
    check_prefix_cache(with_draft(models, backend, draft, "optimization.prefix_cache=true"))


@pytest.mark.parametrize(
    ("endings", "hits"), [("a", [0, 0]), ("aa", [0] * 4), ("ab", [64] * 4), ("aab", [64] * 6)]
)
def test_a_shared_system_prompt_is_a_hit_and_a_repeat_is_none(models, endings, hits):
    """Each prompt has over 128 tokens, and different ones share between 64 and 128."""
    rows = [json.dumps({"prompt": "# " * 40 + f"{ending}%" * 40}) for ending in endings]
    Path("prompts.jsonl").write_text("\n".join(rows))
    given = ("optimization.prefix_cache=true", "data.path=prompts.jsonl", "workload.new_tokens=2")
    job = one_job(f"model.name={models['target']}", "hardware=cpu", *given)
    result = run_here(job.updated({"timing.runs": 2, "timing.warmup": 1}))
    assert result.samples["cached_tokens"] == [hits]
    assert result.metrics["cached_share"] == sum(hits) / 2 / result.metrics["input_tokens"]
    assert any("no hit" in warning for warning in result.warnings) == (not any(hits))


@pytest.mark.slow
def test_compiled_steps_and_eager_passes_share_one_cache(models):
    engine = with_draft(models, COMPILE, "lookup", "optimization.prefix_cache=true")
    engine.costs = Costs(0, 0)
    check_texts(engine, repetitive())
    check_prefix_cache(engine)
    assert engine.observe()["compiled_graphs"] == 1


def test_only_rounding_passes_an_exact_match_of_one(models):
    given = (ONNX, "workload.min_exact_match=1", "data.limit=5", "workload.new_tokens=8")
    drafted = agree(models["target"], models["target"], *given, "optimization.draft=int4")
    assert (drafted.metrics["gate_passed"], drafted.metrics["exact_match_rate"]) == (1, 1)
    assert "only by rounding" in drafted.facts.conclusion
    assert 0 < drafted.metrics["candidate.accepted_share"] <= 1
    lossy = agree(models["target"], models["target"], *given, "precision=int4")
    assert lossy.metrics["gate_passed"] == 0


@pytest.mark.parametrize(
    ("matches", "count", "bound", "passed", "needed"),
    [(29, 29, 0.95, True, None), (28, 28, 0.95, False, 29), (90, 100, 0.95, False, None)],
)
def test_exact_matches_need_evidence_as_agreement_does(matches, count, bound, passed, needed):
    metrics = {"top1_agreement": 1.0, "exact_match_rate": matches / count, "compared_items": count}
    verdict = gate.judge_all(metrics, {"top1_agreement": 0.5, "exact_match_rate": bound})
    assert (verdict.passed, verdict.needed) == (passed, needed)
    assert passed or verdict.metric == "exact_match_rate"


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "draft"), [(ONNX, "int4"), (NATIVE, "int4"), (EAGER, "near")])
def test_an_export_holds_its_draft(models, backend, draft):
    for name, folder in models.items():
        shutil.copytree(folder, name)
    given = (backend, f"optimization.draft={draft}", "optimization.prefix_cache=true")
    exported_here("model.name=target", "workload.new_tokens=8", *given)
    for name in models:
        shutil.rmtree(name)
    model, tokenizer = load(), make_tokenizer()
    expected = library(repetitive(), tokenizer.encode("a b a b"), max_new_tokens=8)
    assert model.predict(["a b a b"]) == [tokenizer.decode(expected)]
    engine = model._model_impl._engine.harness.loaded
    assert generate(engine, ROWS[0], decoding()).tally.accepted_tokens > 0
    assert str(Path.cwd()) not in Path("moved/settings.json").read_text()


@pytest.mark.slow
def test_a_tune_for_the_same_answers_tries_each_draft(models):
    given = (ONNX, "precision=fp32", "workload.batch_size=1", "workload.min_exact_match=1")
    given += ("workload=tune", "workload.new_tokens=8", "data.limit=12", "timing.processes=1")
    result = job_result(models, *given, "hardware.threads=1")
    tried = {trial["candidate"] for trial in result.trials if "speedup" in trial}
    for draft in ("lookup", "int8", "int4"):
        assert f"onnx fp32 draft={draft}, batch 1, 1 thread" in tried
    assert (result.metrics["gate_passed"], result.metrics["exact_match_rate"]) == (1, 1)


@pytest.mark.slow
def test_a_given_draft_goes_into_the_best_yaml_and_runner_load_uses_it(models, monkeypatch):
    shutil.copytree(models["near"], "near")
    given = (EAGER, "precision=fp32", "optimization.draft=near", "optimization.prefix_cache=true")
    given += ("workload=tune", "workload.new_tokens=8", "data.limit=12", "timing.processes=1")
    result = job_result(models, *given, "workload.min_exact_match=1")
    assert "draft=near prefix_cache=True, batch 1" in result.facts.winner
    best, tokenizer = Path("job/best.yaml").absolute(), make_tokenizer()
    monkeypatch.chdir("job")
    with runner.load(best) as predict:
        assert predict.job.optimization.draft == str(best.parent.with_name("near"))
        expected = library(repetitive(), tokenizer.encode("a b a b"), max_new_tokens=8)
        assert predict(["a b a b"] * 2) == [tokenizer.decode(expected)] * 2
