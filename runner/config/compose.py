"""Composes each job with Hydra, and converts it from OmegaConf to a typed Job."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from runner.backends.interface import Backend
from runner.config import launcher, options
from runner.config.launcher import Launcher
from runner.config.overrides import expand, key_of
from runner.errors import RefusedError, one_line, suggest
from runner.inputs import spool
from runner.job import DERIVED_KEYS, Job, Model, Optimization, Precision, Reference
from runner.result import flatten
from runner.schema import build
from runner.system import redact
from runner.tasks import selection

_ADDS_A_KEY = r"^\+*(?=(baseline\.)?model\.config[.=]|task\.)"
_HYDRA_KEYS = ("hydra.mode", "hydra.sweeper.params", "hydra/launcher", "hydra.launcher.")


@dataclasses.dataclass
class Command:
    jobs: list[Job]
    launcher: Launcher | None


def compose_jobs(overrides: Sequence[str], multirun: bool = True) -> list[Job]:
    return compose_command(overrides, multirun).jobs


def compose_command(overrides: Sequence[str], multirun: bool = True) -> Command:
    """Composes and validates every job. Raises RefusedError at the first problem."""
    for text in overrides:
        redact.remember(text)
    options.register()
    combinations = expand(list(map(options.with_file_registered, overrides)))
    if len(combinations) > 1 and not multirun and "hydra.mode=MULTIRUN" not in overrides:
        raise RefusedError("Values with commas make a sweep. Add -m, or put the value in quotes.")
    jobs, launchers = [], []
    for combination in combinations:
        for config in _configs(combination):
            jobs.append(_to_job(config))
            launchers.append(launcher.chosen(config))
    if any(other != launchers[0] for other in launchers):
        raise RefusedError("A command has one launcher. Do not sweep it, or its settings.")
    if len({(job.output_dir, job.dry_run) for job in jobs}) > 1:
        raise RefusedError("A command has one output_dir and one dry_run. Do not sweep them.")
    folders = [folder.resolve() for job in jobs if (folder := job.workload.writes)]
    _check_folders(folders, Path(jobs[0].output_dir).expanduser().resolve(), jobs[0].resume)
    spool.check(jobs)
    return Command(jobs, launchers[0])


def _check_folders(folders: list[Path], output_dir: Path, resume: bool) -> None:
    for folder in folders:
        if folders.count(folder) > 1:
            raise RefusedError(f"Several jobs would write to '{folder}'. Give each its own folder.")
        if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not resume)):
            raise RefusedError(f"'{folder}' is not empty. Remove it, or name another folder.")
        if output_dir.is_relative_to(folder):
            raise RefusedError(f"'{folder}' is where the results go. Name a folder of its own.")
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise RefusedError(f"Cannot write to '{folder}'. Name another folder.")


def _configs(overrides: list[str]) -> Iterator[DictConfig]:
    """Yields one config, or one for each combination of an experiment's cases and sweeps."""
    config, user_keys = _compose(overrides), {key_of(text) for text in overrides}
    if "model.name" in user_keys:
        user_keys.add("model")  # the user's model takes the place of the experiment's
    params, cases = config.hydra.sweeper.get("params") or {}, config.get("cases") or [""]
    if isinstance(cases, str) or not all(isinstance(case, str) for case in cases):
        raise RefusedError("cases must be a list of texts, such as '- model=gpt2 precision=bf16'.")
    swept = [f"{key}={value}" for key, value in params.items()]
    added = [
        tuple(extra)
        for case in cases
        for extra in expand([t for t in swept + case.split() if key_of(t) not in user_keys])
    ]
    for extra in dict.fromkeys(added):
        yield _compose([*extra, *overrides]) if extra else config


def _compose(overrides: list[str]) -> DictConfig:
    for text in overrides:
        key, value = key_of(text), text.partition("=")[2].strip("'\"")
        is_named = key == "experiment" and not value.startswith(("[", options.BY_PATH))
        if key in options.GROUPS or is_named:
            options.check_option(key, value)
        if key == "hydra/launcher":
            launcher.check_installed(value)
        if key.startswith("hydra") and not key.startswith(_HYDRA_KEYS):
            raise RefusedError(f"'{key}' has no effect here. To move the results, set output_dir.")
    overrides = [re.sub(_ADDS_A_KEY, r"++", re.sub("^(?=experiment=)", "+", t)) for t in overrides]
    try:
        loader = options.config_loader()
        return loader.load_configuration(options.PRIMARY, overrides, RunMode.RUN, from_shell=False)
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise _explain(error, overrides) from None


def _explain(error: Exception, overrides: list[str]) -> RefusedError:
    if match := re.match(r"Could not override '([^']+)'\.\nTo append", str(error)):
        others = [text for text in overrides if key_of(text) != match[1]]
        config = _compose(others)
        known = [*flatten(_to_dict(config, resolve=False)), *options.GROUPS]
        if match[1].startswith("hydra.launcher."):
            known = [f"hydra.launcher.{key}" for key in config.hydra.launcher]
        return RefusedError(f"Unknown key '{match[1]}'. {suggest(match[1], known)}")
    if match := re.search(r"Could not (?:find|load) '(\w+)/([^']+)'", str(error)):
        options.check_option(match[1], match[2])
    if match := re.search(r"Could not find 'hydra/launcher/([^']+)'", str(error)):
        launcher.check_installed(match[1])
    cause = f" {one_line(error.__cause__)}" if error.__cause__ else ""
    return RefusedError(f"Cannot compose the config: {one_line(error)}{cause}")


def _to_dict(config: DictConfig, resolve: bool = True) -> dict[str, Any]:
    keys = [str(key) for key in config if key not in ("hydra", "cases")]
    job_config = OmegaConf.masked_copy(config, keys)
    try:
        values = OmegaConf.to_container(job_config, resolve=resolve, throw_on_missing=resolve)
    except OmegaConfBaseException as error:
        raise RefusedError(f"Cannot resolve the config: {one_line(error)}") from None
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def _to_job(config: DictConfig) -> Job:
    values, choices = _to_dict(config), config.hydra.runtime.choices
    for key in values.keys() & DERIVED_KEYS:
        raise RefusedError(f"Unknown key '{key}'. {suggest(key, values.keys() - DERIVED_KEYS)}")
    for group in options.GROUPS:
        if isinstance(values.get(group), str):
            raise RefusedError(
                f"In a file, list it under defaults: '- override /{group}: {values[group]}'."
            )
        if group != "model" and isinstance(values.get(group), dict):
            values[group]["name"] = _name(group, choices[group], values[group].get("name"))
    job = build(Job, values)
    if not isinstance(job.optimization, Backend):
        raise RefusedError(f"optimization._target_={job.optimization._target_} is no Backend.")
    if "_target_" not in job.task:
        job = dataclasses.replace(job, task_options=options.installed("task"))
    selection.check_keys(job)
    redact.remember(job.tracking.uri or "")
    name, preset = job.model.name or job.workload.default_model, choices["model"]
    if not job.model.config or options.load("model", preset).get("config") != job.model.config:
        preset = None
    model = dataclasses.replace(job.model, name=name, preset=preset)
    job = dataclasses.replace(job, model=model)
    reference = _reference(job)
    if job.workload.uses_baseline:
        job = dataclasses.replace(job, reference=reference)
    user_keys = {key_of(text) for text in config.hydra.overrides.task}
    job = dataclasses.replace(job, workload=job.workload.given(job, user_keys))
    job.check()
    return job


def _name(group: str, choice: str, name: Any) -> str:
    """Returns the chosen option's name, and refuses an override that would mislabel results."""
    if name != choice and name != options.load(group, choice).get("name"):
        raise RefusedError(f"{group}.name is only a label. To choose, use {group}={name}.")
    return choice


def _reference(job: Job) -> Reference:
    baseline = job.baseline
    overrides = {key: value for key, value in baseline.model.items() if value is not None}
    inherited = dataclasses.asdict(job.model)
    if "name" in overrides:
        # Another checkpoint is taken as it was saved, with none of the candidate's changes.
        inherited = dataclasses.asdict(Model(trust_remote_code=job.model.trust_remote_code))
    elif baseline.optimization != job.optimization.name:
        inherited["file"] = None
    unset = {key: None for key in baseline.model if key not in inherited}
    model = build(Model, inherited | unset | overrides, "baseline.model")
    names = {"precision": baseline.precision, "optimization": baseline.optimization}
    if not job.workload.uses_baseline:
        for group, name in names.items():
            options.check_option(group, name)
        return Reference(model, Precision(), Optimization())
    chosen = {group: options.load(group, name) | {"name": name} for group, name in names.items()}
    return build(Reference, chosen | {"model": dataclasses.asdict(model)}, "baseline")
