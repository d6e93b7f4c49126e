"""Answers the inputs that `runner.load` or an export is given, as `generate` would each alone."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from runner.backends.decoding import DecodingKeys
from runner.backends.harness import Harness
from runner.inputs.batches import chunks
from runner.models import padding
from runner.models.protocols import Prompt, ignore_step
from runner.runtime.predicting import Predicting
from runner.schema import Count
from runner.tasks.generative import GenerativeTask


@dataclass(frozen=True)
class GenerationKeys(DecodingKeys):
    batch_size: Count
    input_tokens: Count | None
    resident: list[str]


class _Request(NamedTuple):
    prompt: Prompt
    limit: int  # the most new tokens that it may get


@dataclass(frozen=True)
class Generating(GenerationKeys, Predicting[GenerativeTask]):
    task_type = GenerativeTask
    other_workload = "encoder"
    mode = "generate"

    def predict(
        self, harness: Harness, inputs: list[Any], new_tokens: int | None = None
    ) -> dict[int, Any]:
        """The limit is the call's, or else the user's, or else the task's default."""
        task, checkpoint = task_of(harness), harness.checkpoint
        asked = None if task.answers_whole else new_tokens or self.new_tokens
        if asked and checkpoint.positions and not checkpoint.is_causal:
            checkpoint.need_positions(asked + 1, f"{asked:,} new tokens")
        requests = [
            _Request(prompt, asked or task.default_limit(len(prompt), self.default_new_tokens))
            for prompt in _prompts(task, inputs, asked or 1)
        ]
        lengths = [len(request.prompt) for request in requests]
        longest_answer = max(request.limit for request in requests)
        texts: dict[int, str] = {}
        for group in padding.prompt_groups(harness.config, lengths, longest_answer):
            for indices in chunks(group, self.batch_size):
                answers = self._answer(harness, [requests[index] for index in indices])
                texts.update(zip(indices, answers, strict=True))
        return dict(sorted(texts.items()))

    def _answer(self, harness: Harness, requests: list[_Request]) -> list[str]:
        """A batch runs up to its lowest limit. A row that this has cut short runs again, alone."""
        task, lowest = task_of(harness), min(request.limit for request in requests)
        keys = dataclasses.replace(self, do_sample=False) if task.is_repeatable else self
        decoding = harness.decoding(keys, lowest)
        # A server's texts and the best of several beams do not show whether the limit has mattered.
        hides_the_cut = harness.backend.is_served or decoding.num_beams > 1
        if hides_the_cut and any(request.limit > lowest for request in requests):
            return [self._answer(harness, [request])[0] for request in requests]
        batch = task.batch(harness.loaded, [request.prompt for request in requests])
        generated = batch.generate(decoding, ignore_step, keep_logits=False)
        texts = task.texts(generated)
        for index, request in enumerate(requests):
            if request.limit > lowest and len(generated.tokens[index]) == lowest:
                (texts[index],) = self._answer(harness, [request])
        return texts

    def raw_outputs(self, harness: Harness, inputs: list[Any]) -> list[np.ndarray]:
        """Each input's logits at its first step."""
        task = task_of(harness)
        decoding = harness.decoding(dataclasses.replace(self, do_sample=False), new_tokens=1)
        outputs = []
        for prompt in _prompts(task, inputs, new_tokens=1):
            batch = task.batch(harness.loaded, [prompt])
            generated = batch.generate(decoding, ignore_step, keep_logits=decoding.is_plain)
            _, steps = next(iter(batch.force(batch.targets(generated, decoding), generated)))
            outputs.append(steps[0])
        return outputs


def task_of(harness: Harness) -> GenerativeTask:
    assert isinstance(harness.task, GenerativeTask)
    return harness.task


def _prompts(task: GenerativeTask, inputs: list[Any], new_tokens: int) -> list[Prompt]:
    rows = task.checkpoint.never_empty(task.tokenize(inputs, new_tokens))
    return list(map(Prompt, rows, inputs))
