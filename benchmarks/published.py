"""A GPTQ file's speed in ONNX Runtime, against our own int4 with the same blocks and the same head.

python -m benchmarks.published [MODEL]

The files are rounded to the nearest level, in a random activation order: neither bears on speed.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import heading, interleaved, time_ratio
from runner.config.compose import compose_jobs
from runner.workloads import inference

MODEL, GROUP, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 3
WORK = ("optimization=onnx", "precision=int4", "hardware=cpu", "workload.input_tokens=32")
WORK += ("workload.new_tokens=32", "workload.batch_size=1", "timing.warmup=1", "timing.runs=6")


def save_gptq(name, folder, act_order=False):
    """As AutoGPTQ saves a symmetric model: fp16, with its head and its embeddings in floats."""
    import torch
    import transformers
    from safetensors.torch import save_file

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    tensors = dict(model.named_parameters())
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        weight = tensors.pop(key).data.float()
        outputs, inputs = weight.shape
        order = torch.arange(inputs)
        if act_order:  # one for all the layers that read the same input
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        groups = order.argsort() // GROUP
        scales = (weight[:, order].unflatten(1, (-1, GROUP)).abs().amax(2) / 7.5).half()
        levels = (weight / scales[:, groups]).round().add(8).clamp(0, 15).byte()
        words = (levels[:, ::2] | levels[:, 1::2] << 4).view(torch.int32)
        zeros = torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32)
        parts = {"qweight": words.T, "qzeros": zeros, "scales": scales.T, "g_idx": groups.int()}
        tensors |= {key.removesuffix("weight") + n: t.contiguous() for n, t in parts.items()}
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    config = model.config.to_diff_dict() | {"quantization_config": config | {"desc_act": act_order}}
    Path(folder, "config.json").write_text(json.dumps(config))


def side(job, channel, names):
    return inference.measure(job, channel)


if __name__ == "__main__":
    heading()
    model = sys.argv[1] if sys.argv[1:] else MODEL
    with tempfile.TemporaryDirectory() as folder:
        own = (f"model.name={model}", f"precision.block_size={GROUP}", "precision.recipe=dynamic")
        own += ("precision.rounding=nearest",)
        files = {}
        for name, act_order in (("GPTQ", False), ("GPTQ in activation order", True)):
            save_gptq(model, Path(folder, str(act_order)), act_order)
            files[name] = (f"model.name={Path(folder, str(act_order))}",)
        for head, float_head in (("the file's float head", "true"), ("an int8 head", "false")):
            given = (*WORK, f"precision.float_head={float_head}")
            sides = {"our int4": own} | files
            jobs = {name: compose_jobs([*given, *keys])[0] for name, keys in sides.items()}
            times = interleaved(jobs, side, ROUNDS)
            for name, parts in times.items():
                call_ms = median(t for part in parts for t in part.samples["run_ms"][0])
                line = f"With {head}, {name}: {call_ms:.0f} ms a call"
                if name in files:
                    line += f"; {time_ratio(parts, times['our int4'])} times our int4's time"
                print(line, flush=True)
