"""Rankings, spans, zero-shot labels and neighbours, against the libraries that define them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    agree,
    make_bert,
    make_tokenizer,
    make_wordpiece,
    one_job,
    predict,
    run_here,
    save,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score
from sklearn.neighbors import NearestNeighbors

from runner.inputs.records import Record
from runner.reporting.naming import what_was_read
from runner.tasks import scoring
from runner.tasks.base import Side
from runner.tasks.feature_extraction import FeatureExtraction
from runner.tasks.text_ranking import TextRanking
from runner.workloads.tune.inputs import split

pytestmark = pytest.mark.usefixtures("exports_here")

ENCODER = ("workload=encoder", "hardware=cpu", "timing.runs=1", "timing.warmup=0")
PAIRS = [(query, passage) for query in PROMPTS[:4] for passage in PROMPTS[4:9]]


def write(rows):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "data.path=rows.jsonl"


def scorer(name="scorer", seed=0):
    return save(Path(name).absolute(), make_bert(seed, id2label={0: "score"}), make_wordpiece())


def cross_scores(folder):
    from sentence_transformers import CrossEncoder

    scores = CrossEncoder(str(folder), device="cpu").predict(PAIRS, activation_fn=lambda x: x)
    return scores.reshape(4, 5)


def test_a_one_logit_classifier_with_pairs_is_a_reranker_and_scored_as_one():
    labels = np.arange(20).reshape(4, 5) % 3
    rows = zip(PAIRS, labels.ravel().tolist(), strict=True)
    data = write([{"text": text, "query": query, "y": y} for (query, text), y in rows])
    old, new = scorer("old"), scorer("new", 1)
    result = agree(new, old, data, "data.label_column=y")
    before, after = cross_scores(old), cross_scores(new)
    assert (result.error, result.observed["task"]) == (None, "text-ranking")
    expected = {
        "top1_agreement": np.mean(before.argmax(1) == after.argmax(1)),
        "rank_correlation": np.mean([spearmanr(*q)[0] for q in zip(before, after, strict=True)]),
        "baseline.ndcg_at_10": ndcg_score(labels, before, k=10),
        "candidate.ndcg_at_10": ndcg_score(labels, after, k=10),
        "compared_items": 4,
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
    assert what_was_read(result) == (
        "read 20 pairs from columns query, text; answers from y; dropped none"
    )
    assert not [w for w in result.warnings if "not used" in w or "nDCG" in w]
    text, pair = predict(one_job(f"model.name={old}", *ENCODER), ["Alone", PAIRS[0]])
    assert "logit" not in text and pair["logit"] == pytest.approx(before[0, 0], abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 2)), min_size=2, max_size=30))
def test_ranking_measures_are_scipys_and_scikit_learns_with_ties_too(rows):
    relevance, scores = np.array(rows, float).T
    if relevance.any():
        assert scoring.ndcg(relevance, scores) == pytest.approx(
            ndcg_score([relevance], [scores], k=10)
        )
    expected = spearmanr(relevance, scores)[0] if relevance.std() and scores.std() else 0
    assert scoring.spearman(relevance, scores) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "references", "f1"),
    [
        ("The Broncos!", ["broncos"], 1),
        ("Denver Broncos", ["Panthers", "the Broncos", "Denver Broncos defense"], 0.8),
        ("no no no", ["no"], 0.5),
        ("1,000 men", ["1000"], 2 / 3),
        ("well-known", ["well known"], 0),
        ("theatre", ["atre"], 0),
        ("Denver", [""], 0),
        ("", [""], 1),
    ],
)
def test_answer_f1_follows_squads_rules(answer, references, f1):
    assert scoring.answer_f1([answer], [references]).metrics["answer_f1"] == pytest.approx(f1)


def ranked(old, new, queries):
    facts = {"head": "multi_label", "labels": ["score"]}
    sides = (Side(facts, list(zip(queries, scores, strict=True))) for scores in (old, new))
    return TextRanking("", "").compare(*sides)


def test_a_constant_reranker_fails_where_the_best_passage_comes_first():
    assert ranked([3.0, 1, 2, 0], [0.0] * 4, "aabb").metrics["top1_agreement"] == 0


def test_queries_of_one_passage_do_not_agree_for_nothing():
    comparison = ranked([1.0, 2, 3, 4], [4.0, 3, 2, 1], "abcd")
    assert comparison.metrics["top1_agreement"] == 0 and "two passages" in comparison.warnings[-1]
    assert ranked([1.0, 2, 3, 4], [2.0, 1, 3, 4], "aacd").metrics["top1_agreement"] == 0


def test_a_tune_keeps_each_querys_passages_on_one_side():
    records = [Record((f"query {q}", f"passage {p}")) for p in range(7) for q in range(9)]
    seen, held_out = split(records, 0, "comments.csv")
    assert (len(seen), len(held_out)) == (14, 49)
    assert not {item[2].text for item in seen} & {item[2].text for item in held_out}


def test_a_model_that_takes_no_pairs_names_the_unused_column():
    model = save(Path("embedder").absolute(), make_bert().bert, make_wordpiece())
    data = write([{"question": first, "context": second} for first, second in PAIRS])
    result = run_here(one_job(f"model.name={model}", data, *ENCODER))
    assert result.observed["data_kind"] == "text"
    assert any("'context' was not used" in warning for warning in result.warnings)
    assert one_job(data, "data.pair_column=false").data.pair_column is False


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["task=text-ranking", "data.path=texts.txt"], "takes pairs, and these are texts"),
        (["task.labels=[a,b]"], "needs an NLI model"),
        (["task.stride=4"], "Unset task.stride"),
    ],
)
def test_what_a_task_cannot_use_is_unsupported(overrides, cause):
    Path("texts.txt").write_text("One text")
    result = run_here(one_job(f"model.name={scorer()}", *ENCODER, *overrides))
    assert result.status == "unsupported" and cause in result.error


@torch.no_grad()
def best_span(folder, question, context, length, stride):
    """By trying every span of every window."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    asked = tokenizer(question)["input_ids"]
    whole = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True)
    room, spans = length - len(asked) - 1, []
    for first in range(0, max(1, len(whole["input_ids"]) - stride), room - stride):
        ids, offsets = (whole[key][first : first + room] for key in ("input_ids", "offset_mapping"))
        types = torch.tensor([[0] * len(asked) + [1] * (len(ids) + 1)])
        output = model(torch.tensor([[*asked, *ids, tokenizer.sep_token_id]]), token_type_ids=types)
        starts, ends = (logits[0, len(asked) :].tolist() for logits in output[:2])
        spans += [
            (starts[i] + ends[j], offsets[i][0], offsets[j][1])
            for i in range(len(ids))
            for j in range(i, min(len(ids), i + 30))
        ]
    return max(spans)[1:]


def test_a_long_context_is_searched_whole_in_overlapping_windows():
    model = save(
        Path("qa").absolute(),
        make_bert(head="QuestionAnswering", id2label={0: "a", 1: "b"}),
        make_wordpiece(),
    )
    pairs = [("Who is it?", " ".join(PROMPTS[start : start + 2 * start + 1])) for start in range(6)]
    spans = [best_span(model, *pair, 48, 8) for pair in pairs]
    texts = [pair[1][start:end] for pair, (start, end) in zip(pairs, spans, strict=True)]
    assert max(spans)[0] > 300
    references = ["zzz", "zzz", *texts[2:]]
    rows = zip(pairs, references, strict=True)
    data = write([{"question": q, "context": c, "answer": answer} for (q, c), answer in rows])
    job = one_job(f"model.name={model}", data, *ENCODER, "workload.max_length=48", "task.stride=8")
    assert [(answer["start"], answer["end"]) for answer in predict(job, pairs)] == spans
    metrics = run_here(job).metrics
    assert (metrics["items"], metrics["truncated_items"]) == (6, 0)
    assert metrics["answer_f1"] == pytest.approx(4 / 6)


@pytest.mark.parametrize("backend", ["eager", "onnx"])
def test_a_bart_classifier_takes_end_tokens_inside_its_texts(backend):
    from tokenizers.processors import TemplateProcessing

    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1}
    config = transformers.BartConfig(
        **sizes, **ids, encoder_ffn_dim=32, decoder_ffn_dim=32, init_std=0.3
    )
    tokenizer = make_tokenizer(pad_token="<pad>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    model = save(
        Path("bart").absolute(), transformers.BartForSequenceClassification(config), tokenizer
    )
    texts = ["No end here", "One </s> inside, and longer", "a"]
    expected = transformers.pipeline("text-classification", str(model), device="cpu")(texts)
    answers = predict(one_job(f"model.name={model}", f"optimization={backend}", *ENCODER), texts)
    assert answers == [pytest.approx(answer, abs=1e-4) for answer in expected]


def test_neighbor_overlap_is_that_of_exact_neighbours_where_every_cosine_passes():
    rng = np.random.default_rng(0)
    old = 10 + rng.normal(size=(60, 16))
    new = old + 0.5 * rng.normal(size=old.shape)
    search = NearestNeighbors(n_neighbors=10, metric="cosine")
    found = [search.fit(side).kneighbors(return_distance=False) for side in (old, new)]
    expected = np.mean([len({*a} & {*b}) / 10 for a, b in zip(*found, strict=True)])
    sides = [Side({"pooling": "mean"}, list(side)) for side in (old, new)]
    metrics = FeatureExtraction("", "").compare(*sides).metrics
    assert metrics["cosine_mean"] > 0.99
    assert 0.8 > metrics["neighbor_overlap"] == pytest.approx(expected)
