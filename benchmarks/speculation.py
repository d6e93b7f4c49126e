"""What drafts and the prefix cache gain: python -m benchmarks.speculation PROMPTS [--quick]

PROMPTS is a file of chat prompts, such as MT-Bench's question.jsonl. In each round every setting
gets a fresh process, and they take turns prompt by prompt. Drafts are compared with ONNX in FP32,
and what a lookup costs and a prefix cache gains with the same back end.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import heading, interleaved, speedup
from runner.channel import Channel
from runner.config.compose import compose_jobs
from runner.inputs import batches
from runner.inputs.reader import Reader
from runner.job import Data, Job, Model
from runner.metric import figure
from runner.models.checkpoint import Checkpoint
from runner.result import Measurement
from runner.workloads import inference

PLAIN, ONNX = "no draft", "ONNX FP32"
QUOTING = "Correct the spelling mistakes in this text:\n\n{}"
SHARED_TOKENS, OWN_TOKENS = 400, 30
MANY_PROMPTS = 40

Sides = dict[str, list[Measurement]]  # each one's rounds


def timed(job: Job, channel: Channel, names: list[str], turns: int) -> Measurement:
    channel.turns = turns
    return inference.measure(job, channel)


def race(prompts: list[str], common: list[str], sides: dict[str, str], rounds: int) -> Sides:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompts.jsonl")
        path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        common = [*common, f"data.path={path}", "workload.fixed_length=false", "timing.runs=1"]
        jobs = {name: compose_jobs([*common, own])[0] for name, own in sides.items()}
        return interleaved(jobs, timed, rounds, turns=len(prompts))


def gain(found: Sides, side: str, prompts: list[int], sample: str = "latency_ms") -> str:
    """The first side's time for these prompts over this one's, with the round as the sample."""
    plain, other = (
        [[sum(part.samples[sample][0][index] for index in prompts)] for part in found[name]]
        for name in (next(iter(found)), side)
    )
    return figure(speedup(plain, other), "speedup")


def report_drafts(work: str, found: Sides) -> None:
    texts = [row["output"] for row in found[ONNX][0].outputs]
    for side in list(found)[1:]:
        first = found[side][0]
        same = sum(row["output"] == text for row, text in zip(first.outputs, texts, strict=True))
        words = [f"{gain(found, side, list(range(len(texts))))} times as fast"]
        words.append(f"{same} of {len(texts)} texts the same")
        if side != PLAIN:
            words.append(f"{figure(first.metrics, 'accepted_share')} accepted")
            words.append(f"{figure(first.metrics, 'tokens_per_step')} tokens a step")
        print(f"{work}, {side}: {', '.join(words)}", flush=True)


def report_misses(found: Sides) -> None:
    """On the prompts where no looked-up token was kept, or else on the one with the fewest."""
    (accepted,) = found["lookup"][0].samples["accepted_tokens"]
    worst = [index for index, count in enumerate(accepted) if count == min(accepted)]
    print(
        f"lookup, on the {len(worst)} prompts where it had {min(accepted)} tokens kept: "
        f"{gain(found, 'lookup', worst)} times as fast",
        flush=True,
    )


def with_shared_prefix(model: str, prompts: list[str], count: int) -> list[str]:
    tokenizer = Checkpoint(Model(model)).tokenizer
    ids = tokenizer.encode("\n".join(prompts), add_special_tokens=False)
    endings = batches.chunks(ids[SHARED_TOKENS:], OWN_TOKENS)[:count]
    if len(endings) < count:
        raise SystemExit(f"The file needs {SHARED_TOKENS + count * OWN_TOKENS} tokens or more.")
    return [tokenizer.decode(ids[:SHARED_TOKENS] + ending) for ending in endings]


def report_prefix(found: Sides, count: int) -> None:
    """Without the first prompt, which has had no other before it."""
    plain, cached = (median(found[side][0].samples["ttft_ms"][0][1:]) for side in found)
    print(
        f"first token after {SHARED_TOKENS} shared and {OWN_TOKENS} new ones: "
        f"{gain(found, 'cached', list(range(1, count)), 'ttft_ms')} times as soon "
        f"({cached:.0f} ms against {plain:.0f}), "
        f"{figure(found['cached'][0].metrics, 'cached_share')} of the prompts cached",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--quick", action="store_true", help="a few short answers, in one round")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafts", nargs="+", default=["int8", "int4"], help="besides lookup")
    parser.add_argument("--set", nargs="+", default=[], help="such as optimization=onnx")
    given = parser.parse_args()
    count, new_tokens, rounds = (4, 48, 1) if given.quick else (16, 96, 3)
    prompts = [record.text for record in Reader(Data(given.prompts), "")]
    common = [f"model.name={given.model}", "optimization=native", *given.set]
    chat = [*common, "task.chat=true", f"workload.new_tokens={new_tokens}"]
    drafts = {ONNX: "optimization=onnx", PLAIN: "optimization.draft=null"}
    drafts |= {draft: f"optimization.draft={draft}" for draft in ("lookup", *given.drafts)}
    heading()

    found = race(list(batches.spread(prompts, len(prompts), count)), chat, drafts, rounds)
    report_drafts("open chat", found)
    # Many short answers, since a long one nearly always repeats something.
    short = [*common, "task.chat=true", "workload.new_tokens=24"]
    sides = {name: drafts[name] for name in (PLAIN, "lookup")}
    report_misses(race(prompts[: count if given.quick else MANY_PROMPTS], short, sides, rounds))

    # The model's own answers are prose. Asked to correct a prompt, it would answer that instead.
    quoting = [QUOTING.format(row["output"]) for row in found[PLAIN][0].outputs[::2]]
    report_drafts("quoting", race(quoting, chat, drafts, rounds))

    shared = with_shared_prefix(given.model, prompts, count)
    sides = {PLAIN: "optimization.prefix_cache=false", "cached": "optimization.prefix_cache=true"}
    plain_text = [*common, "task.chat=false", "workload.new_tokens=2"]
    report_prefix(race(shared, plain_text, sides, rounds), count)


if __name__ == "__main__":
    main()
