"""Refuses a config that holds something which a back end does not know how to reproduce."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from runner.errors import UnsupportedError

# These change nothing in the logits of a text.
_INERT_PARTS = ("drop", "initializer", "_token_id", "_token_index", "summary_", "suppress_tokens")
_INERT = {
    *("attention_softmax_in_fp32", "init_std", "is_decoder", "mm_tokens_per_image", "n_ctx"),
    *("pretraining_tp", "reorder_and_upcast_attn", "scale_attention_softmax_in_fp32"),
    *("slow_but_exact", "tie_word_embeddings", "use_cache"),
}
# Every back end takes these at any value.
_SIZES = {
    *("vocab_size", "max_position_embeddings", "n_positions"),
    *("hidden_size", "n_embd", "d_model", "head_dim", "d_kv"),
    *("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff"),
    *("encoder_ffn_dim", "decoder_ffn_dim"),
    *("num_hidden_layers", "n_layer", "num_layers", "num_decoder_layers"),
    *("encoder_layers", "decoder_layers"),
    *("num_attention_heads", "n_head", "num_heads", "num_key_value_heads", "num_kv_heads"),
    *("encoder_attention_heads", "decoder_attention_heads"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
}
# transformers acts on these in any model's config, whether its class has them or not.
_SHARED_DEFAULTS = {"is_causal": True, "kv_sharing_modes": None, "per_layer_config": None}

_ROTARY_DICTS = ("rope_parameters", "rope_scaling")  # the second is transformers 4's name
ROTARY = (*_ROTARY_DICTS, "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
WINDOWS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Known:
    """What a back end reproduces of one architecture, beside its sizes."""

    keys: Collection[str] = ()  # at any value
    values: Mapping[str, Collection[Any]] = field(default_factory=dict)  # only at these
    rope_types: Collection[str] = ("default",)


def check(config: Any, known: Known, backend: str) -> None:
    """Any other key of the config's class has to be at its default.

    A key that the class lacks passes. Checkpoints hold many that transformers never reads, and the
    comparison of logits shows one that it does.
    """
    for part in configs_in(config, with_media=False):
        for key, value in _unknown_settings(part, known):
            raise refusal(config, backend, key, value)


def refusal(config: Any, backend: str, key: str, value: Any) -> UnsupportedError:
    return UnsupportedError(
        f"optimization={backend} cannot reproduce this {config.model_type} model's {key}={value}. "
        "Use optimization=eager."
    )


def configs_in(config: Any, with_media: bool = True) -> Iterator[Any]:
    """Yields a config and those of its parts. A text never reaches the parts for media."""
    import transformers  # here, since `check_files` reads the tables of `Known` without it

    yield config
    for key, value in vars(config).items():
        is_wanted = with_media or not key.startswith(("vision", "audio"))
        if isinstance(value, transformers.PretrainedConfig) and is_wanted:
            yield from configs_in(value, with_media)


def _unknown_settings(config: Any, known: Known) -> Iterator[tuple[str, Any]]:
    import transformers

    of_all_models = transformers.PretrainedConfig().to_dict()
    defaults = type(config)().to_dict() | _SHARED_DEFAULTS
    for key, value in config.to_dict().items():
        if key not in defaults or key in of_all_models or key in config.sub_configs:
            continue
        if key in known.values:
            if value not in known.values[key]:
                yield key, value
        elif key in known.keys:
            yield from _unknown_within(key, value, known)
        elif not _is_always_known(key) and (value or None) != (defaults[key] or None):
            yield key, value  # null and false both mean "off"


def _unknown_within(key: str, value: Any, known: Known) -> Iterator[tuple[str, Any]]:
    if key == "sliding_window" and value == 1:  # which transformers' cache takes for no window
        yield key, value
    if key == "layer_types":
        yield from ((key, kind) for kind in value or () if kind not in _LAYER_TYPES)
    if key in _ROTARY_DICTS and value:
        by_layer_type = [each for each in value.values() if isinstance(each, dict)]
        for rotary in by_layer_type or [value]:
            kind = rotary.get("rope_type") or rotary.get("type") or "default"
            if kind not in known.rope_types:
                yield "rope_type", kind


def _is_always_known(key: str) -> bool:
    return key in _SIZES or key in _INERT or any(part in key for part in _INERT_PARTS)
