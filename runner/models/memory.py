"""A model's sizes, by arithmetic on its config."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from runner.job import Job
from runner.models.checkpoint import Checkpoint
from runner.system.device import DTYPES

# Activations that transformers spells out in several steps, each with a result of its own.
_SPELLED_OUT = ("gelu_new", "gelu_fast", "gelu_python", "gelu_accurate", "quick_gelu")


@dataclass
class Shape:
    layers: int
    hidden: int
    inner: int  # of the feed-forward part
    inner_copies: int
    heads: int
    kv_width: int  # with grouped-query attention, less than `hidden`
    vocabulary: int
    holds_scores: bool  # whether attention keeps a length x length table for each head


def shape_of(config: Any) -> Shape:
    config = config.get_text_config()

    def first(*names: str, otherwise: Any = None) -> Any:
        return next((v for name in names if (v := getattr(config, name, None))), otherwise)

    hidden, heads = config.hidden_size, first("num_attention_heads", otherwise=0)
    activation = first("dense_act_fn", "hidden_act", "activation_function", "hidden_activation")
    # A config that names an RMS norm belongs to the Llama family, whose feed-forward is gated.
    gated = first("is_gated_act", "rms_norm_eps")
    kv_heads = first("num_key_value_heads", otherwise=1 if first("multi_query") else heads)
    inner = ("intermediate_size", "d_ff", "n_inner", "ffn_dim", "hidden_dim", "encoder_ffn_dim")
    return Shape(
        layers=first("num_decoder_layers", "decoder_layers", "num_hidden_layers", otherwise=0),
        hidden=hidden,
        inner=first(*inner, otherwise=4 * hidden),
        inner_copies=4 if activation in _SPELLED_OUT else 3 if gated else 2,
        heads=heads,
        kv_width=kv_heads * first("head_dim", "d_kv", otherwise=hidden // (heads or 1)),
        vocabulary=config.vocab_size,
        holds_scores=bool(first("relative_attention_num_buckets", "relative_attention")),
    )


def weights_bytes(
    checkpoint: Checkpoint, bytes_per_weight: float | None, dtype: torch.dtype
) -> int:
    """From a model with shapes and no values. `bytes_per_weight` is that of quantized layers."""
    with torch.device("meta"):
        model = checkpoint.random_model(checkpoint.head)
    linear = (m for m in model.modules() if type(m).__name__ in ("Linear", "Conv1D"))
    quantized = {id(m.weight) for m in linear if m is not model.get_output_embeddings()}
    if checkpoint.published:  # whose experts are quantized too
        quantized |= {id(weight) for weight in model.parameters() if weight.ndim == 3}
    small = bytes_per_weight or dtype.itemsize
    sizes = (
        p.numel() * (small if id(p) in quantized else dtype.itemsize) for p in model.parameters()
    )
    total, head = round(sum(sizes)), model.get_output_embeddings()
    # transformers 5 builds FLAN-T5 tied, and unties it only when it reads the weights.
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    is_saved_untied = checkpoint.saved_config.get("tie_word_embeddings") is False
    if is_tied and is_saved_untied and not checkpoint.model.random_weights:
        total += head.weight.numel() * dtype.itemsize
    return total


def parameter_counts(checkpoint: Checkpoint) -> tuple[int, int]:
    """Those in the layers, and those in tables of embeddings, of which a call reads few rows."""
    own = copy.copy(checkpoint)
    own.config = copy.deepcopy(checkpoint.config)  # which building a model changes
    with torch.device("meta"):
        model = own.random_model(own.head)
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    in_tables = sum(table.numel() for table in tables)
    return sum(weight.numel() for weight in model.parameters()) - in_tables, in_tables


def uses_autocast(job: Job) -> bool:
    if job.precision.format not in ("fp16", "bf16"):
        return False
    if job.precision.autocast is None:
        return job.workload.mode == "train"
    return job.precision.autocast


def weights_dtype(job: Job, default_compute_dtype: torch.dtype) -> torch.dtype:
    """Of the weights that are not quantized."""
    precision = job.precision
    if not precision.quantized:
        return torch.float32 if uses_autocast(job) else DTYPES[precision.format]
    return DTYPES[precision.compute_dtype] if precision.compute_dtype else default_compute_dtype
