"""Speed against agreement for each way to run DistilBERT SST-2. python -m benchmarks.recipes"""

from benchmarks.common import heading, measure
from runner.metric import figure

COMMON = ("workload=agreement", "model=distilbert_sst2", "hardware=cpu")
TIMING = ("timing.processes=2", "timing.runs=2", "workload.timed_items=64")
CANDIDATES = (
    "precision=bf16",
    *(
        f"optimization=onnx precision=int8 precision.recipe={recipe}"
        for recipe in ("smooth", "dynamic", "weight_only")
    ),
)

if __name__ == "__main__":
    heading()
    for candidate in CANDIDATES:
        found = measure(*COMMON, *TIMING, *candidate.split())
        shown = (
            f"{name} {figure(found, name)}" for name in ("speedup", "top1_agreement", "kl_mean")
        )
        print(f"{candidate}: {'; '.join(shown)}", flush=True)
