import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    QUICK,
    call,
    command,
    make_bert,
    make_gpt,
    mlflow_runs,
    one_job,
    results,
    save,
)
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner.backends.interface import Target, Tried
from runner.config import options
from runner.errors import JobError, RefusedError, UnsupportedError
from runner.inputs import spool
from runner.inputs.texts import Record
from runner.models.files import Files
from runner.result import Measurement
from runner.session import Session
from runner.system import cache
from runner.tasks import selection
from runner.workloads import inference
from runner.workloads.encoder import Encoder
from runner.workloads.predictions import Entry, Predictions
from runner.workloads.tune import best_config, decision, samples, space, trials

TEXTS = ["", "a fine day", "word " * 5000, "no", "\ud800 </s>", "the train leaves at seven"]


@given(st.lists(st.sampled_from([*PROMPTS, *map(str, range(60))]), min_size=40), st.integers(0, 9))
def test_the_proof_sees_no_text_that_the_search_or_a_calibration_saw(texts, seed):
    texts += list("abcdefgh")
    seen, unseen = (
        [one[2].text for one in part]
        for part in samples.split(map(Record, texts), seed, "comments.csv")
    )
    assert len(set(seen + unseen)) == len(seen + unseen)
    assert not set(unseen) & set(PROMPTS)
    assert set(seen + unseen) >= set(texts) - set(PROMPTS)


def test_one_text_many_times_is_too_few():
    with pytest.raises(UnsupportedError, match="different texts"):
        samples.split([Record("same")] * 100, 0, "prompts.txt")


def test_a_value_that_is_given_is_held_even_where_it_is_the_default():
    assert one_job("workload=tune").workload.hold == []
    job = one_job("+experiment=tune_generation", "precision=fp32", "workload.workers=1")
    assert job.workload.hold == ["precision", "workload.batch_size", "workload.workers"]
    with pytest.raises(RefusedError, match="Did you mean 'precision'"):
        one_job("workload=tune", "workload.hold=[precison]")


class Machine(Session):
    """A clock and a device that are not here: each setting's speed and answers follow from a table.

    An engine has a speed, and the share of labels that it flips in the search and in the proof.
    """

    elapsed_s = 0.0

    def __init__(self, job, engines):
        super().__init__(job, Path("job"), Path("scratch").absolute())
        self.scratch.mkdir()
        self.read_texts(job)
        self.engines, self.calls, self._start = engines, [], 0.0

    def call_sides(
        self, jobs, function, stage="", light=False, side=None, max_items=None, fill=False
    ):
        if function.__name__ == "_choose_task":
            return {"": Measurement(observed=options.load("task", "text-classification"))}
        if function.__name__ == "probe":
            self.elapsed_s += 5
            return {"": Measurement(observed={"is_cuda": False, "emulated": ["fp16"]})}
        return {name: self._one(job, side, max_items) for name, job in jobs.items()}

    def _one(self, job, side, max_items):
        name, workload = " ".join(space.engine_of(job)), job.workload
        if name not in self.engines:
            raise UnsupportedError("Not on this machine.")
        speed, *flips = self.engines[name]
        speed *= {None: 1.5, 1: 1.0, 2: 1.1}.get(workload.batch_size, 0.7)
        speed *= {256: 1.1, 512: 1.0}.get(workload.token_budget, 0.8) ** (not workload.batch_size)
        texts = [record.text for record in spool.read(self.scratch)][:max_items]
        self.calls.append((self.scratch.name, self.pool is None, job, texts))
        ms = 50 * len(texts) / speed
        self.elapsed_s += 2 + ms / 1000 + 5 * (self.pool is None)
        if side:
            logits = np.tile([1.01 if "int8" in name else 1.0, 0.0], (len(texts), 1))
            logits[: int(len(texts) * flips[self.scratch.name == "proof"])] = 0, 1
            with Predictions(self.scratch, side, 1).writer(0) as write:
                for index, row in enumerate(logits):
                    write(index, Entry(row, None))
        latency = (workload.batch_size or workload.token_budget / 40) * 50 / speed
        found = {"run_ms": [ms], "latency_ms": [latency], "items": [len(texts)]}
        return Measurement(
            samples={key: [values] for key, values in found.items()},
            metrics={"peak_rss_bytes": 10**8 if "int8" in name else 10**9},
            observed={"head": "single_label", "labels": ["a", "b"], "device": "cpu"}
            | {"workers": 1, "max_length": 512},
        )


STATIC = "openvino int8 static"
ENGINES = {
    "eager fp32": (1, 0, 0),
    "onnx fp32": (2, 0, 0),
    "onnx int8 smooth": (4, 0, 0.005),
    "onnx int8 dynamic": (6, 0, 0.03),
}


def tuned(engines, *overrides):
    job = one_job("workload=tune", "workload.workers=1", *overrides)
    machine = Machine(job, engines)
    found = decision.decide(job, job.workload, machine)
    assert machine.elapsed_s <= 1.1 * job.workload.budget_s
    assert all(trial["outcome"] for trial in found.trials)
    return found, machine


def test_a_leader_that_misses_in_the_proof_gives_way_to_the_next():
    found, machine = tuned(ENGINES)
    assert found.observed["winner"] == "onnx int8 smooth, 256 tokens a batch"
    assert found.observed["baseline_setting"] == "eager fp32, batch 2, file order"
    assert found.metrics["speedup"] == pytest.approx(4 * 1.5 * 1.1 / 1.1)
    assert found.metrics["top1_agreement"] == 403 / 405
    assert "did not pass" not in "".join(found.warnings)
    (lost,) = (t for t in found.trials if t["stage"] == "proof" and "dynamic" in t["candidate"])
    assert "In the validation, agreement is 97.0%" in lost["outcome"]
    searched = {text for stage, _, _, texts in machine.calls if stage != "proof" for text in texts}
    for stage, is_fresh, _, texts in machine.calls:
        assert is_fresh == (stage == "proof") == searched.isdisjoint(texts)


@pytest.mark.parametrize(("count", "winner"), [(100, "onnx fp32"), (200, "onnx int8")])
def test_on_too_few_texts_only_what_differs_by_rounding_wins(count, winner):
    engines = ENGINES | {"onnx int8 dynamic": (6, 0, 0), "onnx int8 smooth": (4, 0, 0)}
    found, machine = tuned(engines, f"data.limit={count}")
    assert found.observed["winner"].startswith(winner)
    assert ("about 149 would do. Raise data.limit" in "".join(found.warnings)) == (count == 100)
    assert "onnx int8 smooth" not in validated(machine)


def test_a_given_precision_that_too_few_texts_cannot_show_is_no_winner():
    found, _ = tuned(ENGINES, "data.limit=20", "precision=int8")
    assert (found.metrics["gate_passed"], Path("job/best.yaml").exists()) == (0, False)
    assert "too few held-out texts (16)" in found.observed["conclusion"]


def validated(machine):
    proofs = (call[2] for call in machine.calls if call[0] == "proof")
    return list(dict.fromkeys(" ".join(space.engine_of(job)) for job in proofs))[1:]


def test_a_miss_rules_out_only_what_is_farther_from_the_baseline():
    engines = ENGINES | {"onnx int8 dynamic": (6, 0.01, 0.03), "onnx int8 smooth": (5, 0.02, 0)}
    found, machine = tuned(engines | {"openvino int8 static": (4, 0.01, 0)})
    assert validated(machine) == ["onnx int8 dynamic", "openvino int8 static"]
    assert any("Its KL is larger" in trial["outcome"] for trial in found.trials)


@pytest.mark.parametrize(
    ("slow_one", "winner"),
    [(None, "onnx int8 smooth"), ("eager", "onnx int8 smooth"), ("dynamic", "onnx fp32")],
)
def test_after_a_miss_the_last_validation_goes_to_fp32(monkeypatch, slow_one, winner):
    """Unless the candidate's answers came so quickly that there is time for two more."""
    one = Machine._one

    def slow(self, job, side, max_items):
        if self.scratch.name == "proof" and slow_one in space.engine_of(job):
            self.elapsed_s = max(self.elapsed_s, 250)
        return one(self, job, side, max_items)

    monkeypatch.setattr(Machine, "_one", slow)
    engines = ENGINES | {"onnx fp32": (3.5, 0, 0)}
    _, machine = tuned(engines, "workload.budget_s=340")
    assert validated(machine) == ["onnx int8 dynamic", winner]


def expect(monkeypatch, **by_recipe):
    """What an engine's logits point to, once it has been through the search."""

    def fidelity(_, candidate):
        known = by_recipe if candidate.stage != "sample" else {}
        return trials.Fidelity(None, known.get(candidate.job.precision.recipe))

    monkeypatch.setattr(trials.Trials, "fidelity", fidelity)


@pytest.mark.parametrize(("smooth", "stage"), [(0.98, "search"), (0.999, "sample")])
def test_a_leader_that_is_likely_to_miss_keeps_no_slower_engine_from_the_search(
    monkeypatch, smooth, stage
):
    expect(monkeypatch, smooth=smooth)
    _, machine = tuned({"eager fp32": (1, 0, 0), "onnx int8 smooth": (6, 0, 0), STATIC: (2, 0, 0)})
    stages = [at for at, _, job, _ in machine.calls if " ".join(space.engine_of(job)) == STATIC]
    assert stages[-1] == stage


@pytest.mark.parametrize(
    ("dynamic", "search_s", "chosen"),
    [(0.98, 102, "smooth"), (0.993, 102, "dynamic"), (0.98, 0, "dynamic")],
)
def test_a_short_budget_goes_to_the_validation_that_is_likely_to_pass(
    monkeypatch, dynamic, search_s, chosen
):
    expect(monkeypatch, dynamic=dynamic, smooth=0.995)
    advance = decision.Search.advance

    def slow(search):
        advance(search)
        search.trials.session.elapsed_s = max(search.trials.session.elapsed_s, search_s)

    monkeypatch.setattr(decision.Search, "advance", slow)
    found, machine = tuned(ENGINES | {"onnx int8 dynamic": (6, 0, 0)}, "workload.budget_s=170")
    assert validated(machine) == [f"onnx int8 {chosen}"]
    assert any("point to 98.0%" in t["outcome"] for t in found.trials) == (chosen == "smooth")


def test_answers_that_were_never_compared_get_no_scarce_validation(monkeypatch):
    one = Machine._one

    def out_of_time(self, job, side, max_items):
        if (job.precision.recipe, self.scratch.name) == ("dynamic", "search"):
            self.elapsed_s = max(self.elapsed_s, 102)
            raise JobError("Too slow.", "timeout")
        return one(self, job, side, max_items)

    monkeypatch.setattr(Machine, "_one", out_of_time)
    monkeypatch.setattr(space.EncoderSpace, "timing_gives_answers", False)  # as in generation
    _, machine = tuned(ENGINES, "workload.budget_s=170", "workload.batch_size=2")
    assert validated(machine) == ["onnx int8 smooth"]


def after_a_late_miss(monkeypatch, missed_at_s, fp32_cost=1):
    """`dynamic` misses at that time of 600 s. ONNX FP32 answers `fp32_cost` times as slowly."""
    one, advance = Machine._one, decision.Search.advance

    def slow(self, job, side, max_items):
        found = one(self, job, side, max_items)
        if side and self.scratch.name == "proof" and space.engine_of(job) == ("onnx", "fp32"):
            self.elapsed_s += (fp32_cost - 1) * found.samples["run_ms"][0][0] / 1000
        return found

    def late(search):
        if any(candidate.stage == "proof" for candidate in search.trials.candidates):
            search.trials.session.elapsed_s = max(search.trials.session.elapsed_s, missed_at_s)
        else:
            advance(search)

    monkeypatch.setattr(Machine, "_one", slow)
    monkeypatch.setattr(decision.Search, "advance", late)
    return tuned(ENGINES | {"onnx fp32": (1.3, 0, 0)})


@pytest.mark.parametrize(
    ("missed_at_s", "winner", "has_all_texts"),
    [(520, "onnx int8", True), (534, "onnx fp32", False), (560, "eager fp32", False)],
)
def test_a_late_miss_still_ends_with_a_winner(monkeypatch, missed_at_s, winner, has_all_texts):
    found, machine = after_a_late_miss(monkeypatch, missed_at_s, fp32_cost=2)
    assert found.observed["winner"].startswith(winner)
    assert machine.elapsed_s <= 630
    assert (found.metrics.get("compared_items") == 405) == has_all_texts
    is_short = any("Raise workload.budget_s" in text for text in found.warnings)
    assert is_short == (not has_all_texts)


@pytest.mark.parametrize(("smooth", "winner"), [(0.997, "onnx int8"), (0.97, "onnx fp32")])
def test_the_last_validation_goes_to_int8_if_its_logits_speak_for_it(monkeypatch, smooth, winner):
    expect(monkeypatch, smooth=smooth)
    found, _ = after_a_late_miss(monkeypatch, 534)
    assert found.observed["winner"].startswith(winner)


def test_a_compiled_step_costs_more_for_more_layers():
    backend = one_job("optimization=compile").optimization
    small, deep = (backend.setup_cost(Target("generate", False, [], layers=n)) for n in (6, 30))
    assert deep > 3 * small


def engines_in_order(machine):
    return list(dict.fromkeys(" ".join(space.engine_of(call[2])) for call in machine.calls))


@pytest.mark.parametrize(("speed", "next_one"), [(9, "openvino bf16"), (1.5, "onnx fp32")])
def test_each_back_end_is_tried_once_and_then_the_fastest_goes_on(speed, next_one):
    openvino = {"openvino int8 static": (speed, 0, 0), "openvino bf16": (1, 0, 0)}
    _, machine = tuned(ENGINES | openvino)
    expected = ["eager fp32", "onnx int8 smooth", "openvino int8 static", next_one]
    assert engines_in_order(machine)[:4] == expected


def test_one_slow_trial_does_not_cost_the_fastest_its_win(monkeypatch):
    one, disturbed = Machine._one, []

    def noisy(self, job, side, max_items):
        found = one(self, job, side, max_items)
        if (job.optimization.name, self.scratch.name, disturbed) == ("openvino", "search", []):
            disturbed.append(job)
            for name in ("run_ms", "latency_ms"):
                found.samples[name][0][0] *= 1.4
        return found

    monkeypatch.setattr(Machine, "_one", noisy)
    engines = {"eager fp32": (1, 0, 0), "onnx fp32": (4, 0, 0), "openvino fp32": (4.8, 0, 0)}
    found, _ = tuned(engines, "workload.batch_size=2", "workload.sort_by_length=true")
    assert disturbed
    assert found.observed["winner"] == "openvino fp32, batch 2"


@pytest.mark.parametrize(("rows", "tried"), [(1, ["int8", "bf16", "fp32"]), (8, ["fp32"])])
def test_for_several_rows_only_a_compile_with_real_arithmetic_is_worth_its_time(rows, tried):
    target = Target("generate", is_cuda=False, emulated=["bf16"])
    leader = Tried(one_job("optimization=onnx"), 2.0)
    given = ("optimization=compile", f"workload.batch_size={rows}")
    jobs = [one_job(*given, f"precision={name}") for name in ("int8", "bf16", "fp32")]
    likely = [job for job in jobs if not job.optimization.outclassed(job, target, [], leader)]
    assert [job.precision.name for job in likely] == tried


def test_a_given_value_binds_every_candidate():
    found, _ = tuned(ENGINES, "precision=fp32", "workload.batch_size=4")
    assert found.observed["winner"] == "onnx fp32, batch 4"
    assert all("fp32, batch 4" in trial["candidate"] for trial in found.trials)


def test_a_bound_on_latency_leads_to_smaller_batches():
    found, _ = tuned(ENGINES, "workload.max_latency_ms=13")
    assert found.observed["winner"] == "onnx int8 smooth, batch 1"


def test_nothing_beats_the_baseline_is_an_answer():
    found, _ = tuned({"eager fp32": (1, 0, 0), "onnx fp32": (0.5, 0, 0)}, "workload.batch_size=1")
    assert found.observed["conclusion"].startswith("Nothing beats the baseline")
    assert (found.metrics["gate_passed"], "speedup" in found.metrics) == (1, False)
    assert one_job("+experiment=job/best.yaml").workload.sort_by_length is False


def test_nothing_meets_these_bounds_names_the_nearest_miss():
    found, _ = tuned(ENGINES, "workload.max_memory=50MB")
    assert "The nearest miss is onnx int8" in found.observed["conclusion"]
    assert (found.metrics["gate_passed"], Path("job/best.yaml").exists()) == (0, False)


@pytest.mark.parametrize("budget", [100, 200])
def test_a_small_budget_holds_and_still_ends_in_a_proof(budget):
    found, _ = tuned(ENGINES | {"onnx int8 dynamic": (3, 0.2, 0.2)}, f"workload.budget_s={budget}")
    assert found.metrics["speedup_low"] > 1


def test_a_trial_is_not_blamed_for_the_padding_of_a_small_sample():
    job = one_job("workload=tune")
    machine = Machine(job, {})
    plain = job.narrowed(Encoder)
    trials = decision.Trials(machine, space.Space.of(job.workload, plain, None, []), None)
    metrics = {"items": 253, "items_per_s": 80, "padding_share": 0.2}
    assert trials.rate_on_whole_file(plain, metrics) == pytest.approx(90)
    assert trials.rate_on_whole_file(trials.baseline.job, metrics) == 80


def test_a_search_that_the_budget_cuts_short_says_so():
    found, _ = tuned(ENGINES, "workload.budget_s=60")
    assert "among what the budget had time for" in found.observed["conclusion"]
    assert "Raise workload.budget_s" in found.warnings[0]


def test_both_sides_of_a_proof_generate_for_as_many_prompts_whatever_their_batches(gpt):
    for size in (1, 4):
        job = one_job(
            f"model.name={gpt}", "workload.input_tokens=3", f"workload.batch_size={size}", *QUICK
        )
        assert (
            sum(call(inference.measure, job, max_items=4, fill=True).samples["items"][0]) == 2 * 4
        )


def loaded(model, *overrides):
    job = one_job(f"model.name={model}", "hardware=cpu", *overrides)
    best_config.write(
        job, selection.task_for(job, Files(job.model)), {"device": "cpu"}, Path("first")
    )
    return runner.load(Path("first").rename("März (2)") / "best.yaml")


def alone(folder, auto, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text.replace("\ud800", "?"), truncation=True, max_length=512)["input_ids"]
    with torch.no_grad():
        return auto.from_pretrained(folder)(torch.tensor([ids or [1]]))[0][0]


@pytest.mark.slow
def test_a_loaded_classifier_answers_each_text_in_order_with_its_workers(bert):
    Path("gone.txt").write_text("one\ntwo\n")
    with loaded(bert, "workload=encoder", "workload.workers=2", "data.path=gone.txt") as predict:
        for text, answer in zip(TEXTS, predict(TEXTS), strict=True):
            scores = alone(bert, transformers.AutoModelForSequenceClassification, text).softmax(-1)
            assert answer["label"] == ["bad", "fair", "good"][scores.argmax()]
            assert answer["score"] == pytest.approx(float(scores.max()), abs=1e-4)
        assert (predict([]), len(predict(["one"]))) == ([], 1)
        with pytest.raises(TypeError, match="a list of texts"):
            predict("one")
        message = {"role": "user", "content": "Why?"}
        for wrong, hint in (([message], "a list of chats"), ([[message]], "takes texts or pairs")):
            with pytest.raises(TypeError, match=hint):
                predict(wrong)
    with pytest.raises(RuntimeError, match="closed"):
        predict(["one"])


@pytest.mark.parametrize(
    ("logits", "scores"),
    [({"joy": 4, "anger": -1, "fear": -5}, [0.982, 0.269, 0.007]), ({"toxic": 4}, [0.982])],
)
def test_a_sigmoid_heads_score_is_the_probability_that_the_label_holds(logits, scores):
    model = make_bert(id2label=dict(enumerate(logits)), problem_type="multi_label_classification")
    model.classifier.weight.data *= 0
    model.classifier.bias.data = torch.tensor([*logits.values()], dtype=torch.float32)
    with loaded(save("model", model), "workload=encoder") as predict:
        (answer,) = predict(["a fine day"])
    assert (answer["label"], round(answer["score"], 3)) == (next(iter(logits)), 0.982)
    assert list(answer["scores"].values()) == pytest.approx(scores, abs=5e-4)


def test_a_loaded_embedder_gives_vectors():
    with loaded(model := save("model", make_bert().bert), "workload=encoder") as predict:
        for text, vector in zip(TEXTS, predict(TEXTS), strict=True):
            assert vector == pytest.approx(
                alone(model, transformers.AutoModel, text).mean(0).numpy(), abs=1e-4
            )


def test_a_loaded_generator_takes_empty_prompts_in_any_company_and_refuses_overlong_ones():
    model = save("model", make_gpt(n_positions=64))
    with loaded(model, "workload.batch_size=4", "workload.new_tokens=5") as predict:
        said = predict(texts := [text for text in TEXTS if len(text) < 100])
        assert said == [predict([text])[0] for text in texts]
        assert len(set(said)) > 3
        with pytest.raises(Exception, match="limit is 64"):
            predict(TEXTS)


def test_load_refuses_what_is_no_winner():
    Path("sweep.yaml").write_text("cases: [precision=fp32, precision=bf16]\n")
    for path in ("missing.yaml", "sweep.yaml"):
        with pytest.raises(RefusedError, match=path):
            runner.load(path)


@pytest.mark.slow
def test_a_tune_hands_over_a_winner_that_outlives_its_folder_its_data_and_the_caches(bert):
    Path("texts.txt").write_text("\n".join(f"{n} {PROMPTS[n % 32]}" for n in range(200)))
    given = (f"model.name={bert}", "data.path=texts.txt", "hardware=cpu", "optimization=onnx")
    done = command("workload=tune", *given, "precision=fp32", "timing.processes=2", "timing.runs=2")
    (result,) = results()
    assert (done.returncode, result["metrics"]["top1_agreement"]) == (0, 1)
    assert result["metrics"]["compared_items"] == 160
    assert sum("mlflow.parentRunId" not in run.data.tags for run in mlflow_runs()[1]) == 1
    assert len(mlflow_runs()[1]) == 1 + 2 + result["metrics"]["trials"]
    page = next(Path("outputs").glob("*/report.html")).read_text()
    assert all(trial["candidate"] in page for trial in result["trials"])
    (best,) = Path("outputs").rename("moved").glob("2*/*/best.yaml")
    shutil.rmtree(cache.root() / "export")
    assert command(f"+experiment={best}", "timing.runs=1").returncode == 0
    assert results()[0]["observed"]["provider"] == result["observed"]["provider"]
    Path("texts.txt").unlink()
    with runner.load(best) as predict:
        labels = [
            answer["label"] for answer in predict([o["prompt"] for o in results()[0]["outputs"]])
        ]
    assert labels == [output["output"] for output in results()[0]["outputs"]]


@pytest.mark.slow
def test_a_tune_of_a_generator_exits_with_1_where_nothing_meets_the_bounds(gpt):
    given = (f"model.name={gpt}", "hardware=cpu", "optimization=eager", "workload.new_tokens=4")
    done = command(
        "workload=tune",
        *given,
        "precision=fp32",
        "workload.max_latency_ms=0.001",
        "workload.workers=1",
        "timing.runs=2",
        "timing.warmup=0",
    )
    assert (done.returncode, "The nearest miss is eager fp32" in done.stdout) == (1, True)
    assert "batch 2" in json.dumps(results()[0]["trials"])
