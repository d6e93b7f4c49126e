"""The launcher that a command chooses with hydra/launcher, and its settings."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config import options
from runner.config.hydra_internals import Callbacks, as_current
from runner.errors import RefusedError, suggest

# Each launcher, and the extra that installs it.
_EXTRAS = {"submitit_local": "submitit", "submitit_slurm": "submitit", "ray": "ray"}


@dataclass(frozen=True)
class Launcher:
    name: str  # the option of hydra/launcher
    settings: dict[str, Any]


def check_installed(name: str) -> None:
    if name == "basic":
        return
    if name not in _EXTRAS:
        raise RefusedError(f"Unknown launcher '{name}'. {suggest(name, ['basic', *_EXTRAS])}")
    if not importlib.util.find_spec(_EXTRAS[name]):
        raise RefusedError(
            f"hydra/launcher={name} needs runner's extra '{_EXTRAS[name]}'. Install it."
        )


def chosen(config: DictConfig) -> Launcher | None:
    choices = config.hydra.runtime.choices
    if choices["hydra/sweeper"] != "basic":
        raise RefusedError("Sweeps here are grids. Remove the sweeper, or use workload=tune.")
    check_installed(name := choices["hydra/launcher"])
    if name == "basic":
        return None
    return Launcher(name, cast(dict[str, Any], OmegaConf.to_container(config.hydra.launcher)))


def instantiate(launcher: Launcher, function: Callable[..., Any], folder: Path) -> Any:
    """The jobs are composed already, so Hydra's config holds only what the launcher needs."""
    overrides = [
        f"hydra/launcher={launcher.name}",
        f"hydra.sweep.dir={options.quoted(str(folder))}",
        *("hydra.job.name=runner", "hydra.job.chdir=false", "hydra.output_subdir=null"),
        *("hydra/job_logging=none", "hydra/hydra_logging=none"),
    ]
    loader = options.config_loader()
    config = loader.load_configuration(None, overrides, RunMode.MULTIRUN, from_shell=False)
    OmegaConf.set_struct(config, False)
    config.hydra.launcher = OmegaConf.merge(config.hydra.launcher, launcher.settings)
    context = HydraContext(config_loader=loader, callbacks=Callbacks())
    with as_current(config):
        return Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=function, config=config
        )
