"""The models of a sweep, from transformers' own tables."""

from transformers.models.auto import modeling_auto

from benchmarks.architectures.state import VARIED, Kind, Row

_TABLES: dict[Kind, dict] = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "classifier": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
# A type that is only in these runs as an embedder, which shows the state of every token.
_OTHER_TABLES = (
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
)


def rows() -> list[Row]:
    found = [Row(name, kind) for kind, table in _TABLES.items() for name in table]
    found.remove(Row("whisper", "causal"))  # it decodes recordings, and continues no text
    others = {name for table in _OTHER_TABLES for name in table} - {row.model_type for row in found}
    found += [Row(name, "embedder") for name in sorted(others)]
    return VARIED + [row for row in found if row not in VARIED]
