"""Does a load test give guidellm's figures, and at what CPU? python -m benchmarks.load_peer

It needs `make guidellm`, a llama-server on the PATH that was built for this CPU, and the files of
examples/save_gguf.py, or another GGUF file of that model in $GGUF.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import mock_server
from benchmarks.common import heading
from runner import stats
from runner.backends.server.process import free_port
from runner.metric import figure

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE = os.environ.get("GGUF", "outputs/checkpoints/smollm2-q8_0.gguf")
PROMPTS = ROOT / "runner/inputs/prompts.txt"
ROUNDS, REQUESTS, RATE, TOKENS = 8, 48, 0.75, 16
MOCK_RATE, MOCK_COUNTS = 50, (100, 2100)
NAMES = ("ttft_ms", "inter_token_ms", "latency_p50_ms", "output_tokens_per_s")


def cpu_s(line):
    """Of the command and all its processes."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def ours(root, rate, requests, folder):
    line = [sys.executable, "-m", "runner", "workload=load_test", "optimization=server"]
    line += [f"optimization.url={root}", f"data.path={folder / 'prompts.txt'}", "task.chat=true"]
    line += [f"workload.rate={rate}", "workload.arrivals=constant", f"workload.requests={requests}"]
    cpu = cpu_s([*line, f"workload.new_tokens={TOKENS}", "timing.warmup=0", f"output_dir={folder}"])
    return json.loads(next(folder.rglob("result.json")).read_text())["metrics"] | {"cpu_s": cpu}


def guidellm(root, rate, requests, folder):
    body = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "cache_prompt": False}
    # As ours sends them. The server's own samplers would cost it time for each token.
    body |= {"repeat_penalty": 1, "samplers": ["penalties", "top_k"], "top_k": 1}
    backend = {"kind": "openai_http", "target": root, "extras": {"body": body}}
    line = [ROOT / ".venv-guidellm/bin/guidellm", "run", "--disable-console"]
    line += ["--backend", json.dumps(backend | {"validate_backend": False})]
    line += ["--profile", f"kind=constant,rate={rate}"]
    line += ["--constraint", f"kind=max_requests,count={requests}"]
    line += ["--tokenizer", f"kind=huggingface_auto,model={MODEL}"]
    line += ["--data", f"kind=text_file,path={folder / 'prompts.txt'}"]
    cpu = cpu_s([*line, "--output", f"kind=json,path={folder / 'out.json'}"])
    metrics = json.loads((folder / "out.json").read_text())["benchmarks"][0]["metrics"]

    if (totals := metrics["request_totals"])["successful"] < requests:
        print(f"guidellm's totals for {requests} requests: {totals}")

    def of(name, statistic="median"):
        return metrics[name]["successful"][statistic]

    return {
        "items": totals["successful"],
        "ttft_ms": of("time_to_first_token_ms"),
        "inter_token_ms": of("inter_token_latency_ms"),
        "latency_p50_ms": of("request_latency") * 1000,
        "output_tokens_per_s": of("output_tokens_per_second", "mean"),
        "cpu_s": cpu,
    }


def run(tool, root, rate, requests):
    with tempfile.TemporaryDirectory() as folder:
        prompts = (PROMPTS.read_text().splitlines() * requests)[:requests]
        Path(folder, "prompts.txt").write_text("\n".join(prompts) + "\n")
        metrics = tool(root, rate, requests, Path(folder))
    fewest = requests if tool is ours else requests - 1  # guidellm's report may lack one
    assert metrics["items"] >= fewest, f"{tool.__name__} completed {metrics['items']}"
    return metrics


@contextlib.contextmanager
def llama_server():
    """With one thread, so that the clients have the other core."""
    port = free_port()
    line = ["llama-server", "--model", FILE, "--threads", "1", "--parallel", "1"]
    line += ["--cache-ram", "0", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(300):
                with contextlib.suppress(OSError):
                    mock_server.OPENER.open(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def is_working(root):
    with mock_server.OPENER.open(f"{root}/slots") as response:
        return any(slot["is_processing"] for slot in json.load(response))


def together(root, rates):
    """Both clients at once, so that they meet the same drift in the server's speed."""
    with ThreadPoolExecutor() as pool:
        peer = pool.submit(run, guidellm, root, rates[guidellm], REQUESTS)
        while not (peer.done() or is_working(root)):  # it is the slower to start
            time.sleep(0.1)
        return {ours: run(ours, root, rates[ours], REQUESTS), guidellm: peer.result()}


def figures():
    found = {ours: [], guidellm: []}
    with llama_server() as root:
        run(ours, root, RATE, 2)
        for number in range(ROUNDS):
            # One gains a whole period in a round, so each waits for the other equally often.
            pair = (RATE, RATE * (1 + 1 / REQUESTS))[:: -1 if number % 2 else 1]
            rates = dict(zip(found, pair, strict=True))
            for tool, metrics in together(root, rates).items():
                metrics["output_tokens_per_s"] *= RATE / rates[tool]
                found[tool].append(metrics)
                print(tool.__name__, *(f"{metrics[name]:.2f}" for name in NAMES), file=sys.stderr)
    for name in NAMES:
        own, peer = ([metrics[name] for metrics in side] for side in found.values())
        ratios = [a / b for a, b in zip(own, peer, strict=True)]
        ratio = stats.with_factor("ratio", geometric_mean(ratios), stats.error_factor(ratios))
        is_close = ratio["ratio_low"] >= 1 / 1.05 and ratio["ratio_high"] <= 1.05
        print(
            f"{name}: {median(own):.2f}, guidellm {median(peer):.2f}; {figure(ratio, 'ratio')}, "
            f"{'shown' if is_close else 'not shown'} to be within 5%"
        )


def cpu():
    """The difference between a long run and a short one leaves out the start."""
    with mock_server.running(ttft_ms=100, gap_ms=10) as mock:
        for tool in (ours, guidellm):
            few, many = (run(tool, mock.root, MOCK_RATE, count) for count in MOCK_COUNTS)
            each_ms = (many["cpu_s"] - few["cpu_s"]) * 1000 / (MOCK_COUNTS[1] - MOCK_COUNTS[0])
            times = f"{many['ttft_ms']:.1f} and {many['inter_token_ms']:.2f} ms"
            print(
                f"{tool.__name__}: {each_ms:.1f} ms of CPU a request; reads 100 and 10 as {times}"
            )


if __name__ == "__main__":
    heading()
    for part in sys.argv[1:] or ("figures", "cpu"):
        {"figures": figures, "cpu": cpu}[part]()
