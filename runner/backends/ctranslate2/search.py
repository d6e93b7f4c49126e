"""Says a `Decoding` in CTranslate2's options, where its search is the same as transformers'.

Its penalties do not see the prompt. Its beam search always stops early, and it scales the
probabilities up after a ban, which reorders the beams.
"""

from typing import Any

from runner.backends.decoding import Decoding
from runner.errors import UnsupportedError

_ANY_SEARCH = ("length_penalty", "early_stopping", "renormalize_logits", "forced_bos_token_id")
_ONE_BEAM = (
    *("min_length", "min_new_tokens", "no_repeat_ngram_size", "forced_eos_token_id"),
    *("bad_words_ids", "suppress_tokens", "stop_strings"),
)
SETTINGS = _ANY_SEARCH + _ONE_BEAM
_READ_THE_PROMPT = ("min_length", "no_repeat_ngram_size", "forced_bos_token_id")


def check_beams(decoding: Decoding) -> None:
    if decoding.num_beams == 1:
        return
    settings = decoding.settings
    if names := [name for name in settings if name in _ONE_BEAM]:
        raise _differs(f"num_beams with {' and '.join(names)}", "workload.num_beams=1")
    if decoding.fixed_length:  # no beam ends early, so the two searches do the same work
        return
    if decoding.do_sample:
        raise _differs("num_beams with do_sample", "workload.num_beams=1")
    if settings.get("early_stopping") is not True or settings.get("length_penalty") == 0:
        fix = "workload.num_beams=1 or model.generation_config.early_stopping=true"
        raise _differs("num_beams, unless early_stopping is true and length_penalty is not 0,", fix)


def check_whisper(decoding: Decoding) -> None:
    if decoding.num_beams > 1 and not decoding.fixed_length:  # it always bans some tokens
        raise _differs("num_beams to Whisper", "workload.num_beams=1")
    if name := next(iter(decoding.settings), None):
        raise _differs(f"{name} to Whisper", f"model.generation_config.{name}=null")


def options(decoding: Decoding, tokens: list[str], end_ids: list[int], is_causal: bool) -> Any:
    """Those that a `Generator` and a `Translator` share. `tokens` is the vocabulary."""
    settings = decoding.settings
    _check_history(settings, is_causal)
    found: dict[str, Any] = {"beam_size": decoding.num_beams}
    found["end_token"] = [index for index in end_ids if index < len(tokens)]
    found["return_end_token"] = True
    found["length_penalty"] = settings.get("length_penalty", 1)
    found["no_repeat_ngram_size"] = settings.get("no_repeat_ngram_size", 0)
    if decoding.do_sample:
        found["sampling_topk"] = decoding.top_k or 0
        found["sampling_topp"] = decoding.top_p or 1
        found["sampling_temperature"] = decoding.temperature or 1
    # transformers never bans an end token alone as a bad word.
    banned = [word[0] for word in settings.get("bad_words_ids", ()) if word[0] not in end_ids]
    banned += settings.get("suppress_tokens", [])
    if banned := [index for index in banned if index < len(tokens)]:
        found["suppress_sequences"] = [[tokens[index]] for index in banned]
    return found


def fewest_tokens(decoding: Decoding) -> int:
    if decoding.fixed_length:
        return decoding.new_tokens
    settings = decoding.settings
    # `min_length` counts the token that starts the decoder.
    fewest = settings.get("min_new_tokens", settings.get("min_length", 1) - 1)
    return int(min(fewest, decoding.new_tokens))


def with_forced_end(row: list[int], decoding: Decoding) -> list[int]:
    forced = decoding.settings.get("forced_eos_token_id")
    if forced is None or len(row) < decoding.new_tokens:
        return row
    return [*row[:-1], forced if isinstance(forced, int) else min(forced)]


def _check_history(settings: dict[str, Any], is_causal: bool) -> None:
    """Refuses a rule that would have to see the prompt, or the token that starts the decoder."""
    names = [name for name in _READ_THE_PROMPT if is_causal and name in settings]
    if settings.get("no_repeat_ngram_size") == 1:
        names.append("no_repeat_ngram_size")
    if any(len(word) > 1 for word in settings.get("bad_words_ids", ())):
        names.append("bad_words_ids")
    if names:
        raise _differs(f"this model's {names[0]}", f"model.generation_config.{names[0]}=null")


def _differs(what: str, change: str) -> UnsupportedError:
    return UnsupportedError(
        f"optimization=ctranslate2 cannot apply {what} as transformers does. Set {change}, or use "
        "optimization=eager."
    )
