"""Loads the model in an export's folder."""

import ctypes
import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from runner.backends.harness import Harness
from runner.backends.speculation import draft_model
from runner.channel import Alone
from runner.errors import UnsupportedError
from runner.inputs.records import Kind
from runner.job import Job, Precision
from runner.models.checkpoint import Checkpoint
from runner.runtime import replay
from runner.runtime.engine import Engine, Reply
from runner.schema import build
from runner.system import forks, machine
from runner.tasks.generative import GenerativeTask

MODEL, SETTINGS, EXAMPLES = "model", "settings.json", "examples.json"
DRAFT = "draft"  # in MODEL


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the job knew through torch, or by its machine."""

    device: str
    compute_dtype: str
    threads: int
    needs_torch: bool
    takes_token_types: bool
    needs_vnni: bool
    conversions: list[str]  # the folders of the back end's files
    frame_kinds: list[Kind]  # what a DataFrame's columns are chosen for
    # Of a model that drafts: its job's `precision` and `scheme_options`, and its `conversions`.
    draft: dict[str, Any] | None = None


@dataclasses.dataclass
class _PlainDevice:
    """All that a back end with no torch asks of its device."""

    name: str
    compute_dtype: str
    threads: int
    limit = None
    warnings = ()

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda")

    def environment(self) -> dict[str, Any]:
        return {}

    def synchronize(self) -> None:
        pass

    def rest_torch(self) -> None:
        pass

    def use_tf32(self, enabled: bool) -> None:
        pass


class _ExportedCheckpoint(Checkpoint):
    def read_weights(self, folder: str) -> dict[str, np.ndarray]:
        return dict(safetensors.numpy.load_file(self.fetch(f"{folder}/model.safetensors")))


class ExportedHarness(Harness):
    def __init__(self, job: Job, folder: Path, setup: Setup, scratch: Path) -> None:
        if setup.needs_vnni and machine.int8_overflows():
            raise UnsupportedError(
                "These int8 weights were made for a CPU with VNNI. On this one their sums may "
                "overflow and change the answers. Tune and export on a CPU of this kind: that "
                "export runs on both."
            )
        self._setup, self._folders = setup, (folder / name for name in setup.conversions)
        self.exported = folder / next(iter(setup.conversions), "")
        channel: Any = Alone()
        channel.scratch = scratch
        super().__init__(job.updated({"model.name": str(folder)}), channel)
        forks.notify(self)

    def after_fork(self) -> None:
        """Never frees this copy: an engine would wait for threads that the child does not have."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _open_device(self) -> Any:
        if self._setup.needs_torch:
            return super()._open_device()
        threads = self.job.hardware.threads or self._setup.threads
        return _PlainDevice(self._setup.device, self._setup.compute_dtype, threads)

    def _open_checkpoint(self) -> Checkpoint:
        checkpoint = _ExportedCheckpoint(self.job.model)
        checkpoint.takes_token_types = self._setup.takes_token_types
        return checkpoint

    def _harness_of_draft(self, job: Job) -> Harness:
        saved, folder = self._setup.draft, Path(str(self.job.model.name))
        assert saved
        if draft_model(self.job):
            folder /= DRAFT
        precision = build(Precision, saved["precision"])
        job = dataclasses.replace(job, precision=precision, scheme_options=saved["scheme_options"])
        setup = dataclasses.replace(self._setup, conversions=saved["conversions"], draft=None)
        return ExportedHarness(job, folder, setup, self.channel.scratch)

    def export(self, convert: Callable[..., None], *sources: Path, **settings: Any) -> Path:
        return next(self._folders)


class ExportedEngine(Engine):
    """Raises UnsupportedError unless the model answers its examples as it did."""

    def __init__(self, folder: Path, job: Job, setup: Setup, max_prompt_tokens: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._scratch, self._max_prompt_tokens = forks.TemporaryFolder(), max_prompt_tokens
        super().__init__(ExportedHarness(job, folder / MODEL, setup, self._scratch.path))
        replay.check(self, json.loads((folder / EXAMPLES).read_bytes()))

    def predict(self, inputs: list[Any], new_tokens: int | None) -> Reply:
        # A model such as T5 takes any length, with memory that grows as its square.
        if self.signature.takes_new_tokens and not self.harness.checkpoint.positions:
            assert isinstance(self.harness.task, GenerativeTask)
            length = max(map(len, self.harness.task.tokenize(inputs)))
            if length > self._max_prompt_tokens:
                raise TypeError(
                    f"A prompt has {length:,} tokens, and this model's max_prompt_tokens is "
                    f"{self._max_prompt_tokens:,}. Send a shorter one."
                )
        return super().predict(inputs, new_tokens)
