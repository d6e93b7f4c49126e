"""Which settings of each architecture CTranslate2 reproduces, once `corrections` has run."""

from typing import Any

from runner.backends import config_keys
from runner.backends.config_keys import ROTARY, WINDOWS, Known
from runner.backends.ctranslate2 import corrections
from runner.errors import UnsupportedError

_GELU_TANH = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_ANY_ACTIVATION = (*_GELU_TANH, "gelu", "gelu_python", "quick_gelu", "relu", "silu", "swish")
_ACTIVATIONS = dict.fromkeys(("activation_function", "hidden_act", "dense_act_fn"), _ANY_ACTIVATION)
_SILU = {"hidden_act": ("silu", "swish")}
_SCALED = ("default", "linear")

_BART = Known(("scale_embedding", "decoder_vocab_size"), _ACTIVATIONS)
_T5 = Known(
    (
        *("feed_forward_proj", "is_gated_act", "scale_decoder_outputs"),
        *("relative_attention_max_distance", "relative_attention_num_buckets"),
    ),
    _ACTIVATIONS,
)
_GEMMA_KEYS = (
    *ROTARY,
    *WINDOWS,
    *("_sliding_window_pattern", "rope_local_base_freq", "query_pre_attn_scalar"),
    *("attn_logit_softcapping", "final_logit_softcapping", "cross_attention_hidden_size"),
)
_GEMMA_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": (*_GELU_TANH, "gelu"),
    "hidden_activation": (*_GELU_TANH, "gelu", None),
    "use_bidirectional_attention": (None, False, "vision"),
}
_GEMMA = Known(_GEMMA_KEYS, _GEMMA_VALUES)
_GEMMA3 = Known(_GEMMA_KEYS, _GEMMA_VALUES, _SCALED)
_GEMMA4 = Known(
    (
        *_GEMMA_KEYS,
        *("attention_k_eq_v", "global_head_dim", "num_global_key_value_heads"),
        "vocab_size_per_layer_input",
    ),
    _GEMMA_VALUES | {"hidden_size_per_layer_input": (0,)},
    ("default", "proportional"),
)
_QWEN = Known((*ROTARY, *WINDOWS, "attention_bias"), _SILU, _SCALED)
_WHISPER_KEYS = (
    *("num_mel_bins", "max_source_positions", "max_target_positions"),
    # For training, for the times of words, and for another head.
    *("apply_spec_augment", "mask_time_prob", "mask_time_length", "mask_time_min_masks"),
    *("mask_feature_prob", "mask_feature_length", "mask_feature_min_masks"),
    *("median_filter_width", "classifier_proj_size", "use_weighted_layer_sum"),
)

KNOWN = {
    **dict.fromkeys(("bart", "marian", "mbart", "pegasus"), _BART),
    **dict.fromkeys(("mt5", "t5", "umt5"), _T5),
    **dict.fromkeys(("gemma", "gemma2", "t5gemma"), _GEMMA),
    **dict.fromkeys(("gemma3", "gemma3_text", "t5gemma2"), _GEMMA3),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _GEMMA4),
    **dict.fromkeys(("mistral", "qwen2", "qwen3"), _QWEN),
    **dict.fromkeys(("codegen", "gptj"), Known(("rotary_dim",), _ACTIVATIONS)),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), Known((), _ACTIVATIONS)),
    "bloom": Known(),
    "falcon": Known(
        (
            *ROTARY,
            *("alibi", "bias", "multi_query", "parallel_attn"),
            *("new_decoder_architecture", "num_ln_in_parallel_attn"),
        )
    ),
    "gpt_neox": Known(
        (*ROTARY, "rotary_pct", "rotary_emb_base", "use_parallel_residual"), _ACTIVATIONS
    ),
    "llama": Known((*ROTARY, "attention_bias", "mlp_bias"), _SILU, (*_SCALED, "llama3")),
    # Its positions count from the pad id, which the converter takes for 1.
    "m2m_100": Known(_BART.keys, {**_ACTIVATIONS, "pad_token_id": (1,)}),
    "opt": Known(
        ("do_layer_norm_before", "_remove_final_layer_norm", "word_embed_proj_dim", "enable_bias"),
        _ACTIVATIONS,
    ),
    "phi3": Known((*ROTARY, *WINDOWS), _SILU, ("default", "longrope")),
    "whisper": Known(_WHISPER_KEYS),
}
# In an encoder-decoder, the converter reads the second in place of the first.
_TAKEN_FOR_EQUAL = {
    "decoder_attention_heads": "encoder_attention_heads",
    "decoder_vocab_size": "vocab_size",
    "query_pre_attn_scalar": "head_dim",
}


def check(config: Any, is_causal: bool) -> None:
    """Of a model with its own code, only the sizes may differ from its defaults."""
    kind = config.model_type
    has_own_code = not type(config).__module__.startswith("transformers.")
    if not corrections.loader_for(config) or not (kind in KNOWN or has_own_code):
        raise UnsupportedError(
            f"CTranslate2 generates with no {kind} models. Use optimization=eager."
        )
    known = KNOWN.get(kind, Known())
    if is_causal and known is _BART:
        raise UnsupportedError(
            f"CTranslate2 has no {kind} decoder without its encoder. Use optimization=eager."
        )
    config_keys.check(config, known, "ctranslate2")
    for part in config_keys.configs_in(config, with_media=False):
        settings = vars(part)
        for key, other in _TAKEN_FOR_EQUAL.items():
            if config.is_encoder_decoder and settings.get(key) not in (None, settings.get(other)):
                raise config_keys.refusal(config, "ctranslate2", key, settings[key])
