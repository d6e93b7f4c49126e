"""An exported model's harness, which opens the folder's files. It is copied into each export."""

import ctypes
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from runner.backends.harness import Harness
from runner.channel import Alone
from runner.errors import UnsupportedError
from runner.job import Job
from runner.models.checkpoint import Checkpoint
from runner.system import forks, machine


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the job knew through torch, or by its machine."""

    device: str
    compute_dtype: str
    threads: int
    needs_torch: bool
    takes_token_types: bool
    needs_vnni: bool
    conversions: list[str]  # the folders of the back end's files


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
    def __init__(self, job: Job, folder: Path, facts: Facts, scratch: Path) -> None:
        if facts.needs_vnni and machine.int8_overflows():
            raise UnsupportedError(
                "These int8 weights were made for a CPU with VNNI. On this one their sums may "
                "overflow and change the answers. Tune and export on a CPU of this kind: that "
                "export runs on both."
            )
        self._facts, self._folders = facts, (folder / name for name in facts.conversions)
        self.exported = folder / next(iter(facts.conversions), "")
        channel: Any = Alone()
        channel.scratch = scratch
        super().__init__(job.updated({"model.name": str(folder)}), channel)
        forks.notify(self)

    def after_fork(self) -> None:
        """Never frees this copy: an engine would wait for threads that the child does not have."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _open_device(self) -> Any:
        if self._facts.needs_torch:
            return super()._open_device()
        threads = self.job.hardware.threads or self._facts.threads
        return _PlainDevice(self._facts.device, self._facts.compute_dtype, threads)

    def _open_checkpoint(self) -> Checkpoint:
        checkpoint = _ExportedCheckpoint(self.job.model)
        checkpoint.takes_token_types = self._facts.takes_token_types
        return checkpoint

    def export(self, convert: Callable[..., None], *sources: Path, **settings: Any) -> Path:
        return next(self._folders)
