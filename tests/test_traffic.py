"""Load tests of real traffic: traces, chats of several turns, shared prefixes, and their page."""

import functools
import gzip
import json
import math
import tracemalloc
from pathlib import Path

import pytest
import transformers
from conftest import one_job, run_here
from hypothesis import given
from hypothesis import strategies as st
from serving import at

from benchmarks import mock_server
from runner.errors import RefusedError
from runner.inputs import batches, spool, traces
from runner.job import Data
from runner.reporting import load, page, tables, timeline
from runner.result import Result
from runner.workloads.load_test import requests

SERVER = at("http://127.0.0.1:1/v1")  # for configs that are never run
ROWS = [(0.0, 30, 3), (0.25, 12, 1), (0.25, 50, 5), (1.0, 20, 2)]
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(
    f"2023-11-16 18:15:{46.5 + at_s:010.7f},{prompt},{answer}\n" for at_s, prompt, answer in ROWS
)
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n" + "".join(
    f"{5 + at_s},ChatGPT,{prompt},{answer},{prompt + answer},API log\n"
    for at_s, prompt, answer in ROWS
)


def mooncake(rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    lines = (dict(zip(keys, (1000 * row[0], *row[1:]), strict=False)) for row in rows)
    return "".join(json.dumps(line) + "\n" for line in lines)


def rows_of(content, name="trace.csv", count=math.inf, seconds=math.inf):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row[:3] for row in traces.Trace(Data(name), count, seconds)]


def sent(*overrides, **settings):
    """Returns a load test's result, and the requests that the mock has seen."""
    with mock_server.running(**{"ttft_ms": 1, "gap_ms": 0} | settings) as mock:
        result = run_here(
            one_job("workload=load_test", *at(mock.url), "timing.warmup=0", *overrides)
        )
        assert result.status == "ok", result.error
        return result, mock.seen()["requests"]


def warned(result, words):
    return any(words in warning for warning in result.warnings)


def shared_tokens(tokenizer, first, second):
    return batches.common_prefix(*(tokenizer.encode(r["prompt"]) for r in (first, second)))


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        BURSTGPT,
        mooncake(ROWS),
        AZURE.replace("0,", "0+00:00,", 1).replace(",", ";"),
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        BURSTGPT.replace(",", "\t").encode("utf-16"),
        gzip.compress(("\n" + BURSTGPT + ",,,,,\n").encode()),
        "\n".join(f'"{line}"'.replace(",", '","') for line in BURSTGPT.splitlines()),
        mooncake([ROWS[1], ROWS[0], ROWS[3], ROWS[2]]),
        "sep=,\nOur trace\n" + AZURE.replace("Tokens", " Tokens"),
    ],
    ids=range(10),
)
def test_each_layout_gives_the_same_rows_however_it_is_saved(content):
    assert rows_of(content) == ROWS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (AZURE + "11/16/2023 18:15,3,4\n", "line 6 of trace.csv, the time is '11/16/2023"),
        (BURSTGPT + "nan,GPT-4,1,1,2,API log\n", "the time is 'nan'"),
        (BURSTGPT + "9,GPT-4,-1,1,2,API log\n", "a length is '-1'"),
        (BURSTGPT + "9,GPT-4,1e9,1,2,API log\n", "from 0 to 2,000,000"),
        (BURSTGPT + "9,GPT-4,1.000,1,2,API log\n", "a length is '1.000'"),
        (BURSTGPT + "9,GPT-4\n", "a length is None"),
        (BURSTGPT.splitlines()[0], "holds no request"),
        (mooncake(ROWS) + '{"timestamp": 9', "line 5 is no JSON object"),
        (mooncake([(0, 40, 1, [1, 2, 3])]), "3 hash_ids stand for 40 tokens"),
        (mooncake([(0, 40, 1, ["a"])]), "no list of whole numbers"),
        (mooncake((-n, 1, 1) for n in range(10_005)), "Sort the rows"),
    ],
    ids=range(11),
)
def test_a_bad_trace_is_refused_with_its_cause(content, words):
    with pytest.raises(RefusedError, match=words):
        rows_of(content)


@pytest.mark.parametrize(
    ("content", "column"),
    [(AZURE, "GeneratedTokens"), (BURSTGPT, "Request tokens"), (mooncake(ROWS), "timestamp")],
    ids=range(3),
)
def test_a_trace_that_lacks_a_column_is_told_which(content, column):
    name = "trace.jsonl" if content.startswith("{") else "trace.csv"
    Path(name).write_text(content.replace(column, "other"))
    with pytest.raises(RefusedError, match=f"has no column {column}"):
        spool.check([one_job("workload=load_test", *SERVER, f"data.path={name}")])


def test_a_file_with_prompts_beside_its_times_is_no_trace():
    Path("a.jsonl").write_text(mooncake(ROWS).replace("{", '{"prompt": "Hi", '))
    assert traces.layout_of(Data("a.jsonl")) is None


def test_only_the_rows_that_are_replayed_are_read():
    lines = "".join(f"{n / 10},9,9\n" for n in range(12_000))
    content = f"Timestamp,Request tokens,Response tokens\n{lines}broken\n"
    assert len(rows_of(content, seconds=30)) == 301
    assert len(rows_of(content, count=7)) == 7


@pytest.mark.slow
def test_a_long_trace_is_never_in_memory():
    Path("a.csv").write_text("Timestamp,Request tokens,Response tokens\n" + "1,9,9\n" * 40_000)
    tracemalloc.start()
    traces.write(trace := traces.Trace(Data("a.csv", encoding="ascii"), math.inf, math.inf), Path())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (trace.count, peak < 5 * 2**20) == (40_000, True)


def test_a_trace_is_replayed_at_its_times_and_lengths(gpt):
    Path("trace.csv").write_text(BURSTGPT + "6.5,GPT-4,40,0,40,API log\n")
    given = (f"model.name={gpt}", "data.path=trace.csv", "workload.time_scale=2")
    result, seen = sent(*given, "workload.max_inter_token_ms=5000", "timing.warmup=1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    lengths = [(len(tokenizer.encode(r["prompt"])), r["max_tokens"]) for r in seen[1:]]
    assert sorted(lengths) == sorted(row[1:] for row in ROWS)
    assert sorted(result.samples["due_ms"][0]) == [0, 125, 125, 500]
    assert seen[0]["prompt"] != seen[1]["prompt"]  # or the warm-up would fill the server's cache
    assert (result.metrics["output_tokens"], result.metrics["attainment"]) == (11, 1)
    assert warned(result, "1 rows of the trace have a length of 0")
    assert result.facts.data_sha256 == spool.digest(Data("trace.csv"), "", [result.facts.data_kind])


def test_a_replay_lasts_for_max_seconds_and_says_that_the_trace_goes_on(gpt):
    Path("trace.csv").write_text(AZURE)
    result, _ = sent(f"model.name={gpt}", "data.path=trace.csv", "timing.max_seconds=0.3")
    assert (result.metrics["items"], warned(result, "goes on after these 3")) == (3, True)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_trace_in_a_json_array_is_not_taken_for_prompts(indent):
    rows = list(map(json.loads, mooncake(ROWS).splitlines()))
    with pytest.raises(RefusedError, match="JSON array"):
        rows_of(json.dumps(rows, indent=indent), "trace.json")
    Path("prompts.json").write_text(json.dumps([r | {"prompt": "Hi"} for r in rows], indent=indent))
    assert traces.layout_of(Data("prompts.json")) is None


def test_blocks_with_the_same_ids_are_a_shared_prefix(gpt):
    rows = [(0, 1100, 1, [0, 1, 2]), (0.05, 1030, 1, [0, 1, 3]), (0.1, 600, 1, [0, 4])]
    Path("trace.jsonl").write_text(mooncake([*rows, (0.15, 600, 1, [5, 6])]))
    result, seen = sent(f"model.name={gpt}", "data.path=trace.jsonl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    assert [len(tokenizer.encode(r["prompt"])) for r in seen] == [1100, 1030, 600, 600]
    shared = [shared_tokens(tokenizer, seen[0], other) for other in seen[1:]]
    assert shared == pytest.approx([1024 + 3, 512 + 3, 3], abs=3)  # a word may be equal by chance
    assert warned(result, "optimization.prefix_cache=true")


def test_synthetic_prompts_share_their_prefix_and_the_cached_share_is_reported(gpt):
    given = ("workload.input_tokens=100", "workload.shared_prefix_tokens=75", "workload.requests=8")
    allowed = ("optimization.prefix_cache=true", "timing.warmup=1")
    result, seen = sent(f"model.name={gpt}", *given, *allowed, caches_prefixes=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    assert {len(tokenizer.encode(request["prompt"])) for request in seen} == {100}
    assert min(shared_tokens(tokenizer, seen[0], other) for other in seen[1:]) == 75
    assert result.metrics["cached_share"] == pytest.approx(0.755, abs=0.01)
    assert "cache_prompt" not in seen[0]
    table = tables.sweep([result])
    assert table.rows[0][table.header.index("prompt tokens cached")].startswith("75.")
    assert not warned(result, "took none from its cache")


def test_a_cache_that_is_allowed_and_takes_no_shared_prefix_gets_a_warning(gpt):
    given = ("workload.input_tokens=20", "workload.shared_prefix_tokens=15", "workload.requests=2")
    result, _ = sent(f"model.name={gpt}", *given, "optimization.prefix_cache=true", caches=1)
    assert warned(result, "took none from its cache")


@pytest.mark.parametrize(("may_cache", "warm_up"), [(True, 5), (False, 2)])
def test_the_warm_up_fills_the_cache_of_each_slot(may_cache, warm_up):
    given = ("timing.warmup=null", "workload.concurrency=5", "workload.requests=5")
    _, seen = sent(*given, f"optimization.prefix_cache={may_cache}")
    assert len(seen) == warm_up + 5


@pytest.mark.parametrize(("count", "repeats"), [(3, False), (4, True)])
def test_a_cache_that_may_hold_whole_prompts_gets_a_warning(count, repeats):
    given = ("data.limit=3", "optimization.prefix_cache=true", f"workload.requests={count}")
    assert warned(sent(*given)[0], "sent more than once") == repeats


@pytest.mark.parametrize("layout", ["messages", "turns"])
def test_each_later_turn_follows_the_servers_own_answer(layout):
    chats = [["a1", "a2", "a3"], ["b1"]]
    if layout == "messages":
        chats = [[m for text in chat for m in (user(text), answer("saved"))] for chat in chats]
    Path("chats.jsonl").write_text("".join(json.dumps({layout: chat}) + "\n" for chat in chats))
    given = ("data.path=chats.jsonl", "workload.turns=all", "workload.new_tokens=2")
    result, seen = sent(*given, "workload.requests=6", caches_prefixes=1)
    whole = [user("a1"), answer(" the the"), user("a2"), answer(" the the"), user("a3")]
    expected = [whole[:1], whole[:3], whole, [user("b1")], whole[:1], whole[:3]]
    assert [request["messages"] for request in seen] == expected
    metrics = result.metrics
    assert [metrics[f"turn_{turn}.items"] for turn in (1, 2, 3)] == [3, 2, 1]
    assert metrics["turn_3.input_tokens_mean"] == len(str(whole).split())
    assert metrics["turn_3.ttft_ms"] == result.samples["ttft_ms"][0][2]
    assert 0.4 < metrics["turn_3.cached_share"] < 0.7
    assert warned(result, "optimization.prefix_cache=true")
    assert "turn 2" in tables.detail(result).as_text()
    assert "First token by turn" in page.render([result])


def test_at_a_rate_a_turn_waits_for_its_answer_and_a_failure_ends_its_chat():
    Path("chats.jsonl").write_text(json.dumps({"turns": ["1", "2", "3"]}))
    given = ("data.path=chats.jsonl", "workload.turns=all", "workload.requests=20")
    result, seen = sent(*given, "workload.rate=50", fault="500", fault_every=4)
    assert (len(seen), result.metrics["failed_items"]) == (20, 5)
    answers = [m["content"] for r in seen for m in r["messages"] if m["role"] == "assistant"]
    assert set(answers) == {" the" * 32}


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


def test_a_greeting_and_a_tool_call_stay_as_the_file_has_them():
    call = answer("") | {"tool_calls": [{"id": "1"}]}
    chat = [answer("Hello"), user("a"), call, {"role": "tool", "content": "7"}]
    first = requests.first_turn({"messages": [*chat, answer("saved"), user("b")]})
    assert first.prompt["messages"] == chat[:2]
    last = first.next_turn("own").next_turn("own")
    assert (last.prompt["messages"], last.turn) == ([*chat, answer("own"), user("b")], 3)


@given(st.lists(st.sampled_from(["user", "assistant", "system"]), max_size=8))
def test_a_chats_turns_keep_all_that_the_user_said(roles):
    chat = [{"role": role, "content": str(n)} for n, role in enumerate([*roles, "user"])]
    last = requests.first_turn({"messages": chat}).last_turn()
    asked = functools.partial(filter, lambda message: message["role"] != "assistant")
    assert list(asked(last.prompt["messages"])) == list(asked(chat))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("data.path=trace.csv", "model.name"),
        ("data.path=trace.csv model.name=a workload.rate=3", "Unset workload.rate"),
        ("data.path=trace.csv model.name=a workload.concurrency=1", "Unset workload.concurrency"),
        ("data.path=trace.csv model.name=a workload.arrivals=constant", "Unset workload.arrivals"),
        ("workload.time_scale=2", "speeds up a trace"),
        ("workload.shared_prefix_tokens=8", "Set workload.input_tokens"),
        ("workload.turns=all", "Set data.path"),
    ],
)
def test_keys_that_do_not_fit_the_traffic_are_refused(overrides, words):
    Path("trace.csv").write_text(AZURE)
    with pytest.raises(RefusedError, match=words):
        one_job("workload=load_test", *SERVER, *overrides.split())


def test_the_page_shows_load_latency_and_failures_when_they_happened():
    samples = {
        "due_ms": [[0, 100, 1100], [100]],
        "latency_ms": [[50, 1000, 200], [300]],
        "failed_due_ms": [[], [1200, 1300]],
        "duration_ms": [[2000], [2000]],
    }
    config = one_job("workload=load_test", *SERVER).config()
    result = Result(config=config, samples=samples, metrics={"items": 4, "failed_items": 2})
    lines = {chart.title: chart.series[0] for chart in timeline.plots([result])}
    values = {title: [(p.x, p.y) for p in line.points] for title, line in lines.items()}
    assert values == {
        "Load over time": [(0.5, 2), (1.5, 1), (2.5, 1), (3.5, 2)],
        "Latency over time": [(0.5, 525), (1.5, 200), (2.5, 300)],
        "Failures over time": [(0.5, 0), (1.5, 0), (2.5, 0), (3.5, 2)],
    }
    assert [point.y for point in lines["Load over time"].tail] == [1, 2, 1, 0]


def test_a_sweep_of_time_scales_is_one_curve(gpt):
    Path("trace.csv").write_text(AZURE)
    given = (f"model.name={gpt}", "data.path=trace.csv")
    results = [sent(*given, f"workload.time_scale={scale}")[0] for scale in (10, 20)]
    results[1].config["optimization"] = results[0].config["optimization"]
    (curve,) = load.plots(results)[0].series
    assert [point.tip.partition(":")[0] for point in curve.points] == [
        "time_scale=10",
        "time_scale=20",
    ]
