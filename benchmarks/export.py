"""An export's throughput, installed in a new environment, over that of `runner.load`.

python -m benchmarks.export [distilbert] [reranker] [smollm2]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import runner
from benchmarks.common import heading, speedup
from runner.inputs.reader import Reader
from runner.job import Data
from runner.metric import figure

ROUNDS, PASSES = 5, 3
INT8 = "optimization=onnx precision=int8 hardware=cpu"
# The kind of setting that wins each model's tune, with one worker; and its built-in inputs.
CASES = {
    "distilbert": (f"workload=encoder model=distilbert_sst2 {INT8}", "comments.csv", 128),
    "reranker": (
        f"workload=encoder model.name=cross-encoder/ms-marco-MiniLM-L6-v2 task=text-ranking {INT8}",
        "ranking.tsv",
        192,
    ),
    "smollm2": (f"model=smollm2_135m {INT8} precision.recipe=rotated", "prompts.txt", 4),
}
# Times a pass for each line that it gets.
SERVED = """\
import importlib.util, json, sys, time
import mlflow.pyfunc
assert not any(map(importlib.util.find_spec, ("torch", "runner")))
model = mlflow.pyfunc.load_model(sys.argv[1])
for line in sys.stdin:
    inputs, start = json.loads(line), time.perf_counter()
    answers = model.predict(inputs)
    print(json.dumps([time.perf_counter() - start, answers]), flush=True)
"""


def one_round(config, folder, inputs):
    """Fresh processes for both, and alternating passes after one that warms up."""
    command = [folder / "venv/bin/python", "-I", "-c", SERVED, folder / "export"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with runner.load(config) as predict, subprocess.Popen(command, **pipes) as process:
        ours, theirs = [], []
        for _ in range(PASSES + 1):
            print(json.dumps(inputs), file=process.stdin, flush=True)
            seconds, answers = json.loads(process.stdout.readline())
            theirs.append(seconds)
            start, expected = time.perf_counter(), predict(inputs)
            ours.append(time.perf_counter() - start)
            assert answers == expected
    return ours[1:], theirs[1:]


def measure(name, folder):
    overrides, file, count = CASES[name]
    kind = "pair" if name == "reranker" else "text"
    inputs = [record.input for record in Reader(Data(limit=count), file, (kind,))]
    (config := folder / "job.yaml").write_text(json.dumps({"cases": [overrides]}))
    assert not subprocess.call(
        [sys.executable, "-m", "runner", "export", config, "--out", folder / "export"]
    )
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    install = ["install", "-q", "-r", folder / "export/requirements.txt"]
    subprocess.run([folder / "venv/bin/pip", *install], check=True)
    ours, theirs = zip(*(one_round(config, folder, inputs) for _ in range(ROUNDS)), strict=True)
    rates = [len(inputs) * ROUNDS * PASSES / sum(map(sum, side)) for side in (ours, theirs)]
    sizes = [
        sum(path.stat().st_size for path in (folder / part).rglob("*") if path.is_file()) >> 20
        for part in ("export", "venv")
    ]
    print(
        f"{name}: runner.load {rates[0]:.3g} a second, the export {rates[1]:.3g}, which is "
        f"{figure(speedup(list(ours), list(theirs)), 'speedup')} times; "
        f"folder {sizes[0]} MiB, environment {sizes[1]} MiB",
        flush=True,
    )


if __name__ == "__main__":
    heading()
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder))
