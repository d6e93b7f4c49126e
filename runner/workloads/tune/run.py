"""A tune from start to end: sets the search up, and hands over its answer."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from runner.backends.candidates import Target
from runner.errors import JobError
from runner.execution import workers
from runner.inputs import spool
from runner.job import Job, Optimization
from runner.result import Measurement
from runner.schema import build
from runner.search.halving import Search
from runner.search.standings import Standings
from runner.session import Session
from runner.workloads import inference
from runner.workloads.tune import best_config, bounds, conclusion, samples, trial_worker
from runner.workloads.tune.inputs import Inputs
from runner.workloads.tune.objective import Speed
from runner.workloads.tune.space import THREADS, Settings
from runner.workloads.tune.trial_worker import Device
from runner.workloads.tune.workspace import Workspace

if TYPE_CHECKING:
    from runner.workloads.tune import Tune

_SAMPLE_S = 0.5


def run(job: Job, tune: Tune, session: Session) -> Measurement:
    """An interrupt and `timing.timeout` leave the workspace for `resume=true`."""
    workspace, inputs = Workspace(session), _read_inputs(job, tune, session)
    with workers.Pool() as pool:
        # A kept worker's peak holds what earlier trials have left in it.
        session.pool = None if tune.max_memory else pool
        device = _probe(inputs, workspace)
        # A trial of the baseline would report its model as the job's.
        versions = {k: v for k, v in session.result.environment.items() if "model_" in k}
        try:
            measurement = _search(inputs, device, workspace)
        except JobError:
            if not session.is_overdue:
                workspace.remove()
            raise
        finally:
            session.result.environment |= versions
    workspace.remove()
    return measurement


def _read_inputs(job: Job, tune: Tune, session: Session) -> Inputs:
    task = inference.task_of(job, session)
    job = tune.narrow(job, task, session)
    if not (builtin := job.workload.builtin_texts):
        return Inputs(tune, job, task, [], [])
    return Inputs(tune, job, task, *samples.split(spool.read(session.scratch), job.seed, builtin))


def _probe(inputs: Inputs, workspace: Workspace) -> Device:
    """Where the budget ends before a worker has answered, no trial will need the device."""
    session = workspace.session
    try:
        with session.until(math.inf if workspace.has_trials else inputs.tune.budget_s):
            return session.call(inputs.job, trial_worker.probe, "looking at the device")
    except JobError as error:
        if error.status != "timeout" or session.is_overdue:
            raise
    return Device()


def _first_values(inputs: Inputs, device: Device, session: Session) -> dict[str, int]:
    """Returns fewer threads to start with, where other programs have kept cores busy so far.

    A thread that shares its core makes the others wait for it at every operator, which can make a
    model many times slower, and would leave a short budget with nothing.
    """
    import psutil  # a worker's interpreter need not have it

    def free_cores(busy_share: float) -> int:
        return max(1, round((psutil.cpu_count() or 1) * (1 - busy_share)))

    if device.is_cuda or THREADS in inputs.tune.hold or inputs.tune.workers > 1:
        return {}
    free = free_cores(session.result.environment["cpu_busy_share"])
    if free < device.threads:
        free = max(free, free_cores(psutil.cpu_percent(_SAMPLE_S) / 100))
    return {THREADS: free} if free < device.threads else {}


def _search(inputs: Inputs, device: Device, workspace: Workspace) -> Measurement:
    from runner.config import options  # imports Hydra, which a worker must not

    trials = workspace.open_trials(inputs.job, inputs.tune.budget_s)
    choose = functools.partial(_first_values, inputs, device, workspace.session)
    first: dict[str, int] = workspace.kept("first values", dict, choose)
    if first:
        workspace.warnings.append(
            "Other programs kept cores busy, so the baseline and each engine's first trial had "
            f"hardware.threads={first[THREADS]}. A quiet machine may have a faster setting."
        )
    mode, task = inputs.job.workload.mode, inputs.task
    target = Target(mode, device.is_cuda, device.emulated, layers=device.layers, task=task)
    backends: list[Any] = [build(Optimization, own) for own in options.installed("optimization")]
    space, speed = Settings(inputs, target, backends, first), Speed(workspace, inputs, trials)

    def hand_over(standings: Standings[Job]) -> Measurement:
        """best.yaml holds the answer so far, whenever the tune ends."""
        session, winner = workspace.session, standings.answer
        if not winner:
            (session.folder / best_config.NAME).unlink(missing_ok=True)
            return Measurement()
        measurement, job = speed.validation.result(winner, standings.baseline), winner.setting
        if job.data.path and job.data.pair_column is None:
            # So that `runner.load` knows of the pairs, and quantizes as the tune did.
            job = job.updated({"data.pair_column": session.reading.pair_column})
        best_config.write(job, inputs.task, measurement.observed, session.folder)
        return measurement

    search = Search(space, speed, bounds.of(inputs.tune), trials, on_round=hand_over)
    try:
        search.run()
        measurement = hand_over(search.standings)
        conclusion.add_to(measurement, search, space)
    except JobError as error:
        if not workspace.session.is_overdue:
            (workspace.session.folder / best_config.NAME).unlink(missing_ok=True)
        found = Measurement(trials=conclusion.rows(search.standings))
        raise JobError(str(error), error.status, found) from None
    if winner := search.standings.answer:
        speed.validation.restore_profile(winner)
    measurement.metrics["trials"] = speed.count
    measurement.warn(*workspace.warnings)
    return measurement
