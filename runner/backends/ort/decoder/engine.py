"""Runs a decoder's graph over a cache that stays in place, on the device."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from runner.backends.decoder.expert_reads import ExpertReads
from runner.backends.decoder.rotary import Rotary, long_rows
from runner.inputs import batches

NOTES = "notes.json"  # beside the graph: its rotary positions, and the bytes that a step reads


class Engine:
    def __init__(self, session: Any, location: tuple[str, int], folder: Path) -> None:
        self.session, self._where = session, location
        self.notes = json.loads((folder / NOTES).read_bytes())
        self._rotaries = [Rotary(**rotary) for rotary in self.notes["rotaries"]]
        self.expert_reads = ExpertReads(
            self.notes["expert_bytes"], self.notes["token_expert_bytes"]
        )
        self._cache: Any = None  # held here, since a binding keeps only its address
        inputs = {node.name: node for node in session.get_inputs()}
        self._cache_names = [n.removeprefix("past.") for n in inputs if n.startswith("past.")]
        self._takes_positions = "position_ids" in inputs
        cache = inputs["past.key.0"]
        self.dtype = np.dtype(np.float16 if cache.type == "tensor(float16)" else np.float32)
        _, self._kv_heads, _, self._head_size = cache.shape
        self._shape = (0, self._kv_heads, 0, self._head_size)  # of each layer's keys, or values
        self._buffer = np.empty((0, session.get_outputs()[0].shape[1]), np.float32)  # of logits

    def prefill(
        self, rows: list[list[int]], new_tokens: int, first_position: int = 0
    ) -> np.ndarray:
        ids = np.array(batches.pad(rows, 0, left=False)["input_ids"])
        self._allocate(len(ids), ids.shape[1] + new_tokens)
        self._bind(first_position)
        self._lengths = np.array([len(row) - 1 for row in rows], np.int32)
        self._is_long = long_rows(self._rotaries, first_position + self._lengths + 1)
        self._first = np.zeros((len(ids), 1, 1), np.int64)
        positions = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
        return self._run(ids, self._lengths[:, None, None].astype(np.int64), positions)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        self._lengths = self._lengths + 1
        logits = self._run(tokens[:, None], self._first, self._lengths[:, None])
        self.expert_reads.count_step(len(tokens))
        return logits

    def reserve(self, slots: int, kept: int) -> None:
        """Makes room for one row, and keeps the first `kept` tokens of the row that it has."""
        if not kept:
            self._allocate(1, slots)
        elif slots > self._shape[2]:
            old = self._cache.numpy()[: self._cache_size].reshape(-1, *self._shape[2:])
            self._shape = (1, self._kv_heads, 2 * slots, self._head_size)
            grown = np.zeros((len(old), *self._shape[2:]), self.dtype)
            grown[:, :kept] = old[:, :kept]
            self._cache = self._upload(grown.ravel())
        self._bind()

    def share(self, other: "Engine") -> None:
        """Works in the cache that another graph of this model has reserved."""
        self._cache, self._shape = other._cache, other._shape
        self._bind()

    def extend(
        self, tokens: list[int], start: int, count: int, is_long: bool = False
    ) -> np.ndarray:
        """See `RowModel.extend`. After a cache, attention takes several tokens only for one row."""
        self._is_long = np.array([is_long])
        if count != len(self._logits):
            self._bind_logits(count)
        self._lengths = np.array([start + len(tokens) - 1], np.int32)
        indices = np.arange(len(tokens), dtype=np.int64)[None]
        return self._run(np.array([tokens]), indices[:, -count:, None], start + indices)

    def _bind(self, first_position: int = 0) -> None:
        """`first_position` moves the rotary positions. Learned ones start at zero."""
        binding = self._binding = self.session.io_binding()
        rows, _, slots, _ = shape = self._shape
        self._bind_logits(rows)
        size, start = math.prod(shape), int(self._cache.data_ptr())
        for index, name in enumerate(self._cache_names):
            placed = *self._where, self.dtype, shape, start + index * size * self.dtype.itemsize
            binding.bind_input(f"past.{name}", *placed)
            binding.bind_output(f"present.{name}", *placed)
        if len(flags := self.expert_reads.is_read):
            binding.bind_output("is_read", "cpu", 0, flags.dtype, flags.shape, flags.ctypes.data)
        self._tables, positions = {}, first_position + np.arange(slots)
        for number, rotary in enumerate(self._rotaries):
            table = rotary.table(positions, is_long=False)
            if rotary.original_length:  # the long frequencies follow, at `slots` more
                table = np.concatenate([table, rotary.table(positions, is_long=True)], 1)
            for name, values in zip((f"cos.{number}", f"sin.{number}"), table, strict=True):
                self._tables[name] = self._upload(values)
                binding.bind_ortvalue_input(name, self._tables[name])

    def _bind_logits(self, count: int) -> None:
        """Keeps the largest buffer so far, since a fresh one faults in every page."""
        if count > len(self._buffer):
            self._buffer = np.empty((count, self._buffer.shape[1]), np.float32)
        logits = self._logits = self._buffer[:count]
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)

    def _allocate(self, rows: int, slots: int) -> None:
        """A GPU keeps the largest cache so far, to save sending zeros."""
        self._shape = (rows, self._kv_heads, slots, self._head_size)
        if self._where[0] == "cpu" or not self._cache or self._cache.shape()[0] < self._cache_size:
            self._cache = None  # frees it first
            self._cache = self._upload(np.zeros(self._cache_size, self.dtype))

    @property
    def _cache_size(self) -> int:
        return math.prod(self._shape) * len(self._cache_names)

    def _upload(self, array: np.ndarray) -> Any:
        values = array.astype(self.dtype, copy=False)
        return onnxruntime.OrtValue.ortvalue_from_numpy(values, *self._where)

    def _run(self, ids: np.ndarray, scored: np.ndarray, positions: np.ndarray) -> np.ndarray:
        feed = {"input_ids": np.ascontiguousarray(ids, np.int64), "scored": scored}
        feed |= {"lengths": self._lengths, "longest": np.array(self._lengths.max() + 1, np.int32)}
        if self._takes_positions:
            feed["position_ids"] = positions + self._shape[2] * self._is_long[:, None].astype(
                np.int64
            )
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        self.session.run_with_iobinding(self._binding)
        return self._logits
