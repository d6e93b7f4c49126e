"""Estimates what a training step holds besides the model's weights. Runs in workers."""

import torch

from runner.job import Job
from runner.models import memory
from runner.models.checkpoint import Checkpoint
from runner.workloads.training import trainable

_ATTENTION_DROPOUTS = (
    *("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob", "dropout_rate"),
)
# For each token, in FP32: its log-probabilities, their gradient, and that of the logits.
_BYTES_PER_LOGIT = 12


def fixed(job: Job, checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, int]:
    """The bytes that do not grow with the batch. PEFT keeps an adapter in FP32."""
    weights = memory.weights_bytes(checkpoint, None, dtype)
    adapter = 4 * trainable.adapter_parameters(job, checkpoint)
    trained = adapter or weights
    parts = {"adapter": adapter, "gradients": trained, "optimizer": 2 * trained}
    if memory.uses_autocast(job) and not job.get("workload.gradient_checkpointing"):
        parts["cast_weights"] = weights // 2  # which the backward pass reads again
    return {part: size for part, size in parts.items() if size}


def per_item(job: Job, checkpoint: Checkpoint, dtype: torch.dtype, on_cpu: bool) -> dict[str, int]:
    """The bytes that each row adds where the backward pass begins."""
    config, length = checkpoint.config.get_text_config(), job.get("workload.input_tokens")
    shape = memory.shape_of(config)
    # Autocast narrows what the matrix products make, and not the norms between them.
    wide = dtype.itemsize
    narrow = 2 if memory.uses_autocast(job) else wide
    # A matrix that trains keeps its input, and a norm that trains the values that it scales.
    trains_all = not (job.get("workload.lora_rank") or checkpoint.adapter)
    norm = shape.hidden * wide * (3 if trains_all else 2)
    inner_copies = shape.inner_copies if shape.inner_copies > 2 else 1
    feed_forward = norm + shape.inner * narrow * (inner_copies + trains_all)
    attention = norm + 2 * (shape.hidden + shape.kv_width) * narrow
    has_dropout = any(getattr(config, name, 0) for name in _ATTENTION_DROPOUTS)
    is_fused = job.optimization.attention not in ("eager", "math") and not (on_cpu and has_dropout)
    if shape.holds_scores or not is_fused:
        attention += shape.heads * length * wide * (3 if has_dropout else 1)

    layers = [attention + feed_forward] * shape.layers
    if checkpoint.head == "Seq2SeqLM":  # those were the encoder's
        layers += [2 * attention + feed_forward] * shape.layers
    if job.get("workload.gradient_checkpointing"):
        # Each layer keeps only its input. One at a time runs again, and holds its gradients too.
        activations = len(layers) * shape.hidden * wide + 2 * max(layers)
    else:
        activations = sum(layers)
    logits = 0 if checkpoint.head == "SequenceClassification" else shape.vocabulary
    return {"logits": length * logits * _BYTES_PER_LOGIT, "activations": length * activations}
