"""What every export of a forward pass needs: inputs to trace and calibrate on, and a check."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.backends.harness import Harness
from runner.backends.transformers_model import main_output
from runner.errors import UnsupportedError
from runner.inputs import synthetic
from runner.inputs.tokens import Row

Feed = dict[str, np.ndarray]
SOURCES = (Path(__file__), Path(synthetic.__file__))  # a change to one makes a new export
_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_CALIBRATION_IMAGES = 32


def settings(harness: Harness, head: str, calibrates: bool) -> dict[str, Any]:
    """What `Tracing` takes in the exporting process."""
    checkpoint, own = harness.checkpoint, {"head": head, "calibrates": calibrates}
    if harness.task.medium == "image":
        return own | {"processor": checkpoint.image_processor.to_json_string()}
    # Zeros stand for no token types only where the model has a table of them.
    has_types = hasattr(checkpoint.config, "type_vocab_size") and checkpoint.takes_token_types
    rows = harness.calibration() if calibrates else []
    return own | {"token_types": has_types, "calibration": rows}


class Tracing:
    """`module` is traced on `inputs`, and `samples` are for calibration."""

    def __init__(
        self,
        source: Harness,
        head: str,
        calibrates: bool,
        token_types: bool = False,
        calibration: Sequence[Any] = (),
        processor: str | None = None,
    ) -> None:
        """`calibration` holds rows of tokens. An image model has its `processor`'s settings."""
        source.load(head)
        if processor:
            self.samples = _images(source, _CALIBRATION_IMAGES if calibrates else 3)
            pixels = [torch.tensor(sample["pixel_values"]) for sample in self.samples[:3]]
            self.inputs, other = ({"pixel_values": torch.cat(pixels[:rows])} for rows in (2, 3))
        else:
            names, end_id = _INPUTS[: 2 + token_types], source.tokenizer.eos_token_id
            self.samples = [_feed(Row(*row), names) for row in calibration]
            examples = (_example(*shape, end_id) for shape in ((2, 8), (3, 13)))
            self.inputs, other = (dict(zip(names, tensors, strict=False)) for tensors in examples)
        self.module = _MainOutput(source.model, list(self.inputs)).eval()
        with torch.no_grad():
            self.expected = self.module(*other.values()).numpy()
        self.other = {name: tensor.numpy() for name, tensor in other.items()}

    def matches(self, actual: np.ndarray) -> bool:
        """Takes the output for `other`. A trace can freeze a shape or a branch, which it shows."""
        expected = self.expected
        if expected.ndim == 3:
            expected, actual = (x[self.other["attention_mask"] > 0] for x in (expected, actual))
        return bool(np.allclose(actual, expected, atol=1e-3 * np.abs(expected).max()))


class _MainOutput(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return main_output(self.model(**dict(zip(self.names, inputs, strict=True))))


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


def _feed(row: Row, names: list[str]) -> Feed:
    values = (row.ids, [1] * len(row.ids), row.types or [0] * len(row.ids))
    return {name: np.array([value]) for name, value in zip(names, values, strict=False)}


def _example(rows: int, length: int, end_id: int | None) -> tuple[torch.Tensor, ...]:
    """Makes inputs with padding, since otherwise the trace would drop the mask."""
    ids = torch.randint(5, 20, (rows, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[-1, length // 2 :] = 0
    if end_id is not None:  # BART's head reads the state of this token
        ids[torch.arange(rows), mask.sum(1) - 1] = end_id
    return ids, mask, torch.zeros_like(ids)
