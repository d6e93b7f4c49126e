"""Scores one side's answers, and its logits, against the references in the user's file."""

import hashlib
import json
import math

import numpy as np

from runner import stats
from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.errors import UnsupportedError
from runner.inputs.batches import chunks
from runner.models.protocols import ServerModel
from runner.runtime.generation import task_of
from runner.tasks.generative import Question
from runner.tasks.task import Answered
from runner.workloads import answers

_MAX_LOSS = 600  # nats; its exponential is still a number that a result can hold


def review(
    harness: Harness, questions: list[Question], outputs: list[str], decoding: Decoding, side: str
) -> None:
    """Adds the task's own quality, and leaves the answers for the parent to score and compare."""
    if decoding.fixed_length:  # a text that is held to a length is not the model's answer
        return
    inputs = [question.prompt.source for question in questions if question.prompt.source]
    references = [question.record.answers for question in questions]
    quality = task_of(harness).review(inputs, outputs, references)
    harness.measurement.include(quality)
    harness.measurement.scores = quality.scores
    harness.warn(*quality.warnings)
    if quality.scores or harness.task.scorer:
        answered = map(Answered, range(len(outputs)), outputs, references, outputs)
        answers.write(harness.channel.scratch, side, answered)


def add_perplexity(harness: Harness, questions: list[Question], batch_size: int) -> None:
    """Of each prompt's first reference, as far as the model's positions reach."""
    questions = [question for question in questions if question.record.answers]
    if not (questions and task_of(harness).has_perplexity):
        return
    if isinstance(harness.loaded, ServerModel):
        harness.warn("There is no perplexity. A server gives only its likeliest tokens.")
        return
    try:
        losses, sizes = _losses(harness, questions, batch_size)
    except UnsupportedError as error:
        harness.warn(f"There is no perplexity. {error}")
        return
    if not sizes or not math.isfinite(sum(losses)):
        harness.warn("The model cannot give the references' tokens, so there is no perplexity.")
        return
    harness.measurement.observed["vocabulary"] = vocabulary_id(harness)[:16]
    for name, mean in stats.mean_of_groups("perplexity", losses, sizes).items():
        harness.measurement.metrics[name] = math.exp(min(mean, _MAX_LOSS))


def _losses(
    harness: Harness, questions: list[Question], batch_size: int
) -> tuple[list[float], list[int]]:
    """Returns each reference's summed loss in nats, and its number of tokens."""
    task, checkpoint, pairs = task_of(harness), harness.checkpoint, []
    for record, prompt in questions:
        if target := task.tokenize_reference(prompt.source, record.answers[0]):
            pairs.append((prompt, target))
    losses, sizes = [], []
    for number, group in enumerate(groups := chunks(pairs, batch_size), 1):
        harness.channel.progress(f"scoring references, batch {number} of {len(groups)}")
        prompts = [prompt for prompt, _ in group]
        taken = max(map(len, prompts)) if checkpoint.is_causal else 1
        room = checkpoint.positions and checkpoint.positions - taken
        targets = [target[:room] for _, target in group]
        for index, logits in task.batch(harness.loaded, prompts).force(targets):
            assert isinstance(logits, np.ndarray)
            target, top = targets[index], logits.max(1)
            totals = np.log(np.exp(logits - top[:, None]).sum(1, dtype=np.float64)) + top
            losses.append(float((totals - logits[np.arange(len(target)), target]).sum()))
            sizes.append(len(target))
    return losses, sizes


def vocabulary_id(harness: Harness) -> str:
    """The same for two models whose ids mean the same."""
    # GGUF lists a token for each of the model's rows: no more, and a filler where there is none.
    size, tokens = harness.checkpoint.vocabulary, harness.tokenizer.get_vocab().items()
    vocabulary = sorted((token, i) for token, i in tokens if i < size and token != f"[PAD{i}]")
    return hashlib.sha256(json.dumps([harness.checkpoint.head, vocabulary]).encode()).hexdigest()
