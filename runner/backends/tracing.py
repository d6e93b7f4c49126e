"""What every export of a forward pass needs: inputs to trace and calibrate on, and a check."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.backends.harness import Harness
from runner.backends.transformers_model import main_output
from runner.errors import UnsupportedError, is_out_of_memory, one_line
from runner.inputs import batches, synthetic
from runner.inputs.tokens import Row
from runner.models import check_inputs, padding

Feed = dict[str, np.ndarray]
# A change to one makes a new export.
SOURCES = tuple(map(Path, (__file__, check_inputs.__file__, padding.__file__, synthetic.__file__)))
_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_CALIBRATION_IMAGES = 32
_TRACED_LENGTHS = (8, 4)
_PADDED_LENGTH, _USUAL_LENGTH = 40, 512
# A longer text is checked only where the config has a boundary there, which the job can reach.
_CHEAP_LENGTH = 1024
# As shares of the largest output. Between the two, a model must itself amplify rounding so much.
_TOLERANCE, _MOST_ROUNDING = 5e-4, 2e-2
_LAYER_ERROR = 5e-6  # relative, and several times that of a sum in FP32


def settings(harness: Harness, head: str, calibrates: bool) -> dict[str, Any]:
    """What `Tracing` takes in the exporting process."""
    checkpoint, own = harness.checkpoint, {"head": head, "calibrates": calibrates}
    if harness.task.medium == "image":
        return own | {"processor": checkpoint.image_processor.to_json_string()}
    # Zeros stand for no token types only where the model has a table of them.
    has_types = hasattr(checkpoint.config, "type_vocab_size") and checkpoint.takes_token_types
    rows = harness.calibration() if calibrates else []
    return own | {"token_types": has_types, "calibration": rows, "longest": _longest(harness)}


def _longest(harness: Harness) -> int:
    """The most tokens that the graph may get in a row."""
    task: Any = harness.task
    if not hasattr(task, "max_length"):  # the workload runs no task
        return _USUAL_LENGTH
    # `runner.load` ranks pairs with the same graph, up to the ranking task's own length.
    may_rank = "pair" in task.takes and harness.config.num_labels == 1
    if may_rank and not getattr(harness.job.workload, "max_length", None):
        return int(max(task.max_length, task.longest_input))
    return int(task.max_length)


@dataclass
class _Case:
    name: str
    feed: Feed
    rows: list[Feed]  # each alone, with no padding
    expected: list[np.ndarray]  # the model's output for each of those


class Tracing:
    """`module` is traced on `inputs`, and `samples` are for calibration."""

    def __init__(
        self,
        source: Harness,
        head: str,
        calibrates: bool,
        token_types: bool = False,
        calibration: Sequence[Any] = (),
        longest: int = _USUAL_LENGTH,
        processor: str | None = None,
    ) -> None:
        """`calibration` holds rows of tokens. An image model has its `processor`'s settings."""
        source.load(head)
        self._source, self._seeds = source, itertools.count()
        self._names = ["pixel_values"] if processor else _INPUTS[: 2 + token_types]
        self.module = _MainOutput(source.model, self._names).eval()
        if processor:
            self.samples = _images(source, _CALIBRATION_IMAGES if calibrates else 3)
            traced = _stacked(self.samples[:2])
            self._cases = [self._image_case(self.samples[:count]) for count in (1, 3)]
        else:
            self.samples = [self._feed([Row(*row)]) for row in calibration]
            # With padding, since otherwise the trace would drop the mask.
            traced = self._feed(list(map(self._random_row, _TRACED_LENGTHS)))
            self._cases = list(map(self._text_case, self._batches_to_check(longest)))
            shortest = source.tokenizer.num_special_tokens_to_add() + 1
            with contextlib.suppress(RuntimeError):  # CANINE pools, and itself needs more tokens
                self._cases.append(self._text_case([shortest]))
        self.inputs = {name: torch.tensor(values) for name, values in traced.items()}
        first = self._cases[0].expected[0]
        self.output_rank, self.output_width = first.ndim + 1, first.shape[-1]

    def check(self, run: Callable[[Feed], np.ndarray], graph: str, other_backend: str) -> None:
        """A trace can freeze a shape or a branch, so compares the graph with the model."""
        self._source.channel.stage("checking the conversion")
        largest = max(np.abs(row).max() for case in self._cases for row in case.expected)
        if not np.isfinite(largest):
            raise self._source.not_finite()
        fix = f"Try optimization={other_backend}, or use optimization=eager."
        for case in self._cases:
            try:
                actual = run(case.feed)
            except Exception as error:
                if isinstance(error, MemoryError) or is_out_of_memory(str(error)):
                    raise
                reason = one_line(error, 200)
                raise UnsupportedError(
                    f"{graph} fails for {case.name}. {fix} ({reason})"
                ) from error
            difference = _difference(list(actual), case.expected)
            if difference <= _TOLERANCE * largest:
                continue
            if difference > _MOST_ROUNDING * largest or difference > self._rounding(case):
                raise UnsupportedError(f"{graph} gives other answers for {case.name}. {fix}")

    def _rounding(self, case: _Case) -> float:
        """How far the model's own outputs move where each layer rounds otherwise."""
        generator = torch.Generator().manual_seed(0)

        def perturb(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            return output * (1 + _LAYER_ERROR * torch.randn(output.shape, generator=generator))

        with contextlib.ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                    hooks.enter_context(layer.register_forward_hook(perturb))
            return _difference(list(map(self._output, case.rows)), case.expected)

    def _batches_to_check(self, longest: int) -> list[list[int]]:
        """The lengths of each batch's rows. Only rows that a job may batch are batched."""
        config, positions = self._source.model.config, self._source.checkpoint.positions
        limit = min(positions or longest, longest)
        *past_boundaries, last = check_inputs.lengths(config, min(limit, _CHEAP_LENGTH))
        short = check_inputs.SHORT
        wanted = [[short] * 3, [_PADDED_LENGTH, _PADDED_LENGTH - 1, short]]
        wanted += [[length, short] for length in past_boundaries]
        wanted.append([last])
        for boundary in check_inputs.boundaries(config, limit):
            if boundary >= _CHEAP_LENGTH:
                wanted.append([boundary + check_inputs.MARGIN])
        found = []
        for lengths in wanted:
            lengths = [min(length, limit) for length in lengths]
            for group in padding.groups(config, range(len(lengths)), lengths):
                found.append([lengths[index] for index in group])
        return [lengths for index, lengths in enumerate(found) if lengths not in found[:index]]

    def _random_row(self, length: int) -> Row:
        source = self._source
        (ids,) = batches.synthetic(
            source.tokenizer, source.checkpoint.vocabulary, 1, length, next(self._seeds)
        )
        if length > 1 and source.tokenizer.eos_token_id is not None:
            ids[-1] = source.tokenizer.eos_token_id  # BART's head reads the state of this token
        kinds = getattr(source.config, "type_vocab_size", 1)
        second = length // 2 if isinstance(kinds, int) and kinds > 1 else 0
        return Row(ids, [0] * (length - second) + [1] * second)

    def _feed(self, rows: list[Row]) -> Feed:
        feed = batches.pad([row.ids for row in rows], self._source.config.pad_token_id, left=False)
        types = [row.types or [0] * len(row.ids) for row in rows]
        feed["token_type_ids"] = batches.pad(types, 0, left=False)["input_ids"]
        return {name: np.array(feed[name]) for name in self._names}

    def _text_case(self, lengths: list[int]) -> _Case:
        rows = list(map(self._random_row, lengths))
        name = f"{' and '.join(f'{length:,}' for length in lengths)} tokens"
        if len(rows) > 1:
            name = f"a batch of {name}"
        alone = [self._feed([row]) for row in rows]
        return _Case(name, self._feed(rows), alone, list(map(self._output, alone)))

    def _image_case(self, images: list[Feed]) -> _Case:
        name = "one image" if len(images) == 1 else "a batch of images"
        return _Case(name, _stacked(images), images, list(map(self._output, images)))

    @torch.no_grad()
    def _output(self, feed: Feed) -> np.ndarray:
        return np.asarray(self.module(*map(torch.tensor, feed.values()))[0].numpy())


class _MainOutput(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return main_output(self.model(**dict(zip(self.names, inputs, strict=True))))


def _difference(actual: Sequence[np.ndarray], expected: list[np.ndarray]) -> float:
    """The padding's values may be any but NaN or infinity, which a pooling would spread."""
    if len(actual) != len(expected):
        return np.inf
    largest = 0.0
    for padded, alone in zip(actual, expected, strict=True):
        row = padded[: len(alone)] if alone.ndim == 2 else padded
        if row.shape != alone.shape or not np.isfinite(padded).all():
            return np.inf
        largest = max(largest, float(np.abs(row - alone).max()))
    return largest


def _images(source: Harness, count: int) -> list[Feed]:
    """Made by code, and none that is ever measured."""
    task: Any = source.task
    task.load(source.checkpoint, None)
    rows = list(map(task.preprocess, synthetic.calibration_images(count)))
    if len({row.shape for row in rows}) > 1:
        raise UnsupportedError(
            "This processor gives images of several sizes. Use optimization=eager."
        )
    return [{"pixel_values": row[None]} for row in rows]


def _stacked(images: list[Feed]) -> Feed:
    return {"pixel_values": np.concatenate([image["pixel_values"] for image in images])}
