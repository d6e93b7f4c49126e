"""Which task a checkpoint gets, and what agreement means for classifiers and entities."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import (
    agree,
    make_bert,
    make_gpt,
    make_llama,
    make_wordpiece,
    one_job,
    predict,
    run_here,
    save,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

from runner.errors import JobError, RefusedError
from runner.inputs.reader import Reader
from runner.job import Data, Job, Model
from runner.models.files import Files
from runner.reporting import tables
from runner.tasks import selection
from runner.tasks.base import Side
from runner.tasks.text_classification import TextClassification

QUICK = ("hardware=cpu", "timing.runs=1", "timing.warmup=0", "data.limit=4")
GATE = ("workload.min_agreement=0.99", "data.limit=40")


def run(model, *overrides):
    return run_here(one_job(f"model.name={model}", "workload=encoder", *QUICK, *overrides))


@pytest.mark.parametrize("head", ["MultipleChoice", "NextSentencePrediction"])
@pytest.mark.parametrize("workload", ["encoder", "agreement", "tune"])
def test_a_head_that_no_task_runs_is_refused_by_name(head, workload):
    result = run(save("model", make_bert(head=head)), f"workload={workload}")
    assert (result.status, f"BertFor{head}" in result.error) == ("unsupported", True)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        (lambda: make_bert(head="MaskedLM"), ()),
        (make_gpt, ()),
        (make_bert, ("task=feature-extraction",)),
    ],
)
def test_a_model_that_runs_as_an_embedder_says_which_head_it_left(model, overrides):
    result = run(save("model", model := model()), *overrides)
    expected = f"feature-extraction ({type(model).__name__} without its head)"
    assert ["task", expected] in tables.detail(result).rows


def test_a_head_that_the_config_does_not_name_is_not_dropped_in_silence():
    save("model", model := make_bert())
    model.config.architectures = ["BertModel"]
    model.config.save_pretrained("model")
    assert "classifier.weight" in run("model").warnings[0]


def test_a_task_or_workload_that_the_model_was_not_saved_for_is_unsupported(bert, t5):
    for result, hint in (
        (run(bert, "task=token-classification"), "task=auto"),
        (run(t5), "workload=generation"),
        (run(bert, "workload=generation"), "workload=encoder"),
        (agree(bert, save("base", make_bert().bert)), "baseline's task is feature-extraction"),
    ):
        assert (result.status, hint in result.error) == ("unsupported", True)


def test_a_key_that_the_task_cannot_use_is_an_error(bert):
    assert "Unset task.prefix" in run(bert, "task.prefix=query: ").error
    for overrides, message in (
        ("task=text-classification task.prefix=a", "Unknown key 'task.prefix'"),
        ("task.prefx=a", "Did you mean 'prefix'"),
        ("task.normalize=maybe", "true or false"),
        ("task=ner", "token-classification"),
        ("task.name=text-generation", "use task=text-generation"),
    ):
        with pytest.raises(RefusedError, match=message):
            one_job(*overrides.split())
    assert one_job("task.prefix=query: ").task["prefix"] == "query: "


def test_another_projects_tasks_are_not_imported_and_a_job_made_in_code_has_a_task(bert):
    Path("conf/task").mkdir(parents=True)
    Path("conf/task/train.yaml").write_text("_target_: no_such_module.Train\n")
    assert run(bert).status == "ok"
    job = Job(one_job().workload, Model(str(bert)))
    assert selection.task_for(job, Files(job.model)).name == "text-classification"


def scorer(name, scale, problem=None):
    """One logit, which is always negative."""
    model = make_bert(id2label={0: "score"}, problem_type=problem)
    model.classifier.weight.data *= scale
    model.classifier.bias.data -= 5 if not scale else 50
    return save(name, model)


@pytest.mark.parametrize("problem", [None, "regression"])
@pytest.mark.parametrize(("scale", "agreement"), [(-1, 0), (0, 0), (1, 1), (0.5, 1)])
def test_scorers_agree_only_where_they_rank_alike(problem, scale, agreement):
    old, new = scorer("old", 1, problem), scorer("new", scale, problem)
    if problem and scale == 0.5:  # a regression head's answer is the score itself
        agreement = 0
    for sides in ((old, new), (new, old)):
        metrics = agree(*sides, *GATE).metrics
        assert (metrics["top1_agreement"], metrics["gate_passed"]) == (agreement, scale == 1)


def test_a_speech_model_is_refused_by_name():
    transformers.Speech2TextConfig(
        architectures=["Speech2TextForConditionalGeneration"]
    ).save_pretrained("m")
    assert "No task runs the head of Speech2TextFor" in run("m").error


@pytest.fixture
def span_task(importable):
    Path("conf/task").mkdir(parents=True)
    Path("conf/task/span.yaml").write_text("_target_: span_task.Span\nname: span\n")
    Path("span_task.py").write_text(
        "from runner.tasks.base import EncoderTask\n"
        "class Span(EncoderTask):\n"
        "    head = 'QuestionAnswering'\n"
        "    def compare(self, baseline, candidate): return 1 / 0\n"
    )
    importable(Path.cwd())
    return save(
        "model",
        make_bert(head="QuestionAnswering", id2label={0: "start", 1: "end"}),
        make_wordpiece(),
    )


@pytest.mark.parametrize("backend", ["eager", "onnx"])
def test_a_plug_ins_task_gets_both_logits_of_a_span(span_task, backend, exports_here):
    given = ("workload=encoder", "task=span", f"model.name={span_task}", "hardware=cpu")
    (actual,) = predict(one_job(*given, f"optimization={backend}"), ["the train"])
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(span_task)
    output = model(**make_wordpiece()("the train", return_tensors="pt"))
    expected = torch.cat([output.start_logits, output.end_logits]).T.detach()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_an_error_in_a_plug_ins_compare_leaves_its_traceback_in_the_log(span_task):
    result = agree(span_task, span_task, "task=span", "data.limit=2")
    assert (result.status, result.error) == ("failed", "ZeroDivisionError: division by zero")
    assert "span_task.py" in Path("job/worker.log").read_text()


def test_a_baseline_with_one_label_for_every_text_is_flagged():
    model = make_bert()
    model.classifier.bias.data[0] = 100
    assert "a constant model would agree" in " ".join(agree(save("m", model), "m", *GATE).warnings)


def test_two_constant_scorers_pass_no_gate():
    result = agree(scorer("old", 0), scorer("new", 0), *GATE)
    assert (result.status, "same score" in result.error) == ("unsupported", True)


@given(st.permutations(range(12)))
def test_with_no_near_ties_the_share_of_pairs_is_kendalls(order):
    facts = {"head": "multi_label", "labels": ["score"]}
    sides = [Side(facts, np.array(s, "f4")[:, None] + 1) for s in (range(12), order)]
    comparison = TextClassification("", "").compare(*sides)
    tau = scipy_stats.kendalltau(range(12), order).statistic
    assert comparison.metrics["top1_agreement"] == pytest.approx((1 + tau) / 2)


def tagger(name, seed=0, labels=("O", "B-PER", "I-PER", "LOC", "S-ORG")):
    model = make_bert(seed, "TokenClassification", id2label=dict(enumerate(labels)))
    return save(name, model, make_wordpiece())


def entities(model, texts, **options):
    options |= {"aggregation_strategy": "simple", "device": "cpu"}
    return transformers.pipeline("ner", model, **options)(texts)


def test_entities_agree_by_those_that_both_find_among_those_that_either_finds():
    old, new = tagger("old"), transformers.AutoModelForTokenClassification.from_pretrained("old")
    new.classifier.bias.data[1] += 0.5
    texts = [record.text for record in Reader(Data(limit=20), "entities.txt")]
    first, second = (
        {(i, e["entity_group"], e["start"], e["end"]) for i, row in enumerate(rows) for e in row}
        for rows in (entities(old, texts), entities(save("new", new, make_wordpiece()), texts))
    )
    result = agree("new", old, "data.limit=20")
    assert 0 < result.metrics["top1_agreement"] == len(first & second) / len(first | second) < 1
    assert [row["prompt"] for row in result.outputs] == [
        texts[index] for index in sorted({entity[0] for entity in first ^ second})
    ]
    assert ["entities", "", f"{len(first | second):,}", ""] in tables.detail(result).rows


def test_taggers_that_name_their_groups_differently_are_refused_or_flagged():
    old = tagger("old")
    numbered = tagger("numbered", labels=[f"LABEL_{index}" for index in range(5)])
    assert "same id2label" in agree(numbered, old, "data.limit=2").error
    renamed = tagger("renamed", labels=("O", "B-PER", "I-PER", "PLACE", "S-ORG"))
    assert "the candidate ORG, PER, PLACE" in " ".join(agree(renamed, old, "data.limit=2").warnings)


def test_texts_with_no_entity_pass_no_gate():
    model = tagger("model", labels=("O",))
    assert "Neither side finds an entity" in agree(model, model, *GATE).error


@pytest.mark.slow
def test_a_real_tagger_gives_the_pipelines_entities_and_a_zeroed_copy_fails_the_gate():
    name = "dslim/bert-base-NER"
    texts = [record.text for record in Reader(Data(), "entities.txt")] + ["", "東京 ☃ " * 400]
    texts.append(" ".join(texts[:40]))
    answers = predict(one_job("workload=encoder", "model=bert_ner", "hardware=cpu"), texts)
    expected = entities(name, texts, stride=128)
    assert list(map(len, answers)) == list(map(len, expected))
    for ours, theirs in zip(*map(itertools.chain.from_iterable, (answers, expected)), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    model.classifier.weight.data = torch.zeros_like(model.classifier.weight)
    zeroed = save("zeroed", model, transformers.AutoTokenizer.from_pretrained(name))
    assert agree(zeroed, name, *GATE).metrics["gate_passed"] == 0


@pytest.mark.parametrize(
    "overrides", ["precision=nf4", "precision=int8 precision.recipe=weight_only"]
)
def test_experts_that_stay_unquantized_show_in_the_share_and_in_a_warning(overrides):
    given = ("workload=generation", "workload.new_tokens=2", *overrides.split())
    moe = make_llama("Qwen3Moe", num_experts=16, num_experts_per_tok=2, moe_intermediate_size=64)
    linear = [m for m in moe.modules() if isinstance(m, torch.nn.Linear)]
    linear = [m for m in linear if m is not moe.lm_head or "int8" in overrides]
    share = sum(layer.weight.numel() for layer in linear) / moe.num_parameters()
    result = run(save("moe", moe), *given)
    assert result.metrics["quantized_share"] == pytest.approx(share)
    assert ["quantized", f"{share:.1%}"] in tables.detail(result).rows
    assert any("fused experts" in warning for warning in result.warnings)
    assert not any("fused experts" in w for w in run(save("dense", make_llama()), *given).warnings)


@pytest.mark.parametrize(
    ("name", "text"), [("modules.json", '[{"idx": 0}]'), ("model.safetensors.index.json", "{}")]
)
def test_a_damaged_list_of_a_models_parts_is_named(name, text):
    model = save("model", make_bert())
    Path(model, "model.safetensors").unlink()
    Path(model, name).write_text(text)
    assert f"{name} is damaged" in run(model).error


def test_an_adapter_that_names_itself_as_its_base_is_refused():
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text('{"base_model_name_or_path": "lora"}')
    with pytest.raises(JobError, match="holds one too"):
        Files(Model("lora"))
