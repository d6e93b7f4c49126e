"""Runs a causal model on sample prompts and its own answers, to see what each matrix reads."""

import contextlib
import functools
import itertools
import math
import pickle
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from runner.backends.decoder import answers, parts
from runner.backends.decoder.linear import Linear, times
from runner.backends.decoder.original import Original
from runner.backends.harness import Harness
from runner.backends.scheme import DecoderScheme
from runner.inputs import batches, calibration
from runner.tasks.generative import GenerativeTask

FEWEST_TOKENS = 32  # that say something of an expert's inputs
_LINE_TOKENS = 1024
_HESSIAN_ROWS = 1024  # at a time


def prompts(harness: Harness, scheme: DecoderScheme | None) -> list[list[int]]:
    """Returns the scheme's calibration, in tokens: the user's, filled up with built-in ones."""
    if not (scheme and scheme.needs_calibration):
        return []
    task = harness.task
    assert isinstance(task, GenerativeTask)
    given = calibration.given(harness.job)
    built_in = calibration.built_in(given, scheme.rounding)
    with task.repeatable():  # or each day would have its own weights
        rows = task.tokenize([*given, *map(task.built_in, built_in)])
    # A tokenizer may have tokens that the model lacks, and that no job can give it.
    rows = [[token for token in row if token < harness.checkpoint.vocabulary] for row in rows]
    most = min(answers.PROMPT_TOKENS, answers.positions(harness) // 2)
    return [shortened(row, most) for row in rows if row]


def shortened(row: list[int], most: int) -> list[int]:
    """A long prompt loses its middle, so that a chat keeps the marks at both of its ends."""
    return row[: most // 2] + row[-most // 2 :] if len(row) > most else row


@dataclass
class Packed:
    """Rows one after the other, in lines of one length. transformers tells them apart by position.

    A line is filled up with its own first tokens, so there is no padding to compute or to mask.
    """

    ids: torch.Tensor
    positions: torch.Tensor
    tokens_left: torch.Tensor  # of its row, after each token

    @classmethod
    def of(cls, rows: list[list[int]]) -> "Packed":
        lengths, lines = [len(row) for row in rows], []
        for shard in batches.shards(lengths, math.ceil(sum(lengths) / _LINE_TOKENS)):
            own = (rows[index] for index in shard)
            lines.append(
                [(id_, at, len(row) - at - 1) for row in own for at, id_ in enumerate(row)]
            )
        width = max(map(len, lines))
        filled = [list(itertools.islice(itertools.cycle(line), width)) for line in lines]
        return cls(*torch.tensor(filled).permute(2, 0, 1).contiguous())

    def hidden_states(self, model: Any) -> Any:
        """Stops before the head."""
        inputs = {"input_ids": self.ids, "position_ids": self.positions}
        return parts.body(model)(**inputs, use_cache=False).last_hidden_state


@torch.no_grad()
def watch(
    original: Original,
    linears: list[Linear],
    rows: list[list[int]],
    see: Callable[[Linear, torch.Tensor], None],
    stage: str,
) -> None:
    """One pass, in which `see` gets each matrix with its tokens x inputs. The head comes last."""
    advance = original.source.channel.countdown(stage, sum(one.weight.numel() for one in linears))

    def show(linear: Linear, _: Any, given: tuple[torch.Tensor, ...]) -> None:
        see(linear, linear.inputs_from(given[0]))
        advance(linear.weight.numel())

    with contextlib.ExitStack() as hooks:
        for linear in linears[:-1]:
            hook = linear.modules[0].register_forward_pre_hook(functools.partial(show, linear))
            hooks.enter_context(hook)
        show(linears[-1], None, (Packed.of(rows).hidden_states(original.model),))


def round_by_gptq(
    original: Original,
    decoder: parts.Decoder,
    scheme: DecoderScheme,
    rows: list[list[int]],
    folder: Path,
) -> None:
    """Rounds each matrix as the pass reaches it, so that only one Hessian exists at a time.

    The inputs are the float model's. So a matrix's integers do not depend on the others' types.
    """
    shelf = _Shelf(folder)

    def round_one(linear: Linear, x: torch.Tensor) -> None:
        bits = scheme.bits_of(linear.name)
        if not bits or len(x) < FEWEST_TOKENS:
            return
        hessian = _hessian(x)
        if not hessian.diagonal().isfinite().all():
            raise original.source.not_finite()
        linear.rounded = shelf.put(scheme.round(linear.loaded(hessian), bits))

    watch(
        original, decoder.matrices, answers.answered(original, rows), round_one, "rounding by GPTQ"
    )


def _hessian(x: torch.Tensor) -> torch.Tensor:
    """x.T @ x, of which half is computed and half mirrored."""
    inputs = x.T.contiguous()
    hessian = torch.empty(len(inputs), len(inputs))
    for first in range(0, len(inputs), _HESSIAN_ROWS):
        own = slice(first, first + _HESSIAN_ROWS)
        products = times(inputs[own], inputs[first:])
        hessian[own, first:], hessian[first:, own] = products, products.T
    return hessian


class _Shelf:
    """Keeps rounded matrices out of the memory, in a file that has no name and ends with it."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._size = 0

    def put(self, value: Any) -> Callable[[], Any]:
        """Returns what reads it back."""
        offset = self._file.seek(self._size)
        pickle.dump(value, self._file)
        self._size = self._file.tell()
        return functools.partial(self._get, offset)

    def _get(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)
