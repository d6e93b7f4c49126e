"""What does a tune find, from empty caches, and does `runner.load` run as it was measured?

python -m benchmarks.tune +experiment=tune_encoder [OVERRIDE...] [--exhaustive]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import yaml

import runner
from benchmarks.common import heading, result_of
from runner.config.compose import compose_jobs
from runner.inputs.texts import Texts
from runner.job import Data
from runner.metric import figure
from runner.reporting import stored, tables
from runner.reporting.view import View
from runner.session import Session
from runner.system import machine
from runner.workloads import interleave
from runner.workloads.tune.space import describe

HAS_BF16 = "avx512_bf16" in machine.instruction_sets()
ENGINES = (
    *(f"optimization={name}" for name in ("eager", "compile", "onnx", "openvino")),
    *(
        f"optimization={name} precision=bf16"
        for name in ("eager", "compile", "openvino") * HAS_BF16
    ),
    "optimization=openvino precision=int8",
    *(
        f"optimization=onnx precision=int8 precision.recipe={r}"
        for r in ("smooth", "dynamic", "weight_only")
    ),
)
BATCHING = ("workload.batch_size=1", *(f"workload.token_budget={n}" for n in (128, 256, 512, 1024)))
PROMPTS = 4


def with_empty_caches(folder):
    os.environ["RUNNER_CACHE"] = tempfile.mkdtemp(dir=folder)
    return time.perf_counter()


def through_load(best, result):
    generates = "candidate.output_tokens" in result.metrics
    builtin = "prompts.txt" if generates else "comments.csv"
    texts = [record.text for record in Texts(Data(**result.config["data"]), builtin)]
    if generates:
        # At a fixed length, as the reported figure is, so that the tokens are known.
        config = yaml.safe_load(best.read_text())
        tokens = config["workload"]["new_tokens"] or config["workload"]["default_new_tokens"]
        config["model"]["generation_config"] = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        best.write_text(yaml.safe_dump(config, sort_keys=False))
        texts = texts[:PROMPTS]
    with runner.load(best) as predict:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            predict(texts)
            times.append(time.perf_counter() - start)
        work = len(texts) * (predict.job.workload.measured_tokens if generates else 1)
    view = View(result)
    rate, reported = 3 * work / sum(times), view.metrics[view.rate.name]
    print(f"runner.load: {rate:.1f} a second, {rate / reported:.0%} of the reported {reported:.1f}")


def exhaustive(best, result, folder):
    """One pass over all the texts for each setting, and an agreement for the fastest ones."""
    start, model = with_empty_caches(folder), f"model.name={result.config['model']['name']}"
    rates = {}
    for engine in ENGINES:
        for batching in BATCHING:
            for workers in (1, 2):
                given = (model, *engine.split(), batching, f"workload.workers={workers}")
                found = result_of("workload=encoder", *given, "timing.runs=1")
                rates[given] = found.metrics.get("items_per_s", 0)
                print(*given[1:], round(rates[given], 1), file=sys.stderr, flush=True)
    quick, rejected = ("timing.processes=1", "timing.runs=1", "workload.timed_items=8"), set()
    for given in sorted(rates, key=rates.get, reverse=True):
        if given[:-2] not in rejected:
            kept = result_of("workload=agreement", *given, *quick).metrics["top1_agreement"]
            if kept >= result.config["workload"]["min_agreement"]:
                break
            rejected.add(given[:-2])
    seconds = time.perf_counter() - start
    share = result.duration_s / seconds
    print(
        f"exhaustive: {len(rates)} settings in {seconds:.0f} s; the tune took {share:.0%} of that"
    )

    timing = ("timing.processes=4", "timing.runs=2")
    jobs = {
        "baseline": compose_jobs(["workload=encoder", *given, *timing])[0],
        "candidate": compose_jobs([f"+experiment={best}", *timing])[0],
    }
    session = Session(jobs["baseline"], Path(folder), Path(folder))
    session.read_texts(jobs["baseline"])
    found = interleave.compare_speed(interleave.Rounds(jobs), session, {})
    ratio = figure(found.metrics, "speedup")
    print(f"interleaved, the winner has {ratio} times the speed of {describe(jobs['baseline'])}")


if __name__ == "__main__":
    heading()
    overrides = [word for word in sys.argv[1:] if word != "--exhaustive"]
    with tempfile.TemporaryDirectory() as folder:
        start, output_dir = with_empty_caches(folder), Path("outputs", "tune-benchmark")
        (identity,) = runner.run(*overrides, f"output_dir={output_dir}").id
        print(f"the whole command: {time.perf_counter() - start:.0f} s")
        found = stored.read([output_dir])
        (result,) = (one for one in found.results if one.id == identity)
        print(tables.candidates(result).as_text(), tables.detail(result).as_text(), sep="\n")
        best = Path(folder, "best.yaml")
        best.write_text((found.folders[identity] / "best.yaml").read_text())
        through_load(best, result)
        if "--exhaustive" in sys.argv:
            exhaustive(best, result, folder)
