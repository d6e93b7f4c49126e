"""What transformers 4 would misread, in silence, in a config that version 5 has saved."""

from typing import Any

_THETA_KEYS = (
    *("rope_theta", "rotary_emb_base"),
    *("rope_local_base_freq", "global_rope_theta", "local_rope_theta"),
)
# Version 5 says that their heads are tied. Version 4 then drops the head, or scales its input.
_OWN_HEADS = {
    *("MT5ForConditionalGeneration", "UMT5ForConditionalGeneration"),
    "BigBirdPegasusForCausalLM",
}


def misread_key(saved: dict[str, Any], config: Any) -> str | None:
    """Takes config.json, and the config that version 4 has made of it."""
    if int(str(saved.get("transformers_version") or "4").partition(".")[0]) < 5:
        return None
    classes = set(saved.get("architectures") or ())
    is_unscaled_t5 = "T5ForConditionalGeneration" in classes and not saved.get(
        "scale_decoder_outputs", True
    )
    if saved.get("tie_word_embeddings") and (is_unscaled_t5 or classes & _OWN_HEADS):
        return "tie_word_embeddings"
    rotary = (saved.get("text_config") or saved).get("rope_parameters") or {}
    by_layer = [value for value in rotary.values() if isinstance(value, dict)]
    text = config.get_text_config()
    if rotary and not all(_is_read_alike(one, text) for one in by_layer or [rotary]):
        return "rope_parameters"
    return None


def _is_read_alike(rotary: dict[str, Any], config: Any) -> bool:
    """Version 4 knows no `rope_parameters`, and takes its class's defaults."""
    thetas = [getattr(config, key, None) for key in _THETA_KEYS]
    share = getattr(config, "partial_rotary_factor", None) or getattr(config, "rotary_pct", 1.0)
    return (
        rotary.get("rope_type", "default") == "default"
        and not getattr(config, "rope_scaling", None)
        and rotary.get("rope_theta") in thetas
        and rotary.get("partial_rotary_factor", 1.0) == share
    )
