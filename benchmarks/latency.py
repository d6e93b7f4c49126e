"""Is the reported latency that of a bare `generate` loop? python -m benchmarks.latency"""

from statistics import median

from benchmarks.common import bare_runs, heading, interleaved, time_ratio
from runner.config.compose import compose_jobs
from runner.workloads import inference

ROUNDS, RUNS, TOKENS_IN, TOKENS_OUT = 4, 16, 32, 16


def side(job, channel, names):
    if names[channel.side] == "runner":
        return inference.measure(job, channel)

    import torch
    import transformers

    is_t5 = "t5" in job.model.name
    auto = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    with channel.turn():
        model = auto.from_pretrained(job.model.name, dtype=torch.float32)
    ids = torch.randint(100, 30_000, (1, TOKENS_IN))
    options = {"min_new_tokens": TOKENS_OUT, "max_new_tokens": TOKENS_OUT, "do_sample": False}
    options["attention_mask"] = torch.ones_like(ids)
    return bare_runs(lambda: model.generate(ids, **options), job, channel)


if __name__ == "__main__":
    heading()
    sizes = (f"workload.input_tokens={TOKENS_IN}", f"workload.new_tokens={TOKENS_OUT}")
    timing = ("hardware=cpu", "timing.warmup=1", f"timing.runs={RUNS}")
    for job in compose_jobs(["model=distilgpt2,flan_t5_small", *sizes, *timing]):
        found = interleaved({"runner": job, "bare": job}, side, ROUNDS)
        ours, bare = (
            median(t for m in ms for t in m.samples["run_ms"][0]) for ms in found.values()
        )
        ratio = time_ratio(found["runner"], found["bare"])
        print(f"{job.model.name}: {ours:.0f} ms, bare {bare:.0f} ms; paired ratio {ratio}")
