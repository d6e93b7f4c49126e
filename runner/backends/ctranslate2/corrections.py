"""Mends what CTranslate2's converter drops or assumes, though its engine can do it."""

from typing import Any

import numpy as np

from runner.backends import layer_settings

NO_TOKEN = "<no token>"
_EPSILON_KEYS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon")
_WITH_WINDOWS = ("mistral", "phi3", "qwen2", "qwen3")
_WITH_ANY_HEAD_SIZE = ("llama", "phi3", "qwen2")
_WITH_ONE_ROTARY_BASE = ("falcon", "gemma", "gemma2", "gpt_neox")


def loader_for(config: Any) -> Any:
    """Returns the converter's loader for an architecture, or None."""
    # The public converter would load the weights again, without the job's changes to the model.
    from ctranslate2.converters.transformers import _MODEL_LOADERS

    # Marian's own loader drops the pad token, and takes its embedding for zeros, which it need
    # not be after fine-tuning.
    name = "BartConfig" if config.model_type == "marian" else type(config).__name__
    return _MODEL_LOADERS.get(name)


def before(config: Any, start_id: int | None) -> None:
    """Sets the keys that the loaders read, and that transformers no longer has."""
    if start_id is not None:
        config.decoder_start_token_id = start_id
    if config.model_type in ("bart", "mbart", "marian", "pegasus"):
        config.normalize_before = config.model_type in ("mbart", "pegasus")
        config.normalize_embedding = config.model_type in ("bart", "mbart")
    if config.model_type == "gemma":
        config.hidden_activation = config.hidden_act


def after(spec: Any, config: Any, start_token: str | None) -> None:
    """Takes a text model's spec. An encoder-decoder has a `start_token`."""
    for key in _EPSILON_KEYS:
        if key in type(config)().to_dict():
            spec.config.layer_norm_epsilon = getattr(config, key)
    if start_token is not None:
        spec.config.decoder_start_token = start_token
        # The engine answers nothing to a text that holds only these. Each call names its own end.
        spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = NO_TOKEN
        return
    attentions = [layer.self_attention for layer in spec.decoder.layer]
    if config.model_type in _WITH_WINDOWS:
        # A window on the whole decoder gives another text. Gemma 2's kind, by layer, is right.
        vars(spec.decoder).pop("sliding_window", None)
        for attention, window in zip(attentions, layer_settings.windows(config), strict=True):
            attention.sliding_window = np.int32(window or 0)
            attention.absolute_window = bool(window)
    for attention in attentions:
        if config.model_type in _WITH_ANY_HEAD_SIZE:
            # A spec takes no new attribute in the usual way.
            vars(attention)["head_dim"] = np.int32(layer_settings.head_size(config))
        if config.model_type in _WITH_ONE_ROTARY_BASE and hasattr(attention, "rotary_base"):
            attention.rotary_base = np.float32(layer_settings.rotary(config)["rope_theta"])
        if hasattr(attention, "rotary_scaling_long_factor"):
            # The engine turns to the long factors by the size of its table, which grows ahead of
            # the text. No text is let past the length at which transformers does.
            attention.rotary_scaling_long_factor = attention.rotary_scaling_short_factor
