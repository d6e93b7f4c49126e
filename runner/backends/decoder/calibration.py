"""Runs a causal model on sample prompts and its own answers, to see what each matrix reads."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from runner.backends import conversions
from runner.backends.compiled.step import cache_argument
from runner.backends.decoder.parts import Decoder, Linear
from runner.backends.harness import Harness
from runner.backends.scheme import DecoderScheme
from runner.inputs import batches, calibration
from runner.models import check_inputs
from runner.system import cache, machine
from runner.tasks.generative import GenerativeTask

_PROMPT_TOKENS, _ANSWER_TOKENS = 320, 96
_TEMPERATURE = 0.8  # greedy answers of a small model repeat themselves, and so show less
_PARAMETERS_PER_THREAD = 50_000_000


def prompts(harness: Harness, scheme: DecoderScheme | None) -> list[list[int]]:
    """Returns the tokens that the scheme calibrates on: the user's, filled up with built-in ones.

    A long prompt loses its middle, so that a chat keeps the marks at both of its ends.
    """
    if not (scheme and scheme.needs_calibration):
        return []
    task = harness.task
    assert isinstance(task, GenerativeTask)
    given = calibration.given(harness.job)
    built_in = calibration.built_in(given, scheme.rounding)
    rows = task.tokenize([*given, *map(task.built_in, built_in)])
    # A tokenizer may have tokens that the model lacks, and that no job can give it.
    rows = [[token for token in row if token < harness.checkpoint.vocabulary] for row in rows]
    most = min(_PROMPT_TOKENS, _positions(harness) // 2)
    rows = [row[: most // 2] + row[-most // 2 :] if len(row) > most else row for row in rows]
    return [row for row in rows if row]


def _positions(harness: Harness) -> int:
    """A longer row would pass the last position, or change the rotary frequencies."""
    positions = harness.checkpoint.positions
    limit = check_inputs.limit(harness.config, positions)
    return limit.length if limit else positions or 2 * _PROMPT_TOKENS


@dataclass
class Batch:
    """Rows that are padded on the left."""

    ids: torch.Tensor
    mask: torch.Tensor

    @classmethod
    def of(cls, rows: list[list[int]]) -> "Batch":
        padded = batches.pad(rows, 0, left=True)
        return cls(torch.tensor(padded["input_ids"]), torch.tensor(padded["attention_mask"]))

    def run(self, model: Any, **options: Any) -> Any:
        """Stops before the head. With a cache, `ids` holds only the last tokens of `mask`."""
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -self.ids.shape[1] :]
        inputs = {"input_ids": self.ids, "attention_mask": self.mask, "position_ids": positions}
        return model.base_model(**inputs, **{"use_cache": False} | options)


@contextlib.contextmanager
def fixed_threads(model: Any) -> Iterator[None]:
    """A sum's last bit depends on the threads, and can tip a rounding. So a job's do not count."""
    before = torch.get_num_threads()
    wanted = math.ceil(model.num_parameters() / _PARAMETERS_PER_THREAD)
    torch.set_num_threads(min(wanted, machine.usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def answered(source: Harness, rows: list[list[int]]) -> list[list[int]]:
    """Returns each prompt with the model's answer. All the recipes share them, in the cache."""
    count = min(_ANSWER_TOKENS, _positions(source) - max(map(len, rows)))

    def make(folder: Path) -> None:
        source.channel.stage("answering the calibration's prompts")
        (folder / "answers.json").write_text(json.dumps(_sample(source, Batch.of(rows), count)))

    key = conversions.identity(source) | {"prompts": rows, "new_tokens": count}
    folder = cache.entry("calibration", key, make, model=source.job.model.name)
    answers = json.loads((folder / "answers.json").read_bytes())
    return [row + answer for row, answer in zip(rows, answers, strict=True)]


@torch.no_grad()
def _sample(source: Harness, batch: Batch, count: int) -> list[list[int]]:
    """Goes on past an answer's end, where a chat model writes the next turn."""
    model, generator = source.model, torch.Generator().manual_seed(0)
    past, chosen = {cache_argument(model): DynamicCache()}, []
    for _ in range(count):
        hidden = batch.run(model, use_cache=True, **past).last_hidden_state[:, -1]
        tokens = draw(source, model.lm_head(hidden) / _TEMPERATURE, generator)
        chosen.append(tokens)
        batch = Batch(tokens, torch.nn.functional.pad(batch.mask, (0, 1), value=1))
    return torch.cat(chosen, 1).tolist()


def draw(source: Harness, logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Samples a token for each row, with one random number. `multinomial` takes one a logit."""
    running = logits.softmax(-1).cumsum(-1)
    if running[:, -1].isnan().any():
        raise source.not_finite()
    points = torch.rand(len(logits), 1, generator=generator) * running[:, -1:]
    return torch.searchsorted(running, points)


@torch.no_grad()
def watch(
    decoder: Decoder, model: Any, batch: Batch, see: Callable[[Linear, torch.Tensor], None]
) -> None:
    """Makes one pass, in which `see` gets each matrix with its tokens x inputs, in their order."""

    def show(linear: Linear, x: torch.Tensor) -> None:
        see(linear, x[batch.mask.bool()] / linear.input_scale)

    with contextlib.ExitStack() as hooks:
        for linear in decoder.matrices[:-1]:
            hook = linear.modules[0].register_forward_pre_hook(
                lambda _, inputs, linear=linear: show(linear, inputs[0])
            )
            hooks.enter_context(hook)
        show(decoder.head, batch.run(model).last_hidden_state)


def round_by_gptq(
    source: Harness, decoder: Decoder, scheme: DecoderScheme, rows: list[list[int]]
) -> None:
    """Rounds each matrix as the pass reaches it, so that only one Hessian exists at a time.

    The inputs are the float model's. So a matrix's integers do not depend on the others' types.
    """

    def round_one(linear: Linear, x: torch.Tensor) -> None:
        if not scheme.bits_of(linear.name):
            return
        source.channel.progress(f"rounding {linear.name} of {len(decoder.layers)} layers")
        hessian = x.T @ x
        if not hessian.diagonal().isfinite().all():
            raise source.not_finite()
        seen = dataclasses.replace(linear, hessian=hessian)
        linear.rounded = scheme.quantize(seen, is_head=linear is decoder.head)

    batch = Batch.of(answered(source, rows))
    source.channel.stage("rounding by GPTQ")
    watch(decoder, source.model, batch, round_one)
