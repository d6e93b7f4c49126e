"""A small random model with another model's config, for checks that the real one cannot afford.

A window of 4,096 tokens, or a limit of 131,072 positions, is too far to walk to in a check. The
twin has every setting of the real model, and its size of attention heads. But it has few layers,
heads and tokens, and each of those lengths comes after a few dozen tokens, in the same order.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from runner.backends.config_keys import configs_in
from runner.models import check_inputs
from runner.models.check_inputs import MARGIN, Limit
from runner.models.checkpoint import Checkpoint

VOCABULARY = 128
_HEADS = 4  # the fewest that CodeGen takes
_INNER_SIZE = 64
_SHORT_ENOUGH = 32  # tokens
_GAP = 2 * MARGIN  # between two lengths

_LENGTH_KEYS = (
    "attention_chunk_size",
    "max_position_embeddings",
    "n_positions",
    "original_max_position_embeddings",
    "sliding_window",
)
_LAYER_KEYS = (
    "decoder_layers",
    "encoder_layers",
    "n_layer",
    "n_layers",
    "num_decoder_layers",
    "num_hidden_layers",
    "num_layers",
)
_PER_LAYER_KEYS = ("layer_types", "no_rope_layers")
_HEAD_KEYS = (
    "decoder_attention_heads",
    "encoder_attention_heads",
    "n_head",
    "n_heads",
    "num_attention_heads",
    "num_heads",
)
_KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads")
_WIDTH_KEYS = (
    "cross_attention_hidden_size",
    "d_model",
    "hidden_size",
    "n_embd",
    "word_embed_proj_dim",
)
_INNER_KEYS = (
    "d_ff",
    "decoder_ffn_dim",
    "encoder_ffn_dim",
    "ffn_dim",
    "ffn_hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "n_inner",
    "shared_intermediate_size",
)
_MOST = {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 3}
_TOKEN_KEYS = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id")


@dataclass
class Twin:
    model: Any
    longest: int  # the length up to which to check it
    real_lengths: dict[int, int]  # by the twin's
    limit: Limit | None  # that the real config sets to any conversion


def of(checkpoint: Checkpoint, refills: bool = False) -> Twin:
    """See `check_inputs.limit`."""
    config = copy.deepcopy(checkpoint.config)
    limit = check_inputs.limit(config, checkpoint.positions, refills)
    shorter = _shorten_lengths(config, below=limit.length if limit else math.inf)
    for part in configs_in(config):
        _drop_layers(vars(part))
        _narrow(vars(part))
        _cut_vocabulary(vars(part))
    vars(config).pop("quantization_config", None)  # which loading the real weights judges
    # Not in the saved type, which would round Gemma's scale of the embeddings.
    options = {"dtype": torch.float32, "trust_remote_code": checkpoint.model.trust_remote_code}
    with torch.random.fork_rng(devices=[]):  # a seed has to give the same random weights after it
        torch.manual_seed(0)
        model = checkpoint.auto_class(checkpoint.head).from_config(config, **options).eval()
        _randomize(model)
    real_lengths = {short: real for real, short in shorter.items()}
    most = limit.length if limit else checkpoint.positions
    if most in shorter:
        longest = shorter[most]
    else:
        last = max([_SHORT_ENOUGH, *check_inputs.boundaries(config, most)])
        longest = min(last + _GAP, most or last + _GAP)
    return Twin(model, longest, real_lengths, limit)


def token(real_id: int) -> int:
    """Returns the twin's id for a special token."""
    return min(real_id, VOCABULARY - 1)


def _shorten_lengths(config: Any, below: float) -> dict[int, int]:
    """Returns the new length for each one that it changed. Those that no text reaches stay."""
    places = [
        (settings, key)
        for part in configs_in(config)
        for settings in _nested(vars(part))
        for key in _integer_keys(settings, _LENGTH_KEYS)
        if _SHORT_ENOUGH < settings[key] < below
    ]
    real = sorted({settings[key] for settings, key in places})
    shorter = {length: _SHORT_ENOUGH + _GAP * rank for rank, length in enumerate(real, 1)}
    changes = [(settings, key, shorter[settings[key]]) for settings, key in places]
    for settings, key, length in changes:  # afterwards, since two parts can share a dict
        settings[key] = length
    return shorter


def _drop_layers(settings: dict[str, Any]) -> None:
    """Keeps the first layer of each kind, and the last layer."""
    if "decoder_sparse_step" in settings:  # which would leave no mixture among so few layers
        has_dense = settings["decoder_sparse_step"] > 1 or settings.get("mlp_only_layers")
        settings |= {"decoder_sparse_step": 1, "mlp_only_layers": [0] if has_dense else []}
    lists = [key for key in _PER_LAYER_KEYS if settings.get(key)]
    if lists:
        kinds = list(zip(*(settings[key] for key in lists), strict=False))
        kept = sorted({*map(kinds.index, kinds), len(kinds) - 1})
        for key in lists:
            settings[key] = [settings[key][index] for index in kept]
    for key in _integer_keys(settings, _LAYER_KEYS):
        settings[key] = len(kept) if lists else min(settings[key], 2)


def _narrow(settings: dict[str, Any]) -> None:
    for key in _integer_keys(settings, _INNER_KEYS):
        settings[key] = _INNER_SIZE
    for key in _integer_keys(settings, tuple(_MOST)):
        settings[key] = min(settings[key], _MOST[key])
    head_keys = _integer_keys(settings, _HEAD_KEYS)
    heads = min((settings[key] for key in head_keys), default=0)
    if heads <= _HEADS:
        return
    for key in _integer_keys(settings, _WIDTH_KEYS):
        settings[key] = settings[key] // heads * _HEADS
    for key in _integer_keys(settings, _KV_HEAD_KEYS):
        settings[key] = _HEADS if settings[key] == heads else min(settings[key], _HEADS // 2)
    for key in head_keys:
        settings[key] = _HEADS


def _cut_vocabulary(settings: dict[str, Any]) -> None:
    for key in _integer_keys(settings, ("vocab_size", "decoder_vocab_size")):
        settings[key] = VOCABULARY
    for key in _integer_keys(settings, _TOKEN_KEYS):
        settings[key] = token(settings[key])


@torch.no_grad()
def _randomize(model: Any) -> None:
    """With its own small initial weights, it would attend to all tokens alike, and hide a fault."""
    for name, module in model.named_modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim == 1:  # a bias or a norm
                weight.add_(0.1 * torch.randn_like(weight))
                continue
            is_transposed = isinstance(module, transformers.Conv1D)
            inputs = weight.shape[0] if is_transposed else weight.shape[-1]
            weight.normal_(std=inputs**-0.5)
            if name.endswith("Attention.q"):  # T5 leaves the scale of its scores to the weights
                weight.mul_(model.config.d_kv**-0.5)


def _nested(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield settings
    for value in settings.values():
        if isinstance(value, dict):
            yield from _nested(value)


def _integer_keys(settings: dict[str, Any], keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if type(settings.get(key)) is int]
