"""hardware.price_per_hour: the figures, and where they show."""

from pathlib import Path

import pytest
from conftest import QUICK, agree, one_job, run_here
from test_deciding import compare, put, timed

from runner.__main__ import main
from runner.errors import RefusedError
from runner.execution import cost
from runner.reporting import costs, stored, tables
from runner.result import Measurement

PER_TOKENS, PER_ITEMS = "cost_per_million_output_tokens", "cost_per_thousand_items"


def priced(ms, price, machine):
    result = timed(ms, cpu_model=machine)
    result.config["hardware"]["price_per_hour"] = price
    cost.add_to(result, one_job(f"hardware.price_per_hour={price}"))
    return result


def test_a_job_costs_its_time_at_the_price_and_has_no_cost_without_one(gpt):
    given = (f"model.name={gpt}", "hardware=cpu", "data.limit=3", *QUICK)
    result = run_here(one_job(*given, "hardware.price_per_hour=3.6"))
    metrics, paid = result.metrics, sum(result.samples["run_ms"][0]) / 1000 * 0.001
    assert metrics[PER_TOKENS] == pytest.approx(paid / (2 * 3 * 4) * 1e6)
    assert metrics[PER_ITEMS] == pytest.approx(paid / (2 * 3) * 1e3)
    assert metrics[f"{PER_ITEMS}_low"] == pytest.approx(1 / metrics["items_per_s_high"])
    assert metrics[f"{PER_ITEMS}_high"] == pytest.approx(1 / metrics["items_per_s_low"])
    for table in (tables.detail(result), tables.sweep([result, result])):
        assert result.metric(PER_TOKENS).show(metrics) in table.as_text()
    assert not {PER_TOKENS, PER_ITEMS} & run_here(one_job(*given)).metrics.keys()


def test_each_side_of_an_agreement_has_its_own_cost(bert):
    result = agree(bert, bert, "data.limit=4", "hardware.price_per_hour=3.6")
    for side in ("baseline", "candidate"):
        own = result.side(side).metrics
        assert (own[PER_ITEMS], PER_TOKENS in own) == (pytest.approx(1 / own["items_per_s"]), False)
        assert stored.load(Path(f"job/inner/{side}.json")).metrics[PER_ITEMS] == own[PER_ITEMS]


def test_with_objectives_only_the_answers_that_met_them_are_worth_paying_for():
    given = ("workload=load_test", "hardware.price_per_hour=3.6", "workload.max_ttft_ms=50")
    rates = {"items_per_s": 4, "output_tokens_per_s": 220, "goodput_per_s": 2}
    found = Measurement(metrics=rates | {"goodput_per_s_low": 1, "goodput_per_s_high": 4})
    found.samples = {"met": [[1, 0], [0, 1]], "output_tokens": [[10, 100], [100, 10]]}
    cost.add_to(found, job := one_job(*given))
    assert [found.metrics[PER_ITEMS + end] for end in ("_low", "", "_high")] == pytest.approx(
        [0.25, 0.5, 1]
    )
    assert found.metrics[PER_TOKENS] == pytest.approx(50)

    cost.add_to(missed := Measurement(metrics=rates | {"goodput_per_s": 0}), job)
    assert (PER_ITEMS in missed.metrics, "no cost" in missed.warnings[0]) == (False, True)


@pytest.mark.parametrize("price", ["0", "-1", "cheap"])
def test_a_price_is_a_number_above_zero(price):
    with pytest.raises(RefusedError, match="price_per_hour must be a number above 0"):
        one_job(f"hardware.price_per_hour={price}")


def test_compare_pairs_two_machines_at_their_own_prices(capsys):
    old, new = priced(100, 1, "slow"), priced(50, 4, "fast")
    _, text = compare(capsys, [old], [new])
    assert "no partner" not in text
    (row,) = [line for line in text.splitlines() if "for 1M tokens" in line]
    shown = [side.metric(PER_TOKENS).show(side.metrics) for side in (old, new)]
    assert row.index(shown[0]) < row.index(shown[1])


def test_a_report_ranks_the_machines_by_cost_and_says_which_it_cannot_tell_apart(capsys):
    jobs = [priced(50, 4, "fast"), priced(100, 1, "slow"), priced(50, 2.02, "twin")]
    rows = costs.across_machines(jobs).rows
    assert [(row[2], row[-1]) for row in rows] == [
        ("slow", "cheapest"),
        ("twin", "cannot be told from the cheapest"),
        ("fast", "2.00 times the cheapest"),
    ]
    assert costs.across_machines(jobs[:1]) is None
    assert main(["report", put("outputs", *jobs)]) == 0
    for text in (capsys.readouterr().out, Path("outputs/report/report.html").read_text()):
        assert "2.00 times the cheapest" in text
