"""Causal models as plain weights, from which a back end builds a graph of its own."""

from typing import Any

from runner.errors import UnsupportedError

MIXTURES = ("qwen3_moe", "mixtral", "olmoe", "granitemoe")
_DENSE = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi", "phi3", "olmo2"),
    *("gemma", "gemma2", "gemma3", "gemma3_text", "granite", "granitemoehybrid", "gpt2"),
)


def check_model_type(config: dict[str, Any], backend: str) -> None:
    """Takes config.json, so that it needs no library."""
    fix = "Use optimization=ctranslate2, compile or optimum."
    if config.get("is_encoder_decoder"):
        raise UnsupportedError(f"optimization={backend} generates with causal models only. {fix}")
    model_type = config.get("model_type")
    # Its products take weights that are constants, so a step would read every expert.
    types = _DENSE if backend == "openvino" else _DENSE + MIXTURES
    if model_type in MIXTURES and model_type not in types:
        raise UnsupportedError(
            f"optimization={backend} has no mixtures of experts, and this model is {model_type}. "
            "Use optimization=native or onnx."
        )
    if model_type not in types:
        raise UnsupportedError(
            f"optimization={backend} generates with {', '.join(types)}, and this model is "
            f"{model_type}. {fix}"
        )
