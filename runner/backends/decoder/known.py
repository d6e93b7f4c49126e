"""The settings of a config that the decoders which we build reproduce."""

from typing import Any

from runner.backends.config_keys import ROTARY, WINDOWS, Known

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh"),
}
_EXPERTS = (
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),  # for training
)
_GEMMA = ("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping")
_GRANITE = (
    *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    *("shared_intermediate_size", "position_embedding_type"),
    # Unused, since `layer_types` may name no layer of Mamba.
    *("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv"),
    *("mamba_expand", "mamba_chunk_size", "mamba_conv_bias", "mamba_proj_bias"),
)
_KEYS = (
    *(*ROTARY, *WINDOWS, *_EXPERTS, *_GEMMA, *_GRANITE),
    *("attention_bias", "mlp_bias", "no_rope_layers", "no_rope_layer_interval", "qk_layernorm"),
    *("scale_attn_weights", "rope_local_base_freq", "_sliding_window_pattern"),
    "hidden_activation",  # which the first Gemma does not read
)
# The frequencies are the model's own. The last two change with the length.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope")


def settings(config: Any) -> Known:
    values: dict[str, Any] = {_activation_key(config): _ACTIVATIONS}
    if config.model_type == "granitemoehybrid":  # whose experts would come beside its MLP
        values["num_local_experts"] = (0,)
    return Known(_KEYS, values, _ROPE_TYPES)


def activation(config: Any) -> str:
    return _ACTIVATIONS[getattr(config.get_text_config(), _activation_key(config))]


def _activation_key(config: Any) -> str:
    if config.model_type in ("gemma2", "gemma3", "gemma3_text"):
        return "hidden_activation"
    return "activation_function" if config.model_type == "gpt2" else "hidden_act"
