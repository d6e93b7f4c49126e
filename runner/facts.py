"""Reads `observed`, a record with open keys that back ends and plug-ins write and results store.

Reports, exports and `confirm` have only stored results to go by. A running job is steered by the
typed fields of `Measurement`, and takes from here only what a back end has read back.
"""

import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple


class Facts(NamedTuple):
    """A fact that was not recorded, or that has another type, has its default."""

    # What the back end read back. A server may say "unknown", also for its threads.
    engine: str | None = None
    device: str | None = None
    provider: str | None = None
    dtype: str | None = None
    autocast: str | None = None
    threads: int | str | None = None
    attention: str | None = None
    quantization: str | None = None
    quantized_layers: int = 0
    dequantized: bool = False  # a published checkpoint's weights were multiplied as floats
    int8_activations: bool = False  # an engine rounded them, for a published checkpoint's integers
    layers_by_type: dict[str, int] | None = None  # of a decoder that has several
    recipe: str | None = None
    compiled_graphs: int = 0
    draft: str | None = None
    prefix_cache: bool = False
    offloaded: bool = False  # part of the model lies on the CPU or the disk
    served_model: str | None = None
    gguf_file_type: str | None = None

    # The model, and how its task ran it.
    task: str | None = None
    unused_head: str | None = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    model_digest: str | None = None
    adapter: str | None = None
    vocabulary: str | None = None  # a digest of the tokenizer's
    max_length: int | None = None
    chat_template: bool | None = None
    decoding: Mapping[str, Any] = types.MappingProxyType({})
    whole_transcripts: bool = False  # the answers' length could not be fixed

    # The inputs.
    data_kind: str | None = None
    data_texts: int = 0
    data_queries: int = 0  # among those, in retrieval
    data_sha256: str | None = None
    data_files: int = 0
    data_builtin: str | None = None
    data_columns: str | None = None
    data_answers: str | None = None
    data_encoding: str | None = None
    data_blank: int = 0
    data_short: int = 0

    conclusion: str | None = None  # of a gate, a tune, a load test or a confirmation
    energy_covers: str | None = None

    # A load test.
    failures: str | None = None  # the commonest reasons
    client_overloaded: bool = False

    # Training.
    trained: str | None = None
    gradient_checkpointing: bool = False

    # A batch search.
    input_tokens: int | None = None
    limited_by: str | None = None

    # An agreement or a tune.
    compared: str | None = None  # a plural noun for what `compared_items` counts
    agreement_counts: str | None = None
    scored_by: str | None = None  # the metric that `score_change` is of
    timed_items: int = 0
    timed_tokens: int | None = None
    baseline_setting: str | None = None
    winner: str | None = None

    # A confirmation.
    confirms: str | None = None
    metric: str | None = None
    attempt: int = 0
    continues: str | None = None
    fastest: str | None = None

    @classmethod
    def of(cls, observed: Mapping[str, Any]) -> "Facts":
        known = [key for key, value in observed.items() if isinstance(value, _TYPES.get(key, ()))]
        return cls(**{key: observed[key] for key in known})

    @property
    def is_cuda(self) -> bool:
        return "cuda" in (self.device or "")


_TYPES = typing.get_type_hints(Facts) | {"decoding": Mapping, "layers_by_type": Mapping}
