import math
from pathlib import Path

import pytest
import torch
import transformers
from conftest import QUICK, call, make_gpt, make_tokenizer, one_job, save

from runner.errors import JobError
from runner.execution import summary
from runner.reporting import grids
from runner.result import Result
from runner.session import run_job
from runner.system import machine
from runner.workloads import inference, training
from runner.workloads.training import feed


@pytest.fixture(autouse=True)
def no_limit_stays():
    yield
    machine.limit_data(None)


def job_for(model, *overrides):
    usual = ("workload=training", "hardware=cpu", "workload.input_tokens=16")
    return one_job(f"model.name={model}", *usual, *overrides)


def train(model, *overrides):
    return summary.pool([call(training.measure, job_for(model, *overrides))])


def test_text_is_packed_to_full_rows_and_repeated():
    tokenizer = make_tokenizer()
    a, b = tokenizer.encode("#$")
    assert feed.pack(tokenizer, ["#$", "$"], 3, 4) == [[a, b, 1, b], [1, a, b, 1], [b, 1, a, b]]


def test_the_steps_are_those_of_a_plain_adamw_loop():
    model = make_gpt(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    Path("text.txt").write_text("one two three")
    found = train(save("model", model), "data.path=text.txt")
    rows = feed.pack(make_tokenizer(), ["one two three"], 12 * 4, 16)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for ids in torch.tensor(rows).split(4):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    metrics = found.metrics
    assert metrics["loss_first"] == pytest.approx(losses[0].item(), rel=1e-4)
    assert metrics["loss_last"] == pytest.approx(losses[-1].item(), rel=1e-4)
    assert (metrics["runs"], metrics["input_tokens"]) == (10, 64)
    assert metrics["ms_per_token"] == pytest.approx(metrics["latency_mean_ms"] / 64)


@pytest.mark.parametrize(
    ("overrides", "weights", "computed"),
    [
        ("precision=bf16", "float32", "bfloat16"),
        ("precision=fp16", "float32", "float16"),
        ("precision=bf16 precision.autocast=false", "bfloat16", "bfloat16"),
    ],
)
def test_half_precision_is_mixed_unless_told_otherwise(gpt, overrides, weights, computed):
    observed = train(gpt, "timing.runs=1", *overrides.split()).observed
    assert (observed["dtype"], observed["compute_dtype"]) == (weights, computed)


def test_a_loss_that_is_not_finite_fails_and_saves_nothing(gpt):
    with pytest.raises(JobError, match="not finite") as caught:
        train(gpt, "workload.learning_rate=1e30", "workload.save_to=saved")
    assert caught.value.status == "failed"
    assert not Path("saved").exists()


def test_onnx_training_is_unsupported(gpt):
    with pytest.raises(JobError, match="optimization=eager") as caught:
        train(gpt, "optimization=onnx")
    assert caught.value.status == "unsupported"


@pytest.fixture
def no_weights():
    make_gpt(n_positions=32, initializer_range=0.02).config.save_pretrained("config")
    make_tokenizer().save_pretrained("config")
    return ("model.name=config", "model.random_weights=true", "model.config.n_layer=1")


def test_random_weights_grow_their_positions_train_and_are_saved_for_inference(no_weights):
    found = train("config", *no_weights, "workload.input_tokens=200", "workload.save_to=a/saved")
    assert found.metrics["loss_first"] == pytest.approx(math.log(320), rel=0.05)
    assert found.metrics["loss_last"] < found.metrics["loss_first"]
    config = transformers.AutoConfig.from_pretrained("a/saved")
    assert (config.n_positions, config.n_layer) == (200, 1)
    ran = call(inference.measure, one_job("model.name=a/saved", "data.limit=1", *QUICK))
    assert ran.metrics["parameters"] == found.metrics["parameters"]


@pytest.mark.parametrize("precision", ["fp32", "nf4"])
def test_random_weights_follow_the_seed(no_weights, precision):
    def said(seed):
        given = (*no_weights, *QUICK, f"precision={precision}", f"seed={seed}", "data.limit=8")
        found = call(inference.measure, one_job(*given, "model.config.initializer_range=0.3"))
        assert found.observed["quantized_layers"] == 4 * (precision == "nf4")
        return found.outputs

    assert said(1) == said(1) != said(2)


def test_a_mistyped_change_to_the_model_fails_with_the_nearest_name(no_weights):
    with pytest.raises(JobError, match="Did you mean 'n_layer'"):
        train("config", *no_weights, "model.config.n_layers=1")


@pytest.mark.slow
def test_a_memory_limit_binds_training(gpt):
    large = ("workload.batch_size=4000", "workload.input_tokens=512", "hardware.memory_limit=1GiB")
    assert run_job(job_for(gpt, *large, "timing.runs=1"), Path("job")).status == "oom"


def test_the_grid_has_a_cell_for_each_job_and_reads_oom():
    def result(batch, **fields):
        job = one_job("workload=training", "model=gpt_nano", f"workload.batch_size={batch}")
        return Result(config=job.config(), **fields)

    metrics = {"ms_per_token": 0.25, "peak_rss_bytes": 2**29, "steady": 1}
    table = grids.overview([result(1, metrics=metrics), result(8, status="oom")])
    assert table.header == ["model", "precision", "batch 1", "batch 8"]
    assert table.rows == [["gpt_nano", "fp32", "0.250, 512 MiB", "oom"]]


@pytest.mark.slow
def test_compiled_training_learns_as_eager_does():
    model = save("model", make_gpt(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
    result = run_job(job_for(model, "optimization=compile", "timing.warmup=1"), Path("job"))
    assert result.error is None
    assert result.observed["compiled_graphs"] >= 1
    assert result.metrics["loss_last"] == pytest.approx(train(model).metrics["loss_last"], rel=1e-3)
