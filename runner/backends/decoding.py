"""How a job chooses its tokens: the checkpoint's generation config, under the workload's keys."""

from dataclasses import dataclass, field
from typing import Any

from runner.schema import Count, Index, Positive, TopP

_DEFAULT_TOP_K = 50  # transformers'
# They would end a text before its fixed length.
_ENDS_EARLY = (
    *("stop_strings", "max_time", "exponential_decay_length_penalty"),
    *("min_length", "min_new_tokens", "early_stopping"),
)


@dataclass(frozen=True)
class DecodingKeys:
    """A workload's keys. One that is null leaves the choice to the generation config."""

    new_tokens: Count | None
    default_new_tokens: Count
    fixed_length: bool
    num_beams: Count | None
    do_sample: bool
    top_k: Index | None
    top_p: TopP | None
    temperature: Positive | None

    @property
    def measured_tokens(self) -> int:
        return self.new_tokens or self.default_new_tokens


@dataclass(frozen=True)
class Decoding:
    """All that a call of `generate` must honour."""

    new_tokens: int
    fixed_length: bool
    num_beams: int = 1
    do_sample: bool = False
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    # The other entries of the generation config that are in effect, by transformers' names.
    settings: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def is_plain(self) -> bool:
        """Whether each token is the likeliest one by the model's own logits."""
        return not (self.fixed_length or self.do_sample or self.num_beams > 1 or self.settings)

    def describe(self) -> dict[str, Any]:
        """As the arguments of transformers' `generate`."""
        arguments: dict[str, Any] = {"max_new_tokens": self.new_tokens}
        if self.fixed_length:
            arguments["min_new_tokens"] = self.new_tokens
        arguments |= {"num_beams": self.num_beams, "do_sample": self.do_sample}
        if self.do_sample:
            arguments["top_k"] = self.top_k or 0
            arguments["top_p"] = float(self.top_p or 1)
            arguments["temperature"] = float(self.temperature or 1)
        return arguments | self.settings


def resolve(keys: DecodingKeys, saved: dict[str, Any], new_tokens: int | None = None) -> Decoding:
    """With `new_tokens`, it is for a user's call: that is its limit, and the text may end."""
    from runner.models import generation_config  # imports the Hub's client

    def chosen(key: str, default: Any) -> Any:
        given = getattr(keys, key)
        return saved.get(key, default) if given is None else given

    fixed_length = keys.fixed_length and new_tokens is None
    num_beams = chosen("num_beams", 1)
    settings = generation_config.settings(saved, num_beams, keys.do_sample)
    if fixed_length:
        settings = {key: value for key, value in settings.items() if key not in _ENDS_EARLY}
    return Decoding(
        new_tokens or keys.measured_tokens,
        fixed_length,
        num_beams,
        keys.do_sample,
        top_k=chosen("top_k", _DEFAULT_TOP_K) if keys.do_sample else None,
        top_p=chosen("top_p", None) if keys.do_sample else None,
        temperature=chosen("temperature", None) if keys.do_sample else None,
        settings=settings,
    )
