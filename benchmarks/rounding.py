"""What GPTQ keeps of a model in default int4, against the nearest levels.

python -m benchmarks.rounding PROMPTS [OVERRIDE ...]

PROMPTS is a file of real chat prompts. The calibration is the built-in one, so it has seen none.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.common import heading
from runner.config.compose import compose_jobs
from runner.metric import figure
from runner.session import Session
from runner.workloads import agreement, inference

COMMON = (
    *("workload=agreement", "model=smollm2_135m", "task.chat=true", "hardware=cpu"),
    *("optimization=onnx", "precision=int4", "workload.batch_size=8"),
)


def main(prompts: str, *overrides: str) -> None:
    """An agreement's comparison without its timing, and with one baseline for both."""
    given = (*COMMON, f"data.path={prompts}", *overrides)
    jobs = compose_jobs([*given, "precision.rounding=nearest,gptq"])
    heading()
    with tempfile.TemporaryDirectory() as folder:
        session = Session(jobs[0], Path(folder), Path(folder))
        task = inference.task_of(jobs[0], session)
        jobs = [job.workload.narrow(job, task, session) for job in jobs]
        baseline = agreement.answer(session, "baseline", jobs[0].as_baseline(), "the baseline")
        for job in jobs:
            rounding = job.get("precision.rounding")
            candidate = agreement.answer(session, "candidate", job, rounding)
            found = agreement.compare(task, job, session.scratch, baseline, candidate).metrics
            found |= candidate.metrics  # with `export_s`, unless the cache had the conversion
            names = ("top1_agreement", "kl_mean", "compared_tokens", "weights_bytes", "export_s")
            shown = (f"{name} {figure(found, name)}" for name in names if name in found)
            print(f"{rounding}: {'; '.join(shown)}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
