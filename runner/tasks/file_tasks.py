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
    from runner.job import Job
    from runner.models.checkpoint import Checkpoint
    from runner.tasks.examples import Examples

_PATCH_PIXELS = 16 * 16


class FileRow(NamedTuple):
    path: Path | None  # None for an example that was made by code
    length: int  # what it counts as where tokens are asked for
    size: int = 0  # in the task's own unit, such as samples
    is_truncated: bool = False


class FileTask(ForwardTask):
    """Nothing is padded, so only files of one size share a batch."""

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

    def batch_key(self, row: FileRow) -> int:
        return row.size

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
        return self.stack(arrays, fix="Use workload.batch_size=1.")

    def stack(self, inputs: list[Arrays], fix: str) -> Arrays:
        """Makes a batch of what `arrays_of` gave. `fix` is for inputs that differ in shape."""
        batch = {}
        for name in inputs[0]:
            if len({arrays[name].shape for arrays in inputs}) > 1:
                raise UnsupportedError(
                    f"This model's processor gives {self.noun}s of several sizes. {fix}"
                )
            batch[name] = np.stack([arrays[name] for arrays in inputs])
        return batch | self.shared_arrays()

    def observe_arrays(self) -> dict[str, Any]:
        """Facts for `observed` that are known only once `arrays_of` has run."""
        return {}

    def report(self, batching: Batching) -> Measurement:
        return Measurement(observed=self.observe_arrays())

    def examples(self, checkpoint: Checkpoint, job: Job) -> Examples:
        from runner.tasks.examples import FileExamples

        if not self.is_loaded:
            self.load(checkpoint, job.workload)
        return FileExamples(self)


class ImageTask(FileTask):
    """One forward pass on the pixels that `preprocess` gives."""

    takes: ClassVar[tuple[Kind, ...]] = ("image",)
    has_tokenizer: ClassVar[bool] = False
    has_fixed_shape = True

    _height = _width = 0  # of the first image, as the model gets it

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
        pixels = self.preprocess(decoded)
        if not self._height:
            self._height, self._width = pixels.shape[-2:]
        return {"pixel_values": pixels}

    def has_one_size(self, name: str) -> bool:
        return name == "pixel_values" and self._resizes_to_one_shape

    @functools.cached_property
    def _resizes_to_one_shape(self) -> bool:
        """Some processors keep an image's proportions."""
        from PIL import Image

        wide, tall = (self.preprocess(Image.new("RGB", size)) for size in ((96, 48), (40, 64)))
        return wide.shape == tall.shape

    def row_of(self, decoded: Any) -> FileRow:
        self.arrays_of(decoded)
        return FileRow(None, self._patches)

    def encode(self, inputs: list[Path]) -> list[list[FileRow]]:
        """Only the first image is decoded, since all have its size."""
        if not self._height:
            self.arrays_of(self.read(inputs[0]))
        return [[FileRow(path, self._patches)] for path in inputs]

    @property
    def _patches(self) -> int:
        """An image counts as so many tokens."""
        return max(1, self._height * self._width // _PATCH_PIXELS)

    def observe_arrays(self) -> dict[str, Any]:
        return {"image_size": f"{self._width}x{self._height}"}
