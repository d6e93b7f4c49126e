"""Ours beside optimum-benchmark and a bare loop. make peer; python -m benchmarks.peer

All four run under the peer's interpreter, so that they measure the same library versions.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import runner
from benchmarks.common import heading
from runner.system import machine

PYTHON = str(Path(".venv-peer/bin/python").absolute())
DTYPES, SIZES = {"fp32": "float32", "bf16": "bfloat16"}, (1, 4)
THREADS = machine.usable_cores()


def ours(folder):
    given = ["model=distilgpt2", "precision=fp32,bf16", "workload.batch_size=1,4", "hardware=cpu"]
    given += ["workload.input_tokens=32", "workload.new_tokens=32", "timing.runs=10"]
    given += [f"hardware.threads={THREADS}", f"hardware.python={PYTHON}", f"output_dir={folder}"]
    subprocess.run([sys.executable, "-m", "runner", "-m", *given], check=True, capture_output=True)
    return list(runner.load_results(folder).latency_mean_ms)


def script(kind, folder):
    """A process for each case, as an inline launcher needs."""
    file, found = Path(__file__).with_name("peer_script.py"), []
    for dtype in DTYPES.values():
        for size in SIZES:
            command = [PYTHON, file, kind, dtype, str(size), str(THREADS)]
            done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
            assert done.returncode == 0, done.stderr
            found.append(float(done.stdout.split()[-1]))
    return found


if __name__ == "__main__":
    heading()
    print("cases:", ", ".join(f"{name} batch {size}" for name in DTYPES for size in SIZES))
    latencies, seconds = {}, {}
    for kind in ("runner", "bare", "inline", "isolated"):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            latencies[kind] = ours(folder) if kind == "runner" else script(kind, folder)
            seconds[kind] = time.perf_counter() - start
        print(f"{kind}: {seconds[kind]:.0f} s; ms:", *map(round, latencies[kind]), flush=True)
    for kind, own in latencies.items():
        ratios = (f"{a / b:.2f}" for a, b in zip(own, latencies["bare"], strict=True))
        print(f"{kind} over bare:", *ratios)
    print(f"we finish {seconds['isolated'] / seconds['runner']:.1f} times as fast as isolated")
