"""Shrinks any config by the names of its keys, with windows and limits that long inputs cross."""

import dataclasses
from typing import Any

import transformers

from benchmarks.architectures.changes import CHANGES

VOCABULARY, POSITIONS, WINDOW = 128, 64, 8
PAD, END, START, UNKNOWN = range(4)
FIRST_WORD = 24  # the ids before it are special, such as the one that stands for an image

_LAYERS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth"
# fmt: off
_NAMES_BY_SIZE = [
    (VOCABULARY, """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size text_vocab_size
        vocab_size_per_layer_input entity_vocab_size shape_vocab_size pronunciation_vocab_size
        unpadded_vocab_size encoder_hash_byte_group_vocab"""),
    (POSITIONS, """max_position_embeddings n_positions max_seq_len max_target_positions
        max_encoder_position_embeddings max_decoder_position_embeddings context_length"""),
    (WINDOW, """sliding_window sliding_window_size window_size local_attention attention_window
        attention_window_size attention_chunk_size local_radius chunk_size mamba_chunk_size
        index_topk keep_window_size block_size global_block_size"""),
    (64, """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim
        word_embed_proj_dim input_embedding_size output_embedding_size pooler_hidden_size
        attention_hidden_size lru_width d_latents cross_attention_hidden_size out_hidden_size
        projection_dim"""),
    (96, """intermediate_size ffn_dim d_ff d_inner n_inner dff dim_ff hidden_dim ffn_hidden_size
        encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp feed_forward_size
        dense_intermediate_size prefix_dense_intermediate_size mlp_dim"""),
    (32, """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank o_lora_rank
        entity_emb_size index_n_heads"""),
    (16, """head_dim d_kv d_head dim_head kv_channels attention_head_size global_head_dim
        swa_head_dim v_head_dim kv_lora_rank index_head_dim linear_key_head_dim linear_head_dim
        linear_value_head_dim mamba_d_state state_size ssm_state_size hidden_size_per_layer_input
        mamba_d_head mamba_head_dim mamba_headdim query_pre_attn_scalar"""),
    (8, """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads"""),
    (4, """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        swa_num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads linear_num_heads"""),
    (2, f"""{_LAYERS} num_encoder_layers num_decoder_layers num_key_value_heads kv_n_heads
        swa_num_key_value_heads num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts
        linear_num_key_heads"""),
    (1, """n_group topk_group n_groups mamba_n_groups first_k_dense_replace max_window_layers
        num_dense_layers"""),
]
# fmt: on
_SIZES = {name: size for size, names in _NAMES_BY_SIZE for name in names.split()}
# These are set even where the default leaves them out.
_SWITCHED_ON = {
    "sliding_window",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_group",
    "topk_group",
}
_TOKENS = {"pad": PAD, "eos": END, "sep": END, "bos": START, "cls": START, "decoder_start": PAD}


def tiny(model_type: str, kind: str) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    if model_type == "encoder-decoder":
        return config_class.from_encoder_decoder_configs(
            tiny("bert", kind), tiny("gpt2", kind), decoder_start_token_id=START, pad_token_id=PAD
        )
    values = (_image_values if kind == "image" else _text_values)(config_class())
    return config_class(**_merged(values, CHANGES.get(model_type, {})))


def _merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, change in changes.items():
        if isinstance(change, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], change)
        else:
            merged[key] = change
    return merged


def _defaults(config: Any) -> dict[str, Any]:
    """The keys that its class takes. It derives the others."""
    names = [field.name for field in dataclasses.fields(config)]
    return {name: vars(config)[name] for name in names if name in vars(config)}


def _text_values(config: Any) -> dict[str, Any]:
    defaults, values = _defaults(config), {}
    spare_ids = iter(range(UNKNOWN + 1, FIRST_WORD))
    for key, default in defaults.items():
        token = key.removesuffix("_token_id").removesuffix("_index")
        if isinstance(default, transformers.PreTrainedConfig):
            values[key] = _text_values(default) | {"model_type": default.model_type}
        elif token in _TOKENS:
            values[key] = _TOKENS[token]
        elif key.endswith(("token_id", "token_index")) and isinstance(default, int):
            values[key] = next(spare_ids) if default >= FIRST_WORD else default
        elif key in _SIZES and (type(default) is int or key in _SWITCHED_ON):
            values[key] = _SIZES[key]
    heads = defaults.get("num_attention_heads")
    if "qk_rope_head_dim" in values:  # latent attention has no groups
        values |= {"num_key_value_heads": values.get("num_attention_heads")}
        values.pop("head_dim", None)
    elif isinstance(heads, int) and "num_key_value_heads" in defaults:
        values["num_key_value_heads"] = _SIZES["num_key_value_heads"]
    if "use_sliding_window" in defaults:
        values["use_sliding_window"] = True
    if "forced_eos_token_id" in defaults:
        values["forced_eos_token_id"] = None
    return values | _rotary_values(defaults) | _layer_values(defaults)


def _layer_values(defaults: dict[str, Any]) -> dict[str, Any]:
    """Keeps one layer of each kind, where lists in the config tell the layers apart."""
    key = next((key for key in _LAYERS.split() if type(defaults.get(key)) is int), None)
    if key is None:
        return {}
    count = defaults[key]
    lists = {k: v for k, v in defaults.items() if isinstance(v, list | tuple) and len(v) == count}
    if not lists:
        return {}
    first_of_kind: dict[str, int] = {}
    for index in range(count):
        first_of_kind.setdefault(repr([entries[index] for entries in lists.values()]), index)
    kept = list(first_of_kind.values())[:4]
    if len(kept) == 1:
        kept *= 2
    values = {name: [entries[index] for index in kept] for name, entries in lists.items()}
    for name in values.keys() & _SIZES.keys():
        values[name] = [_SIZES[name]] * len(kept)
    if "use_sliding_window" in defaults and set(values.get("layer_types", ())) == {
        "full_attention"
    }:
        values["layer_types"][-1] = "sliding_attention"
    return values | {key: len(kept)}


def _rotary_values(defaults: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    original = "original_max_position_embeddings"
    if original in defaults:
        values[original] = POSITIONS // 2
    rotary = defaults.get("rope_parameters") or {}
    if original in rotary:
        values["rope_parameters"] = rotary | {original: POSITIONS // 2, "factor": 2.0}
    return values


def _image_values(config: Any) -> dict[str, Any]:
    """Image models have stages, whose widths and heads must fit each other. Those stay."""
    defaults = _defaults(config)
    if "vision_config" in defaults or type(defaults.get("num_attention_heads")) is int:
        values = _text_values(config)
    else:
        values = {}
    for key in defaults.keys() & {"depths", "num_layers", "depth"}:
        if isinstance(defaults[key], list | tuple):
            values[key] = [min(depth, 2) for depth in defaults[key]]
    return values
