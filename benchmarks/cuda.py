"""Random weights in Llama 3 8B's and RoBERTa's shapes, on a GPU. It needs no network.

python -m benchmarks.cuda                        # writes 16 GB to the temporary folder
python -m benchmarks.cuda --tiny --device cpu    # a rehearsal, whose times mean nothing

All the sides of a comparison are loaded at once. On a card with under 80 GB, name fewer --formats.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import bare_runs, heading, interleaved, result_of, time_ratio
from runner.config.compose import compose_jobs
from runner.workloads import inference

LLAMA_3_8B = {
    **{"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    **{"max_position_embeddings": 8192, "rope_theta": 500_000.0},
}
ROBERTA_BASE = {
    **{"vocab_size": 50_265, "hidden_size": 768, "intermediate_size": 3072},
    **{"num_hidden_layers": 12, "num_attention_heads": 12},
    **{"max_position_embeddings": 514, "type_vocab_size": 1},
}
TINY = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 8}
SPECIAL_TOKENS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
TOKENS_IN, STATIC_CACHE = 128, "transformers' static cache"
ENCODER_SIDES = {
    "eager, 512 tokens a batch": ("optimization=eager", "workload.token_budget=512"),
    "eager": ("optimization=eager",),
    "compiled": ("optimization=compile",),
}


def save_model(kind, folder, device, is_tiny):
    """Draws the weights on the device, since the CPU takes minutes for 8 billion."""
    import tokenizers
    import torch
    import transformers

    sizes = (LLAMA_3_8B if kind == "llama" else ROBERTA_BASE) | (TINY if is_tiny else {})
    config = transformers.AutoConfig.for_model(kind, **sizes, bos_token_id=0, eos_token_id=2)
    head = "CausalLM" if kind == "llama" else "SequenceClassification"
    torch.manual_seed(0)
    with torch.device(device):
        auto = getattr(transformers, f"AutoModelFor{head}")
        auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = [*SPECIAL_TOKENS.values(), *(f"w{n}" for n in range(config.vocab_size - 3))]
    vocabulary = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL_TOKENS)
    tokenizer.save_pretrained(folder)


def save_in_own_process(*arguments):
    """So that this one holds no memory on the GPU."""
    code = f"from benchmarks.cuda import save_model; save_model(*{arguments!r})"
    subprocess.run([sys.executable, "-c", code], check=True)


def side(job, channel, names):
    if names[channel.side] != STATIC_CACHE:
        return inference.measure(job, channel)

    import torch
    import transformers

    device, tokens = job.hardware.device, job.workload.new_tokens
    with channel.turn():
        auto = transformers.AutoModelForCausalLM
        model = auto.from_pretrained(job.model.name, dtype=torch.bfloat16, device_map=device)
    ids = torch.randint(3, model.config.vocab_size, (1, TOKENS_IN), device=device)
    # With this cache, transformers compiles its step into a CUDA graph by itself.
    options = {"cache_implementation": "static", "attention_mask": torch.ones_like(ids)}
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return bare_runs(lambda: model.generate(ids, **options).tolist(), job, channel)


def compare(sides, rounds):
    """Interleaves the sides, each given as overrides. Returns their measurements by round."""
    jobs = {name: compose_jobs(overrides)[0] for name, overrides in sides.items()}
    return interleaved(jobs, side, rounds)


def median_run_ms(parts):
    return median(ms for part in parts for ms in part.samples["run_ms"][0])


def llama(common, options):
    tokens = 8 if options.tiny else 128
    common += (f"workload.input_tokens={TOKENS_IN}", f"workload.new_tokens={tokens}")
    common += ("workload.fixed_length=true",)
    sides = {STATIC_CACHE: (*common, "precision=bf16")}
    for name in ("bf16", *options.formats):
        overrides = (*common, "optimization=compile", f"precision={name}")
        result = result_of(*overrides)  # alone, so that it can measure the bandwidth
        if result.status == "unsupported" and name != "bf16":
            print(f"Llama, {name}: unsupported. {result.error}", flush=True)
            continue
        assert result.status == "ok", result.error
        sides[name], found = overrides, result.metrics
        print(
            f"Llama, {name}, on {result.environment.get('gpu', 'the CPU')}: first token in "
            f"{found['ttft_ms']:.1f} ms, then {found['inter_token_ms']:.2f} ms a step, which is "
            f"{found['bandwidth_share']:.0%} of {found['memory_bandwidth_bytes_per_s'] / 1e9:.0f} "
            f"GB/s; CUDA graphs: {result.observed.get('cuda_graphs', False)}",
            flush=True,
        )
    found = compare(sides, options.rounds)
    for name, parts in found.items():
        line = f"Llama, {name}: {tokens / median_run_ms(parts) * 1000:.0f} tokens a second"
        if name != STATIC_CACHE:
            other = STATIC_CACHE if name == "bf16" else "bf16"
            line += f", {time_ratio(found[other], parts)} times {other}"
        print(line, flush=True)


def roberta(common, options):
    count, generator = 16 if options.tiny else 4096, random.Random(0)
    words = [f"w{n}" for n in range(500)]
    texts = [generator.choices(words, k=generator.randint(8, 256)) for _ in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "texts.txt")
        path.write_text("\n".join(map(" ".join, texts)))
        common += ("workload=encoder", f"data.path={path}", "precision=bf16")
        sides = {name: (*common, *own) for name, own in ENCODER_SIDES.items()}
        found = compare(sides, options.rounds)
    for name, parts in found.items():
        line = f"RoBERTa, {name}: {count / median_run_ms(parts) * 1000:.0f} texts a second"
        if name != "eager":
            line += f", {time_ratio(found['eager'], parts)} times eager"
        print(f"{line}; CUDA graphs: {parts[0].observed.get('cuda_graphs', False)}", flush=True)


def main():
    models = {"llama": llama, "roberta": roberta}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--formats", nargs="*", default=["int8", "int4", "fp8"])
    parser.add_argument("--rounds", type=int, default=3, help="fresh processes of each side")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    heading()
    for kind in options.models:
        with tempfile.TemporaryDirectory() as folder:
            save_in_own_process(kind, folder, options.device, options.tiny)
            common = (f"model.name={folder}", f"hardware={options.device}")
            models[kind]((*common, "timing.warmup=2", "timing.runs=3"), options)


if __name__ == "__main__":
    main()
