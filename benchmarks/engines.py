"""CTranslate2 through runner, against the same engine called directly and stock `generate`.

python -m benchmarks.engines [BEST_YAML]

With a tune's best.yaml for FLAN-T5 small, its winner is timed beside them.
"""

import sys
import tempfile
from statistics import median

from benchmarks import generation
from benchmarks.common import bare_runs, heading, interleaved, result_of, time_ratio
from runner.config.compose import compose_jobs
from runner.workloads import inference

MODEL, ROUNDS, RUNS = "google/flan-t5-small", 5, 8
WORK = (*generation.SIZES, "workload.batch_size=1", "workload.fixed_length=true")
WORK += ("hardware=cpu", "timing.warmup=1", f"timing.runs={RUNS}")


def side(job, channel, names, folder):
    name = names[channel.side]
    if name == "stock fp32":
        return generation.side(job, channel, names)
    if not name.startswith("direct"):
        return inference.measure(job, channel)

    import ctranslate2

    from runner.system import machine

    with channel.turn():
        options = {"compute_type": "int8" if job.precision.quantized else "float32"}
        translator = ctranslate2.Translator(folder, intra_threads=machine.usable_cores(), **options)
    source = [["▁the", "▁train", "▁is", "▁late"] * (generation.TOKENS_IN // 4)]
    lengths = dict.fromkeys(("min_decoding_length", "max_decoding_length"), generation.TOKENS_OUT)
    return bare_runs(
        lambda: translator.translate_batch(source, beam_size=1, **lengths), job, channel
    )


def compare_texts():
    given = (f"model.name={MODEL}", "hardware=cpu", "timing.warmup=0", "timing.runs=1")
    given += ("workload.new_tokens=64", "workload.fixed_length=false")
    eager, ours = (result_of(*given, f"optimization={name}") for name in ("eager", "ctranslate2"))
    same = sum(a == b for a, b in zip(eager.outputs, ours.outputs, strict=True))
    print(f"FP32 gives eager's greedy text for {same} of {len(eager.outputs)} prompts", flush=True)


if __name__ == "__main__":
    from ctranslate2.converters import TransformersConverter

    heading()
    compare_texts()
    sides = {"stock fp32": (f"model.name={MODEL}",)}
    for precision in ("fp32", "int8"):
        given = (f"model.name={MODEL}", "optimization=ctranslate2", f"precision={precision}")
        sides |= {f"direct {precision}": given, f"runner {precision}": given}
    if len(sys.argv) > 1:
        sides["winner"] = (f"+experiment={sys.argv[1]}",)
    jobs = {name: compose_jobs([*given, *WORK])[0] for name, given in sides.items()}
    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(MODEL).convert(folder, force=True)
        times = interleaved(jobs, side, ROUNDS, folder=folder)
    for name, parts in times.items():
        direct = "direct int8" if name.endswith("int8") else "direct fp32"
        call_ms = median(t for part in parts for t in part.samples["run_ms"][0])
        others = (other for other in ("stock fp32", direct) if other != name)
        ratios = (f"{time_ratio(times[other], parts)} times {other}" for other in others)
        print(f"{name}: {call_ms:.0f} ms a call; {', '.join(ratios)}")
