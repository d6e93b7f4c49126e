"""Tune's winners beside other engines, each called directly, with every one's agreement.

python -m benchmarks.peers PROMPTS [OPTION...]

PROMPTS is a file of real chat prompts. It needs `make engines`, a native build of `llama-server`
on the PATH, and the path of llama.cpp's convert_hf_to_gguf.py in LLAMA_CPP_CONVERTER.
Each tune's winner runs every case.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import huggingface_hub
import transformers

from benchmarks.common import heading, measure, speedup
from runner import stats
from runner.backends.server import HOST, llama_cpp
from runner.backends.server.process import free_port
from runner.config.compose import compose_jobs
from runner.inputs import batches
from runner.inputs.reader import Reader
from runner.job import Data
from runner.metric import figure
from runner.session import run_job
from runner.system import machine

ROOT = Path(__file__).parents[1]
CASES = {"short": (1, 32, 64), "long": (1, 512, 32), "batch": (8, 32, 32)}  # rows, in, out
STOCK = "stock fp32"
PEERS = (
    *("onnxruntime-genai int8", "onnxruntime-genai int4"),
    *("CTranslate2 int8", "CTranslate2 float32"),
    *("openvino-genai q8_0", "llama.cpp q8_0"),
)
BOUND, TOKENS = 0.95, 48
TUNES = ("short:0.95",)
SWEPT_TOGETHER, FINALISTS = 4, 2


class Side:
    """An engine in a process of its own."""

    def __init__(self, stack, command, log):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, stderr=log, **pipes))

    def __call__(self, *request):
        time.sleep(0.25)  # until the threads of the last side have stopped spinning
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, f"{self.process.args} has ended. See peers.log."
        return json.loads(answer)


def check_llama_server():
    """It is the one peer that may fix its vector instructions when it is built."""
    build = (
        "Build llama.cpp here, with `cmake -B build -DGGML_NATIVE=ON && cmake --build build "
        "--target llama-server`, and put build/bin first on the PATH. Or leave it out of --peers."
    )
    if not (program := shutil.which("llama-server")):
        sys.exit(f"There is no llama-server. {build}")
    # It logs its system info, and then ends, since this is no model.
    line = [program, "--verbose", "--model", os.devnull, "--host", HOST, "--port", str(free_port())]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    features = llama_cpp.features_in(subprocess.run(line, timeout=120, **output).stdout)
    if not features:
        sys.exit(f"{program} logs no system info, so its build is unknown. {build}")
    if missing := llama_cpp.missing_features(features, machine.instruction_sets()):
        sys.exit(
            f"{program} was built without {', '.join(missing)}, which this CPU has, so it would "
            f"be slower than llama.cpp is. {build}"
        )


def chat_prompts(path, tokenizer):
    chats = ([{"role": "user", "content": record.text}] for record in Reader(Data(path=path), ""))
    template = {"add_generation_prompt": True, "return_dict": False}
    return [tokenizer.apply_chat_template(chat, **template) for chat in chats]


def of_length(prompts, length):
    """Each prompt's last tokens. A short one gets the prompts before it in front."""
    whole = [token for prompt in prompts for token in prompt]
    ends = (sum(map(len, prompts[:count])) for count in range(1, len(prompts) + 1))
    return [(whole + whole[:end])[-length:] for end in ends]


def tune(options, texts, case, bound, folder):
    """From an empty cache. Returns the overrides that run the winner."""
    os.environ["RUNNER_CACHE"] = tempfile.mkdtemp(dir=folder)
    output = Path(tempfile.mkdtemp(dir=folder))
    (path := output / "prompts.json").write_text(json.dumps([{"text": text} for text in texts]))
    rows, _, new = CASES[case]
    given = (f"model.name={options.model}", f"data.path={path}", "task.chat=false", "hardware=cpu")
    # As a default, the length lets a tune compare the start of more answers, for its gate.
    given += (f"workload.batch_size={rows}", f"workload.default_new_tokens={new}")
    given += ("optimization.draft=null",)  # the cases' fixed length would flatter a draft
    (job,) = compose_jobs(
        ["workload=tune", *given, f"workload.min_agreement={bound}", *options.set]
    )
    result = run_job(job, output / "job")
    print(*result.trials, sep="\n", file=sys.stderr)
    assert result.status == "ok", result.error
    print(f"{case}, {bound:.0%}, {result.duration_s:.0f} s: {result.observed['winner']}.")
    print(f"  {result.observed['conclusion']}", flush=True)
    winner = f"+experiment={output / 'job/best.yaml'}"
    if rows == 1:
        found = measure(winner, "data.limit=4", "workload.fixed_length=true", "timing.runs=2")
        if share := found.get("bandwidth_share"):  # not every back end times its steps
            bandwidth = found["memory_bandwidth_bytes_per_s"] / 1e9
            print(f"  A step reads at {share:.0%} of {bandwidth:.1f} GB/s.")
    return [os.environ["RUNNER_CACHE"], winner]


def settings():
    """Ours, but for compiles, emulated dtypes, and `dynamic`, which is `smooth` unsmoothed."""
    has_bf16 = "avx512_bf16" in machine.instruction_sets()
    floats = dict.fromkeys(("eager", "openvino"), ("fp32", "bf16")[: 1 + has_bf16])
    floats |= {"ctranslate2": ("fp32", "int8"), "onnx": ("fp32",)}
    floats |= {"native": ("fp32",)}
    found = [f"optimization={name} precision={one}" for name in floats for one in floats[name]]
    recipes = [("onnx", recipe) for recipe in ("smooth", "rotated", "weight_only")]
    recipes += [("native", "smooth"), ("native", "rotated"), ("openvino", "weight_only")]
    recipes += [("openvino", "smooth")] * machine.has_vnni()
    recipes += [("openvino", "weight_only precision.compute_dtype=bf16")] * has_bf16
    sizes = ((8, 32), (8, 64), (8, 128), (4, 32))  # int4 misses 95% even in its smallest blocks
    for (name, recipe), (bits, size) in itertools.product(recipes, sizes):
        blocks = f"precision.recipe={recipe} precision.block_size={size}"
        found.append(f"optimization={name} precision=int{bits} {blocks}")
    int8 = "optimization=onnx precision=int8 precision.recipe="
    heads = itertools.product(("smooth", "rotated"), (32, 64))
    heads = [f"{int8}{r} precision.block_size={n} precision.float_head=true" for r, n in heads]
    return [*found, f"{int8}rotated", *heads]


def sweep(start, cases, prompts):
    """Each setting's best time in each case. A few load together, and are timed in turns."""
    times = {}
    for group in batches.chunks(settings(), SWEPT_TOGETHER):
        with contextlib.ExitStack() as stack:
            sides = ready({given: start(stack, given) for given in group})
            raced = {case: race(sides, prompts, case, 2) for case in cases}
        for given in group:
            times[given] = {case: min(raced[case][given])[0] for case in cases}
            print(given, {case: round(ms) for case, ms in times[given].items()}, flush=True)
    return times


def ready(sides):
    for side in sides.values():
        side("generate", [[1]], 1)
    return sides


def agreement(side, prompts, targets, bound=0):
    """Returns None as soon as `bound` is out of reach."""
    sizes, hits = list(map(len, targets)), []
    for prompt, target in zip(prompts, targets, strict=False):
        chosen, _ = side("force", prompt, target)
        hits.append(sum(a == b for a, b in zip(chosen, target, strict=True)))
        if sum(hits) + sum(sizes[len(hits) :]) < bound * sum(sizes):
            return None
    return stats.share_of_groups("top1_agreement", hits, sizes)


def race(sides, prompts, case, rounds):
    """Each round has new prompts, so that no engine gains by a cache. The first is a warm-up."""
    rows, length, new = CASES[case]
    prompts, times = of_length(prompts, length), {name: [] for name in sides}
    for number in range(rounds + 1):
        batch = [prompts[(number * rows + row) % len(prompts)] for row in range(rows)]
        for name in list(sides)[:: -1 if number % 2 else 1]:
            tokens, ms = sides[name]("generate", batch, new)
            assert list(map(len, tokens)) == [new] * rows, name
            times[name] += [[ms]] if number else []
    return times


def show(case, times, kept):
    ms = {name: median(run for (run,) in runs) for name, runs in times.items()}
    others = (name for name in ms if name in (STOCK, *PEERS))
    faithful = (name for name in others if kept[name]["top1_agreement"] >= BOUND)
    best = min(faithful, key=ms.get)
    print(f"\n{case} {CASES[case]} | ms | agreement | times {STOCK} | times {best}")
    for name in sorted(ms, key=ms.get):
        ratios = (figure(speedup(times[other], times[name]), "speedup") for other in (STOCK, best))
        share = figure(kept[name], "top1_agreement")
        print(name, f"{ms[name]:.0f}", share, *ratios, sep=" | ", flush=True)
    for tuned, other in itertools.product(ms, ms):
        if tuned.startswith("tune for") and other.startswith("optimization="):
            ratio = figure(speedup(times[other], times[tuned]), "speedup")
            print(f"The {tuned} has {ratio} times the speed of {other}")


def compare(options, folder, stack):
    if any(name.startswith("llama.cpp") for name in options.peers):
        check_llama_server()
    files = ["*.json", "*.txt", "model.safetensors"]
    source = huggingface_hub.snapshot_download(options.model, allow_patterns=files)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompts = chat_prompts(options.prompts, tokenizer)
    # Of each five prompts the tunes get three, so the table's are ones that no tune has seen.
    tuned = [prompt for index, prompt in enumerate(prompts) if index % 5 < 3]
    prompts = [prompt for index, prompt in enumerate(prompts) if index % 5 >= 3]
    bounds = [(case, float(bound)) for case, bound in (one.split(":") for one in options.tune)]
    winners = {}
    for case, bound in bounds:
        texts = tokenizer.batch_decode(of_length(tuned, CASES[case][1]))
        winners[f"tune for {case} at {bound:.0%}"] = tune(options, texts, case, bound, folder)
    log = stack.enter_context((ROOT / "outputs/peers.log").open("w"))

    def start(stack, name):
        if name in (STOCK, *PEERS):
            script = [ROOT / ".venv-engines/bin/python", "-I", ROOT / "benchmarks/peer_engines.py"]
            return Side(stack, [*script, source, tempfile.mkdtemp(dir=folder), *name.split()], log)
        given = winners.get(name, [folder / "cache", f"model.name={options.model}", *name.split()])
        return Side(stack, [sys.executable, "-m", "benchmarks.own_engine", *given], log)

    sides = {}
    for name in (*winners, *options.peers, STOCK):  # in turn, since a conversion takes much memory
        sides |= ready({name: start(stack, name)})
    targets = [sides[STOCK]("answer", prompt, TOKENS)[0] for prompt in prompts[: options.answers]]
    print(f"Agreement is on {sum(map(len, targets))} tokens of {len(targets)} answers.")
    kept = {name: agreement(side, prompts, targets) for name, side in sides.items()}
    out_of_reach = {}

    def keeps(name, bound):
        """A setting that keeps the bound stays loaded."""
        if name not in kept and bound < out_of_reach.get(name, 2):
            with contextlib.ExitStack() as own:
                if found := agreement(side := start(own, name), prompts, targets, bound):
                    kept[name], sides[name] = found, side
                    stack.push(own.pop_all())
                else:
                    out_of_reach[name] = bound
        return name in kept and kept[name]["top1_agreement"] >= bound

    given = [name for name in options.also if keeps(name, 0)]
    names = {case: [STOCK, *options.peers, *winners, *given] for case in options.cases}
    swept = sweep(start, list(names), prompts) if options.exhaustive else {}
    for case, bound in bounds if swept else ():
        fastest = sorted(swept, key=lambda given: swept[given][case])
        best = list(itertools.islice((n for n in fastest if keeps(n, bound)), FINALISTS))
        print(f"The sweep's best for {case} at {bound:.0%}:", *best, sep="\n  ", flush=True)
        names[case] += best
    for case, own in names.items():
        show(case, race({name: sides[name] for name in own}, prompts, case, options.rounds), kept)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tune", nargs="*", default=TUNES, help="each a case and a bound")
    parser.add_argument("--set", nargs="+", default=[], help="more overrides for the tunes")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--also", nargs="+", default=[], help="more settings of ours")
    parser.add_argument("--answers", type=int, default=32, help="on which agreement is counted")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--exhaustive", action="store_true", help="add the best of a sweep")
    heading()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as processes:
        compare(parser.parse_args(), Path(scratch), processes)
