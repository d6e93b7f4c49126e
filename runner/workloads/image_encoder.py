"""workload=encoder on images. They are decoded a part at a time, so memory stays level."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.backends.harness import Harness
from runner.errors import UnsupportedError
from runner.inputs import batches, media
from runner.result import Measurement
from runner.tasks.encoding import ImageTask
from runner.workloads.encoder import Encoder
from runner.workloads.predictions import Entry
from runner.workloads.shard import Shard, pooled

_PART_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ImageEncoder(Encoder):
    def open_shard(self, harness: Harness, max_items: int | None = None) -> Shard:
        return ImageShard(harness, self, max_items)

    def rows_for(self, pixels: np.ndarray) -> int:
        """The images in a batch."""
        return self.batch_size or max(1, self.token_budget // ImageTask.tokens_of(pixels))

    def predict(self, harness: Harness, texts: list[Any]) -> dict[int, Any]:
        task: Any = harness.task
        images, answers = _Images(harness, list(map(Path, texts))), {}
        own = range(harness.channel.rank, len(texts), self.workers)
        for batch in batches.chunks(own, self.rows_for(images.pixels(0))) if own else ():
            for index, output in images.split(batch, pooled(harness, images.place(batch))):
                answers[index] = task.answer(task.decode(images.paths[index], output))
        return answers


class _Images:
    def __init__(self, harness: Harness, paths: list[Path]) -> None:
        self.harness, self.paths = harness, paths
        self.seconds = {"decode_s": 0.0, "preprocess_s": 0.0}
        self._last: tuple[int, np.ndarray] | None = None

    def pixels(self, index: int) -> np.ndarray:
        task = self.harness.task
        assert isinstance(task, ImageTask)
        if not self._last or self._last[0] != index:
            start, image = time.perf_counter(), media.read_image(self.paths[index])
            decoded = time.perf_counter()
            self._last = index, task.preprocess(image)
            self.seconds["decode_s"] += decoded - start
            self.seconds["preprocess_s"] += time.perf_counter() - decoded
        return self._last[1]

    def place(self, batch: Sequence[int]) -> dict[str, Any]:
        rows = list(map(self.pixels, batch))
        if len({row.shape for row in rows}) > 1:
            raise UnsupportedError(
                "This model's processor gives images of several sizes. Use workload.batch_size=1."
            )
        return self.harness.place({"pixel_values": np.stack(rows)})

    def split(self, batch: Sequence[int], output: np.ndarray) -> Iterable[tuple[int, np.ndarray]]:
        if not np.isfinite(output).all():
            raise self.harness.not_finite()
        return zip(batch, output, strict=True)


class ImageShard(Shard):
    def __init__(self, harness: Harness, workload: ImageEncoder, max_items: int | None):
        super().__init__(harness, workload, max_items)
        self.images = _Images(harness, [Path(str(record.input)) for record in self.records()])
        first = self.images.pixels(self.channel.rank)
        self.load_model()
        own = range(self.channel.rank, len(self.images.paths), workload.workers)
        self.batches = list(map(tuple, batches.chunks(own, workload.rows_for(first))))
        self._parts = min(len(self.batches), math.ceil(len(own) * first.nbytes / _PART_BYTES))
        self._placed: dict[tuple[int, ...], dict[str, Any]] = {}
        self.record_batches(len(self.batches[0]), "images")
        harness.measurement.observed["image_size"] = ImageTask.size_of(first)

    def measure(self, side: str | None = None) -> Measurement:
        harness, side = self.harness, side or f"timed{self.channel.side}"
        waiting, first_pass = set(self.batches), dict[str, float]()
        with self._writer(side) as write:

            def count(batch: tuple[int, ...], output: np.ndarray) -> dict[str, float]:
                if batch in waiting:
                    waiting.remove(batch)
                    write(batch, output)
                    first_pass.update(self.images.seconds)
                return {"items": len(batch)}

            def load(part: list[tuple[int, ...]]) -> None:
                if self.batches[0] in part and waiting:  # forget the warm-up's share
                    self.images, self._placed = _Images(harness, self.images.paths), {}
                self._load(part)

            bench = harness.bench(self._run, count)
            bench.load, bench.parts = load, self._parts
            shapes = {len(batch): batch for batch in self.batches}
            measurement = harness.measure(bench, self.batches, list(shapes.values()))
        measurement.metrics |= first_pass
        measurement.outputs = self.outputs(self.score(side))
        return measurement

    def answer(self, side: str) -> Measurement:
        with self._writer(side) as write:
            for number, batch in enumerate(self.batches, 1):
                self.channel.progress(f"comparing outputs, batch {number} of {len(self.batches)}")
                write(batch, self._run(batch))
        self.score(side)
        return self.harness.finish({})

    def _load(self, part: list[tuple[int, ...]]) -> None:
        if part and list(self._placed) != part:
            self._placed.clear()
            for batch in part:
                self.channel.progress("decoding images")
                self._placed[batch] = self.images.place(batch)

    def _run(self, batch: tuple[int, ...]) -> np.ndarray:
        if batch not in self._placed:  # never in a timed run, which has loaded its part
            self._load([batch])
        return pooled(self.harness, self._placed[batch])

    @contextlib.contextmanager
    def _writer(self, side: str) -> Iterator[Any]:
        def write(batch: Sequence[int], output: np.ndarray) -> None:
            for index, row in self.images.split(batch, output):
                prediction = self.task.decode(self.images.paths[index], row)
                add(index, Entry(prediction, self.task.describe(prediction)))

        with self.predictions(side).writer(self.channel.rank) as add:
            yield write
