"""Every kind of 95% interval holds the truth. benchmarks/coverage.py has more trials and sizes."""

import dataclasses

import pytest
from scipy.stats import beta, binom

from benchmarks import coverage
from runner import stats

TRIALS = 100


@pytest.mark.parametrize("case", coverage.CASES, ids=lambda case: case.name[:40])
def test_an_interval_covers_93_percent_or_is_not_given(case):
    size = case.sizes[(len(case.sizes) - 1) // 2]
    found = coverage.counts(dataclasses.replace(case, large=case.large // 4), size, TRIALS)
    assert any(count.given for count in found.values())
    for name, count in found.items():
        assert binom.cdf(count.covered, count.given, coverage.LEAST) > 0.05, (name, count)


def test_32_prompts_that_all_agree_are_32_samples():
    found = stats.share_of_groups("share", [64] * 32, [64] * 32)
    assert found["share_low"] == pytest.approx(0.025 ** (1 / 32))


@pytest.mark.parametrize("count", [0.7, 5, 149, 10**7])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.993, 1])
def test_the_lower_limit_of_a_share_is_scipys(share, count):
    expected = beta.ppf(0.025, share * count, (1 - share) * count + 1)
    assert stats.lowest_share(share, count) == pytest.approx(expected, abs=1e-7)
