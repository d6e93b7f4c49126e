"""Makes an export beside its place, checks it, and only then moves it there."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

from runner.api.predictor import Predictor, job_of
from runner.backends.interface import backend_of
from runner.errors import JobError, RefusedError, one_line
from runner.execution import scratch
from runner.export import card, check, examples, mlmodel, model_files
from runner.export.code import Code
from runner.export.pyfunc import CONFIG_KEYS, MODEL, SETTINGS
from runner.job import Data, Job, Model, Tracking
from runner.reporting import stored
from runner.result import Result
from runner.system import machine
from runner.system.progress import say
from runner.system.redact import scrub
from runner.tracking import sync
from runner.tracking.tracker import Tracker
from runner.workloads.tune.space import describe


def export(config: Path, out: Path, name: str | None = None) -> None:
    """Raises RefusedError before it begins, and JobError where the model or the check fails."""
    job, target = job_of(config), out.resolve()
    _check_job(job)
    _check_target(target, out)
    tune = _tune_of(config, job)
    tracker = None if name is None else _registry(name, tune, config.parent)
    for leftover in target.parent.glob(".*"):
        if scratch.is_scratch(leftover.name):
            scratch.remove_if_abandoned(leftover)
    with scratch.within(target.parent) as work:
        folder = _make(job, tune, work)
        _check_target(target, out)
        folder.rename(target)  # which fails if the target holds anything by now
    size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    say(f"Exported: {out} ({size / 2**20:,.0f} MiB). Its README.md says how to run it.")
    if tracker and tune and name:
        try:
            version = tracker.register(name, tune, config.parent, target)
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


def _tune_of(config: Path, job: Job) -> Result | None:
    """The result beside the file, unless the file was changed to another setting since."""
    try:
        result = stored.load(config.with_name(stored.NAME))
    except (OSError, ValueError):
        problem = f"No {stored.NAME} lies beside '{config}'"
    else:
        then, now = result.config["model"], vars(job.model)
        files = [
            Path(str(then.get(key))).name == Path(str(now[key])).name for key in ("name", "adapter")
        ]
        is_same_model = all(files) and result.observed.get("revision") == job.model.revision
        if is_same_model and result.observed.get("winner") == describe(job):
            return result
        problem = f"The {stored.NAME} beside '{config}' is no tune of this setting"
    say(f"Warning: {problem}, so the model card will give no speed and no agreement.")
    return None


def _registry(name: str, tune: Result | None, folder: Path) -> Tracker:
    if not re.fullmatch(r"[^/:@%]+", name) or not name.strip():
        raise RefusedError("--register needs a name with none of / : @ %.")
    if not tune:
        raise RefusedError("--register needs the tune's run. Name the best.yaml in its folder.")
    (tracker := sync.tracker_of(tune, folder)).connect()
    if not tracker.is_connected:
        raise RefusedError(
            f"--register needs MLflow at {tracker.location}. Start it, or go without."
        )
    return tracker


def _make(measured: Job, tune: Result | None, work: Path) -> Path:
    job, folder = _in_one_process(measured), work / "export"
    # Sampled texts would differ by chance.
    greedy = {"do_sample": False} if job.get("workload.do_sample") else {}
    say(f"Loading {describe(measured)}")
    with Predictor(job.updated({f"workload.{k}": v for k, v in greedy.items()})) as predictor:
        (saved,) = predictor.call(model_files.describe)
        inputs = examples.for_check(job, saved["takes"], saved["texts"])
        expected = predictor(inputs)
        saved |= predictor.call(model_files.save, folder=str(work / MODEL))[0]

    if warning := card.runs_past_the_end(job, saved):
        say(f"Warning: {warning}")
    values = _portable(job, saved)
    sections = (values["workload"], values["optimization"], values["task"], *values["task_options"])
    code = Code([section["_target_"] for section in sections if "_target_" in section])
    config = {k: values[group][k] for k, group in CONFIG_KEYS.items() if k in values[group]}
    mlmodel.save(
        folder,
        saved["takes"],
        expected,
        loader_module=code.renamed("runner.export.pyfunc"),
        code_paths=list(map(str, code.write(work / "code"))),
        pip_requirements=[*mlmodel.requirements(), *saved["requirements"]],
        input_example=examples.for_users(inputs, saved["takes"]),
        model_config=config | {"threads": None},
    )
    (work / MODEL).rename(folder / MODEL)
    settings = {"job": code.renamed(values), "facts": saved["facts"]}
    (folder / SETTINGS).write_text(json.dumps(settings, indent=1) + "\n")
    text = card.render(measured, tune, saved, expected)
    (folder / "README.md").write_text(text, encoding="utf-8", errors="replace")

    say(f"Checking it on {len(inputs)} inputs, offline and with only its requirements")
    request = {"inputs": inputs, "model_config": greedy, "hidden": code.packages}
    python = saved["interpreter"]["python_executable"]
    check.compare(inputs, expected, check.answers_of(folder, python, request, work))
    return folder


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
