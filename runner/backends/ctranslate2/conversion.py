"""Converts a model for CTranslate2, and checks the result. Runs in a process of its own."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from runner.backends.ctranslate2 import whisper
from runner.backends.ctranslate2.model import CONTENTS, CTranslate2Model
from runner.backends.harness import Harness
from runner.backends.interface import LoadedModel
from runner.errors import UnsupportedError, one_line

SOURCES = [Path(whisper.__file__)]


def model_class(harness: Harness) -> type[CTranslate2Model]:
    return whisper.CTranslate2Whisper if harness.task.medium else CTranslate2Model


class _Vocabulary:
    """The tokenizer as the converter needs it, with a token for each of the model's ids."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer, known = tokenizer, {i: t for t, i in tokenizer.get_vocab().items()}
        self.tokens = [known.get(index, f"<unused id {index}>") for index in range(size)]
        for name in ("bos_token", "eos_token", "unk_token", "pad_token"):
            token = getattr(tokenizer, name)
            setattr(self, name, token if token in self.tokens else self.tokens[0])

    def get_vocab(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def convert(source: Harness, folder: Path) -> None:
    # The public converter would load the weights again, without the job's changes to the model.
    from ctranslate2.converters.transformers import _MODEL_LOADERS

    checkpoint = source.checkpoint
    if not (loader := _MODEL_LOADERS.get(type(checkpoint.config).__name__)):
        kind = checkpoint.config.model_type
        raise UnsupportedError(f"CTranslate2 has no {kind} models. Use optimization=eager.")
    source.load()
    if source.task.medium:
        whisper.copy_end_token(source.model, checkpoint.whisper_tokens)
    expected = _logits(source.loaded)
    source.channel.stage("converting for CTranslate2")
    config = source.model.config
    config.decoder_start_token_id = checkpoint.special_tokens.decoder_start_id
    if config.model_type in ("bart", "mbart"):  # newer saves lack this key
        config.normalize_before = config.model_type == "mbart"
    vocabulary = _Vocabulary(checkpoint.tokenizer, checkpoint.vocabulary)
    try:
        with source.loaded.xp.no_grad():
            spec = loader(source.model, vocabulary)
            if source.task.medium:
                whisper.configure(spec.config, checkpoint.whisper_tokens)
            spec.validate()
            spec.optimize(quantization="float32")
            spec.save(str(folder))
    except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"CTranslate2 cannot convert this model. Use optimization=eager. ({one_line(error)})"
        ) from error
    contents = {"tokens": vocabulary.tokens, "sizes": _sizes(spec.variables())}
    (folder / CONTENTS).write_text(json.dumps(contents))
    del spec, source.loaded

    # The converter ignores the settings of a model that it does not know, so check its work.
    actual = _logits(model_class(source)(source, folder, "float32"))
    expected = expected[:, : actual.shape[1]]  # Marian's converter drops the pad token
    tolerance = 1e-3 * np.abs(expected[np.isfinite(expected)]).max()
    if not np.allclose(actual, expected, atol=tolerance):
        raise UnsupportedError(
            "CTranslate2's conversion gives other logits than the model. Use optimization=eager."
        )


def _logits(model: LoadedModel) -> np.ndarray:
    targets, config = [[8, 12, 10, 15]], model.checkpoint.config
    if not model.harness.task.medium:
        return model.teacher_force(model.place_prompts([[5, 9, 14, 7, 11, 6, 13]]), targets)[0]
    tokens, shape = (
        model.checkpoint.whisper_tokens,
        (1, config.num_mel_bins, 2 * config.max_source_positions),
    )
    encoded = model.encode_audio(np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32))
    return model.force_transcript(encoded, [[tokens.start_id, tokens.no_timestamps_id]], targets)[0]


def _sizes(variables: dict[str, Any]) -> dict[str, int]:
    """Counts parameters. CTranslate2 quantizes every `weight`, the embeddings' too."""
    sizes: Counter[str] = Counter()
    for name, variable in variables.items():
        if isinstance(variable, str) or not variable.shape:  # an alias or a scalar
            continue
        if name.endswith("weight") and len(variable.shape) == 2:
            sizes.update(matrices=math.prod(variable.shape), rows=variable.shape[0], layers=1)
        else:
            sizes.update(others=math.prod(variable.shape))
    return dict(sizes)
