import json
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from conftest import PROMPTS, call, edit_json, make_bert, make_gpt, one_job, save
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import JobError
from runner.execution import summary
from runner.inputs import batches
from runner.job import Model
from runner.models.files import Files
from runner.reporting import markdown
from runner.session import run_job
from runner.tasks import labels, selection
from runner.workloads import inference, shard

USUAL = ("workload=encoder", "hardware=cpu", "timing.runs=2", "timing.warmup=0")


def job_for(model, *overrides):
    return one_job(f"model.name={model}", *USUAL, "data.limit=24", *overrides)


def measure(model, *overrides):
    return summary.pool([call(inference.measure, job_for(model, *overrides))])


def failure(model, *overrides):
    with pytest.raises(JobError) as caught:
        measure(model, *overrides)
    return caught.value.status, str(caught.value)


def fidelity(baseline, candidate):
    jobs = {"baseline": baseline, "candidate": candidate}
    sides = [call(inference.answer, job, side=side) for side, job in jobs.items()]
    task = selection.task_for(candidate, Files(candidate.model))
    return candidate.workload.compare(task, Path(), *sides)


def plain_outputs(model, auto=transformers.AutoModelForSequenceClassification):
    tokenizer, loaded = (
        transformers.AutoTokenizer.from_pretrained(model),
        auto.from_pretrained(model),
    )
    with torch.no_grad():
        return [loaded(torch.tensor([tokenizer(text)["input_ids"]]))[0][0] for text in PROMPTS]


def texts_file(*rows):
    lines = (json.dumps(dict(zip(("text", "label"), row, strict=False))) for row in rows)
    Path("mine.jsonl").write_text("\n".join(lines))
    return "data.path=mine.jsonl"


LENGTHS = st.lists(st.integers(1, 600), min_size=1, max_size=80)


@given(LENGTHS, st.integers(1, 2000))
def test_batches_keep_the_order_and_the_budget(lengths, budget):
    groups = batches.within_budget(range(len(lengths)), lengths, budget)
    assert [index for group in groups for index in group] == list(range(len(lengths)))
    assert all(len(g) == 1 or len(g) * max(lengths[i] for i in g) <= budget for g in groups)


@given(LENGTHS, st.integers(1, 8))
def test_shards_hold_each_text_once_and_are_balanced_by_tokens(lengths, count):
    shards = batches.shards(lengths, count)
    assert sorted(index for shard in shards for index in shard) == list(range(len(lengths)))
    totals = [sum(lengths[index] for index in shard) for shard in shards]
    assert max(totals) - min(totals) <= max(lengths)


def test_real_tokens_padding_and_truncation_are_counted(bert):
    data = texts_file(*[["#" * count] for count in (2, 10, 11, 4)])
    sized = (data, "workload.batch_size=2", "workload.max_length=10")
    in_order, by_length = (
        measure(bert, *sized, "workload.sort_by_length=false"),
        measure(bert, *sized),
    )
    assert (
        in_order.metrics.items() >= {"items": 4, "input_tokens": 26, "truncated_items": 1}.items()
    )
    assert in_order.metrics["padding_share"] == pytest.approx(14 / 40)
    assert by_length.metrics["padding_share"] == pytest.approx(2 / 28)
    assert len(by_length.samples["latency_ms"][0]) == 4
    assert by_length.metrics["tokenize_s"] > 0


def test_texts_that_are_placed_in_parts_give_the_same_result(bert, monkeypatch):
    whole, held = measure(bert, "workload.batch_size=2"), []
    run_batch = shard.Shard._run

    def watched(self, batch):
        held.append([one for one in self.batches if one.inputs])
        return run_batch(self, batch)

    monkeypatch.setattr(shard.Shard, "_run", watched)
    monkeypatch.setattr(shard, "_PART_BYTES", 1)
    in_parts = measure(bert, "workload.batch_size=2")
    assert [len(placed) for placed in held] == [1] * 24  # each was ready before its timed call
    assert in_parts.outputs == whole.outputs
    assert in_parts.metrics["input_tokens"] == whole.metrics["input_tokens"]


def test_labels_come_back_in_file_order_and_match_by_name_or_id(bert):
    truth = [int(logits.argmax()) for logits in plain_outputs(bert)]
    names = ["bad", "fair", "good"]
    assert len(set(truth)) > 1
    wrong_first = [(truth[0] + 1) % 3, *truth[1:]]
    for spell in (str, lambda i: names[i].upper(), lambda i: f"{i}.0"):
        data = texts_file(*zip(PROMPTS, [*map(spell, wrong_first[:-1]), ""], strict=True))
        found = measure(bert, data, "data.label_column=label", "data.limit=null")
        assert [row["output"] for row in found.outputs] == [names[i] for i in truth]
        assert (found.metrics["accuracy"], found.metrics["labelled_items"]) == (30 / 31, 31)
    assert "accuracy" not in measure(bert).metrics


def test_a_label_that_the_model_lacks_fails_and_lists_the_models(bert):
    status, reason = failure(bert, texts_file(["a", "great"]), "data.label_column=label")
    assert status == "failed"
    assert "'bad', 'fair', 'good'" in reason


def test_labels_that_look_like_ids_are_read_one_way_for_the_whole_file():
    def read(*cells):
        return [row.argmax() for row in labels.parse(cells, ["1", "2", "3"], "single_label")]

    assert read("1", "3") == read("0", "2") == [0, 2]
    several = labels.parse(["joy, 0", "['fear']", None], ["fear", "joy"], "multi_label")
    assert list(map(list, several)) == [[True, True], [True, False], [False, False]]


def test_roberta_takes_512_tokens_and_not_513():
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.RobertaConfig(**sizes, max_position_embeddings=514, vocab_size=320)
    model, data = save("model", transformers.RobertaForMaskedLM(config)), texts_file(["#" * 600])
    assert measure(model, data).metrics["input_tokens"] == 512
    status, reason = failure(model, data, "workload.max_length=513")
    assert status == "unsupported"
    assert "limit of 512" in reason


def test_embeddings_that_are_pooled_differently_are_not_compared():
    model = save("model", make_bert().bert)
    with pytest.raises(JobError, match=r"workload\.pooling"):
        fidelity(job_for(model), job_for(model, "workload.pooling=cls"))


def test_a_config_with_no_architecture_is_judged_by_its_model_type():
    for model, generates in ((make_bert(), False), (make_gpt(), True)):
        model.config.save_pretrained("bare")
        assert Files(Model(name="bare")).generates == generates


def test_more_workers_than_texts_are_refused_before_any_starts(bert):
    result = run_job(job_for(bert, "workload.workers=128"), Path("job"))
    assert (result.status, "more workers" in result.error) == ("unsupported", True)
    assert "model_files" not in result.environment


def test_outputs_that_are_not_finite_fail():
    model = make_bert()
    model.classifier.weight.data *= 1e6
    assert "NaN or infinity in fp16" in failure(save("model", model), "precision=fp16")[1]


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification"])
def test_agreement_counts_and_lists_the_texts_whose_labels_changed(problem):
    old, new = (save(f"m{seed}", make_bert(seed, problem_type=problem)) for seed in (0, 1))
    data = (texts_file(*[[text] for text in PROMPTS]), "data.limit=null")
    p, q = (torch.stack(plain_outputs(model)) for model in (old, new))
    if problem.startswith("multi"):
        same, kind = ((p > 0) == (q > 0)).all(1), torch.distributions.Bernoulli
    else:
        same, kind = p.argmax(1) == q.argmax(1), torch.distributions.Categorical
    kl = torch.distributions.kl_divergence(kind(logits=p), kind(logits=q)).sum() / len(p)
    found = fidelity(job_for(old, *data), job_for(new, *data))
    assert 0 < found.metrics["top1_agreement"] == same.sum() / 32 < 1
    assert found.metrics["kl_mean"] == pytest.approx(float(kl), rel=1e-3)
    changed = [text for text, kept in zip(PROMPTS, same, strict=True) if not kept]
    assert [row["prompt"] for row in found.outputs] == changed


def test_the_same_labels_in_another_order_agree(bert):
    model = make_bert()
    model.classifier.weight.data = model.classifier.weight.data.flip(0)
    edit_json(Path(save("m", model), "config.json"), id2label={0: "good", 1: "fair", 2: "bad"})
    found = fidelity(job_for(bert), job_for("m")).metrics
    assert (found["top1_agreement"], found["kl_mean"]) == (1, pytest.approx(0, abs=1e-9))


@pytest.mark.slow
def test_workers_share_every_text_once_and_too_many_threads_are_flagged(bert):
    threads = f"hardware.threads={os.cpu_count()}"
    found, alone = run_job(job_for(bert, "workload.workers=2", threads), Path("job")), measure(bert)
    assert (found.error, found.observed["workers"]) == (None, 2)
    assert found.outputs == alone.outputs
    assert (found.metrics["items"], found.metrics["input_tokens"]) == (
        24,
        alone.metrics["input_tokens"],
    )
    (run_ms,), (latencies,) = found.samples["run_ms"], found.samples["latency_ms"]
    assert found.metrics["items_per_s"] == pytest.approx(48_000 / sum(run_ms))
    assert sum(run_ms) >= sum(latencies) / 2
    per_thread = found.metrics["items_per_s"] / 2 / os.cpu_count()
    assert found.metrics["items_per_s_per_thread"] == pytest.approx(per_thread)
    assert "Workers times threads" in found.warnings[0]


@pytest.mark.slow
def test_a_dead_worker_ends_the_job_within_seconds_and_leaves_no_other(bert):
    me, seen = psutil.Process(), []
    before = set(me.children())

    def kill_one():
        while not list(Path().glob("job/.scratch-*/rows-0.pickle")):
            time.sleep(0.05)
        seen.extend(set(me.children()) - before)
        seen[0].send_signal(signal.SIGKILL)
        seen.append(time.monotonic())

    threading.Thread(target=kill_one, daemon=True).start()
    result = run_job(job_for(bert, "workload.workers=2", "timing.runs=9999999"), Path("job"))
    assert time.monotonic() - seen.pop() < 10
    assert result.status == "failed"
    assert "SIGKILL" in result.error
    assert [process.is_running() for process in seen] == [False, False]


@pytest.mark.slow
def test_the_agreement_workload_takes_an_encoder_and_reports_both_accuracies():
    names = {0: "negative", 1: "positive"}
    model, opposite = save("m", make_bert(id2label=names)), make_bert(id2label=names)
    opposite.classifier.weight.data *= -1
    other = save("other", opposite)
    job = one_job(
        *("workload=agreement", f"model.name={model}", f"baseline.model.name={other}"),
        *("data.limit=60", "data.label_column=label", "workload.timed_items=10"),
        *("timing.processes=1", "timing.runs=1", "workload.min_agreement=0"),
    )
    result = run_job(job, Path("job"))
    assert result.error is None
    expected = {"compared_items": 60, "candidate.labelled_items": 60, "candidate.items": 10}
    assert result.metrics.items() >= (expected | {"gate_passed": 1}).items()
    assert len(result.outputs) == result.metrics["changed_items"] == 60
    accuracies = [result.metrics[f"{side}.accuracy"] for side in ("baseline", "candidate")]
    assert sum(accuracies) == pytest.approx(1)
    report = markdown.report([result])
    assert all(words in report for words in ("| accuracy |", "Texts that changed", "10 texts"))
