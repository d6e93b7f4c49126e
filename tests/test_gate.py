"""A gate passes on evidence, or where the outputs differ only by rounding."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import agree, make_bert, make_gpt, make_wordpiece, save
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from runner import stats
from runner.reporting import tables
from runner.workloads import gate, rounding


def texts(count, misses=0):
    return stats.rate("top1_agreement", count - misses, count) | {"compared_items": count}


def prompts(hits, tokens=64):
    metrics = stats.share_of_groups("top1_agreement", hits, [tokens] * len(hits))
    return metrics | {"compared_items": len(hits)}


@given(st.integers(1, 700), st.integers(0, 8), st.sampled_from([0.6, 0.9, 0.95, 0.99]))
def test_texts_pass_where_the_exact_binomial_test_rules_out_twice_the_misses(count, misses, bound):
    misses = min(misses, count)
    is_met = (count - misses) / count >= bound
    is_shown = binom.cdf(misses, count, 2 * (1 - bound)) < 0.05
    assert gate.judge(texts(count, misses), bound).passed == (is_met and is_shown)


@pytest.mark.parametrize(("count", "passed"), [(4, False), (148, False), (149, True)])
def test_99_percent_takes_149_texts_or_prompts_with_no_miss(count, passed):
    for metrics in (texts(count), prompts([64] * count)):
        verdict = gate.judge(metrics, 0.99)
        assert (verdict.passed, verdict.needed) == (passed, None if passed else 149)


@pytest.mark.parametrize("hits", [[64, 64, 63], [64] * 31 + [50], [64, 63] * 20])
def test_the_number_of_prompts_that_is_asked_for_would_do(hits):
    needed = gate.judge(prompts(hits), 0.99).needed
    assert len(hits) < needed < 700
    assert gate.judge(prompts(hits * math.ceil(needed / len(hits))), 0.99).passed


@pytest.mark.parametrize("count", [150, 340])
@pytest.mark.parametrize("lost", [1, 0.3, 0.02])
def test_twice_the_allowed_misses_pass_one_time_in_twenty_at_most(count, lost):
    """`lost` is the share of its tokens that a prompt loses, if it loses any."""
    random, passes = np.random.default_rng(0), 0
    for _ in range(400):
        misses = random.binomial(64, lost, count) * (random.random(count) < 0.02 / lost)
        passes += gate.judge(prompts((64 - misses).tolist()), 0.99).passed
    assert passes / 400 <= 0.07


def test_the_bounds_at_the_ends():
    assert gate.judge(texts(10**6), 1)[::2] == (False, math.inf)
    assert gate.judge(texts(1) | {"output_difference_max": 1e-6}, 1).passed
    assert not gate.judge(texts(9, 1) | {"output_difference_max": 1e-6}, 1).passed
    assert [gate.judge(texts(2, 1), bound).passed for bound in (0.3, 0.5, 0.51)] == [1, 1, 0]
    assert gate.judge(texts(1, 1), 0).passed


def nudged(model, size):
    """Every answer stays, and the logits move by this share."""
    head = model.transformer.ln_f if hasattr(model, "transformer") else [*model.children()][-1]
    for parameter in head.parameters():
        parameter.data *= 1 + size
    return model


@pytest.mark.parametrize(("size", "passed"), [(2e-6, 1), (2e-3, 0)])
@pytest.mark.parametrize(
    "head", [None, "SequenceClassification", "TokenClassification", "QuestionAnswering"]
)
def test_four_inputs_pass_only_where_the_logits_differ_by_rounding(head, size, passed):
    def saved(name, size):
        if not head:
            return save(name, nudged(make_gpt(), size))
        labels = {"id2label": {0: "a", 1: "b"}}
        return save(name, nudged(make_bert(head=head, **labels), size), make_wordpiece())

    given = ("workload.min_agreement=0.99", "data.limit=4", "workload.new_tokens=4")
    result = agree(saved("new", size), saved("old", 0), *given)
    assert (result.metrics["top1_agreement"], result.metrics["gate_passed"]) == (1, passed)
    said = "only by rounding" if passed else r"too few \w+ \(4\).* about 1\d\d would do"
    assert re.search(said, tables.detail(result).as_text())


def test_equal_logits_with_other_texts_are_no_rounding():
    rounded = prompts([64] * 8) | {"output_difference_max": 1e-6}
    assert gate.judge(rounded | {"exact_match_rate": 1.0}, 0.99).passed
    assert not gate.judge(rounded | {"exact_match_rate": 0.5}, 0.99).passed


def test_a_repeated_text_is_no_more_evidence():
    Path("texts.txt").write_text("good\nbad\nfair\nfine\n" * 50)
    old, new = save("old", make_bert()), save("new", nudged(make_bert(), 2e-3))
    result = agree(new, old, "workload.min_agreement=0.99", "data.path=texts.txt")
    assert (result.metrics["gate_passed"], result.metrics["needed_items"]) == (0, 149)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([{"score": 0.9995}], [{"score": 0.99949}]),  # the logit has moved by 0.02
        ([{"score": 0.9999999}], [{"score": 0.9999999}]),  # which could hide any move
        (["a label"], ["a label"]),
        ([[{"score": 0.5}]], [[]]),
    ],
)
def test_what_does_not_show_rounding_is_not_taken_for_it(old, new):
    assert rounding.largest_difference(old, new) > gate.ROUNDING


def test_a_regression_head_that_keeps_its_order_and_not_its_scores_fails():
    model = make_bert(id2label={0: "score"}, problem_type="regression")
    old = save("old", model)
    model.classifier.bias.data += 100
    metrics = agree(save("new", model), old, "workload.min_agreement=0.6", "data.limit=20").metrics
    assert (metrics["top1_agreement"], metrics["gate_passed"]) == (0, 0)
    assert metrics["rank_correlation"] == pytest.approx(1)
