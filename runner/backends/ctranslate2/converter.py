"""Converts a model for CTranslate2, and checks the result. Runs in a process of its own."""

import copy
import json
import math
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.backends import logit_check, twin
from runner.backends.conversions import unsupported_on_error
from runner.backends.ctranslate2 import architectures, corrections, whisper
from runner.backends.ctranslate2.model import CONTENTS, CTranslate2Model
from runner.backends.harness import Harness
from runner.backends.loaded import LoadedModel
from runner.errors import UnsupportedError
from runner.models.check_inputs import Limit
from runner.models.protocols import SpeechModel

_NAME = "CTranslate2"
_CANNOT_CONVERT = "CTranslate2 cannot convert this model. Use optimization=eager."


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
    architectures.check(source.checkpoint.config, source.checkpoint.is_causal)
    if source.config.model_type == "whisper":
        _convert_whisper(source, folder)
    else:
        _convert_text_model(source, folder)


def _convert_text_model(source: Harness, folder: Path) -> None:
    start_id = _start_id(source)
    source.channel.stage("checking the conversion to CTranslate2")
    limit = _check_twin(source, start_id)
    source.load()
    calls = logit_check.real_calls(source, logit_check.Reference(source.model, start_id), limit)
    source.channel.stage("converting to CTranslate2")
    _write(source, source.model, folder, start_id, limit)
    source.unload()
    if not logit_check.agrees(_open(source, folder), calls):
        raise logit_check.differs(_NAME)


def _check_twin(source: Harness, start_id: int | None) -> Limit | None:
    small = twin.of(source.checkpoint)
    if start_id is not None:
        start_id = twin.token(start_id)
    with tempfile.TemporaryDirectory(dir=source.channel.scratch) as name:
        # A copy, since the converter takes a model apart.
        _write(source, copy.deepcopy(small.model), Path(name), start_id)
        force = _open(source, Path(name))
    return logit_check.check_twin(source, small, force, _NAME, start_id)


def _start_id(source: Harness) -> int | None:
    """Returns the token that an encoder-decoder's answer starts from."""
    if source.checkpoint.is_causal:
        return None
    start_id = source.checkpoint.special_tokens.decoder_start_id
    if start_id is None:
        raise UnsupportedError("This model has no decoder_start_token_id. Set it in model.config.")
    return start_id


def _convert_whisper(source: Harness, folder: Path) -> None:
    source.load()
    whisper.copy_end_token(source.model, source.checkpoint.whisper_tokens)
    expected = _transcript_logits(source.loaded)
    source.channel.stage("converting to CTranslate2")
    _write(source, source.model, folder, source.checkpoint.special_tokens.decoder_start_id)
    source.unload()
    actual = _transcript_logits(whisper.CTranslate2Whisper(source, folder, "float32"))
    if not all(map(logit_check.is_close, actual, expected)):
        raise logit_check.differs(_NAME)


def _write(
    source: Harness, model: Any, folder: Path, start_id: int | None, limit: Limit | None = None
) -> None:
    config = model.config
    vocabulary = _Vocabulary(source.checkpoint.tokenizer, config.get_text_config().vocab_size)
    corrections.before(config, start_id)
    with unsupported_on_error(_CANNOT_CONVERT), torch.no_grad():
        spec = corrections.loader_for(config)(model, vocabulary)
        if config.model_type == "whisper":
            whisper.configure(spec.config, source.checkpoint.whisper_tokens)
        else:
            start_token = None if start_id is None else vocabulary.tokens[start_id]
            corrections.after(spec, config, start_token)
        spec.validate()
        spec.optimize(quantization="float32")
        spec.save(str(folder))
    contents = {"tokens": vocabulary.tokens, "sizes": _sizes(spec.variables()), "limit": limit}
    (folder / CONTENTS).write_text(json.dumps(contents))


def _open(source: Harness, folder: Path) -> logit_check.Force:
    converted = CTranslate2Model(source, folder, "float32")

    def force(call: logit_check.Call) -> list[np.ndarray]:
        with unsupported_on_error(_CANNOT_CONVERT):  # such as shapes that the converter got wrong
            return converted.teacher_force(converted.place_prompts(call.prompts), call.targets)

    return force


def _transcript_logits(loaded: LoadedModel) -> list[np.ndarray]:
    """Takes a batch of two noises, with a short and a longer text."""
    model = loaded.as_a(SpeechModel)
    config, tokens = loaded.checkpoint.config, loaded.checkpoint.whisper_tokens
    shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
    encoded = model.encode_audio(np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32))
    starts = [[tokens.start_id, tokens.no_timestamps_id]] * 2
    return model.force_transcript(encoded, starts, [[8, 12], [15, 5, 9, 14, 7, 11]])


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
