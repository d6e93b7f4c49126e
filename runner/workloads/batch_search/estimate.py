"""Estimates the memory that a batch needs from the model's config. Runs in workers."""

import dataclasses
from typing import Any

import torch

from runner.backends import resident, scheme_choice, suitability
from runner.backends.decoding import Decoding, resolve
from runner.backends.interface import backend_of
from runner.channel import Channel
from runner.errors import UnsupportedError
from runner.inputs import spool
from runner.job import Job
from runner.models import memory
from runner.models.checkpoint import Checkpoint
from runner.result import Measurement
from runner.system import machine
from runner.system.device import open_device
from runner.tasks.examples import examples_of
from runner.tasks.forward import Arrays
from runner.tasks.generative import GenerativeTask
from runner.tasks.task import Task
from runner.workloads.batch_search import training_memory
from runner.workloads.batch_search.parts import Estimate
from runner.workloads.training import trainable

# Tensors as wide as the model that are alive inside a block: embeddings, residuals, norms.
_HIDDEN_COPIES = 6
# Thread stacks, and the buffers of the CPU's kernels, which appear with the first call.
_FIRST_CALL_BYTES = 64 * 2**20


def estimate(job: Job, channel: Channel) -> Estimate:
    """Reads configs only. In a dry run, the GPU that it plans for need not be here."""
    search: Any = job.workload
    hardware, measurement, (checkpoint, task) = job.hardware, Measurement(), _open(job)
    generates = isinstance(task, GenerativeTask) and not search.trains
    if search.trains:
        job = search.training_job(job, 1)
        trainable.check(job, checkpoint, task)
    if job.dry_run and hardware.device == "cuda" and not torch.cuda.is_available():
        if not hardware.limit_bytes:
            raise UnsupportedError("There is no GPU here. Plan for one with hardware.memory_limit.")
        name, compute_dtype, free = "cuda", torch.bfloat16, hardware.limit_bytes
    else:
        device = open_device(dataclasses.replace(hardware, memory_limit=None))
        name, compute_dtype, free = device.name, device.compute_dtype, device.free_bytes()
        measurement.warn(*device.warnings)
    on_cpu = name == "cpu"

    length = _input_tokens(job, checkpoint, task, channel)
    dtype = memory.weights_dtype(job, compute_dtype)
    if on_cpu and task.has_tokenizer:
        _ = checkpoint.tokenizer  # it stays loaded, and on the CPU the limit counts it too
    others = [_open(resident.job_of(job, other))[0] for other in search.resident]
    if search.trains:
        checkpoint.need_positions(length, f"{length:,} tokens")
        per_row = training_memory.per_item(job, checkpoint, dtype, on_cpu)
    elif task.takes_files and not generates:
        timed = examples_of(task, checkpoint, job).to_time(1, length, job.seed)
        length = timed.tokens
        per_row = {"activations": _activations(checkpoint, timed.batch) * dtype.itemsize}
    else:
        if not task.fixed_tokens(checkpoint):
            new = search.measured_tokens if checkpoint.is_causal else 0
            asked = f"{length:,} tokens and {new:,} new ones" if new else f"{length:,} tokens"
            checkpoint.need_positions(length + new, asked)
        shape = memory.shape_of(checkpoint.config)
        if not shape.heads:
            measurement.warn("This model has no attention, so the estimate leaves out its state.")
        generation = resolve(search, checkpoint.generation_config) if generates else None
        per_row = per_item(shape, length, dtype.itemsize, checkpoint.head, generation)
    quantized = scheme_choice.bytes_per_weight(job, backend_of(job).engine(job.workload.mode))
    weights = [memory.weights_bytes(model, quantized, dtype) for model in (checkpoint, *others)]
    parts = {"weights": weights[0]} | ({"resident": sum(weights[1:])} if others else {})
    if search.trains:
        parts |= training_memory.fixed(job, checkpoint, dtype)
    parts |= {"runtime": machine.data_bytes() + _FIRST_CALL_BYTES} if on_cpu else {}
    parts |= {f"{part}_per_item": size for part, size in per_row.items()}
    measurement.metrics |= {f"estimate.{part}_bytes": size for part, size in parts.items()}
    measurement.observed = {"device": name, "generates": generates, "input_tokens": length}
    return Estimate(measurement, not on_cpu, generates, length, None if on_cpu else int(free))


def _open(job: Job) -> tuple[Checkpoint, Task]:
    checkpoint = Checkpoint(job.model)
    task = suitability.task_for(job, checkpoint)
    checkpoint.head = task.head_for(checkpoint)
    return checkpoint, task


def _input_tokens(job: Job, checkpoint: Checkpoint, task: Task, channel: Channel) -> int:
    """The model's fixed length, or else the one that was asked for, or the longest input's."""
    if length := task.fixed_tokens(checkpoint) or job.get("workload.input_tokens"):
        return int(length)
    records = spool.read(channel.scratch)
    if isinstance(task, GenerativeTask):
        task.load(checkpoint, job.workload)
        prompts = (task.prompt_of(record, not job.data.path) for record in records)
        return max(len(task.tokenize([prompt])[0]) for prompt in prompts)
    return max(map(examples_of(task, checkpoint, job).tokens_in, records))


def _activations(checkpoint: Checkpoint, batch: Arrays) -> int:
    """The values alive at once: the batch's own, and a block's input, output and shortcut."""
    sizes = [0]
    with torch.device("meta"), torch.no_grad():
        model = checkpoint.random_model(checkpoint.head).eval()
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d):
                layer.register_forward_hook(lambda _, __, output: sizes.append(output.numel()))
        # A mask's values would be read, and these tensors have none.
        names = batch.keys() - {"attention_mask"}
        model(**{name: torch.tensor(batch[name], device="meta") for name in names})
    return sum(array.size for array in batch.values()) + 3 * max(sizes)


def per_item(
    shape: memory.Shape, length: int, itemsize: int, head: str, generation: Decoding | None
) -> dict[str, int]:
    """The bytes that each item adds to a batch, in the phase where their sum peaks."""
    widths = shape.inner_copies * shape.inner + _HIDDEN_COPIES * shape.hidden
    scores = 2 * shape.heads * length if shape.holds_scores else 0
    activations = length * (widths + scores) * itemsize
    if not generation:
        return {"kv_cache": 0, "logits": 0, "activations": activations}

    beams, new = generation.num_beams, generation.new_tokens
    kv_token = 2 * shape.layers * shape.kv_width * itemsize * beams
    is_causal = head == "CausalLM"
    # During the prefill, a causal model fills its KV cache for each beam.
    prefill = {
        "kv_cache": length * kv_token if is_causal else 0,
        "logits": 0,
        "activations": activations * (beams if is_causal else 1),
    }
    # The last step. An encoder-decoder's cache holds the prompt too, for cross attention.
    last_step = {
        "kv_cache": (length + new) * kv_token,
        "logits": beams * shape.vocabulary * (itemsize + 4 * _logit_copies(generation)),
        "activations": beams * itemsize * (widths + (0 if is_causal else length * shape.hidden)),
    }
    return max(prefill, last_step, key=lambda parts: sum(parts.values()))


def _logit_copies(generation: Decoding) -> int:
    """How many vocabulary-sized FP32 rows are alive at once while a token is chosen."""
    copies = 3  # the logits, the last step's scores, and the scores with the end token masked
    if generation.do_sample:
        copies += 6 if generation.top_p else 2  # probabilities and noise; top-p also sorts them
    return copies + 2 if generation.num_beams > 1 else copies
