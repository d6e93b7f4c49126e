"""Is the largest batch right, and found quickly? python -m benchmarks.batch_search [PRESET...]

It times nothing, so several may run at once.
"""

import math
import sys

from benchmarks.common import heading, result_of

REPEATS = 10
SETTINGS = (
    *(
        "hardware=cpu",
        "hardware.memory_limit=2GiB",
        "workload.input_tokens=5",
        "hardware.threads=1",
    ),
    *("workload.new_tokens=10", "workload.do_sample=true", "workload.top_k=50"),
)


def fits(model, size):
    once = ("timing.warmup=0", "timing.runs=1")
    status = result_of(model, *SETTINGS, *once, f"workload.batch_size={size}").status
    assert status in ("ok", "oom"), status
    return status == "ok"


if __name__ == "__main__":
    heading()
    for preset in sys.argv[1:] or ("distilgpt2", "smollm2_135m", "flan_t5_small"):
        model = f"model={preset}"
        found = result_of("workload=batch_search", model, *SETTINGS)
        size, estimate = (found.metrics[f"{name}_batch_size"] for name in ("max", "estimated"))
        trials = [f"{trial['batch_size']} {trial['result']}" for trial in found.trials]
        print(f"{preset}: {size}; estimate {estimate} ({estimate / size - 1:+.1%})")
        print(f"  {len(trials)} trials: {', '.join(trials)}", flush=True)
        fitted = sum(fits(model, size) for _ in range(REPEATS))
        more = "fits" if fits(model, math.ceil(1.1 * size)) else "does not fit"
        print(f"  it fits in {fitted} of {REPEATS} fresh runs; 10% more {more}", flush=True)
