"""Where a tune's workers run, and the folder that lets an interrupted tune go on."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from runner.errors import IncomparableError, JobError
from runner.inputs import spool
from runner.result import flatten, write_whole
from runner.search.problem import TrialError
from runner.search.trials import Trials
from runner.session import Session
from runner.system.redact import scrub
from runner.workloads.tune import best_config
from runner.workloads.tune.inputs import Drawn, Inputs

T = TypeVar("T")
_FOLDER, _TRIALS = "unfinished", "trials.json"
# These do not affect a trial. The inputs are compared by their digest.
_IGNORED_KEYS = ("tracking.", "output_dir", "resume", "timing.timeout", "data.path")
_MACHINE_KEYS = (
    *("cpu_model", "cpu_instruction_sets", "cpu_usable_cores", "gpus", "gpu", "gpu_driver"),
    *("runner_version", "python", "libraries", "use_hub_kernels", "scorer_sha256"),
)


class Workspace:
    def __init__(self, session: Session, inputs: Inputs) -> None:
        self.session, self.inputs = session, inputs
        self.folder = (session.folder / _FOLDER).absolute()
        self.best = session.folder / best_config.NAME
        self.warnings: list[str] = []

    @property
    def has_trials(self) -> bool:
        return (self.folder / _TRIALS).exists()

    def open_trials(self) -> Trials:
        """With `resume`, goes on from the stored ones. A worker must have told its versions."""
        session, job, budget_s = self.session, self.inputs.job, self.inputs.tune.budget_s
        config = flatten(session.result.config)
        config = {key: config[key] for key in config if not key.startswith(_IGNORED_KEYS)}
        known = session.result.environment
        identity = {key: known[key] for key in known if key in _MACHINE_KEYS or "model_" in key}
        identity |= {"config": config, "set of inputs": session.data.get("data_sha256")}
        identity["GGUF file"] = [side.model.gguf_version for side in (job, job.as_baseline())]
        identity["memory"] = round(known["memory_bytes"] / 2**30)  # it moves from boot to boot
        path, spent_s = self.folder / _TRIALS, session.elapsed_s
        trials = Trials(path, identity, budget_s, lambda: session.elapsed_s, spent_s)
        if job.resume and self.has_trials:
            try:
                trials.load()
                return trials
            except ValueError as error:
                self.warnings.append(f"The stored trials were not used: {error}.")
        self.remove()
        shutil.rmtree(session.folder / "inner", ignore_errors=True)
        self.best.unlink(missing_ok=True)
        self.folder.mkdir(parents=True)
        return trials

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def kept(self, name: str, kind: Callable[..., T], make: Callable[[], T]) -> T:
        """Returns the dict or dataclass that is stored as `name`, which `make` gives at first."""
        if not (path := self.path(name).with_suffix(".json")).exists():
            write_whole(path, json.dumps(make(), default=vars))
        return kind(**json.loads(path.read_bytes()))

    def path(self, name: str) -> Path:
        return self.folder / "steps" / hashlib.sha256(name.encode()).hexdigest()[:16]

    @contextlib.contextmanager
    def on(self, part: str, inputs: list[Drawn]) -> Iterator[None]:
        """Gives workers these inputs. Each part has a folder, with the baseline's answers."""
        scratch, self.session.scratch = self.session.scratch, self.folder / part
        try:
            self.session.scratch.mkdir(exist_ok=True)
            in_file_order = sorted(inputs, key=lambda drawn: drawn.place)
            spool.write_records([drawn.record for drawn in in_file_order], self.session.scratch)
            yield
        finally:
            self.session.scratch = scratch

    @contextlib.contextmanager
    def trial(self, limit_s: float) -> Iterator[None]:
        """An error in the block ends one trial, unless no other trial could fare better."""
        try:
            with self.session.until(self.session.elapsed_s + limit_s):
                yield
        except JobError as error:
            if self.session.is_overdue or isinstance(error, IncomparableError):
                raise
            if error.status == "timeout":
                raise TrialError("workload.budget_s ran out.", "timeout") from None
            raise TrialError(scrub(str(error)), error.status) from None

    @contextlib.contextmanager
    def fresh_workers(self) -> Iterator[None]:
        """Ends the workers that the search keeps, which hold memory."""
        pool, self.session.pool = self.session.pool, None
        if pool:
            pool.close()
        try:
            yield
        finally:
            self.session.pool = pool
