"""The peak memory of a job that converts a model with an empty cache, and then generates.

python -m benchmarks.conversion MODEL [OVERRIDE ...]

MODEL is a name, a folder, or `random-7b`: Llama 2 7B's shapes with random bf16 weights, which takes
13.5 GB of disk while it runs. The default is optimization=native precision=int4.

A peak is the sum of each live process's own highest RSS, mapped files included. So it misses no
short spike, and counts a shared library once for each process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import heading
from runner.system import machine

COMMON = (
    *("workload=generation", "hardware=cpu", "optimization=native", "precision=int4"),
    *("data.limit=1", "workload.new_tokens=8", "timing.warmup=0", "timing.runs=1"),
)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLL_S = 0.05


def write_random_7b(folder: Path) -> None:
    """A shard for each matrix, so that writing takes no more memory than one."""
    import safetensors.torch
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), dtype="bfloat16")
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    files = {}
    torch.manual_seed(0)
    for number, (name, empty) in enumerate(model.named_parameters()):
        values = torch.ones(empty.shape)
        if empty.ndim == 2:
            values.normal_(std=config.initializer_range)
        files[name] = f"model-{number}.safetensors"
        safetensors.torch.save_file(
            {name: values.bfloat16()}, folder / files[name], {"format": "pt"}
        )
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def parameters_of(model: str) -> int:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        return int(transformers.AutoModelForCausalLM.from_config(config).num_parameters())


def family(pid: int) -> list[int]:
    """A process and all its descendants."""
    try:
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # it has just ended
        return []
    return [pid, *(one for child in " ".join(lists).split() for one in family(int(child)))]


def watch(job: subprocess.Popen[bytes], cache: Path) -> tuple[int, int, float]:
    """Returns the peak while it converts, that of the whole job, and the conversion's seconds."""
    converting, whole, moments = 0, 0, []
    while job.poll() is None:
        peak = sum(machine.peak_rss_bytes(pid) or 0 for pid in family(job.pid))
        whole = max(whole, peak)
        if any(cache.glob("*/*.partial")):  # an entry is being made
            converting = max(converting, peak)
            moments.append(time.monotonic())
        time.sleep(POLL_S)
    if job.returncode or not moments:
        sys.exit("The job failed, or converted nothing.")
    return converting, whole, moments[-1] - moments[0]


def main(model: str, *overrides: str) -> None:
    heading()
    with tempfile.TemporaryDirectory() as scratch:
        if model == "random-7b":
            model = f"{scratch}/model"
            write_random_7b(Path(model))
        cache = Path(scratch, "cache")
        chosen = {text.partition("=")[0]: text for text in (*COMMON, *overrides)}.values()
        command = [sys.executable, "-m", "runner", f"model.name={model}", *chosen]
        command += [f"output_dir={scratch}/out", f"tracking.uri=sqlite:///{scratch}/mlflow.db"]
        job = subprocess.Popen(command, env=os.environ | {"RUNNER_CACHE": str(cache)})
        converting, whole, seconds = watch(job, cache)
        parameters = parameters_of(model)
    print(f"{parameters / 1e9:.2f} billion parameters, converted in {seconds:.0f} s")
    for name, peak in {"while converting": converting, "with generating": whole}.items():
        print(f"Peak {name}: {peak / 2**30:.2f} GiB, {peak / parameters:.2f} bytes a parameter")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
