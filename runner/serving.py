"""The workers' side of `runner.load`: each keeps its model, and answers its share of the texts."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.channel import Channel
from runner.inputs import batches, tokens
from runner.job import Job
from runner.workloads import labels
from runner.workloads.encoder import Encoder
from runner.workloads.generation import Generation

if TYPE_CHECKING:
    from runner.backends.encoder import Encoder as EncoderModel
    from runner.backends.generator import Generator

_USUAL_PROMPT_TOKENS = 2048
# No token is this long on average, so the rest of a longer text is never read.
_CHARACTERS_A_TOKEN = 64
_loaded: list[Any] = []


@dataclass
class Answers:
    indices: list[int]
    answers: list[Any]
    is_vector: bool = False  # each is then float32 in base64, since JSON numbers are slow


def answer(job: Job, channel: Channel, texts: list[str]) -> Answers:
    workload = job.workload
    if not _loaded:
        _loaded.append(_load(job, channel))
    # A lone surrogate is no Unicode, and tokenizers refuse it.
    texts = [text.encode(errors="replace").decode() for text in texts]
    if isinstance(workload, Encoder):
        return _encode(_loaded[0], workload, texts, channel.rank)
    assert isinstance(workload, Generation)
    return Answers(list(range(len(texts))), _generate(_loaded[0], workload, texts))


def _load(job: Job, channel: Channel) -> Any:
    from runner.backends import encoder, generator
    from runner.backends.base import open_backend

    backend = open_backend(job, channel)
    if isinstance(job.workload, Encoder):
        model = encoder.Encoder(backend, job.workload.pooling)
        model.max_length(job.workload.max_length)  # with random weights, the positions grow
        backend.load(model.task)
        return model
    writer = generator.Generator(backend)
    writer.load()
    return writer


def _filler(tokenizer: Any) -> int:
    """Stands for a text that gives no token."""
    ids = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, 0)
    return int(next(i for i in ids if i is not None))


def _encode(model: EncoderModel, workload: Encoder, texts: list[str], rank: int) -> Answers:
    tokenizer, most = model.backend.tokenizer, model.max_length(workload.max_length)
    # By characters, so that each worker tokenizes only its own.
    sizes = [min(len(text), 4 * most) + 8 for text in texts]
    mine = batches.shards(sizes, workload.workers)[rank]
    found = Answers([], [], is_vector=model.kind == "embedding")
    if not mine:
        return found
    own = [texts[index][: most * _CHARACTERS_A_TOKEN] for index in mine]
    rows = tokenizer(own, truncation=True, max_length=most)["input_ids"]
    made = tokens.Tokens.of([row or [_filler(tokenizer)] for row in rows])
    model.check(made)
    for group in workload.groups(list(range(len(mine))), made.lengths.tolist()):
        output = model.encode(model.batch(made, group))
        if not np.isfinite(output).all():
            raise model.backend.not_finite()
        found.indices += [mine[index] for index in group]
        found.answers += _said(output, model)
    return found


def _said(output: np.ndarray, model: EncoderModel) -> list[Any]:
    if model.kind == "embedding":
        return [base64.b64encode(row.tobytes()).decode() for row in output]
    names, scores = model.labels, output
    if model.kind != "regression":
        scores = np.exp(labels.log_probabilities(output, model.kind))[:, : len(names)]
    said: list[Any] = [{"label": names[row.argmax()], "score": float(row.max())} for row in scores]
    if model.kind != "single_label":
        for one, row in zip(said, scores.tolist(), strict=True):
            one["scores"] = dict(zip(names, row, strict=True))
    return said


def _generate(writer: Generator, workload: Generation, texts: list[str]) -> list[str]:
    """An overlong prompt keeps its end where the model continues it, and else its start."""
    tokenizer = writer.tokenizer
    stated = tokenizer.model_max_length if tokenizer.model_max_length < 10**6 else None
    most = writer.backend.checkpoint.positions or stated or _USUAL_PROMPT_TOKENS
    most = max(1, most - workload.new_tokens * writer.is_causal)
    tokenizer.truncation_side, kept = (
        "left" if writer.is_causal else "right",
        most * _CHARACTERS_A_TOKEN,
    )
    texts = [text[-kept:] if writer.is_causal else text[:kept] for text in texts]
    rows = tokenizer(texts, truncation=True, max_length=most)["input_ids"]
    settings, said = writer.settings(workload), []
    for some in batches.chunks([row or [_filler(tokenizer)] for row in rows], workload.batch_size):
        batch = writer.batch(some)
        said += writer.decode(writer.new_tokens(batch, writer.generate(batch, settings)))
    return said
