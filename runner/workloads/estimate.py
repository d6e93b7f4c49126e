"""The memory that a batch needs, by arithmetic on the model's config. Runs in workers."""

from dataclasses import dataclass
from typing import Any

import torch

from runner.backends.checkpoint import Checkpoint
from runner.job import Precision
from runner.workloads.generation import Generation

# Tensors as wide as the model that are alive inside a block: embeddings, residuals, norms.
_HIDDEN_COPIES = 6
# Activations that transformers spells out in several steps, each with a result of its own.
_SPELLED_OUT = ("gelu_new", "gelu_fast", "gelu_python", "gelu_accurate", "quick_gelu")
# Bytes a weight, with its scale: 4 bytes for each 64 values, or about 1 under double quantization.
_QUANTIZED = {"int8": 1.0, "nf4": 0.5625, "fp4": 0.5625, "double": 0.516}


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

    hidden, heads = config.hidden_size, config.num_attention_heads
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
        kv_width=kv_heads * first("head_dim", "d_kv", otherwise=hidden // heads),
        vocabulary=config.vocab_size,
        holds_scores=bool(first("relative_attention_num_buckets", "relative_attention")),
    )


def weights_bytes(checkpoint: Checkpoint, precision: Precision, dtype: torch.dtype) -> int:
    """From a model with shapes and no values."""
    with torch.device("meta"):
        model = checkpoint.random_model(checkpoint.task)
    quantized = set()
    if precision.quantized:
        linear = (m for m in model.modules() if type(m).__name__ in ("Linear", "Conv1D"))
        quantized = {id(m.weight) for m in linear if m is not model.get_output_embeddings()}
    double = precision.double_quant and precision.format != "int8"
    small = _QUANTIZED.get("double" if double else precision.format, 0)
    sizes = (
        p.numel() * (small if id(p) in quantized else dtype.itemsize) for p in model.parameters()
    )
    total, head = round(sum(sizes)), model.get_output_embeddings()
    # transformers 5 builds FLAN-T5 tied, and unties it only when it reads the weights.
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    if is_tied and checkpoint.saved_config.get("tie_word_embeddings") is False:
        total += 0 if checkpoint.model.random_weights else head.weight.numel() * dtype.itemsize
    return total


def per_item(
    shape: Shape, length: int, itemsize: int, task: str, generation: Generation | None
) -> dict[str, int]:
    """The bytes that each item of a batch adds, at the moment when their sum is largest."""
    widths = shape.inner_copies * shape.inner + _HIDDEN_COPIES * shape.hidden
    scores = 2 * shape.heads * length * shape.holds_scores
    activations = length * (widths + scores) * itemsize
    if not generation:
        return {"kv_cache": 0, "logits": 0, "activations": activations}

    beams, new = generation.num_beams, generation.new_tokens
    kv_token = 2 * shape.layers * shape.kv_width * itemsize * beams
    is_causal = task == "CausalLM"
    # Reading the prompt: a causal model fills its cache meanwhile, for each beam.
    reading = {
        "kv_cache": length * kv_token if is_causal else 0,
        "logits": 0,
        "activations": activations * (beams if is_causal else 1),
    }
    # The last step. An encoder-decoder's cache holds the prompt too, for cross attention.
    writing = {
        "kv_cache": (length + new) * kv_token,
        "logits": beams * shape.vocabulary * (itemsize + 4 * _logit_copies(generation)),
        "activations": beams * itemsize * (widths + (0 if is_causal else length * shape.hidden)),
    }
    return max(reading, writing, key=lambda parts: sum(parts.values()))


def _logit_copies(generation: Generation) -> int:
    """FP32 rows as long as the vocabulary that are alive at once while a token is chosen."""
    copies = 3  # the logits, the last step's scores, and the scores with the end token held back
    if generation.do_sample:
        copies += 2 + 4 * bool(generation.top_p)  # probabilities and noise; top-p sorts them
    return copies + 2 * (generation.num_beams > 1)
