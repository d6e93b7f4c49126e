"""What a GPU's graphs ask of the host: batches of few shapes, and a loop that runs a step ahead."""

import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    channel_for,
    make_bert,
    make_llama,
    make_t5,
    make_wordpiece,
    one_job,
    predict,
    run_here,
    save,
)
from hypothesis import given
from hypothesis import strategies as st
from test_compiled_generation import generate

from runner.backends.base import open_backend
from runner.backends.compiled import aot, decoding
from runner.backends.compiled.compilation import Compilation
from runner.backends.pytorch.model import EagerModel
from runner.inputs import batches
from runner.runtime.shapes import Shapes
from runner.system.device import Device
from runner.workloads import inference

TEXTS = [" ".join(prompt.split()[: 1 + number % 17]) for number, prompt in enumerate(PROMPTS[:23])]


def encoder_job(model, *overrides):
    return one_job(f"model.name={model}", "workload=encoder", "hardware=cpu", *overrides)


def task_of(job):
    return job.workload.load_task(open_backend(job, channel_for(job)))


@pytest.fixture
def seen(monkeypatch):
    """The shapes that an eager model gets, if it asks for few."""
    shapes, forward = [], EagerModel.forward

    def watched(model, inputs):
        shapes.append(tuple(inputs["input_ids"].shape))
        return forward(model, inputs)

    monkeypatch.setattr(EagerModel, "records_shapes", True)
    monkeypatch.setattr(EagerModel, "forward", watched)
    return shapes


def test_padded_batches_give_the_labels_of_the_pipeline(bert, seen):
    found = predict(encoder_job(bert, "workload.batch_size=16"), TEXTS)
    expected = transformers.pipeline("text-classification", str(bert), device="cpu")(TEXTS)
    assert [answer["label"] for answer in found] == [answer["label"] for answer in expected]
    assert [a["score"] for a in found] == pytest.approx([a["score"] for a in expected], abs=1e-5)
    assert [(rows, width % 8) for rows, width in seen] == [(16, 0), (8, 0)]


def test_padded_batches_give_the_entities_of_the_pipeline(seen):
    labels = dict(enumerate(["O", "B-PER", "I-PER"]))
    model = save("model", make_bert(head="TokenClassification", id2label=labels), make_wordpiece())
    tagger = transformers.pipeline("ner", model, aggregation_strategy="simple", device="cpu")
    for ours, theirs in zip(predict(encoder_job(model), TEXTS), tagger(TEXTS), strict=True):
        assert ours == [pytest.approx(entity, abs=1e-4) for entity in theirs]


def test_the_added_rows_and_tokens_count_as_padding_and_not_as_work(bert, seen):
    given = ("data.limit=5", "workload.batch_size=8", "timing.runs=1", "timing.warmup=0")
    metrics = run_here(encoder_job(bert, *given)).metrics
    ((rows, width),) = set(seen)
    tokens = metrics["input_tokens_per_s"] / metrics["items_per_s"] * 5
    assert (rows, metrics["padding_share"]) == (6, pytest.approx(1 - tokens / (rows * width)))


def test_each_shape_is_called_twice_before_the_timing_so_that_its_graph_is_recorded(bert, seen):
    job = encoder_job(bert, "optimization=compile")
    harness = open_backend(job, channel_for(job))
    job.workload.load_task(harness)
    harness.load()
    harness.loaded.records_shapes, harness.loaded.kernels = True, set()
    harness.loaded.prime([lambda: seen.append("wide"), lambda: seen.append("narrow")])
    assert seen == ["wide", "narrow"] * 2


def test_any_texts_get_few_shapes_that_hold_them_within_the_budget(bert):
    task = task_of(encoder_job(bert, "workload.max_length=500"))
    assert len({Shapes(task, None, 8192).width(length) for length in range(501)}) == 20

    @given(st.lists(st.integers(0, 500), min_size=1, max_size=300), st.integers(1, 9000))
    def check(lengths, budget):
        shapes, found = Shapes(task, None, budget), []
        lengths.sort(reverse=True)
        widths = list(map(shapes.width, lengths))
        for batch in batches.within_budget(range(len(lengths)), widths, budget):
            rows, width = shapes.of([lengths[index] for index in batch])
            assert len(batch) <= rows < 1.5 * len(batch)
            assert lengths[batch[0]] <= width <= min(500, 1.25 * lengths[batch[0]] + 8)
            assert rows == 1 or rows * width <= budget
            found.append((rows, width))
        assert len(set(found)) <= len(set(widths)) + 1

    check()


def test_no_text_is_padded_past_the_length_at_which_longrope_switches(bert):
    task = task_of(encoder_job(bert))
    rotary = {"rope_type": "longrope", "original_max_position_embeddings": 100}
    task.checkpoint.config.rope_parameters = rotary
    assert list(map(Shapes(task, None, 512).width, [90, 99, 101])) == [96, 99, 112]


@pytest.mark.parametrize(
    ("is_cuda", "budget", "most"), [(False, None, 512), (True, None, 8192), (True, 512, 512)]
)
def test_the_default_batch_suits_the_device(bert, is_cuda, budget, most, seen, monkeypatch):
    given = [f"workload.token_budget={budget}"] if budget else []
    job = encoder_job(bert, *given, "workload.max_length=64")
    harness = open_backend(job, channel_for(job))
    job.workload.load_task(harness)
    harness.load()
    monkeypatch.setattr(Device, "is_cuda", is_cuda)
    job.workload.predict(harness, [" ".join(PROMPTS[:9])] * 130)
    assert seen[0] == (most // 64, 64)


@pytest.fixture
def events(monkeypatch):
    """Runs the loop as for a GPU, and lists its steps and its waits for the device."""
    log = []

    def library(step, *_):
        def run(*tensors):
            log.append("step")
            return step(*tensors)

        run.kernels = set()
        return run

    monkeypatch.setattr(aot, "Library", library)
    monkeypatch.setattr(decoding, "_is_asynchronous", lambda _: True)
    monkeypatch.setattr(decoding, "_read_later", lambda flag: lambda: log.append("wait") or flag)
    return log


@pytest.mark.parametrize("make", [make_llama, make_t5])
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize(("rows", "place"), [(1, -20), (1, -12), (1, -1), (2, -12)])
def test_a_step_past_the_end_leaves_no_trace(make, do_sample, rows, place, events):
    model, settings = make().eval(), {"rows": rows, "do_sample": do_sample}
    settings["eos_token_id"] = [
        row[place] for row in generate(model, **settings, eos_token_id=[320])
    ]
    expected, next_draw = generate(model, **settings), torch.rand(1)
    Compilation(model, "auto")
    assert (generate(model, **settings), torch.rand(1)) == (expected, next_draw)
    new_tokens = len(expected[0]) - (1 if make is make_t5 else 6)
    assert events == ["step", "wait"] * min(new_tokens, 19)


def test_a_step_past_the_end_counts_as_no_token(events, monkeypatch):
    model = make_llama()
    model.generation_config.eos_token_id = list(range(1, 320, 5))
    given = (f"model.name={save('model', model)}", "hardware=cpu", "data.limit=4", "timing.runs=1")
    given += ("timing.warmup=0", "workload.fixed_length=false", "workload.new_tokens=30")
    found = []
    for backend in ("eager", "compile"):
        job, steps = one_job(*given, f"optimization={backend}"), []
        monkeypatch.setattr("runner.bench.Bench.on_step", lambda _, n=1, s=steps: s.append(n))
        measured = inference.measure(job, channel_for(job))
        (tokens,) = measured.samples["output_tokens"]
        found.append((measured.outputs, tokens))
    assert found[0] == found[1]
    assert 1 < max(tokens) < 30
    assert sum(steps) == len(events) / 2  # where each text has one step more than it needs
