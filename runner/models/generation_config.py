"""A checkpoint's generation config, and which of its entries change an answer."""

import functools
from typing import Annotated, Any

from runner.errors import RefusedError, UnsupportedError, suggest
from runner.models.files import Files
from runner.schema import Count, Index, Positive, Rule, check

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

_Words = Annotated[
    list, Rule("a list of lists of token ids", lambda words: all(map(_is_word, words)))
]
# transformers checks few of these, and only in the middle of a call.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "max_length", "max_new_tokens"), Count),
    **dict.fromkeys(("min_length", "min_new_tokens", "top_k", "forced_bos_token_id"), Index),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), Index),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), Positive),
    **dict.fromkeys(("length_penalty", "temperature", "top_p", "min_p", "typical_p"), float),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), list[int]),
    **dict.fromkeys(("eos_token_id", "forced_eos_token_id"), int | list[int]),
    "stop_strings": str | list[str],
    "bad_words_ids": _Words,
}


@functools.cache
def known_keys() -> frozenset[str]:
    """The entries that `generate` reads. It ignores any other."""
    from transformers import GenerationConfig

    return frozenset(key for key in vars(GenerationConfig()) if not key.startswith("_"))


def read(files: Files, config: Any) -> dict[str, Any]:
    """What `from_pretrained` gives the model, with the job's changes, and with no null entry."""
    model = files.model
    saved = {} if model.random_weights else files.read_json("generation_config.json")
    saved = saved or _from_model_config(files.saved_config, config)
    changes = model.generation_config or {}
    if changes:
        _check_changes(changes, {*known_keys(), *saved})
    entries = {key: value for key, value in (saved | changes).items() if value is not None}
    for key in entries.keys() & _TYPES.keys():
        entries[key] = _checked(key, entries[key], config)
    return entries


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


def _checked(key: str, value: Any, config: Any) -> Any:
    try:
        check(_TYPES[key], value, f"model.generation_config.{key}")
    except RefusedError as error:
        raise UnsupportedError(str(error)) from None
    if key in ("bad_words_ids", "forced_bos_token_id", "forced_eos_token_id"):
        largest = max(_flat(value), default=0)
        if largest >= config.get_text_config(decoder=True).vocab_size:
            raise UnsupportedError(
                f"model.generation_config.{key} holds the id {largest}, which the model lacks. "
                "Set it to ids of this model's tokenizer."
            )
    # transformers refuses a penalty of 2, and takes 2.0.
    return float(value) if _TYPES[key] in (float, Positive) else value


def _flat(ids: Any) -> list[int]:
    return [token for part in ids for token in _flat(part)] if isinstance(ids, list) else [ids]


def _is_word(word: Any) -> bool:
    return isinstance(word, list) and {type(token) for token in word} == {int} and min(word) >= 0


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
