"""Runs a decoder's graph over a cache that stays in place, on the device."""

from typing import Any, NamedTuple

import numpy as np
import torch

from runner.inputs import batches


class Rotary(NamedTuple):
    frequencies: list[float]
    scale: float


class Engine:
    def __init__(self, session: Any, device: str, rotary: Rotary | None) -> None:
        self.session, self._device, self._rotary = session, device, rotary
        inputs = {node.name: node for node in session.get_inputs()}
        self._cache_names = [n.removeprefix("past.") for n in inputs if n.startswith("past.")]
        self._takes_positions = "position_ids" in inputs
        cache = inputs["past.key.0"]
        self._dtype = torch.float16 if cache.type == "tensor(float16)" else torch.float32
        _, self._kv_heads, _, self._head_size = cache.shape
        self._vocabulary = session.get_outputs()[0].shape[1]

    def prefill(self, rows: list[list[int]], new_tokens: int) -> np.ndarray:
        ids = np.array(batches.pad(rows, 0, left=False)["input_ids"])
        self._bind(len(ids), ids.shape[1] + new_tokens)
        self._lengths = np.array([len(row) - 1 for row in rows], np.int32)
        self._first = np.zeros((len(ids), 1), np.int64)
        positions = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
        return self._run(ids, self._lengths[:, None].astype(np.int64), positions)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        self._lengths = self._lengths + 1
        return self._run(tokens[:, None], self._first, self._lengths[:, None])

    def _bind(self, rows: int, slots: int) -> None:
        binding = self._binding = self.session.io_binding()
        self._held: list[torch.Tensor] = []  # a binding keeps only their addresses

        def place(tensor: torch.Tensor) -> tuple[Any, ...]:
            self._held.append(tensor)
            kind = np.float16 if tensor.dtype == torch.float16 else np.float32
            where = tensor.device.type, tensor.device.index or 0
            return *where, kind, tensor.shape, tensor.data_ptr()

        logits = torch.empty(rows, self._vocabulary)
        binding.bind_output("logits", *place(logits))
        self._logits = logits.numpy()
        shape = (len(self._cache_names), rows, self._kv_heads, slots, self._head_size)
        cache = torch.zeros(shape, dtype=self._dtype, device=self._device)
        for name, placed in zip(self._cache_names, map(place, cache), strict=True):
            binding.bind_input(f"past.{name}", *placed)
            binding.bind_output(f"present.{name}", *placed)
        if rotary := self._rotary:
            angles = torch.arange(slots)[:, None] * torch.tensor(rotary.frequencies)
            for name, table in (("cos", angles.cos()), ("sin", angles.sin())):
                binding.bind_input(name, *place((table * rotary.scale).to(cache)))
        if cache.is_cuda:  # ONNX Runtime has a stream of its own
            torch.cuda.synchronize(cache.device)

    def _run(self, ids: np.ndarray, last_token: np.ndarray, positions: np.ndarray) -> np.ndarray:
        feed = {"input_ids": np.ascontiguousarray(ids, np.int64), "last_token": last_token}
        feed |= {"lengths": self._lengths, "longest": np.array(self._lengths.max() + 1, np.int32)}
        if self._takes_positions:
            feed["position_ids"] = positions.astype(np.int64)
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        self.session.run_with_iobinding(self._binding)
        return self._logits
