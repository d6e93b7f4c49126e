"""Is the reported cost of training that of a bare loop? python -m benchmarks.training"""

from statistics import median

from benchmarks.common import bare_runs, heading, interleaved, time_ratio
from runner.config.compose import compose_jobs
from runner.workloads import training

ROUNDS, STEPS, BATCH, CONTEXT = 5, 14, 2, 128


def side(job, channel, names):
    if names[channel.side] == "runner":
        return training.measure(job, channel)

    import torch
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**job.model.config)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    ids = torch.randint(0, 50_000, (BATCH, CONTEXT))

    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return bare_runs(step, job, channel)


if __name__ == "__main__":
    heading()
    sizes = (f"workload.batch_size={BATCH}", f"workload.input_tokens={CONTEXT}")
    (job,) = compose_jobs(
        ["workload=training", "model=gpt_mini", "hardware=cpu", f"timing.runs={STEPS}", *sizes]
    )
    found = interleaved({"runner": job, "bare": job}, side, ROUNDS)
    ours, bare = (
        median(ms for part in parts for ms in part.samples["run_ms"][0]) / BATCH / CONTEXT
        for parts in found.values()
    )
    ratio = time_ratio(found["runner"], found["bare"])
    print(f"gpt_mini: {ours:.2f} ms a token, bare {bare:.2f}; paired ratio {ratio}")
