"""Runs a decoder's graph over a cache that stays in place, on the device."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from runner.inputs import batches

NOTES = "notes.json"  # beside the graph: its rotary positions, and the bytes that a step reads


class Engine:
    def __init__(self, session: Any, location: tuple[str, int], folder: Path) -> None:
        self.session, self._where = session, location
        self.notes = json.loads((folder / NOTES).read_bytes())
        self._cache: Any = None  # held here, since a binding keeps only its address
        inputs = {node.name: node for node in session.get_inputs()}
        self._cache_names = [n.removeprefix("past.") for n in inputs if n.startswith("past.")]
        self._takes_positions = "position_ids" in inputs
        cache = inputs["past.key.0"]
        self._dtype = np.dtype(np.float16 if cache.type == "tensor(float16)" else np.float32)
        _, self._kv_heads, _, self._head_size = cache.shape
        self._vocabulary = session.get_outputs()[0].shape[1]

    def prefill(
        self, rows: list[list[int]], new_tokens: int, first_position: int = 0
    ) -> np.ndarray:
        ids = np.array(batches.pad(rows, 0, left=False)["input_ids"])
        self._bind(len(ids), ids.shape[1] + new_tokens, first_position)
        self._lengths = np.array([len(row) - 1 for row in rows], np.int32)
        self._first = np.zeros((len(ids), 1), np.int64)
        positions = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
        return self._run(ids, self._lengths[:, None].astype(np.int64), positions)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        self._lengths = self._lengths + 1
        return self._run(tokens[:, None], self._first, self._lengths[:, None])

    def _bind(self, rows: int, slots: int, first_position: int) -> None:
        """`first_position` moves the rotary positions. Learned ones start at zero."""
        binding = self._binding = self.session.io_binding()
        self._logits = np.empty((rows, self._vocabulary), np.float32)
        address = self._logits.ctypes.data
        binding.bind_output("logits", "cpu", 0, np.float32, self._logits.shape, address)
        shape = (rows, self._kv_heads, slots, self._head_size)
        size = math.prod(shape)
        start = self._cache_of(size * len(self._cache_names))
        for index, name in enumerate(self._cache_names):
            placed = *self._where, self._dtype, shape, start + index * size * self._dtype.itemsize
            binding.bind_input(f"past.{name}", *placed)
            binding.bind_output(f"present.{name}", *placed)
        if "frequencies" in self.notes:
            frequencies = np.array(self.notes["frequencies"], np.float32)
            positions = first_position + np.arange(slots, dtype=np.float32)
            angles = positions[:, None] * frequencies
            tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
            scale = self.notes["rotary_scale"]
            self._tables = {name: self._upload(x * scale) for name, x in tables.items()}
            for name, table in self._tables.items():
                binding.bind_ortvalue_input(name, table)

    def _cache_of(self, size: int) -> int:
        """Returns its address. A GPU keeps the largest so far, to save sending zeros."""
        if self._where[0] == "cpu" or not self._cache or self._cache.shape()[0] < size:
            self._cache = None  # frees it first
            self._cache = self._upload(np.zeros(size, self._dtype))
        return int(self._cache.data_ptr())

    def _upload(self, array: np.ndarray) -> Any:
        values = array.astype(self._dtype, copy=False)
        return onnxruntime.OrtValue.ortvalue_from_numpy(values, *self._where)

    def _run(self, ids: np.ndarray, last_token: np.ndarray, positions: np.ndarray) -> np.ndarray:
        feed = {"input_ids": np.ascontiguousarray(ids, np.int64), "last_token": last_token}
        feed |= {"lengths": self._lengths, "longest": np.array(self._lengths.max() + 1, np.int32)}
        if self._takes_positions:
            feed["position_ids"] = positions.astype(np.int64)
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        self.session.run_with_iobinding(self._binding)
        return self._logits
