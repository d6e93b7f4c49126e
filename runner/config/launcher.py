"""The launcher that a command chooses with hydra/launcher, and its settings."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from runner.config import options
from runner.errors import RefusedError, suggest

# Each launcher, and the extra that installs it.
_EXTRAS = {"submitit_local": "submitit", "submitit_slurm": "submitit", "ray": "ray"}


@dataclass(frozen=True)
class Launcher:
    name: str  # the option of hydra/launcher
    unresolved: dict[str, Any]

    def settings(self, folder: Path) -> dict[str, Any]:
        """The keys of hydra.launcher, for a launcher that writes to `folder`."""
        sweep = options.escaped({"dir": str(folder)})
        hydra = {"launcher": self.unresolved, "job": {"name": "runner"}, "sweep": sweep}
        node = OmegaConf.create({"hydra": hydra}).hydra.launcher
        return options.plain(node, resolve=True)


def check_installed(name: str) -> None:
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
    name = choices["hydra/launcher"]
    if name == "basic":
        return None
    check_installed(name)
    settings = options.plain(config.hydra.launcher)
    class_name = f".{name.rpartition('_')[2].title()}Launcher"  # such as .SlurmLauncher
    if not settings.pop("_target_", class_name).endswith(class_name):
        raise RefusedError("hydra.launcher._target_ has no effect here. Remove it.")
    return Launcher(name, settings)
