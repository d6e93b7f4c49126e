"""Runs the kernels over a cache that stays in place. Rows of any lengths need no padding."""

import ctypes
import json
import math
from pathlib import Path

import numpy as np

from runner.backends.decoder.expert_reads import ExpertReads
from runner.backends.decoder.rotary import Rotary, long_rows
from runner.backends.native import library, structs
from runner.backends.native.structs import TILE
from runner.backends.native.team import Team
from runner.errors import JobError

# A step reads WEIGHTS but for the experts that it leaves out, and a row of each of the TABLES.
NOTES, WEIGHTS, TABLES = "notes.json", "weights.bin", "tables.bin"
ALIGNMENT = 64
_PASS_TOKENS = 192  # so that a pass's inputs stay in a core's own cache
_SPAN_TOKENS = 12  # of one row, whose attention one thread does
_LARGEST_BLOCK = 256


class Engine:
    def __init__(self, folder: Path, threads: int, is_mapped: bool = False) -> None:
        """Weights that are read, and not mapped, lie in huge pages and so are faster."""
        notes = self.notes = json.loads((folder / NOTES).read_bytes())
        self.build = library.best_build()
        self.team = Team(library.load(folder, self.build), threads)
        self.weights = (
            np.memmap(folder / WEIGHTS, mode="r") if is_mapped else _read(folder / WEIGHTS)
        )
        if self.weights.nbytes != notes["size"]:
            raise JobError(f"{folder / WEIGHTS} is not whole. Copy it again.")
        self._tables = [
            np.asarray(np.memmap(folder / TABLES, mode="r", **table)) for table in notes["tables"]
        ]
        self._rotaries = [Rotary(**rotary) for rotary in notes["rotaries"]]
        self.expert_reads = ExpertReads(notes["expert_bytes"], notes["token_expert_bytes"])

        address = self.weights.ctypes.data
        layers = [structs.filled(structs.Layer, layer, address) for layer in notes["layers"]]
        self._layers = (structs.Layer * len(layers))(*layers)
        mlps = [structs.filled(structs.Mlp, mlp, address) for mlp in notes["mlps"]]
        self._mlps = (structs.Mlp * len(mlps))(*mlps)
        model = self._model = structs.filled(structs.Model, notes["model"], address)
        model.layers, model.mlps = ctypes.addressof(self._layers), ctypes.addressof(self._mlps)

        matrices = [one.qkv for one in layers] + [one.router for one in layers]
        matrices += [mlp.up for mlp in mlps]
        widest = max(model.head.inputs, *(matrix.outputs for matrix in matrices))
        # The rest keeps the rows from falling into the same sets of a cache.
        width = _rounded_up(widest, _LARGEST_BLOCK) + 64
        self._pass, self._held = structs.Pass(width=width), dict[str, np.ndarray]()
        for name, share in {"inputs": 1, "outputs": 1, "levels": 2, "scales": 16}.items():
            self._point(name, _aligned((_PASS_TOKENS * (1 + model.chosen), width // share)))
        self._point("is_read", self.expert_reads.is_read)
        self._logits = _aligned((0, _rounded_up(model.head.outputs, TILE)))
        self._first_position = 0

    def prefill(
        self, rows: list[list[int]], new_tokens: int, first_position: int = 0
    ) -> np.ndarray:
        lengths = self._lengths = np.array([len(row) for row in rows])
        self._use(self._new_cache(len(rows), int(lengths.max()) + new_tokens))
        self._first_position = first_position
        self._is_long = long_rows(self._rotaries, first_position + lengths)
        places = [(index, at) for index, row in enumerate(rows) for at in range(len(row))]
        return self._run(np.concatenate(rows), places, lengths.cumsum() - 1)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        places = list(enumerate(self._lengths.tolist()))
        self._lengths = self._lengths + 1
        self.expert_reads.is_read.fill(0)
        logits = self._run(tokens, places, np.arange(len(tokens)))
        self.expert_reads.count_step(len(tokens))
        return logits

    def reserve(self, slots: int, kept: int) -> None:
        """Makes room for one row, and keeps the first `kept` tokens of the row that it has."""
        if not kept:
            self._use(self._new_cache(1, slots))
        elif slots > self._pass.slots:
            old, grown = self._held["cache"], self._new_cache(1, 2 * slots)
            keys, grown_keys = (n * self._model.head_size for n in self._slots_of(old, grown))
            grown[..., :keys] = old[..., :keys]
            values = old[..., keys:]
            grown[..., grown_keys : grown_keys + values.shape[-1]] = values
            self._use(grown)

    def share(self, other: "Engine") -> None:
        """Works in the cache that another engine of this model has reserved."""
        self._use(other._held["cache"])

    def extend(
        self, tokens: list[int], start: int, count: int, is_long: bool = False
    ) -> np.ndarray:
        """See `RowModel.extend`. `is_long` chooses LongRoPE's frequencies."""
        self._is_long = np.array([is_long])
        places = [(0, start + offset) for offset in range(len(tokens))]
        return self._run(np.array(tokens), places, np.arange(len(tokens) - count, len(tokens)))

    @property
    def _slot_size(self) -> int:
        return int(self._model.head_size + _rounded_up(self._model.head_size, TILE))

    def _slots_of(self, *caches: np.ndarray) -> list[int]:
        return [cache.shape[-1] // self._slot_size for cache in caches]

    def _new_cache(self, rows: int, slots: int) -> np.ndarray:
        self._held.pop("cache", None)  # frees it first
        size = _rounded_up(slots, TILE) * self._slot_size
        return _aligned((self._model.layer_count, rows, self._model.kv_heads, size))

    def _use(self, cache: np.ndarray) -> None:
        self._pass.rows, (self._pass.slots,) = cache.shape[1], self._slots_of(cache)
        self._point("cache", cache)
        self._point("scores", _aligned((self.team.threads, structs.QUERIES, self._pass.slots)))

    def _point(self, name: str, array: np.ndarray) -> None:
        self._held[name] = array
        setattr(self._pass, name, array.ctypes.data)

    def _run(
        self, ids: np.ndarray, places: list[tuple[int, int]], scored: np.ndarray
    ) -> np.ndarray:
        """`places` are each token's row and position. The kernels check no bounds."""
        rows, slots = self._pass.rows, self._pass.slots
        if len(ids) != len(places) or not all(r < rows and 0 <= at < slots for r, at in places):
            raise IndexError(f"The cache has room for {rows} rows of {slots} tokens.")
        if len(scored) > len(self._logits):  # a fresh buffer would fault in every page
            self._logits = _aligned((len(scored), self._logits.shape[1]))
        done = 0
        for first in range(0, len(ids), _PASS_TOKENS):
            end = first + _PASS_TOKENS
            own = scored[(scored >= first) & (scored < end)] - first
            self._point("logits", self._logits[done:])
            self._run_pass(ids[first:end], places[first:end], own)
            done += len(own)
        logits = self._logits[: len(scored), : self._model.head.outputs]
        if (scale := self.notes["logit_scale"]) != 1:
            logits *= np.float32(scale)
        if cap := self.notes["logit_cap"]:
            logits /= np.float32(cap)
            np.tanh(logits, out=logits)
            logits *= np.float32(cap)
        return logits

    def _run_pass(self, ids: np.ndarray, places: list[tuple[int, int]], scored: np.ndarray) -> None:
        tokens, spans = np.array(places, np.int32), [0]
        for index in range(1, len(places)):
            if places[index][0] != places[index - 1][0] or index - spans[-1] == _SPAN_TOKENS:
                spans.append(index)
        residual = _widened(self._tables[0][ids]) * np.float32(self.notes["embedding_scale"])
        for learned in self._tables[1:]:
            residual += _widened(learned[tokens[:, 1]])
        positions, is_long = tokens[:, 1] + self._first_position, self._is_long[tokens[:, 0]]
        self._point("turns", np.array([one.table(positions, is_long) for one in self._rotaries]))
        self._point("residual", residual)
        self._point("tokens", tokens)
        self._point("spans", np.array([*spans, len(places)], np.int32))
        self._point("scored", scored.astype(np.int32))
        self._pass.token_count, self._pass.span_count = len(places), len(spans)
        self._pass.scored_count = len(scored)
        self.team.forward(self._model, self._pass)


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Zeros in FP32, which start at a cache line."""
    size = math.prod(shape)
    room = np.zeros(size + ALIGNMENT // 4, np.float32)
    return room[-room.ctypes.data % ALIGNMENT // 4 :][:size].reshape(shape)


def _read(path: Path) -> np.ndarray:
    weights = _aligned((path.stat().st_size // 4,))
    with path.open("rb") as file:
        file.readinto(weights.data)
    return weights


def _widened(rows: np.ndarray) -> np.ndarray:
    if rows.dtype == np.uint16:  # bf16
        rows = (rows.astype(np.uint32) << 16).view(np.float32)
    return np.asarray(rows)
