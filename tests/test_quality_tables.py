"""Quality is printed with its interval, and jobs stand side by side only where they compare."""

import dataclasses
from pathlib import Path

import pytest
from conftest import QUICK, agree, make_gpt, make_tokenizer, one_job, run_here, save

from runner.reporting import difference, groups, markdown, page, tables
from runner.result import Result


@pytest.fixture
def references():
    Path("qa.csv").write_text("text,answer\nWhat is it?,a train\nWho is it?,my sister\nWhy?,rain\n")
    return "data.path=qa.csv", "data.label_column=answer"


@pytest.fixture
def other():
    return save("other", make_gpt(), make_tokenizer(size=300))


@pytest.mark.slow
def test_a_sweep_gives_intervals_and_a_column_for_each_shared_tokenizer(gpt, other, references):
    given = (*references, *QUICK, "hardware=cpu", "workload.fixed_length=false")
    models = (gpt, save("twin", make_gpt(seed=1)), other)
    jobs = [run_here(one_job(f"model.name={model}", *given)) for model in models]
    shown = [tables.figure(job.metrics, "perplexity") for job in jobs]

    def columns(results):
        table = tables.sweep(results)
        return dict(zip(table.header, map(list, zip(*table.rows, strict=True)), strict=True))

    assert all("[" in cell for cell in (*shown, *columns(jobs)["answer F1"]))
    assert columns(jobs[:2])["perplexity"] == shown[:2]
    assert columns(jobs)["perplexity, tokenizer 1"] == [*shown[:2], "-"]
    assert not any("perplexity" in heading for heading in columns(jobs[1:]))
    assert shown[2] not in page.render(jobs)
    assert shown[2] in markdown.report(jobs).partition("## Job 3")[2]


def test_an_agreement_sets_perplexities_side_by_side_for_one_tokenizer_only(gpt, other, references):
    for model, is_shown in ((save("twin", make_gpt(seed=1)), True), (other, False)):
        table = tables.detail(agree(model, gpt, *references, "workload.new_tokens=4"))
        assert any(row[0] == "perplexity" for row in table.rows) == is_shown
        assert any("different tokenizers" in note for note in table.notes) != is_shown


def test_the_line_under_an_agreement_tells_how_the_compared_texts_were_decoded(gpt):
    given = ("data.limit=2", "workload.new_tokens=3", "workload.num_beams=2")
    result = agree(gpt, gpt, *given, "+model.generation_config.repetition_penalty=1.5")
    line = "2 prompts, up to 3 new tokens, num_beams=2, repetition_penalty=1.5."
    assert line in tables.detail(result).as_text()


def test_jobs_pair_and_rank_by_the_decoding_that_applied():
    today = Result(config=one_job().config(), observed={"decoding": {"num_beams": 1}})
    keys = today.config["workload"] | {"new_tokens": 32, "num_beams": 1}
    del keys["default_new_tokens"]
    older = Result(config=today.config | {"workload": keys})
    beams = dataclasses.replace(today, observed={"decoding": {"num_beams": 4}})
    changed = Result(config=one_job("+model.generation_config.repetition_penalty=2").config())
    results = [today, older, beams, changed]
    settings = list(map(difference.setting_of, results))
    assert [settings.count(setting) for setting in settings] == [2, 2, 1, 1]
    assert [len(group.results) for group in groups.groups_of(results)] == [2, 1, 1]
