"""Causal models as plain weights, from which a back end builds a graph of its own."""

from typing import Any

from runner.errors import UnsupportedError

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "gemma", "gpt2")


def check_model_type(config: dict[str, Any], backend: str) -> None:
    """Takes config.json, so that it needs no library."""
    fix = "Use optimization=ctranslate2, compile or optimum."
    if config.get("is_encoder_decoder"):
        raise UnsupportedError(f"optimization={backend} generates with causal models only. {fix}")
    if config.get("model_type") not in _MODEL_TYPES:
        raise UnsupportedError(
            f"optimization={backend} generates with {', '.join(_MODEL_TYPES)}, and this model is "
            f"{config.get('model_type')}. {fix}"
        )
