"""How much faster is a tune's winner than the library's own default call, on the same inputs?

python -m benchmarks.library_call reranker|embedder|ner|vit|resnet [OVERRIDE...]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import runner
from benchmarks.common import heading, speedup
from runner.inputs.reader import Reader
from runner.job import Data
from runner.metric import figure
from runner.reporting import stored, tables

ROUNDS = 7
MAX_IMAGES = 64  # that are timed beside the pipeline


def image_pipeline(name):
    return transformers.pipeline("image-classification", name, device="cpu")


# The overrides, the built-in inputs, and what makes the library's call from a model's name.
CASES = {
    "reranker": (
        ["model=ms_marco_minilm", "task=text-ranking"],
        "ranking.tsv",
        lambda name: CrossEncoder(name, device="cpu").predict,
    ),
    "embedder": (
        ["model=e5_small", "task.prefix=query: "],
        "comments.csv",
        lambda name: (
            SentenceTransformer(
                name, device="cpu", prompts={"query": "query: "}, default_prompt_name="query"
            ).encode
        ),
    ),
    "ner": (
        ["model=bert_ner"],
        "entities.txt",
        lambda name: transformers.pipeline(
            "token-classification", name, device="cpu", aggregation_strategy="simple"
        ),
    ),
    "vit": (["model=vit_base"], "", image_pipeline),
    "resnet": (["model=resnet_50"], "", image_pipeline),
}


def seconds(call, inputs):
    start = time.perf_counter()
    call(inputs)
    return time.perf_counter() - start


if __name__ == "__main__":
    heading()
    overrides, builtin, make = CASES[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RUNNER_CACHE"] = f"{folder}/cache"
        runner.run(
            "workload=tune", "hardware=cpu", *overrides, *sys.argv[2:], f"output_dir={folder}/out"
        )
        (result,) = stored.read([Path(folder, "out")]).results
        print(tables.candidates(result).as_text(), tables.detail(result).as_text(), sep="\n")
        print(f"The tune took {result.duration_s:.0f} s.")
        data, kind = Data(**result.config["data"]), result.facts.data_kind
        inputs = [record.input for record in Reader(data, builtin, (kind,))]
        if kind == "image":
            inputs = [str(path) for path in inputs[:MAX_IMAGES]]
        with runner.load(next(Path(folder, "out").glob("2*/*/best.yaml"))) as winner:
            sides = {"library": make(result.config["model"]["name"]), "winner": winner}
            times = {name: [] for name in sides}
            for number in range(ROUNDS + 1):
                for name in list(sides)[:: -1 if number % 2 else 1]:
                    times[name].append([seconds(sides[name], inputs)])
    timed = {name: rounds[1:] for name, rounds in times.items()}  # the first warms up
    for name, rounds in timed.items():
        print(f"{name}: {ROUNDS * len(inputs) / sum(map(sum, rounds)):.1f} inputs a second")
    print(f"The winner is {figure(speedup(*timed.values()), 'speedup')} times as fast.")
