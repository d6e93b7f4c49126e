"""No way of streaming, failing or starting makes a server look better than it is."""

import csv
import email.utils
import io
import json
import sys
import time
from pathlib import Path

import pytest
from conftest import command, one_job, results
from hypothesis import given
from hypothesis import strategies as st
from serving import at, load_test, result_of, started

from benchmarks import mock_server
from runner.backends.served import Reply
from runner.backends.server import client, process
from runner.backends.server.events import EventStream
from runner.backends.server.quoting import quoted
from runner.errors import UnsupportedError
from runner.reporting import frame, load, markdown, page

TWO = ("workload.requests=2", "workload.new_tokens=2")
ROLE = {"delta": {"role": "assistant", "content": ""}}


def replayed(timed_choices, **usage):
    """The reply to events that come at these milliseconds, and its time between tokens."""
    stream = EventStream(reply := Reply(0))
    events = [(ms, {"choices": [choice]}) for ms, choice in timed_choices]
    end = events[-1][0]
    events += [(end, {"choices": [{"finish_reason": "length"}]}), (end, {"usage": usage})]
    for ms, event in events:
        stream.feed(f"data: {json.dumps(event)}\n\n".encode(), ms)
    stream.end()
    later_ms = reply.last_token_at - reply.first_token_at
    return reply, later_ms / reply.later_tokens if reply.later_tokens else None


@pytest.mark.parametrize("counted", [11, 40])
def test_a_tool_calls_deltas_are_its_tokens(counted):
    call = {"delta": {"tool_calls": [{"index": 0, "function": {"arguments": "x"}}]}}
    events = [(1, ROLE), *((200 + 30 * index, call) for index in range(11))]
    reply, gap_ms = replayed(events, completion_tokens=counted)
    assert (reply.first_token_at, gap_ms) == (200, 30)


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.booleans(), st.booleans())
def test_tokens_that_come_as_empty_text_never_shorten_the_gap(has_text, greets, repeats_role):
    # One empty event with a role is what a chat starts with, and so is taken for no token.
    role = {"role": "assistant"} if repeats_role and has_text[:2] != [False, True] else {}
    events = [(1, ROLE)] if greets else []
    for index, is_shown in enumerate(has_text):
        events.append((200 + 20 * index, {"delta": role | {"content": "a" if is_shown else ""}}))
    reply, gap_ms = replayed(events, completion_tokens=len(has_text))
    assert gap_ms == (20 if any(has_text[:-1]) else None)
    assert reply.first_token_at == 200 + 20 * [*has_text[:-1], True].index(True)


def test_reasoning_that_is_only_counted_does_not_shorten_the_gap():
    events = [(680 + 20 * index, {"text": "a"}) for index in range(8)]
    details = {"reasoning_tokens": 24}
    assert replayed(events, completion_tokens=32, completion_tokens_details=details)[1] == 20


@pytest.mark.parametrize("setting", [{"field": "tool_calls"}, {"empty": 6}, {"empty": 8}])
def test_a_slow_stream_of_tool_calls_or_thinking_misses_its_objective(setting):
    given = ("workload.requests=2", "workload.new_tokens=8", "workload.max_inter_token_ms=10")
    metrics = load_test(*given, gap_ms=60, **setting)[0].metrics
    assert (metrics["attainment"], metrics["failed_items"], metrics["output_tokens"]) == (0, 0, 16)
    assert ("inter_token_ms" in metrics) == (setting != {"empty": 8})


def test_an_answer_with_no_token_is_a_failed_request():
    result, _ = load_test("workload.requests=6", fault="no_token", fault_every=2, ttft_ms=50)
    assert (result.metrics["items"], result.metrics["failed_items"]) == (3, 3)
    assert (min(result.samples["ttft_ms"][0]) >= 50, result.metrics["gate_passed"]) == (True, 0)
    assert "no token" in result.observed["failures"]


@pytest.mark.parametrize(("retry_after", "most"), [("1", 4), ("", 14)])
@pytest.mark.slow
def test_a_slot_that_is_turned_away_waits_and_the_load_does_not_count_as_taken(retry_after, most):
    given = ("workload.concurrency=4", "timing.max_seconds=1.5", "workload.attainment=0.7")
    result, _ = load_test(*given, limit=2, retry_after=retry_after)
    assert 2 <= result.metrics["failed_items"] <= 2 * most
    assert (result.metrics["gate_passed"], load.is_met(result)) == (0, False)


def test_a_wait_ends_with_the_run_and_a_run_with_no_success_gives_up():
    result, _ = load_test("timing.max_seconds=0.3", fault="429", fault_every=2, retry_after=3600)
    assert (result.metrics["items"], result.samples["duration_ms"][0][0] < 30_000) == (1, True)
    result, seen = load_test("workload.requests=1000", fault="503", retry_after=0.001)
    assert (result.status, seen["count"]) == ("failed", 20)


def test_retry_after_is_seconds_or_a_date():
    in_an_hour = email.utils.formatdate(time.time() + 3600, usegmt=True)
    assert client._retry_after_s(in_an_hour) == pytest.approx(3600, abs=60)
    assert list(map(client._retry_after_s, ["2", "", "soon", "-1", "nan"])) == [2, *[None] * 4]


def test_a_share_of_failures_within_the_attainment_passes():
    result, _ = load_test("workload.requests=20", fault="500", fault_every=20, ttft_ms=1, gap_ms=0)
    assert (result.metrics["failed_items"], "gate_passed" in result.metrics) == (1, False)


@pytest.mark.slow
def test_failures_past_the_share_exit_with_1_and_their_escape_codes_stay_text():
    settings = {"message": "\x1b]0;title\x07\x1b[2J\x9b31m", "models": "=1+1\x1b[0m"}
    with mock_server.running(fault="500", fault_every=-10, retry_after=0.001, **settings) as mock:
        done = command("workload=load_test", "workload.requests=20", *at(mock.url))
    (result,) = results()
    assert (done.returncode, result["metrics"]["failed_items"]) == (1, 18)
    assert "90.0% of the requests failed" in done.stdout
    assert r"\x1b[2J" in done.stderr
    assert not {"\x1b", "\x07", "\x9b"} & set(done.stdout + done.stderr)


def test_a_servers_words_stay_text_in_the_page_and_the_csv():
    settings = {"models": "=1+1\x1b[0m", "owner": "@x\x9b", "word": "\x1b[5m"}
    result, _ = load_test(*TWO, fault="500", fault_every=2, message="\x1b[2J\u202e", **settings)
    table = frame.to_csv([result])
    shown = table + page.render([result]) + markdown.report([result]) + "".join(result.warnings)
    assert not {"\x1b", "\x9b", "\u202e"} & set(shown)
    (row,) = csv.DictReader(io.StringIO(table))
    assert row["observed.served_model"] == r"'=1+1\x1b[0m"


@given(st.text(st.characters(exclude_categories=())))
def test_whatever_a_server_says_is_quoted_as_printable_text(said):
    assert quoted(said).isprintable()


def test_a_logs_escape_codes_stay_text():
    Path("server.py").write_text(r"print('\x1b]0;title\x07no weights'); exit(4)")
    given = ("optimization=server", f"optimization.command={sys.executable} server.py")
    assert result_of("workload=load_test", *given).error.endswith(r"\x1b]0;title\x07no weights")


def test_times_that_a_prefix_cache_has_shortened_pass_only_where_it_is_allowed():
    given = ("workload.requests=4", "data.limit=1")
    cached, _ = load_test(*given, caches=1)
    assert (cached.metrics["cached_share"], cached.metrics["gate_passed"]) == (0.75, 0)
    assert load.is_met(load_test(*given, "optimization.prefix_cache=true", caches=1)[0])


def test_done_ends_an_answer_whose_stream_stays_open():
    result, _ = load_test(*TWO, "optimization.request_timeout_s=20", fault="stays_open")
    assert (result.metrics["items"], result.metrics["failed_items"]) == (2, 0)


def test_a_stream_with_no_end_fails_at_a_stated_size():
    result, _ = load_test(*TWO, fault="endless")
    assert (result.status, "no end of the answer in 4.0 MiB" in result.error) == ("failed", True)


def test_a_server_that_takes_neither_max_tokens_nor_temperature_is_measured():
    result, seen = load_test(*TWO, refuses="max_tokens,temperature")
    assert (result.metrics["output_tokens"], result.metrics["failed_items"]) == (4, 0)
    assert result.observed["refused_fields"] == "temperature"
    assert seen["requests"][-1]["max_completion_tokens"] == 2


@pytest.mark.slow
def test_a_server_that_lists_its_model_while_it_loads_is_waited_for():
    at_a_url, _ = load_test(*TWO, loads_s=1.5)
    own = result_of("workload=load_test", *TWO, "timing.warmup=0", *started(loads_s=1))
    assert (at_a_url.metrics["failed_items"], own.metrics["failed_items"]) == (0, 0)
    assert own.metrics["load_s"] >= 1


def test_a_quiet_docker_is_waited_for(monkeypatch):
    monkeypatch.setattr(process, "_IDLE_S", 0.1)
    Path("docker").write_text("import time; time.sleep(60)")
    line = [sys.executable, "docker"]
    server = process.ServerProcess(line, {}, Path("server.log"), process.free_port())
    looks = []
    try:
        server.wait_until(lambda: looks.append(1) or len(looks) > 12, None, print)
    finally:
        server.stop()
    assert len(looks) == 13


def test_the_memory_of_a_server_that_runs_outside_its_command_is_unknown():
    # As with a daemon, the process that listens is no descendant of the command.
    Path("ask.sh").write_text('("$@" &); exec sleep 60')
    line = started()[1].partition("=")[2]
    given = ("optimization=server", f"optimization.command=sh ask.sh {line}")
    metrics = result_of("workload=load_test", *TWO, *given).metrics
    assert metrics["items"] == 2
    assert not metrics.keys() & {"server_peak_rss_bytes", "peak_rss_bytes"}


@pytest.mark.parametrize("backend", ["eager", "compile", "onnx", "openvino", "ctranslate2"])
def test_a_gguf_file_on_a_local_back_end_names_llama_cpp(backend):
    job = one_job("model.name=some/model", "model.file=q4_0.gguf", f"optimization={backend}")
    with pytest.raises(UnsupportedError, match="optimization=llama_cpp"):
        job.optimization.check(job)


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        (["workload.concurrency=8"], "--parallel 8 --ctx-size 2048"),
        (["workload.concurrency=1000"], "--parallel 256 --ctx-size 65536"),
        (["workload.rate=2", "optimization.context=1000"], "--parallel 16 --ctx-size 16384"),
        (["optimization.slots=3"], "--parallel 3 --ctx-size 768"),
        (["optimization.args='-np 2'"], "--threads 1 --ctx-size 512"),
        (["optimization.args='-c 4096'"], "--parallel 1 --kv-unified --device"),
    ],
)
def test_llama_servers_slots_follow_the_job_unless_the_user_sets_them(overrides, sizes):
    given = ("optimization=llama_cpp", "model.file=a.gguf", "hardware=cpu", "hardware.threads=1")
    job = one_job("workload=load_test", *given, *overrides)
    assert sizes in " ".join(job.optimization.command_line(job, 8000, Path("a.gguf")))
