"""What does a tune find, and does `runner.load` run as it was measured?

python -m benchmarks.tune +experiment=tune_encoder [OVERRIDE...] [OPTION...]

A short budget:     ... model=e5_small --budget 120
With a busy core:   ... model=e5_small --budget 120 --busy-core
Against a sweep:    ... --exhaustive, or only its fast engines: --exhaustive near
Against one engine: ... model=bert_ner --against optimization=onnx
On longer texts:    ... --manual, which are paragraphs of Python's own
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import yaml

import runner
from benchmarks.common import heading, result_of
from runner.config.compose import compose_jobs
from runner.inputs.reader import Reader
from runner.job import Data
from runner.metric import figure
from runner.reporting import stored, tables
from runner.reporting.view import View
from runner.session import Session
from runner.system import machine
from runner.workloads import speed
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
WORKERS = ("workload.workers=1", "workload.workers=2")
USUAL = ("workload.token_budget=256", "workload.workers=2")
PROMPTS = 4
# A draft is fast on a text that loops, as one of a fixed length may.
NATURAL_ANSWERS = ("workload.fixed_length=false", "data.limit=16", "timing.runs=1")


def through_load(best, result, folder):
    generates = "candidate.output_tokens" in result.metrics
    builtin = "prompts.txt" if generates else "comments.csv"
    if result.facts.task == "token-classification":
        builtin = "entities.txt"
    texts = [record.text for record in Reader(Data(**result.config["data"]), builtin)]
    if generates:
        # At a fixed length, as the reported figure is, so that the tokens are known.
        config = yaml.safe_load(best.read_text())
        tokens = config["workload"]["new_tokens"] or config["workload"]["default_new_tokens"]
        config["model"]["generation_config"] = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        best = Path(folder, "fixed.yaml")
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


def write_manual(path):
    """The paragraphs of prose in the pages that `help()` shows."""
    parts = (part for page in topics.values() for part in page.split("\n\n"))
    paragraphs = (" ".join(part.split()) for part in parts if part[:1].isalpha())
    texts = [text for text in dict.fromkeys(paragraphs) if len(text.split()) >= 15]
    path.write_text(json.dumps([{"text": text} for text in texts]))
    return path


@contextlib.contextmanager
def busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def rate_of(*given):
    found = result_of("workload=encoder", *given, "timing.runs=1")
    print(*given[1:], round(found.metrics.get("items_per_s", 0), 1), file=sys.stderr, flush=True)
    return found.metrics.get("items_per_s", 0)


def exhaustive(best, result, folder, is_near):
    """One pass over all the texts for each setting, and an agreement for the fastest ones.

    With `is_near`, it sweeps only the engines that have half of the winner's speed at one setting.
    """
    start, model = time.perf_counter(), f"model.name={result.config['model']['name']}"
    quick = ("timing.processes=1", "timing.runs=1", "workload.timed_items=8")

    @functools.cache
    def agrees(engine):
        found = result_of("workload=agreement", model, *engine.split(), *quick)
        return found.metrics["top1_agreement"] >= result.config["workload"]["min_agreement"]

    engines = ENGINES
    if is_near:
        least = rate_of(model, f"+experiment={best}") / 2
        engines = [e for e in engines if "compile" not in e]
        engines = [e for e in engines if rate_of(model, *e.split(), *USUAL) > least and agrees(e)]
    rates = {
        (engine, *rest): rate_of(model, *engine.split(), *rest)
        for engine, *rest in itertools.product(engines, BATCHING, WORKERS)
    }
    engine, *rest = next(s for s in sorted(rates, key=rates.get, reverse=True) if agrees(s[0]))
    print(f"the sweep: {len(rates)} settings in {time.perf_counter() - start:.0f} s")
    race(best, ["workload=encoder", model, *engine.split(), *rest], folder)


def against(best, result, folder, engine):
    """An encoder gets the fastest of four batchings, and a generator the winner's batch size."""
    given = [f"model.name={result.config['model']['name']}", *engine.split()]
    if "candidate.output_tokens" in result.metrics:
        size = yaml.safe_load(best.read_text())["workload"]["batch_size"]
        given += ["workload=generation", f"workload.batch_size={size}"]
        race(best, given, folder, *NATURAL_ANSWERS)
        return
    batchings = itertools.product(
        ("workload.token_budget=256", "workload.token_budget=1024"), WORKERS
    )
    batching = max(batchings, key=lambda rest: rate_of(*given, *rest))
    race(best, ["workload=encoder", *given, *batching], folder)


def race(best, overrides, folder, *for_both):
    common = ("timing.processes=4", "timing.runs=2", *for_both)
    jobs = {
        "baseline": compose_jobs([*overrides, *common])[0],
        "candidate": compose_jobs([f"+experiment={best}", *common])[0],
    }
    session = Session(jobs["baseline"], Path(folder), Path(folder))
    session.read_inputs(jobs["baseline"])
    rounds = list(speed.driver(session, jobs, {}).each(limit=4))
    ratio = figure(speed.compare(session, jobs, rounds).metrics, "speedup")
    print(f"interleaved, the winner has {ratio} times the speed of {describe(jobs['baseline'])}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--budget", type=float, help="in seconds")
    parser.add_argument("--cache", choices=("empty", "own"), default="empty", help="of conversions")
    parser.add_argument("--busy-core", action="store_true", help="keep one busy during the tune")
    parser.add_argument("--exhaustive", nargs="?", choices=("all", "near"), const="all")
    parser.add_argument("--against", nargs="+", default=[], help="overrides for each rival")
    parser.add_argument("--manual", action="store_true", help="tune on Python's manual")
    options = parser.parse_args()
    heading()
    with tempfile.TemporaryDirectory() as folder:
        if options.cache == "empty":
            os.environ["RUNNER_CACHE"] = tempfile.mkdtemp(dir=folder)
        start, output_dir = time.perf_counter(), Path("outputs", "tune-benchmark")
        given = [f"output_dir={output_dir}"]
        if options.manual:
            given.append(f"data.path={write_manual(Path(folder, 'manual.json'))}")
        if options.budget:
            given.append(f"workload.budget_s={options.budget}")
        with busy_core() if options.busy_core else contextlib.nullcontext():
            (identity,) = runner.run(*given, *options.overrides).id
        print(f"the whole command: {time.perf_counter() - start:.0f} s")
        found = stored.read([output_dir])
        (result,) = (one for one in found.results if one.id == identity)
        print(tables.candidates(result).as_text(), tables.detail(result).as_text(), sep="\n")
        if not result.facts.winner or "candidate.items_per_s" not in result.metrics:
            sys.exit("No winner was validated.")
        best = Path(folder, "best.yaml")
        best.write_text((found.folders[identity] / "best.yaml").read_text())
        through_load(best, result, folder)
        for engine in options.against:
            against(best, result, folder, engine)
        if options.exhaustive:
            exhaustive(best, result, folder, options.exhaustive == "near")


if __name__ == "__main__":
    main()
