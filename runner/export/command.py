"""Makes an export beside its place, checks it, and only then moves it there."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from runner.api.job_file import job_of
from runner.api.predictor import Predictor
from runner.backends.interface import backend_of
from runner.errors import JobError, RefusedError, one_line
from runner.execution import scratch
from runner.export import card, examples, figures, mlmodel, model_files
from runner.export.check import Check
from runner.export.code import Code
from runner.export.engine import EXAMPLES, MODEL, SETTINGS
from runner.export.intake import Intake
from runner.export.pyfunc import JOB_KEYS
from runner.export.replay import without_sampling
from runner.inputs import requests
from runner.job import Data, Job, Model, Tracking
from runner.result import Result
from runner.system import machine
from runner.system.progress import say
from runner.system.redact import scrub
from runner.tracking import sync
from runner.tracking.tracker import Tracker
from runner.workloads.tune.space import describe


def export(config: Path, out: Path, name: str | None = None, trust: bool = False) -> None:
    """Raises RefusedError before it begins, and JobError where the model or the check fails."""
    job, target = job_of(config, trust), out.resolve()
    _check_job(job)
    _check_target(target, out)
    result = figures.of_setting(config, job)
    tracker = None if name is None else _registry(name, result, config.parent)
    for leftover in target.parent.glob(".*"):
        if scratch.is_scratch(leftover.name):
            scratch.remove_if_abandoned(leftover)
    with scratch.within(target.parent) as work:
        folder = _make(job, result, work, needs_figures=bool(tracker))
        _check_target(target, out)
        folder.rename(target)  # which fails if the target holds anything by now
    size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    say(f"Exported: {out} ({size / 2**20:,.0f} MiB). Its README.md says how to run it.")
    if tracker and result and name:
        try:
            version = tracker.register(name, result, config.parent, target)
        except Exception as error:
            raise JobError(
                f"The folder is complete, but MLflow at {tracker.location} did not register it: "
                f"{scrub(one_line(error))}"
            ) from None
        say(f"Registered: models:/{name}/{version}, in {tracker.location}")


def _check_job(job: Job) -> None:
    if backend_of(job).is_served:
        raise RefusedError(
            f"optimization={job.optimization.name} is a server, which already runs without runner. "
            "Export takes a local back end."
        )
    if job.model.random_weights:
        raise RefusedError("This model has random weights. Tune one that is trained.")


def _check_target(target: Path, named: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise RefusedError(f"'{named}' holds something already. Give --out a new or empty folder.")
    if target == Path.cwd() or target.is_mount():
        raise RefusedError(f"'{named}' cannot be replaced. Give --out a new folder inside it.")
    nearest = next(path for path in target.parents if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise RefusedError(f"Cannot write to '{named}'. Give --out another folder.")
    target.parent.mkdir(parents=True, exist_ok=True)


def _registry(name: str, result: Result | None, folder: Path) -> Tracker:
    if not re.fullmatch(r"[^/:@%]+", name) or not name.strip():
        raise RefusedError("--register needs a name with none of / : @ %.")
    if not result:
        raise RefusedError(
            "--register needs the tune's run, or the job's. Name the best.yaml or the config.yaml "
            "in its folder."
        )
    (tracker := sync.tracker_of(result, folder)).connect()
    if not tracker.is_connected:
        raise RefusedError(
            f"--register needs MLflow at {tracker.location}. Start it, or go without."
        )
    return tracker


def _make(measured: Job, result: Result | None, work: Path, needs_figures: bool) -> Path:
    job, folder = _in_one_process(measured), work / "export"
    say(f"Loading {describe(measured)}")
    with Predictor(without_sampling(job)) as predictor:
        (saved,) = predictor.call(model_files.describe)
        inputs = examples.for_check(job, saved["takes"], saved["texts"])
        (chosen,) = predictor.call(examples.choose, inputs=inputs, takes=saved["takes"])
        inputs, new_tokens = chosen["inputs"], chosen["new_tokens"]
        loaded = predictor(inputs, new_tokens)
        saved |= predictor.call(model_files.save, folder=str(work / MODEL))[0]
    result = figures.of_weights(result, saved)
    if needs_figures and not result:
        raise JobError(
            "--register would link this model to a run that measured another, so nothing was "
            "written. Measure it again."
        )
    hidden = _write(folder, job, saved, chosen, loaded)
    checked = Check(measured, saved, inputs, new_tokens, loaded, work).run(folder, hidden)
    say(checked)
    text = card.render(measured, result, saved, loaded, checked)
    (folder / "README.md").write_text(text, encoding="utf-8", errors="replace")
    return folder


def _write(
    folder: Path, job: Job, saved: dict[str, Any], chosen: dict[str, Any], loaded: list[Any]
) -> list[str]:
    """Writes all but the card. Returns the names of the packages whose code it has copied."""
    values, work = _portable(job, saved), folder.parent
    sections = (values["workload"], values["optimization"], values["task"], *values["task_options"])
    code = Code([section["_target_"] for section in sections if "_target_" in section])
    config = {key: values[group][key] for key, group in JOB_KEYS.items() if key in values[group]}
    config |= {"threads": None} | Intake.defaults(job, saved["takes"])
    mlmodel.save(
        folder,
        saved["takes"],
        loaded,
        has_length=requests.has_length(job, saved["takes"]),
        loader_module=code.renamed("runner.export.pyfunc"),
        code_paths=list(map(str, code.write(work / "code"))),
        pip_requirements=[*mlmodel.requirements(), *saved["requirements"]],
        input_example=chosen["for_users"],
        model_config=config,
    )
    (work / MODEL).rename(folder / MODEL)
    settings = {"job": code.renamed(values), "facts": saved["facts"]}
    (folder / SETTINGS).write_text(json.dumps(settings, indent=1) + "\n")
    (folder / EXAMPLES).write_text(chosen["replay"] + "\n")
    return code.packages


def _in_one_process(job: Job) -> Job:
    """With all the workers' threads, and no memory limit, which would bind the user's program."""
    workers, threads = job.workload.worker_count, job.hardware.threads
    total = threads and min(threads * workers, max(threads, machine.usable_cores()))
    changes: dict[str, Any] = {"hardware.threads": total, "hardware.memory_limit": None}
    changes |= {"hardware.trim_heap": None} | ({"workload.workers": 1} if workers > 1 else {})
    return job.updated(changes)


def _portable(job: Job, saved: dict[str, Any]) -> dict[str, Any]:
    """The job with nothing that names this machine, its files or its stores."""
    model = Model(MODEL, file=job.model.file, trust_remote_code=job.model.trust_remote_code)
    options = [
        option
        for option in job.task_options
        if option["name"] == saved["task"] or option["_target_"].startswith("runner.")
    ]
    job = dataclasses.replace(
        job,
        model=model,
        data=Data(),
        tracking=Tracking(),
        output_dir="outputs",
        task_options=options,
    )
    changes: dict[str, Any] = {"hardware.python": None, "optimization.python": None}
    changes |= {"hardware.device": saved["facts"]["device"].partition(":")[0]}
    changes |= {"precision.recipe": saved["recipe"] or job.precision.recipe}
    return dataclasses.asdict(job.updated(changes))
