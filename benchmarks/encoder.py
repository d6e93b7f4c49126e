"""A setting of DistilBERT against the usual script, and OpenVINO's static int8 called directly.

make optimum; python -m benchmarks.encoder [OVERRIDE...]
"""

import json
import subprocess
import sys
import tempfile
from statistics import median

from benchmarks.common import heading, measure, speedup
from runner.metric import figure

ROUNDS, SIZES, TEXTS_TO_CHOOSE_A_SIZE = 3, (1, 2, 4, 8, 16, 32), 96
PYTHONS = dict.fromkeys(("pytorch", "openvino"), sys.executable)
PYTHONS["optimum"] = ".venv-optimum/bin/python"
MODEL = ("model=distilbert_sst2", "hardware=cpu")
DEFAULT = ("optimization=onnx", "precision=int8", "workload.workers=2")


def usual(library, folder, count, *sizes):
    """Returns texts a second by batch size, and the labels."""
    script = [PYTHONS[library], "benchmarks/usual_encoder_script.py", library, folder]
    done = subprocess.run([*script, *map(str, (count, *sizes))], capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(ours, folder):
    quick = ("timing.processes=1", "timing.runs=1", "workload.timed_items=8")
    kept = measure("workload=agreement", *MODEL, *ours, *quick)
    print(f"labels unchanged by {' '.join(ours)}: {figure(kept, 'top1_agreement')}")

    best, labels = {}, {}
    for library in PYTHONS:
        found, _ = usual(library, folder, TEXTS_TO_CHOOSE_A_SIZE, *SIZES)
        best[library] = max(found, key=found.get)
        print(library, "by batch size:", {size: round(rate, 1) for size, rate in found.items()})
    rates = {name: [] for name in ("ours", *PYTHONS)}
    for _ in range(ROUNDS):
        own = measure("workload=encoder", *MODEL, *ours, "timing.runs=2")
        rates["ours"].append(own["items_per_s"])
        for library in PYTHONS:
            found, labels[library] = usual(library, folder, 10**6, best[library])
            rates[library] += found.values()
    print("texts a second:", {name: round(median(values), 1) for name, values in rates.items()})
    for library in PYTHONS:
        ratio = speedup(*([[1 / rate] for rate in rates[name]] for name in (library, "ours")))
        same = sum(a == b for a, b in zip(labels[library], labels["pytorch"], strict=True))
        print(
            f"ours over the {library} script at batch {best[library]}: {figure(ratio, 'speedup')}. "
            f"That script keeps {same} of {len(labels[library])} labels."
        )


if __name__ == "__main__":
    heading()
    with tempfile.TemporaryDirectory() as scratch:
        compare(sys.argv[1:] or DEFAULT, scratch)
    sides = ("optimization=onnx", "baseline.optimization=optimum", "workload.timed_items=128")
    found = measure("workload=agreement", *MODEL, *sides, "timing.runs=3")
    print("our ONNX FP32 over Optimum's, on the same batches:", figure(found, "speedup"))
