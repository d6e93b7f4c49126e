"""The lengths at which a conversion can go wrong, by the model's config."""

from collections.abc import Iterator
from typing import Any, NamedTuple

SHORT = 7  # tokens, which every check starts with
# Enough for a token that is wrongly seen, or wrongly hidden, to show in the output.
MARGIN = 8

# A model computes otherwise once its input is longer than the value of one of these keys.
_BOUNDARY_KEYS = {
    "a sliding window": (
        "attention_window",
        "attention_window_size",
        "keep_window_size",
        "local_attention",
        "local_radius",
        "sliding_window",
        "sliding_window_size",
        "sliding_windows",
        "window_size",
    ),
    "a chunk": (
        "attention_chunk_size",
        "block_size",
        "chunk_size",
        "global_block_size",
        "local_attn_chunk_length",
        "lsh_attn_chunk_length",
        "mamba_chunk_size",
    ),
    "a sparse selection": ("index_topk",),
    "a longest relative distance": (
        "clamp_len",
        "max_relative_positions",
        "position_buckets",
        "relative_attention_max_distance",
    ),
    "an attention temperature in steps": ("floor_scale",),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Limit(NamedTuple):
    """The most tokens, in a prompt and its answer, for which a conversion is known to be right."""

    length: int
    reason: str  # such as "a sliding window of 16 tokens"


def lengths(config: Any, positions: int | None) -> list[int]:
    """Returns a short length, one past each boundary, and the limit on `positions`, ascending.

    None passes that limit. The last ones can be 100,000 or more: a caller that cannot afford one
    has to cover it in another way, or refuse inputs of that length.
    """
    found = {SHORT, *(boundary + MARGIN for boundary in boundaries(config, positions))}
    if positions is None:
        return sorted(found)
    return sorted({min(length, positions) for length in found} | {positions})


def boundaries(config: Any, positions: int | None) -> dict[int, str]:
    """Returns each length past which the model computes otherwise, with words for it, ascending."""
    found: dict[int, str] = {}
    for settings in _nested(config.to_dict()):
        for length, what in _boundaries_in(settings):
            if length > 1 and (positions is None or length < positions):
                found.setdefault(length, f"{what} of {length:,} tokens")
    return dict(sorted(found.items()))


def limit(config: Any, positions: int | None, refills: bool = False) -> Limit | None:
    """Returns the length past which `generate` does what a conversion does not, if any.

    One that `refills` its cache follows the change of the rotary positions.
    """
    changes = [] if refills else _rotary_changes(config, positions)
    return min([*changes, *_cache_windows(config)], default=None)


def _rotary_changes(config: Any, positions: int | None) -> Iterator[Limit]:
    for settings in _nested(config.to_dict()):
        kind = settings.get("rope_type") or settings.get("type")
        if kind == "dynamic":
            length = positions
        elif kind == "longrope":
            length = getattr(config, _ORIGINAL_LENGTH, None) or settings.get(_ORIGINAL_LENGTH)
        else:
            continue
        if length:
            yield Limit(length, f"rotary positions that change past {length:,} tokens")


def _cache_windows(config: Any) -> Iterator[Limit]:
    """Where an architecture has no window, transformers' cache still keeps to one in its config."""
    if config.is_encoder_decoder or hasattr(config, "layer_types"):
        return
    for key in ("sliding_window", "attention_chunk_size"):
        length = getattr(config, key, None)
        if length and key not in type(config)().to_dict():
            yield Limit(length, f"a {key} of {length:,} tokens in its config")


def _boundaries_in(settings: dict[str, Any]) -> Iterator[tuple[int, str]]:
    for what, keys in _BOUNDARY_KEYS.items():
        for key in keys:
            for length in _integers(settings.get(key)):
                yield length, what
    for length in _integers(settings.get(_ORIGINAL_LENGTH)):
        yield length, "rotary positions with an original length"


def _nested(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a config and the configs within it, but those of images and sound."""
    yield settings
    for key, value in settings.items():
        if isinstance(value, dict) and not str(key).startswith(("vision", "audio")):
            yield from _nested(value)


def _integers(value: Any) -> list[int]:
    """A key holds one length, or one for each layer."""
    values = value if isinstance(value, list | tuple) else [value]
    return [length for length in values if type(length) is int]
