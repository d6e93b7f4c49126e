"""Which texts may share a batch, so that each gets the answer that it gets alone."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

# In transformers, these types read the padding in spite of the mask: through a convolution, a
# Fourier transform, a pooling, or blocks that are laid out over the whole row.
# `python -m benchmarks.architectures` finds them.
_READ_PADDING = {
    *("big_bird", "bigbird_pegasus", "canine", "convbert", "fnet", "funnel", "mobilebert", "mra"),
    *("nystromformer", "reformer", "t5gemma", "t5gemma2", "yoso"),
}
# As causal models, these count positions from the row's start, or keep the padding in their state.
_READ_LEFT_PADDING = {
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "dory", "git", "marian"),
    *("mbart", "mvp", "pegasus", "plbart", "prophetnet", "recurrent_gemma", "reformer", "trocr"),
    *("xlm", "xlnet", "xlstm"),
}
_ENCODER_READS_PADDING = {"bigbird_pegasus"}
_GENERATE_ALONE = {"rwkv"}  # its decode step mixes the rows of a batch


def reads_padding(config: Any) -> bool:
    """Whether padding on the right changes a forward pass's answer."""
    # XLNet's head, for one, reads the row's last token, whatever that is.
    summary = getattr(config, "summary_type", None)
    return config.model_type in _READ_PADDING or summary in ("last", "mean")


def batch_key(config: Any) -> Callable[[int], int]:
    """Returns a function of a row's length. Rows with one value may share a forward pass."""
    if reads_padding(config):
        return lambda length: length
    switch = _rotary_switch(config)
    return lambda length: switch is not None and length > switch


def prompt_groups(config: Any, lengths: Sequence[int], new_tokens: int) -> list[list[int]]:
    """The indices of the prompts that may share a batch. A causal model's are padded left."""
    indices = range(len(lengths))
    if config.is_encoder_decoder:
        if config.model_type in _ENCODER_READS_PADDING:
            return grouped(indices, lambda index: lengths[index])
        return [list(indices)]
    if config.model_type in _GENERATE_ALONE:
        return [[index] for index in indices]
    if config.model_type in _READ_LEFT_PADDING:
        return grouped(indices, lambda index: lengths[index])
    if (switch := _rotary_switch(config)) is None:
        return [list(indices)]
    # The step at which a row passes the switch: at once, never, or in between.
    return grouped(indices, lambda index: max(-1, min(switch - lengths[index], new_tokens)))


def grouped(indices: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """Splits them into groups with one key, and keeps their order."""
    found: dict[Hashable, list[int]] = {}
    for index in indices:
        found.setdefault(key(index), []).append(index)
    return list(found.values())


def _rotary_switch(config: Any) -> int | None:
    """LongRoPE scales all the rows of a batch otherwise, once the longest passes this length."""
    text = config.get_text_config()
    rotary = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    if rotary.get("rope_type", rotary.get("type")) != "longrope":
        return None
    key = "original_max_position_embeddings"
    return int(rotary.get(key) or getattr(text, key, text.max_position_embeddings))
