"""Finds the fastest setting that keeps the answers, validates it, and writes best.yaml."""

import math
import shutil
from dataclasses import dataclass
from typing import Any

from runner.backends.candidates import Target
from runner.backends.interface import backend_of
from runner.errors import JobError
from runner.execution import workers
from runner.job import Job, Optimization
from runner.result import Measurement
from runner.schema import build
from runner.search.halving import Search
from runner.session import Session
from runner.workloads import inference
from runner.workloads.tune import best_config, conclusion, corpus, trial_worker
from runner.workloads.tune.inputs import Inputs
from runner.workloads.tune.keys import THREADS, TuneKeys
from runner.workloads.tune.objective import Speed
from runner.workloads.tune.space import Cores, Settings
from runner.workloads.tune.trial_worker import Device
from runner.workloads.tune.workspace import Workspace

_SAMPLE_S = 0.5


@dataclass(frozen=True)
class Tune(TuneKeys):
    default_model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    columns = ("speedup", "score_change", "top1_agreement", "items_per_s", "output_tokens_per_s")
    tuning_keys = (*TuneKeys.tuning_keys, "budget_s", "hold")
    has_large_builtin = True

    def run(self, job: Job, session: Session) -> Measurement:
        """An interrupt and `timing.timeout` leave the workspace for `resume=true`."""
        workspace = Workspace(session, Inputs(self, job, inference.task_of(job, session), session))
        with workers.Pool() as pool:
            # A kept worker's peak holds what earlier trials have left in it.
            session.pool = None if self.max_memory else pool
            device = _probe(workspace)
            # A trial of the baseline would report its model as the job's.
            versions = {k: v for k, v in session.result.environment.items() if "model_" in k}
            try:
                measurement, winner = _search(workspace, device)
                if winner:
                    self.measure_winner(winner, workspace, measurement)
            except JobError:
                if not session.is_overdue:
                    workspace.remove()
                    workspace.best.unlink(missing_ok=True)
                raise
            finally:
                session.result.environment |= versions
        workspace.remove()
        return measurement

    def measure_winner(self, winner: Job, workspace: Workspace, found: Measurement) -> None:
        """Lets a subclass add to the tune's figures, while an interrupt still loses no trial."""


def _probe(workspace: Workspace) -> Device:
    """Where the budget ends before a worker has answered, no trial will need the device."""
    session, inputs = workspace.session, workspace.inputs
    try:
        with session.until(math.inf if workspace.has_trials else inputs.tune.budget_s):
            return session.call(inputs.job, trial_worker.probe, "looking at the device")
    except JobError as error:
        if error.status != "timeout" or session.is_overdue:
            raise
    return Device()


def _cores(inputs: Inputs, device: Device, session: Session) -> Cores:
    """Returns the device's threads, or only the free cores where other programs keep some busy.

    A thread that shares its core makes the others wait for it at every operator, which can make a
    model many times slower, and would leave a short budget with nothing.
    """
    import psutil  # a worker's interpreter need not have it

    def free_cores(busy_share: float) -> int:
        return max(1, round((psutil.cpu_count() or 1) * (1 - busy_share)))

    are_fixed = THREADS in inputs.tune.hold or inputs.tune.workers > 1
    take_threads = all(backend_of(j).takes_threads for j in (inputs.job, inputs.job.as_baseline()))
    if device.is_cuda or are_fixed or not take_threads:
        return Cores(device.threads)
    free = free_cores(session.result.environment["cpu_busy_share"])
    if free < device.threads:
        free = max(free, free_cores(psutil.cpu_percent(_SAMPLE_S) / 100))
    return Cores(min(free, device.threads), others_are_busy=free < device.threads)


def _search(workspace: Workspace, device: Device) -> tuple[Measurement, Job | None]:
    """Returns the tune's figures, and its winner."""
    from runner.config import options  # imports Hydra, which a worker must not

    session, inputs, trials = workspace.session, workspace.inputs, workspace.open_trials()
    cores = workspace.kept("cores", Cores, lambda: _cores(inputs, device, session))
    if cores.others_are_busy:
        workspace.warnings.append(
            f"Other programs kept cores busy, so the baseline and every candidate had only "
            f"{cores.count} of {device.threads}. A quiet machine may have a faster setting."
        )
    mode, task = inputs.job.workload.mode, inputs.task
    target = Target(mode, device.is_cuda, device.emulated, layers=device.layers, task=task)
    backends: list[Any] = [build(Optimization, own) for own in options.installed("optimization")]
    space, speed = Settings(inputs, target, backends, cores), Speed(workspace, trials)

    def hand_over() -> Measurement:
        """best.yaml holds the answer so far, whenever the tune ends."""
        if not (winner := search.answer):
            workspace.best.unlink(missing_ok=True)
            return Measurement()
        measurement, job = Measurement(), winner.setting
        if winner.rounds:
            measurement = speed.validation(winner, search.baseline).result(len(winner.rounds))
        if job.data.path and job.data.pair_column is None:
            # So that `runner.load` knows of the pairs, and quantizes as the tune did.
            job = job.updated({"data.pair_column": session.reading.pair_column})
        best_config.write(job, task, measurement.observed, session.folder)
        return measurement

    search: Search[Job] = Search(space, speed, inputs.tune.constraints, trials, on_round=hand_over)
    try:
        search.run()
        measurement = hand_over()
        conclusion.add_to(measurement, search)
    except JobError as error:
        found = Measurement(trials=conclusion.rows(search))
        raise JobError(str(error), error.status, found) from None
    if search.answer:
        profile = speed.validation(search.answer, search.baseline).profile
        if profile.exists():
            shutil.move(profile, session.folder / "profile")
    measurement.metrics["trials"] = speed.count
    measurement.warn(*workspace.warnings, *corpus.doubts(measurement, session.reading))
    return measurement, search.answer.setting if search.answer else None
