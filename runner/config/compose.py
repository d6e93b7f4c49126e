"""Converts each job's config from OmegaConf to a typed Job, and checks them all."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from runner.backends.interface import Backend, backend_of
from runner.config import launcher, options, saved, schemes
from runner.config.catalog import Catalog
from runner.config.composer import Composer
from runner.config.launcher import Launcher
from runner.config.overrides import key_of
from runner.errors import RefusedError, suggest
from runner.inputs import spool
from runner.job import DERIVED_KEYS, SERVED, Job, Model, Optimization, Precision, Reference
from runner.schema import build
from runner.system import redact
from runner.system.progress import Progress, say
from runner.tasks import selection

_MANY_JOBS = 100
# Hydra's keys for the jobs that it runs itself, with their defaults.
_UNUSED_HYDRA_KEYS = {
    "sweep.subdir": "${hydra.job.num}",
    "job.chdir": None,
    "job.env_set": None,
    "callbacks": None,
}


@dataclasses.dataclass
class Command:
    jobs: list[Job]
    launcher: Launcher | None
    composer: Composer

    @functools.cached_property
    def folder(self) -> Path:
        return self.composer.folder()


def compose_jobs(overrides: Sequence[str], multirun: bool = True) -> list[Job]:
    return compose_command(overrides, multirun).jobs


def compose_command(
    overrides: Sequence[str], multirun: bool = True, may_download: bool = False
) -> Command:
    return command_of(Composer(overrides, multirun), may_download)


def command_of(composer: Composer, may_download: bool = False) -> Command:
    """Composes and validates every job. Raises RefusedError at the first problem.

    With `may_download`, it fetches the configs that tell whether a model was saved quantized.
    """
    jobs, progress, count = [], Progress(), len(composer)
    if count >= _MANY_JOBS:
        say(f"Checking {count:,} jobs.")
    compositions, settler = {}, saved.Settler(may_download)
    for number, overrides in enumerate(composer):
        if count >= _MANY_JOBS:
            progress.show(f"job {number + 1:,} of {count:,}")
        job = to_job(composer, composer.values(overrides, number), overrides, count)
        jobs.append(settler.settled(job, is_given="precision" in map(key_of, overrides)))
        config = composer.base(overrides).whole
        compositions[id(config)] = config
    first, *others = compositions.values()
    command = Command(jobs, launcher.chosen(first), composer)
    if any(launcher.chosen(other) != command.launcher for other in others):
        raise RefusedError("A command has one launcher. Do not sweep it, or its settings.")
    if len({(job.output_dir, job.dry_run) for job in jobs}) > 1:
        raise RefusedError("A command has one output_dir and one dry_run. Do not sweep them.")
    _check_written_folders(command)
    spool.check(jobs)
    _warn_of_unused(first)
    return command


def _warn_of_unused(config: DictConfig) -> None:
    values = options.plain(config.hydra)
    for key, default in _UNUSED_HYDRA_KEYS.items():
        group, _, name = key.rpartition(".")
        if (value := values.get(group, values).get(name)) and value != default:
            say(f"Warning: hydra.{key} has no effect here.")


def _check_written_folders(command: Command) -> None:
    """These are the user's own folders that jobs write to, such as `workload.save_to`."""
    output_dir, resume = Path(command.jobs[0].output_dir).expanduser(), command.jobs[0].resume
    folders = [job.workload.writes.resolve() for job in command.jobs if job.workload.writes]
    for folder, count in Counter(folders).items():
        if count > 1:
            raise RefusedError(f"Several jobs would write to '{folder}'. Give each its own folder.")
        if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not resume)):
            raise RefusedError(f"'{folder}' is not empty. Remove it, or name another folder.")
        if any(path.resolve().is_relative_to(folder) for path in (output_dir, command.folder)):
            raise RefusedError(f"'{folder}' is where the results go. Name a folder of its own.")
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise RefusedError(f"Cannot write to '{folder}'. Name another folder.")


def to_job(
    composer: Composer,
    values: dict[str, Any],
    overrides: Sequence[str],
    job_count: int | None = None,
) -> Job:
    """With no `job_count`, it is only to be shown, and its workload looks at no model."""
    catalog, choices = composer.catalog, composer.base(overrides).choices
    values = options.upgraded(values, "a file that the config includes")
    if "experiment" in values:
        raise RefusedError("A file in experiment/ needs the first line '# @package _global_'.")
    for key in values.keys() & DERIVED_KEYS:
        raise RefusedError(f"Unknown key '{key}'. {suggest(key, values.keys() - DERIVED_KEYS)}")
    for group in options.GROUPS:
        section, choice = values.get(group), choices.get(group)
        if isinstance(section, str):
            raise RefusedError(
                f"In a file, list it under defaults: '- override /{group}: {section}'."
            )
        if choice and isinstance(section, dict) and group != "model":
            _complete_section(catalog, group, choice, section, overrides)
    job = dataclasses.replace(build(Job, values), probes=catalog.installed("probe"))
    if not isinstance(job.optimization, Backend):
        raise RefusedError(f"optimization._target_={job.optimization._target_} is no Backend.")
    if "_target_" not in job.task:
        job = dataclasses.replace(job, task_options=catalog.installed("task"))
    selection.check_keys(job)
    redact.remember_address(job.tracking.uri or "")
    given = set(map(key_of, overrides))
    if job_count:
        job = job.workload.in_command(job, given, job_count)
    job = _with_servers(catalog, job, given)
    name = job.model.name or job.workload.default_model
    preset = _preset(catalog, job.model, choices.get("model"))
    model = dataclasses.replace(job.model, name=name, preset=preset)
    job = dataclasses.replace(job, model=model, tracking=job.tracking.with_experiment())
    reference = _reference(catalog, job)
    if job.workload.uses_baseline:
        job = dataclasses.replace(job, reference=reference)
    job = schemes.with_schemes(job, catalog.installed("scheme"))
    job = dataclasses.replace(job, workload=job.workload.given(job, given))
    job.check()
    return job


def _with_servers(catalog: Catalog, job: Job, given: set[str]) -> Job:
    """A server has its own model and precision, so no default may label its results."""
    baseline, is_served = job.baseline, backend_of(job).is_served
    if is_served and job.precision == Precision() and "precision" not in given:
        job = dataclasses.replace(job, precision=Precision(SERVED, "served"))
    if baseline.server and baseline.optimization == Optimization.name:
        baseline = dataclasses.replace(baseline, optimization="server")
    option = catalog.option("optimization", baseline.optimization)
    backend = build(Optimization, option, "baseline.optimization")
    if has_served_baseline := getattr(backend, "is_served", False):
        if baseline.precision == Precision.name and "baseline.precision" not in given:
            baseline = dataclasses.replace(baseline, precision=SERVED)
    elif baseline.server:
        raise RefusedError(f"{baseline.optimization} is no server. Unset baseline.server.")
    would_default = job.workload.default_model and not job.model.name
    if would_default and job.model.is_gguf:
        job = job.updated({"model.name": job.model.file})
    elif would_default and (is_served or has_served_baseline) and job.workload.takes_server:
        raise RefusedError(
            "Name the checkpoint that the served model comes from with model.name. It gives the "
            "tokenizer and the baseline."
        )
    return dataclasses.replace(job, baseline=baseline)


def _complete_section(
    catalog: Catalog, group: str, choice: str, section: dict[str, Any], overrides: Sequence[str]
) -> None:
    """Names it after the chosen option, and restores deleted keys that have no other default."""
    for override in overrides:
        if override.startswith(f"~{group}."):
            key, option = key_of(override).partition(".")[2], catalog.option(group, choice)
            if key in option and (group == "workload" or key == "_target_"):
                section[key] = option[key]
    name = section.get("name", choice)
    if name != choice and name != catalog.option(group, choice).get("name"):
        raise RefusedError(f"{group}.name is only a label. To choose, use {group}={name}.")
    section["name"] = choice


def _preset(catalog: Catalog, model: Model, choice: str | None) -> str | None:
    """The option that `model.config` comes from, unless the user has changed that."""
    if choice and model.config and catalog.option("model", choice).get("config") == model.config:
        return choice
    return None


def _reference(catalog: Catalog, job: Job) -> Reference:
    baseline = job.baseline
    overrides = {key: value for key, value in baseline.model.items() if value is not None}
    inherited = dataclasses.asdict(job.model)
    if "name" in overrides:
        # Another checkpoint is taken as it was saved, with none of the candidate's changes.
        inherited = dataclasses.asdict(Model(trust_remote_code=job.model.trust_remote_code))
    elif baseline.optimization != job.optimization.name or job.model.is_gguf:
        inherited["file"] = None
    unset = {key: None for key in baseline.model if key not in inherited}
    model = build(Model, inherited | unset | overrides, "baseline.model")
    names = {"precision": baseline.precision, "optimization": baseline.optimization}
    chosen = {group: catalog.option(group, name) | {"name": name} for group, name in names.items()}
    if not job.workload.uses_baseline:
        return Reference(model, Precision(), Optimization())
    chosen["optimization"] |= baseline.server
    build(Optimization, chosen["optimization"], "baseline.server")  # so that errors name that key
    return build(Reference, chosen | {"model": dataclasses.asdict(model)}, "baseline")
