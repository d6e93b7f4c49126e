"""A checkpoint's generation config, and which of its entries change an answer."""

from typing import Any

from runner.errors import UnsupportedError, suggest
from runner.models.files import Files

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# `Decoding` and `SpecialTokens` have fields for these.
_FIELDS = (
    *_TOKEN_IDS,
    *("max_length", "max_new_tokens", "num_beams", "do_sample", "top_k", "top_p", "temperature"),
)
# The value with which each of these does nothing. For any other entry, that is null, 0 or empty.
_NEUTRAL = dict.fromkeys(
    (
        *("repetition_penalty", "encoder_repetition_penalty", "length_penalty", "typical_p"),
        *("guidance_scale", "num_beam_groups", "num_return_sequences"),
    ),
    1,
)
_FOR_BEAMS = ("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty")
_FOR_SAMPLING = ("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# How transformers does the work, and what else it returns. Here the back end decides that.
_SAME_ANSWER = (
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "return_legacy_cache"),
    *("prefill_chunk_size", "low_memory", "compile_config", "disable_compile"),
    *("continuous_batching_config", "return_dict_in_generate", "transformers_version"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "target_lookbehind"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
)


def known_keys() -> set[str]:
    """The entries that `generate` reads. It ignores any other."""
    from transformers import GenerationConfig

    return {key for key in vars(GenerationConfig()) if not key.startswith("_")}


def read(files: Files, config: Any) -> dict[str, Any]:
    """What `from_pretrained` gives the model, with the job's changes, and with no null entry."""
    model = files.model
    saved = {} if model.random_weights else files.read_json("generation_config.json")
    saved = saved or _from_model_config(files.saved_config, config)
    changes = model.generation_config or {}
    if changes:
        _check_changes(changes, known_keys() | saved.keys())
    return {key: value for key, value in (saved | changes).items() if value is not None}


def settings(entries: dict[str, Any], num_beams: int, do_sample: bool) -> dict[str, Any]:
    """The entries that change this search's answer, less those that have a field of their own."""
    unused = {*_FIELDS, *_SAME_ANSWER}
    if num_beams == 1:
        unused |= {*_FOR_BEAMS, "renormalize_logits"}
    if do_sample:
        unused.add("penalty_alpha")
    else:
        unused |= {*_FOR_SAMPLING}
    if entries.get("cache_implementation") == "quantized":
        unused.remove("cache_implementation")
    if "min_new_tokens" in entries:
        unused.add("min_length")
    used = (known_keys() | {*_FOR_SAMPLING}) - unused
    found = {k: v for k, v in entries.items() if k in used and not _is_neutral(k, v)}
    if isinstance(found.get("stop_strings"), str):
        found["stop_strings"] = [found["stop_strings"]]
    return found


def _is_neutral(key: str, value: Any) -> bool:
    if key in _NEUTRAL:
        return bool(value == _NEUTRAL[key])
    if key.endswith("_token_id"):
        return False
    return not value


def _from_model_config(saved_config: dict[str, Any], config: Any) -> dict[str, Any]:
    """Older checkpoints hold these entries in config.json."""
    entries = {key: saved_config.get(key) for key in known_keys()}
    for part in (config.get_text_config(decoder=True), config):
        for key in _TOKEN_IDS:
            if getattr(part, key, None) is not None:
                entries[key] = getattr(part, key)
    if saved_config.get("force_bos_token_to_be_generated"):
        entries["forced_bos_token_id"] = entries["bos_token_id"]
    return entries


def _check_changes(changes: dict[str, Any], known: set[str]) -> None:
    for key, value in changes.items():
        if key not in known:
            raise UnsupportedError(f"model.generation_config has no '{key}'. {suggest(key, known)}")
        if value is not None and key in _SAME_ANSWER:
            raise UnsupportedError(
                f"model.generation_config.{key} says how transformers does the work, which is the "
                "back end's choice here. Unset it."
            )
        if value and key == "do_sample":
            raise UnsupportedError(
                "To sample, set workload.do_sample=true in place of the generation config's."
            )
