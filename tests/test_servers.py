"""optimization=server: bad input, secrets, and the life of a server that a job starts."""

import dataclasses
import http.server
import json
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import scipy.special
import torch
import transformers
from conftest import QUICK, agree, command, eventually, one_job, results, run_here, start
from hypothesis import given
from hypothesis import strategies as st
from serving import at, load_test, result_of, started

import runner
from benchmarks import mock_server
from runner.backends.served import Reply
from runner.backends.server import process
from runner.backends.server.events import EventStream
from runner.errors import JobError, RefusedError
from runner.models.protocols import TopTokens
from runner.workloads.sketch import Sketch, listed_divergence

LOAD = ("workload=load_test", "workload.requests=2", "workload.new_tokens=2")
KEY = "correct-horse-battery"


@given(st.lists(st.text(min_size=1), min_size=1, max_size=5), st.integers(1, 40), st.booleans())
def test_a_stream_reads_the_same_however_it_is_split(pieces, size, has_returns):
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
    events.append({"choices": [], "usage": {"completion_tokens": 7}})
    lines = [
        ": ping",
        *(f"data: {json.dumps(e, ensure_ascii=False)}" for e in events),
        "data:[DONE]",
    ]
    data = "".join(line + ("\r\n" if has_returns else "\n") * 2 for line in lines).encode()
    stream = EventStream(reply := Reply(0))
    for offset in range(0, len(data), size):
        stream.feed(data[offset : offset + size], 1 + offset)
    stream.end()
    assert (reply.error, reply.text, reply.output_tokens) == (None, "".join(pieces), 7)


@pytest.mark.parametrize("workload", ["load_test", "generation", "agreement", "tune"])
def test_no_server_at_the_address_is_found_before_any_model_loads(gpt, workload):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        result = result_of(f"workload={workload}", f"model.name={gpt}", *at(url))
    assert (result.status, result.error.startswith(f"No server answers at {url}")) == (
        "failed",
        True,
    )
    assert "torch" not in Path("job-0/worker.log").read_text()


@pytest.mark.slow
def test_an_unknown_name_and_a_choice_of_models_are_told():
    result, seen = load_test("optimization.served_name=lama", models="llama,qwen")
    assert ("no model 'lama'" in result.error, "'llama'?" in result.error) == (True, True)
    assert ("has 2 models" in load_test(models="llama,qwen")[0].error, seen["count"]) == (True, 0)
    result, seen = load_test(*LOAD, "optimization.served_name=qwen", models="llama,qwen")
    assert (result.observed["served_model"], seen["requests"][0]["model"]) == ("qwen", "qwen")


@pytest.mark.slow
def test_a_key_is_sent_and_never_stored_though_the_server_quotes_it():
    with mock_server.running(key=KEY) as mock:
        given = (*LOAD, *at(mock.url), "-m", "optimization.api_key_env=RIGHT,WRONG,null")
        done = command(*given, RIGHT=KEY, WRONG="wrong-horse-battery")
    assert [result["status"] for result in results()] == ["ok", "failed", "failed"]
    assert all("api_key_env" in result["error"] for result in results()[1:])
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"horse-battery" not in stored + (done.stdout + done.stderr).encode()


def test_no_request_goes_to_a_redirect_or_a_proxy(monkeypatch):
    with mock_server.running() as other:
        result, _ = load_test(*LOAD, redirect=other.root)
        assert "redirects" in result.error
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, other.root)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert (load_test(*LOAD)[1]["count"], other.seen()["count"]) == (2, 0)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optimization=server"], "one of url and command"),
        (["optimization.url=http://127.0.0.1:1"], "Add optimization=server"),
        (at("localhost:8080"), "looks like"),
        (at("http://me:word@127.0.0.1/v1"), "no login"),
        ([*at("http://127.0.0.1:1"), "optimization.api_key_env=sk-abc"], "not set"),
        (["optimization=server", "optimization.command=serve --api-key abc"], "would be stored"),
        (["optimization=vllm", "optimization.args=--api_key abc"], "would be stored"),
        (["optimization=server", "optimization.command=serve 'a"], "Cannot split"),
        (["optimization=llama_cpp", "model.name=null"], "GGUF"),
        (["optimization=llama_cpp", "model.file=a.gguf", "optimization.args=--port 1"], "itself"),
        ([*at("http://127.0.0.1:1"), "workload=generation", "model.name=null"], "model.name"),
        (["workload=agreement", "baseline.optimization=server"], "baseline.server.url="),
        (["workload=agreement", "baseline.server.uri=x"], "Did you mean 'url'"),
    ],
)
def test_bad_keys_are_refused(overrides, words):
    with pytest.raises(RefusedError, match=words):
        one_job("workload=load_test", "model.name=some/model", *overrides)


def test_a_precision_is_never_copied_from_the_config():
    result, _ = load_test(*LOAD)
    assert {result.observed[key] for key in ("dtype", "quantization", "device")} == {"unknown"}
    assert result.config["precision"]["name"] == "served"
    assert "peak_rss_bytes" not in result.metrics
    assert load_test(*LOAD, "precision=int8")[0].status == "unsupported"


def test_an_untrusted_config_may_name_no_server():
    Path("job.yaml").write_text(
        "defaults: [{override /optimization: server}]\noptimization: {url: 'http://127.0.0.1:1'}"
    )
    with pytest.raises(RefusedError, match=r"optimization\.url"):
        runner.load("job.yaml", trust=False)


def servers(mark):
    found = psutil.process_iter(["cmdline", "status"])
    return [p for p in found if f"--models={mark}" in (p.info["cmdline"] or ())]


def test_a_started_server_is_counted_logged_and_stopped(tmp_path):
    result = result_of(*LOAD, *started(models=tmp_path))
    metrics = result.metrics
    assert 5 * 2**20 < metrics["server_peak_rss_bytes"] < 100 * 2**20
    assert (
        metrics["peak_rss_bytes"]
        == metrics["server_peak_rss_bytes"] + metrics["client_peak_rss_bytes"]
    )
    assert (Path("job-0/server.log").read_text().strip().isdigit(), servers(tmp_path)) == (True, [])


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "print('no such weights'); exit(4)",
            "ended with status 4. Its log, server.log, ends: no such",
        ),
        ("import time; print('stuck'); time.sleep(60)", "not ready after 1 s"),
    ],
)
def test_a_server_that_never_gets_ready_ends_the_job_with_its_log(code, words):
    Path("server.py").write_text(code)
    given = (f"optimization.command={sys.executable} server.py", "optimization.ready_timeout_s=1")
    result = result_of(*LOAD, "optimization=server", *given)
    assert (result.status, words in result.error, result.duration_s < 10) == ("failed", True, True)


def test_an_idle_server_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(process, "_IDLE_S", 0.3)
    server = process.ServerProcess(["sleep", "60"], {}, Path("server.log"), process.free_port())
    with pytest.raises(JobError, match="is idle"):
        server.wait_until(lambda: False, None, print)
    pid = server._process.pid
    server.stop()
    assert not psutil.pid_exists(pid)


def test_a_server_that_dies_ends_the_job_with_its_log():
    result = result_of(*LOAD, "workload.requests=50", *started(fault="die", fault_every=9))
    assert (result.status, "lost its will" in result.error) == ("failed", True)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["interrupt", "parent", "worker", "timeout"])
def test_no_server_is_left_however_the_job_ends(victim, tmp_path):
    limit = ["timing.timeout=3"] * (victim == "timeout")
    parent = start("workload=load_test", *started(models=tmp_path), *limit)
    eventually(lambda: any(len(p.net_connections()) > 1 for p in servers(tmp_path)))
    if victim == "worker":
        servers(tmp_path)[0].parent().kill()
    elif victim != "timeout":
        parent.send_signal(signal.SIGINT if victim == "interrupt" else signal.SIGKILL)
    began = time.monotonic()
    assert "Traceback" not in parent.communicate(timeout=60)[1]
    eventually(lambda: not servers(tmp_path), 5)
    assert time.monotonic() - began < 25


def test_generation_sends_a_batch_at_once(gpt):
    with mock_server.running(ttft_ms=100, gap_ms=30) as mock:
        given = (f"model.name={gpt}", "workload.batch_size=4", "data.limit=4", *QUICK)
        result = run_here(one_job(*at(mock.url), *given))
        assert mock.seen()["max_in_flight"] == 4
    metrics = result.metrics
    assert (metrics["output_tokens"], result.outputs[0]["output"]) == (16, " the" * 4)
    assert (100 <= metrics["ttft_ms"] < 150, 20 < metrics["inter_token_ms"] < 45) == (True, True)
    assert not metrics.keys() & {"peak_rss_bytes", "items_per_s_per_thread", "weights_bytes"}


def test_two_servers_agree_by_their_texts_and_say_why_there_is_no_top1(gpt):
    with mock_server.running() as old, mock_server.running(length=1) as new:
        given = (*at(new.url), f"baseline.server.url={old.url}", "data.limit=2", QUICK[0])
        result, gated = (
            agree(gpt, gpt, *given, *more) for more in ([], ["workload.min_agreement=0.9"])
        )
    assert (result.metrics["exact_match_rate"], "top1_agreement" in result.metrics) == (0, False)
    assert result.metrics["text_similarity"] == pytest.approx(2 * 3 / (3 + 15))
    assert any("refuses a prompt of token ids" in warning for warning in result.warnings)
    assert (gated.status, "no top-1 agreement" in gated.error) == ("unsupported", True)
    # The candidate stops after one of the two timed tokens, which must not make it faster.
    assert result.metrics["speedup"] < 0.9


def test_a_character_that_the_limit_has_cut_is_no_difference(gpt):
    with (
        mock_server.running(word="首\ufffd", length=1) as old,
        mock_server.running(word=" 首", length=1) as new,
    ):
        result = agree(gpt, gpt, *at(new.url), f"baseline.server.url={old.url}", "data.limit=2")
    assert result.metrics["exact_match_rate"] == 1


def test_a_workload_that_takes_no_server_says_so():
    result = result_of("workload=encoder", *at("http://127.0.0.1:1"))
    assert (result.status, "cannot measure a server" in result.error) == ("unsupported", True)


@given(st.integers(0, 999), st.floats(0.01, 2))
def test_the_kl_of_the_top_tokens_is_that_of_their_partition_and_below_the_full_one(seed, noise):
    random = np.random.default_rng(seed)
    old = random.normal(0, 3, (1, 900))
    p, q = (scipy.special.softmax(x[0]) for x in (old, old + random.normal(0, noise, old.shape)))
    ids = np.argsort(-q)[:20]
    found = listed_divergence(Sketch.of(old).head(), TopTokens(ids[None], np.log(q[ids])[None]))
    shared = np.intersect1d(ids, np.argsort(-p)[:512])
    parts = ([*side[shared], 1 - side[shared].sum()] for side in (p, q))
    assert found["kl_top20_mean"] == pytest.approx(scipy.special.rel_entr(*parts).sum(), abs=1e-9)
    assert found["kl_top20_mean"] <= scipy.special.rel_entr(p, q).sum() + 1e-9
    assert (found["top1_matches"], "kl_mean" in found) == (p.argmax() == q.argmax(), False)


def test_vllm_gets_the_jobs_settings_and_is_believed_over_them():
    given = ("optimization=vllm", "model.name=org/model", "model.revision=abc", "precision=bf16")
    job = one_job(*given, "hardware.threads=3", "optimization.args=--max-model-len 512")
    assert " ".join(job.optimization.command_line(job, 8000, None)) == (
        "vllm serve org/model --revision abc --dtype bfloat16 --enable-prompt-tokens-details "
        "--host 127.0.0.1 --port 8000 --max-model-len 512"
    )
    assert job.optimization.variables(job)["OMP_NUM_THREADS"] == "3"
    log = "config: model='m', dtype=torch.bfloat16, quantization=None, device_config=cuda, seed=0"
    assert job.optimization.observe(job, log).observed == {"dtype": "bfloat16", "device": "cuda"}
    with pytest.raises(JobError, match="in awq, not bfloat16"):
        job.optimization.observe(job, log.replace("None", "awq"))


def test_prompt_logprobs_in_vllms_layout_give_the_top1_of_the_model_behind_them(gpt):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt)

    class Vllm(http.server.BaseHTTPRequestHandler):
        def reply(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(json.dumps({"data": [{"id": "m", "owned_by": "vllm"}], "version": "1.2"}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            choice = {"text": "a", "finish_reason": "length"}
            if body.get("stream"):
                event = {"choices": [choice], "usage": {"completion_tokens": body["max_tokens"]}}
                return self.reply(f"data: {json.dumps(event)}\n\n")
            if count := body.get("prompt_logprobs"):
                steps = model(torch.tensor([body["prompt"]])).logits[0, :-1].log_softmax(1)
                # The first position has none, and each other lists the prompt's own token first.
                choice["prompt_logprobs"] = [None] + [
                    {i: {"logprob": step[i].item()} for i in [own, *step.topk(count)[1].tolist()]}
                    for own, step in zip(body["prompt"][1:], steps, strict=True)
                ]
            self.reply(json.dumps({"choices": [choice]}))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Vllm) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = agree(
            gpt, gpt, *at(f"http://127.0.0.1:{server.server_port}"), "data.limit=3", QUICK[0]
        )
        server.shutdown()
    assert (result.error, result.metrics["top1_agreement"]) == (None, 1)
    assert (result.metrics["kl_top20_mean"] < 1e-5, "kl_mean" in result.metrics) == (True, False)
    assert (result.observed["engine"], result.observed["server"]["version"]) == ("vLLM", "1.2")


@pytest.mark.slow
def test_a_jobs_config_file_runs_it_again():
    with mock_server.running() as mock:
        command(*LOAD, *at(mock.url), "workload.rate=50")
        again = one_job(f"+experiment={next(Path('outputs').glob('2*/*/config.yaml'))}")
    assert dataclasses.asdict(again.workload) == results()[0]["config"]["workload"]
    assert (again.precision.name, again.optimization.url) == ("served", mock.url)
