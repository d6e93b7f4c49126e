"""One forward pass on what a file holds. A file is decoded only when its batch is collated."""

from __future__ import annotations

import functools
import time
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from runner.errors import UnsupportedError
from runner.inputs import media
from runner.inputs.records import Kind
from runner.result import Measurement
from runner.tasks.forward import Arrays, Batching, ForwardTask

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

_PATCH_PIXELS = 16 * 16


class FileRow(NamedTuple):
    path: Path | None  # None for an example that was made by code
    length: int  # what it counts as where tokens are asked for
    shape: tuple[int, ...] = ()  # such as an image's height and width, or a recording's samples
    is_truncated: bool = False


class FileTask(ForwardTask):
    """Nothing is padded, so only files of one shape share a batch."""

    processor: Any

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        if getattr(workload, "max_length", None):
            raise UnsupportedError("workload.max_length is for texts. Unset it.")
        super().load(checkpoint, workload)

    @abstractmethod
    def read(self, path: Path) -> Any:
        """Decodes a file."""

    @abstractmethod
    def make_up(self, seed: int, tokens: int) -> Any:
        """Returns what `read` might, made by code. It is none of the built-in inputs."""

    @abstractmethod
    def row_of(self, decoded: Any) -> FileRow:
        """Returns its row, with no path."""

    @abstractmethod
    def arrays_of(self, decoded: Any) -> Arrays:
        """Returns the model's arguments for one input, with no axis for the batch."""

    def shared_arrays(self) -> Arrays:
        """The model's arguments that are the same in every batch."""
        return {}

    def encode(self, inputs: list[Path]) -> list[list[FileRow]]:
        return [[self.row_of(self.read(path))._replace(path=path)] for path in inputs]

    def batch_key(self, row: FileRow) -> tuple[int, ...]:
        return row.shape

    def collate(self, rows: list[FileRow]) -> Arrays:
        arrays = []
        for row in rows:
            assert row.path
            start = time.perf_counter()
            decoded = self.read(row.path)
            decoded_at = time.perf_counter()
            arrays.append(self.arrays_of(decoded))
            self.collate_s["decode_s"] += decoded_at - start
            self.collate_s["preprocess_s"] += time.perf_counter() - decoded_at
        return self.stack(arrays)

    def stack(self, inputs: list[Arrays]) -> Arrays:
        """Makes a batch of what `arrays_of` gave."""
        batch = {name: np.stack([arrays[name] for arrays in inputs]) for name in inputs[0]}
        return batch | self.shared_arrays()

    def observe_arrays(self) -> dict[str, Any]:
        """Facts for `observed` about what the model gets."""
        return {}

    def report(self, batching: Batching) -> Measurement:
        return Measurement(observed=self.observe_arrays())


class ImageTask(FileTask):
    """One forward pass on the pixels that `preprocess` gives."""

    takes: ClassVar[tuple[Kind, ...]] = ("image",)
    has_tokenizer: ClassVar[bool] = False

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        self.processor = checkpoint.image_processor

    def preprocess(self, image: Any) -> np.ndarray:
        """Takes an upright RGB image of Pillow's, and returns channels x height x width."""
        # transformers 4 would take one or three rows of pixels for the channels.
        layout = {"input_data_format": "channels_last"} if image.height in (1, 3) else {}
        encoded = self.processor(image, return_tensors="np", **layout)
        if others := encoded.keys() - {"pixel_values"}:
            raise UnsupportedError(f"This model also takes {min(others)}. Use one of pixels alone.")
        return np.asarray(encoded["pixel_values"][0], np.float32)

    def read(self, path: Path) -> Any:
        return media.read_image(path)

    def make_up(self, seed: int, tokens: int) -> Any:
        from runner.inputs import synthetic

        return synthetic.image(synthetic.IMAGES + seed)

    def arrays_of(self, decoded: Any) -> Arrays:
        return {"pixel_values": self.preprocess(decoded)}

    def row_of(self, decoded: Any) -> FileRow:
        """An image counts as a token for each of its patches."""
        height, width = self.preprocess(decoded).shape[-2:]
        return FileRow(None, max(1, height * width // _PATCH_PIXELS), (height, width))

    @functools.cached_property
    def _common_row(self) -> FileRow | None:
        """The row that every image gives. None where the processor keeps proportions."""
        from PIL import Image

        wide, tall = (self.row_of(Image.new("RGB", size)) for size in ((96, 48), (40, 64)))
        return wide if wide == tall else None

    @property
    def has_fixed_shape(self) -> bool:
        """Before `load`, as when a tune plans, it answers for the usual processor."""
        return not self.is_loaded or self._common_row is not None

    def encode(self, inputs: list[Path]) -> list[list[FileRow]]:
        if not self._common_row:
            return super().encode(inputs)  # which decodes each image to learn its shape
        return [[self._common_row._replace(path=path)] for path in inputs]

    def observe_arrays(self) -> dict[str, Any]:
        if not self._common_row:
            return {"image_size": "varies"}
        height, width = self._common_row.shape
        return {"image_size": f"{width}x{height}"}
