"""One case by optimum-benchmark or by a bare loop. peer_script.py KIND DTYPE BATCH THREADS"""

import statistics
import sys
import time

MODEL, TOKENS, RUNS = "distilbert/distilgpt2", 32, 10
LENGTH = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}


def bare(dtype, size, threads):
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    ids, times = torch.randint(100, 30_000, (size, TOKENS)), []
    for _ in range(1 + RUNS):
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **LENGTH)
        times.append(time.perf_counter() - start)
    return statistics.fmean(times[1:])


def peer(launcher, dtype, size, threads):
    import optimum_benchmark as ob

    shapes = {"batch_size": size, "sequence_length": TOKENS}
    config = ob.BenchmarkConfig(
        name="peer",
        launcher=ob.ProcessConfig() if launcher == "isolated" else ob.InlineConfig(),
        scenario=ob.InferenceConfig(
            latency=True, iterations=RUNS, duration=0, input_shapes=shapes, generate_kwargs=LENGTH
        ),
        backend=ob.PyTorchConfig(
            model=MODEL,
            task="text-generation",
            library="transformers",
            device="cpu",
            torch_dtype=dtype,
            intra_op_num_threads=threads,
            inter_op_num_threads=threads,
        ),
    )
    report = ob.Benchmark.launch(config)
    return report.generate.latency.mean


if __name__ == "__main__":
    kind, dtype, size, threads = sys.argv[1:]
    case = (dtype, int(size), int(threads))
    print(1000 * (bare(*case) if kind == "bare" else peer(kind, *case)))
