"""Reads a causal model's attention from its config, under transformers 4 and 5."""

from typing import Any


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def windows(config: Any) -> list[int | None]:
    """Returns each layer's sliding window, or None for a layer that sees all tokens."""
    # A checkpoint can hold these keys though its architecture has no use for them.
    known_keys = type(config)().to_dict()
    window = config.sliding_window if "sliding_window" in known_keys else None
    if "layer_types" not in known_keys:
        return [window] * int(config.num_hidden_layers)
    return [window if kind == "sliding_attention" else None for kind in config.layer_types]


def rotary(config: Any) -> dict[str, Any]:
    """Returns the settings of the rotary positions, as transformers 5 has them."""
    if parameters := getattr(config, "rope_parameters", None):
        return dict(parameters)
    keys = ("rope_theta", "partial_rotary_factor")
    return {key: getattr(config, key) for key in keys if hasattr(config, key)}


def refill_length(config: Any) -> int | None:
    """Once a text passes this length, Phi-3's `generate` fills its cache anew, with LongRoPE."""
    settings = rotary(config) | (getattr(config, "rope_scaling", None) or {})
    is_longrope = (settings.get("rope_type") or settings.get("type")) == "longrope"
    if config.model_type == "phi3" and is_longrope:
        return int(config.original_max_position_embeddings)
    return None
