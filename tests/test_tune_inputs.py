"""A default tune has the inputs and the time that its gate needs, and hands over what was given."""

import dataclasses
from pathlib import Path

import pytest
from conftest import make_gpt, make_tokenizer, one_job, run_here, save

from runner.config import options
from runner.inputs import synthetic
from runner.inputs.reader import Reader
from runner.job import Data
from runner.schema import build
from runner.session import Session
from runner.tasks.base import Task
from runner.workloads import gate
from runner.workloads.tune.inputs import Inputs


def opened(task_name, *overrides):
    """Returns the session and the held-out inputs of a tune, before any trial."""
    job, task = one_job("workload=tune", *overrides), build(Task, options.load("task", task_name))
    session = Session(job, Path("job"), Path.cwd())
    return session, Inputs(job.workload, job, task, session).held_out


@pytest.mark.parametrize("task", sorted(set(options.files("task")) - {"auto"}))
def test_the_built_in_inputs_let_a_candidate_with_two_misses_pass(task, monkeypatch):
    # Drawing them all would take most of a minute.
    image, sound = synthetic.image(0).resize((8, 8)), synthetic.sound(0, 1)[:800]
    monkeypatch.setenv("RUNNER_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr(synthetic, "image", lambda seed: image)
    monkeypatch.setattr(synthetic, "sound", lambda seed, seconds: sound)
    session, held_out = opened(task)
    count = len({record.text for _, _, record in held_out})
    assert count >= gate.count_to_pass(1 - 2 / count, 0.99)
    assert "data_builtin" in session.data


def test_the_built_in_answers_are_in_their_contexts():
    records = list(Reader(Data(), "tune_questions.json", ["pair"]))
    assert len(records) > 400
    assert all(record.answers[0] in record.pair for record in records)


@pytest.mark.parametrize("new_tokens", [None, 3])
def test_a_winner_keeps_the_decoding_that_the_user_gave_and_no_other(new_tokens):
    tokenizer = make_tokenizer(chat_template="{{ think }} {{ messages[0].content }}")
    given = (f"model.name={save('model', make_gpt(), tokenizer)}", "hardware=cpu", "data.limit=6")
    given += ("optimization=eager", "precision=fp32", "workload.batch_size=2", "timing.runs=1")
    given += ("timing.warmup=0", "timing.processes=1", "workload.default_new_tokens=4")
    given += (f"workload.new_tokens={new_tokens or 'null'}", "+task.template_kwargs.think=false")
    job = one_job("workload=tune", *given, "+model.generation_config.repetition_penalty=1.5")
    result = run_here(job)
    assert result.error is None
    assert result.observed["decoding"]["repetition_penalty"] == 1.5
    best = one_job("+experiment=job/best.yaml")
    assert (best.workload.new_tokens, best.workload.num_beams) == (new_tokens, None)
    assert dataclasses.asdict(best.model)["generation_config"] == {"repetition_penalty": 1.5}
    assert best.task["template_kwargs"] == {"think": False}


@pytest.mark.parametrize(("given", "is_cut"), [("seed=0", True), ("task.scorer=json", False)])
def test_a_short_budget_cuts_no_answer_that_is_scored(given, is_cut):
    job = one_job("workload=tune", given)
    task = build(Task, options.load("task", "text-generation"))
    inputs = Inputs(job.workload, job, task, Session(job, Path("job"), Path.cwd()))
    plan = inputs.plan(inputs.job, trial_answer_s=1, first_token_s=0, left_s=600)
    assert bool(plan.keys) == is_cut
