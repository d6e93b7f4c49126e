"""What does an agreement on 1,000 prompts keep on disk, and how near is its KL to the exact one?

python -m benchmarks.agreement_disk [PROMPTS]
"""

import contextlib
import sys
import tempfile
import threading
from pathlib import Path

import torch
import transformers

from benchmarks.common import heading
from runner.config.compose import compose_jobs
from runner.inputs.reader import Reader
from runner.job import Data
from runner.session import run_job
from runner.workloads.sketch import Sketch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [record.text for record in Reader(Data(), "prompts.txt")]


def peak_disk(count):
    """Every answer is held to 64 tokens, which is the most that the default keeps.

    Short prompts and int8 on both sides only save time: neither changes what a token keeps.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, sizes, ended = Path(name), [0], threading.Event()
        lines = (f"Story {number:04}. Once\n" for number in range(count))
        (folder / "prompts.txt").write_text("".join(lines))
        given = "workload=agreement workload.fixed_length=true workload.batch_size=50"
        given += " workload.timed_tokens=2 timing.processes=1 timing.runs=1 timing.warmup=0"
        given += " optimization=ctranslate2 baseline.optimization=ctranslate2 precision=int8"
        given += " baseline.precision=int8"
        (job,) = compose_jobs(
            [f"model.name={MODEL}", f"data.path={folder}/prompts.txt", *given.split()]
        )

        def watch():
            while not ended.wait(1):
                with contextlib.suppress(OSError):
                    sizes.append(sum(path.stat().st_size for path in folder.rglob("*")))

        threading.Thread(target=watch, daemon=True).start()
        result = run_job(job, folder / "job")
        ended.set()
    assert result.status == "ok", result.error
    tokens = result.metrics["compared_tokens"]
    print(f"{count:,} prompts, {tokens:,} tokens: at most {max(sizes) / 1e6:.0f} MB on disk")


@torch.no_grad()
def beside_exact_kl():
    load = transformers.AutoModelForCausalLM.from_pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    baseline = load(MODEL, dtype=torch.float32)
    texts = []
    for prompt in PROMPTS[:16]:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        text = baseline.generate(ids, max_new_tokens=32, min_new_tokens=32, do_sample=False)
        texts.append((text[:, :-1], ids.shape[1] - 1))
    old = torch.cat([baseline(text).logits[0, start:] for text, start in texts])
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    candidates = {
        "bf16": lambda: load(MODEL, dtype=torch.bfloat16),
        "NF4": lambda: load(MODEL, dtype=torch.float32, quantization_config=nf4, device_map="cpu"),
    }
    for name, make in candidates.items():
        model = make()
        new = torch.cat([model(text).logits[0, start:] for text, start in texts]).float()
        p, q = old.double().log_softmax(1), new.double().log_softmax(1)
        exact = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()
        figures = Sketch.of(old.numpy()).divergence(new.numpy())
        same = (old.argmax(1) == new.argmax(1)).sum().item()
        print(
            f"{name}, {len(old)} tokens: KL {figures['kl_mean']:.6f}, exact {exact:.6f} "
            f"({figures['kl_mean'] / exact - 1:+.3%}); "
            f"top-1 {figures['top1_matches']}, exact {same}"
        )


if __name__ == "__main__":
    heading()
    beside_exact_kl()
    peak_disk(int(sys.argv[1]) if sys.argv[1:] else 1000)
