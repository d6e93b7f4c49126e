"""workload=load_test against a server whose timings are known."""

import base64
import io
import json
import re
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import scipy.stats
import transformers
from conftest import PROMPTS, command, eventually, mlflow_runs, one_job, results, start
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from serving import at, load_test, result_of, started

from benchmarks import mock_server
from runner.errors import RefusedError
from runner.models.checkpoint import Checkpoint
from runner.reporting import comparison, load, page, ranking, tables
from runner.result import Measurement
from runner.session import Session
from runner.workloads.load_test import capacity, figures, keys, prompts, traffic

SERVER = at("http://127.0.0.1:1/v1")  # for configs that are never run


def warned(result, words):
    return any(words in warning for warning in result.warnings)


@pytest.mark.parametrize("field", ["content", "reasoning", "reasoning_content"])
def test_the_first_token_is_the_first_text_and_no_role_ping_or_usage(field):
    result, _ = load_test("workload.requests=3", ttft_ms=200, gap_ms=40, field=field, is_noisy=1)
    metrics = result.metrics
    assert 200 <= metrics["ttft_ms"] < 235
    assert metrics["inter_token_ms"] == pytest.approx(40, abs=10)
    assert (metrics["items"], metrics["output_tokens"], metrics["failed_items"]) == (3, 12, 0)
    assert result.outputs[0] == {"prompt": PROMPTS[0], "output": " the" * 4}


@pytest.mark.parametrize("usage", [1, 0])
def test_tokens_are_counted_and_not_events(gpt, usage):
    given = ["workload.requests=3", "workload.new_tokens=30", *[f"model.name={gpt}"] * (not usage)]
    result, _ = load_test(*given, tokens_per_event=3, gap_ms=30, usage=usage)
    assert result.metrics["output_tokens"] == 90
    assert result.metrics["inter_token_ms"] == pytest.approx(10, abs=1.5)
    assert result.observed["token_counts"] == ("usage" if usage else "tokenizer")


@pytest.mark.parametrize(("tokens", "gap_ms"), [(4, pytest.approx(50, abs=10)), (2, None)])
def test_a_first_text_of_several_tokens_does_not_shorten_the_time_between_them(tokens, gap_ms):
    given = ("workload.requests=3", f"workload.new_tokens={tokens}")
    assert (
        load_test(*given, tokens_per_event=2, gap_ms=100)[0].metrics.get("inter_token_ms") == gap_ms
    )


def test_a_dry_run_starts_nothing_and_finds_a_missing_file():
    given = ("workload=load_test", "dry_run=true")
    assert (result_of(*given, *started()).error, Path("job-0/server.log").exists()) == (None, False)
    assert "no file 'a.gguf'" in result_of(*given, *started(), "model.file=a.gguf").error


def test_with_neither_usage_nor_a_tokenizer_no_count_is_made_up():
    result, _ = load_test("workload.requests=2", usage=0)
    assert (result.status, "model.name" in result.error) == ("unsupported", True)


@pytest.mark.slow
def test_waiting_in_a_queue_counts():
    given = ("workload.rate=20", "workload.arrivals=constant", "workload.requests=40")
    result, seen = load_test(*given, slots=1, ttft_ms=70, gap_ms=10)
    # Request i is due at 50 i ms, and ends at 100 (i + 1) ms.
    assert result.metrics["latency_p50_ms"] == pytest.approx(1075, rel=0.15)
    assert result.metrics["items_per_s"] == pytest.approx(10, rel=0.1)
    assert seen["requests"][-1]["at_s"] - seen["requests"][0]["at_s"] == pytest.approx(
        1.95, abs=0.1
    )
    assert (result.metrics["steady"], warned(result, "does not keep up")) == (0, True)
    assert not load.is_met(result)
    assert "latency_p50_ms_low" not in result.metrics  # a longer run would show longer times


@pytest.mark.slow
def test_300_are_in_flight_and_exactly_the_requests_are_timed():
    given = ("workload.concurrency=300", "workload.requests=450", "timing.warmup=3")
    result, seen = load_test(*given, ttft_ms=1000)
    assert (seen["max_in_flight"], result.metrics["max_in_flight"]) == (300, 300)
    assert (seen["count"], result.metrics["items"]) == (453, 450)
    latencies, metrics = result.samples["latency_ms"][0], result.metrics
    for rank in (50, 90, 95):
        name = f"latency_p{rank}_ms"
        assert metrics[name] == pytest.approx(np.percentile(latencies, rank))
    assert metrics["latency_p50_ms_low"] <= metrics["latency_p50_ms_high"]
    assert "latency_p95_ms_low" not in metrics  # too few requests lie beyond it
    assert "ttft_p95_ms" in metrics and "ttft_p99_ms" not in metrics


@pytest.mark.slow
def test_without_a_count_it_runs_for_the_time_given():
    closed, _ = load_test("timing.max_seconds=1", "workload.concurrency=2", ttft_ms=100, gap_ms=0)
    assert 14 <= closed.metrics["items"] <= 20
    assert closed.metrics["items_per_s"] == pytest.approx(19, rel=0.15)
    scheduled, _ = load_test("timing.max_seconds=1", "workload.rate=30", "timing.processes=2")
    assert (scheduled.metrics["items"], len(scheduled.samples["ttft_ms"])) == (60, 2)
    assert 27 < scheduled.metrics["items_per_s"] <= 30


@pytest.mark.slow
def test_a_client_that_falls_behind_says_so_and_times_from_when_each_was_due():
    with mock_server.running() as mock:
        given = ("workload.rate=20", "workload.requests=40", "workload.new_tokens=2")
        process = start("workload=load_test", *at(mock.url), *given)
        eventually(lambda: mock.seen()["count"] > 5)
        (worker,) = psutil.Process(process.pid).children()
        worker.send_signal(signal.SIGSTOP)
        time.sleep(1)
        worker.send_signal(signal.SIGCONT)
        assert "fell behind its schedule" in process.communicate()[1]
    assert results()[0]["metrics"]["latency_max_ms"] > 700


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("429", "HTTP 429"),
        ("500", "HTTP 500"),
        ("cut", "broke off"),
        ("error", "The engine has stalled"),
        ("hang", "request_timeout_s"),
    ],
)
@pytest.mark.slow
def test_a_failure_is_counted_and_never_retried_or_timed(fault, words):
    given = ("workload.requests=8", "workload.concurrency=2", "optimization.request_timeout_s=0.7")
    result, seen = load_test(*given, fault=fault, fault_every=4, ttft_ms=50, gap_ms=20)
    metrics = result.metrics
    assert (seen["count"], metrics["items"], metrics["failed_items"]) == (8, 6, 2)
    assert (metrics["output_tokens"], metrics["attainment"]) == (24, 0.75)
    assert 110 <= metrics["latency_min_ms"] <= metrics["latency_max_ms"] < 600
    assert warned(result, words) and "2 failed" in tables.detail(result).as_text()
    result, _ = load_test(*given, "workload.requests=2", fault=fault)
    assert (result.status, words in result.error) == ("failed", True)


def test_a_server_that_ignores_the_length_gets_its_true_counts_and_a_warning():
    result, _ = load_test("workload.requests=3", "workload.new_tokens=16", length=5)
    assert (result.metrics["output_tokens"], warned(result, "ignored the requested")) == (15, True)


@pytest.mark.slow
def test_a_prefix_cache_is_reported_and_synthetic_prompts_never_meet_it(gpt):
    result, _ = load_test("workload.requests=8", "data.limit=2", caches=1)
    assert (result.metrics["cached_share"], warned(result, "prefix cache")) == (0.75, True)
    assert warned(load_test("workload.requests=2")[0], "does not tell whether")
    given = (f"model.name={gpt}", "workload.input_tokens=24", "workload.requests=8")
    result, seen = load_test(*given, caches=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    assert {len(tokenizer.encode(request["prompt"])) for request in seen["requests"]} == {24}
    assert (result.metrics["cached_share"], warned(result, "cache")) == (0, False)


def test_the_words_of_synthetic_prompts_are_found_before_the_first_is_drawn(gpt):
    job = one_job("workload=load_test", *SERVER, f"model.name={gpt}", "workload.input_tokens=24")
    checkpoint = Checkpoint(job.model)
    endless = prompts.endless(job, Path(), checkpoint)
    tokenizer, checkpoint.tokenizer = checkpoint.tokenizer, None
    assert len(tokenizer.encode(next(endless))) == 24


def test_jobs_that_share_a_folder_as_in_a_confirmation_each_send_their_own_system_message():
    for system in ("Be brief.", "Be kind."):
        job = one_job("workload=load_test", *SERVER, f"task.system={system}")
        Session(job, Path("job"), Path()).open_inputs(job)
        assert next(prompts.endless(job, Path(), None))["messages"][0]["content"] == system


@pytest.mark.slow
def test_goodput_counts_the_requests_that_meet_every_objective():
    given = ("workload.requests=8", "workload.concurrency=8", "workload.max_ttft_ms=700")
    # One slot gives the first tokens at 200, 400, 600, 800 ms and so on.
    result, _ = load_test(*given, "workload.max_inter_token_ms=50", slots=1, ttft_ms=200, gap_ms=0)
    metrics = result.metrics
    assert metrics["attainment"] == 3 / 8
    assert metrics["goodput_per_s"] == pytest.approx(3 / 1.6, rel=0.1)
    for key in ("max_inter_token_ms=20", "max_latency_ms=100"):
        assert (
            load_test("workload.requests=2", f"workload.{key}", gap_ms=50)[0].metrics["attainment"]
            == 0
        )


def test_texts_go_to_completions_and_chats_to_the_chat_route():
    Path("texts.txt").write_text("Zoë said <hi>\nsecond\n")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    Path("chats.jsonl").write_text(
        json.dumps({"messages": [*chat, {"role": "assistant", "content": "Yo"}]})
    )

    def sent(*overrides):
        requests = load_test("workload.requests=3", *overrides)[1]["requests"]
        return [(r["path"], r.get("prompt") or r["messages"]) for r in requests]

    texts = ["Zoë said <hi>", "second", "Zoë said <hi>"]
    assert sent("data.path=texts.txt") == [("/v1/completions", text) for text in texts]
    assert sent("data.path=chats.jsonl")[0] == ("/v1/chat/completions", chat)
    second = [chat[0], {"role": "user", "content": "second"}]
    assert sent("data.path=texts.txt", "task.system=Be brief.")[1][1] == second


def test_a_strict_server_gets_only_the_fields_that_it_knows():
    result, _ = load_test("workload.requests=4", "workload.concurrency=2", is_strict=1)
    assert (result.metrics["items"], result.metrics["failed_items"]) == (4, 0)
    assert result.observed["refused_fields"] == "cache_prompt, cache_salt, ignore_eos, min_tokens"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ((*SERVER, "workload.rate=5", "workload.concurrency=4"), "not both"),
        ((*SERVER, "workload.rate=5", "workload.concurrency=1"), "not both"),
        ((*SERVER, "workload.find_rate=true"), "needs an objective"),
        ((*SERVER, "workload.rate=1e9"), "at most 10,000,000"),
        ((*SERVER, "workload.input_tokens=8"), "model.name"),
        ((*SERVER, "task=text-classification"), "generates text"),
    ],
)
def test_bad_keys_are_refused(overrides, words):
    with pytest.raises(RefusedError, match=words):
        one_job("workload=load_test", *overrides)


@given(
    st.floats(0.1, 1000),
    st.integers(1, 300),
    st.integers(0, 99),
    st.sampled_from(["poisson", "constant"]),
)
def test_a_schedule_has_its_count_within_its_time(rate, count, seed, arrivals):
    due = list(traffic.schedule(arrivals, rate, count, seed))
    assert (len(due), due[0], due == sorted(due)) == (count, 0, True)
    assert due[-1] < count / rate


def test_a_local_back_end_is_unsupported():
    result = result_of("workload=load_test")
    assert (result.status, "needs a server" in result.error) == ("unsupported", True)


def test_poisson_gaps_are_exponential():
    gaps = np.diff(list(traffic.schedule("poisson", 50, 5000, 1)))
    assert scipy.stats.kstest(gaps, "expon", args=(0, 1 / 50)).pvalue > 0.05


def test_a_short_runs_throughput_has_an_interval_that_holds_that_of_a_long_one():
    """16 slots with answers of 100 ms take 160 a second, and fewer while a run drains."""
    own, random, hits = keys.of(one_job("workload=load_test", *SERVER)), np.random.default_rng(0), 0
    for _ in range(100):
        latencies, free_at = random.lognormal(-0.125, 0.5, 48) * 100, np.zeros(16)
        due = []
        for latency in latencies:
            due.append(free_at.min())
            free_at[free_at.argmin()] += latency
        samples = {"latency_ms": latencies.tolist(), "due_ms": due, "met": [1] * len(due)}
        samples = {name: [values] for name, values in samples.items()}
        run = Measurement(samples=samples | {"duration_ms": [[free_at.max()]]})
        run.metrics["max_in_flight"] = 16
        metrics = figures.pool([run], own).metrics
        hits += metrics["items_per_s_low"] <= 160 <= metrics["items_per_s_high"]
    assert hits >= 93


@given(st.floats(0.5, 5000), st.floats(0.5, 500))
def test_the_search_ends_just_below_the_limit(limit, first):
    tried = []
    found = capacity.highest(lambda rate: tried.append(rate) or rate <= limit, first, 0.1, 1e6)
    assert limit / capacity.PRECISION <= found <= limit
    assert found in tried and len(tried) < 20


@pytest.mark.slow
def test_find_rate_finds_and_confirms_a_known_capacity():
    given = ("workload.find_rate=true", "workload.arrivals=constant", "timing.max_seconds=1.5")
    result, _ = load_test(*given, "workload.max_latency_ms=220", slots=4, ttft_ms=150, gap_ms=0)
    assert 0.8 * 4 / 0.15 < result.metrics["max_rate_per_s"] < 1.08 * 4 / 0.15
    last = result.trials[-1]
    assert (last["stage"], last["rate"]) == ("confirmation", result.metrics["max_rate_per_s"])
    assert (result.metrics["attainment"] >= 0.95, result.metrics["items"]) == (
        True,
        last["requests"],
    )
    assert "Rates that job 1 tried" in (html := page.render([result])) and "objective: 220" in html


def test_objectives_that_one_request_misses_give_no_rate():
    result, _ = load_test("workload.find_rate=true", "workload.max_ttft_ms=5")
    assert (result.status, result.metrics["gate_passed"]) == ("ok", 0)
    assert "max_rate_per_s" not in result.metrics
    assert ranking.best_settings([result]).rows[0][-1].startswith("No rate meets")


@pytest.mark.slow
def test_a_sweep_marks_the_knee_and_the_objective_in_the_report_and_in_mlflow():
    with mock_server.running(slots=4, ttft_ms=100, gap_ms=0, models="<b>own</b>") as mock:
        given = (
            "workload.concurrency=1,4,16",
            "workload.max_latency_ms=250",
            "workload.new_tokens=2",
        )
        done = command("-m", "workload=load_test", *at(mock.url), *given, "timing.max_seconds=1")
    assert (done.returncode, "The knee is at concurrency=4" in done.stdout) == (0, True)
    client, runs = mlflow_runs()
    html = Path(client.download_artifacts(runs[0].info.run_id, "sweep/report.html")).read_text()
    assert (html.count(">knee<"), html.count("objective: 250 ms")) == (3, 1)
    assert re.search(r"<td>server concurrency=4</td><td>\d\d\.\d", html) and "<b>own" not in html
    assert [run.data.metrics["attainment"] < 0.5 for run in runs] == [False, False, True]


@pytest.mark.slow
def test_compare_tells_a_slower_server():
    with mock_server.running(ttft_ms=40) as quick, mock_server.running(ttft_ms=120) as slow:
        given = ("workload=load_test", "workload.requests=3", "workload.new_tokens=2")
        old, new = (result_of(*given, *at(m.url), "timing.processes=3") for m in (quick, slow))
    new.config = old.config  # as after a change to the server at one address
    (pair,) = comparison.Comparison.of([old], [new]).pairs
    assert pair.is_slower_than(50)
    assert "mock in an unknown precision" in tables.detail(new).as_text()


def test_a_chats_images_reach_the_server_as_they_are():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    Image.fromarray(pixels).save("a.png")
    parts = [{"type": "image", "path": "a.png"}, {"type": "text", "text": "What is it?"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": parts}]}))
    result, seen = load_test("workload.requests=2", "data.path=chats.jsonl")
    assert (result.error, result.metrics["items"]) == (None, 2)
    assert result.outputs[0]["prompt"] == "[image]\nWhat is it?"
    image, text = seen["requests"][-1]["messages"][0]["content"]
    sent = base64.b64decode(image["image_url"]["url"].partition(",")[2])
    assert (np.array(Image.open(io.BytesIO(sent))) == pixels).all()
    assert text == parts[1]
