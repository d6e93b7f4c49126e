"""Our encoder settings against the usual script. make optimum; python -m benchmarks.encoder"""

import json
import subprocess
import sys
from statistics import median

from benchmarks.common import heading, measure
from runner.metric import figure
from runner.workloads.interleave import speedup

ROUNDS, SIZES, TEXTS_TO_CHOOSE_A_SIZE = 3, (1, 2, 4, 8, 16, 32), 96
PYTHONS = {"pytorch": sys.executable, "optimum": ".venv-optimum/bin/python"}
MODEL = ("model=distilbert_sst2", "hardware=cpu")
BEST = (*MODEL, "optimization=onnx", "precision=int8", "workload.workers=2")


def usual(library, count, *sizes):
    script = [PYTHONS[library], "benchmarks/usual_encoder_script.py", library]
    done = subprocess.run([*script, *map(str, (count, *sizes))], capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    heading()
    quick = ("timing.processes=1", "timing.runs=1", "workload.timed_items=8")
    kept = measure("workload=agreement", *BEST, *quick)
    print(f"labels unchanged by {' '.join(BEST[2:])}: {figure(kept, 'top1_agreement')}")

    best = {}
    for library in PYTHONS:
        found = usual(library, TEXTS_TO_CHOOSE_A_SIZE, *SIZES)
        best[library] = max(found, key=found.get)
        print(library, "by batch size:", {size: round(rate, 1) for size, rate in found.items()})
    rates = {name: [] for name in (*PYTHONS, "ours")}
    for _ in range(ROUNDS):
        rates["pytorch"] += usual("pytorch", 10**6, best["pytorch"]).values()
        rates["ours"].append(measure("workload=encoder", *BEST, "timing.runs=2")["items_per_s"])
        rates["optimum"] += usual("optimum", 10**6, best["optimum"]).values()
    print("texts a second:", {name: round(median(values), 1) for name, values in rates.items()})
    for library in PYTHONS:
        ratio = speedup(*([[1 / rate] for rate in rates[name]] for name in (library, "ours")))
        print(f"ours over the {library} script at batch {best[library]}:", figure(ratio, "speedup"))

    sides = ("optimization=onnx", "baseline.optimization=optimum", "workload.timed_items=128")
    found = measure("workload=agreement", *MODEL, *sides, "timing.runs=3")
    print("our ONNX FP32 over Optimum's, on the same batches:", figure(found, "speedup"))
