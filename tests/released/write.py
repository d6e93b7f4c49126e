"""Has a release write what users store, into the current folder, for tests/test_released.py.

With that release's checkout as CHECKOUT, in an empty folder:
PYTHONPATH=CHECKOUT:CHECKOUT/tests python write.py
Then pack the folder as <version>/stored.tar.xz.
"""

import json
import subprocess
import sys
from pathlib import Path

import conftest

import runner
from benchmarks import mock_server

TEXTS = ["Great thread, thanks!", "What a waste of time.", "Café, très bon", "No"]
QUICK = "hardware=cpu hardware.threads=1 timing.warmup=0 timing.runs=3"
GPT, BERT = "model.name=models/gpt", "model.name=models/bert data.path=texts.csv"
SHORT = "workload.new_tokens=4 data.limit=3"
HELD = "workload.batch_size=2 workload.token_budget=512 workload.sort_by_length=true"


def command(line):
    print(line, flush=True)
    subprocess.run([sys.executable, "-m", "runner", *line.split()], check=False)


def job(name, overrides):
    command(f"{overrides} {QUICK} hydra.run.dir=outputs/{name} hydra.sweep.dir=outputs/{name}")


def write_inputs():
    bert = conftest.make_bert(hidden_size=16, intermediate_size=32, initializer_range=0.5)
    conftest.save("models/bert", bert, conftest.make_wordpiece())
    conftest.save("models/gpt", conftest.make_gpt(n_embd=16, n_positions=256))
    lines = (conftest.ROOT / "runner/inputs/comments.csv").read_text().splitlines()
    Path("texts.csv").write_text("\n".join(lines[:61]) + "\n")


def write_results():
    job("encoder", f"workload=encoder {BERT} data.limit=12 +tracking.tags.team=search")
    job("generation", f"workload=generation {GPT} {SHORT}")
    job("agreement", f"workload=agreement {GPT} {SHORT} precision=bf16 timing.processes=1")
    tune = "workload=tune optimization=onnx precision=fp32 workload.workers=1 timing.processes=2"
    job("tune", f"{tune} {BERT} {HELD} workload.min_agreement=0.9 timing.max_seconds=0.2")
    job("sdpa", "-m workload=sdpa workload.input_tokens=32 optimization.attention=auto,flash")
    command("confirm outputs/sdpa --budget-s 60")
    job("forward", f"workload=forward {GPT} workload.input_tokens=8")
    job("pipeline", f"workload=pipeline {GPT} {SHORT}")
    job("training", f"workload=training {GPT} workload.input_tokens=8")
    job("tokenizer", f"workload=tokenizer {GPT} data.limit=8")
    sizes = "workload.input_tokens=8 workload.new_tokens=2 workload.max_batch_size=2"
    job("batch_search", f"workload=batch_search {GPT} {sizes}")
    with mock_server.running() as server:
        served = f"optimization=server optimization.url={server.url} workload.requests=6"
        command(f"hydra.run.dir=outputs/load_test workload=load_test {served} {SHORT}")


def write_export():
    (best,) = Path("outputs/tune").rglob("best.yaml")
    command(f"export {best} --out export")
    with runner.load(best) as predict:
        answers = {"texts": TEXTS, "answers": predict(TEXTS)}
    Path("answers.json").write_text(json.dumps(answers, indent=1))


if __name__ == "__main__":
    write_inputs()
    write_results()
    write_export()
