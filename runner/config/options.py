"""Where config files are found: the package's own, plug-ins', and those in the user's folder."""

import copy
import functools
import re
import secrets
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from runner import migrations
from runner.config.hydra_internals import Loader, create_config_search_path
from runner.errors import RefusedError, one_line
from runner.system.environment import CONFIG_ROOT

GROUPS = ("model", "task", "precision", "optimization", "hardware", "workload")
BY_PATH = "file_at_"


@functools.cache
def _packages() -> list[Path]:
    """Installed packages that bring conf/ or experiments/, by the entry point runner.config."""
    specs = (find_spec(entry.module) for entry in metadata.entry_points(group="runner.config"))
    return [Path(p) for spec in specs if spec for p in spec.submodule_search_locations or ()]


def _roots() -> list[Path]:
    return [CONFIG_ROOT, *_packages(), Path.cwd()]


def register_resolvers() -> None:
    """${runner.unique:} keeps apart the folders of commands that start in the same second."""
    OmegaConf.register_new_resolver(
        "runner.unique", lambda: secrets.token_hex(4), use_cache=True, replace=True
    )
    OmegaConf.register_new_resolver(
        "runner.absolute", lambda path: str(Path(str(path)).expanduser().absolute()), replace=True
    )


def escaped(value: Any) -> Any:
    """Escapes ${...}, so that a config reads back as it ran."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def config_loader(first: dict[str, str] | None = None, last: Sequence[str] = ()) -> Loader:
    """`first` maps a flag to the folder that it puts before all the others."""
    search_path = create_config_search_path(str(CONFIG_ROOT / "conf"))
    for root in _roots()[1:]:
        if (root / "conf").is_dir():
            search_path.prepend("user", f"file://{root / 'conf'}")
    for flag, path in reversed((first or {}).items()):
        search_path.prepend(flag, path)
    for path in last:
        search_path.prepend("hydra.searchpath", path, anchor="schema")
    try:
        return Loader(search_path)
    except (ValueError, ImportError) as error:
        raise RefusedError(f"Cannot search for configs: {one_line(error)}") from None


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def files(group: str, roots: list[Path] | None = None) -> dict[str, Path]:
    """Returns a group's option files by name. The user's take precedence over the package's."""
    pattern = "experiments/*" if group == "experiment" else f"conf/{group}/*.yaml"
    return {
        path.stem: path
        for root in roots or _roots()
        for path in sorted(root.glob(pattern), key=lambda p: (p.stem, p.suffix == ".yaml"))
        if is_yaml(path.name)
    }


def load(group: str, name: str, loader: Loader | None = None) -> dict[str, Any]:
    """Loads one option as its file defines it, without any overrides."""
    loader, path = loader or config_loader(), f"{group}/{name}"
    try:
        file = loader.repository.load_config(path)
        if file and not (file.defaults_list or file.header["package"]):  # nothing to compose
            config = OmegaConf.create({group: file.config})
        else:
            config = loader.load_configuration(path, [], RunMode.RUN)
        return dict(plain(config[group], resolve=True))
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise RefusedError(f"Cannot read the {group} '{name}': {one_line(error)}") from None


def installed(group: str) -> list[dict[str, Any]]:
    """Returns one option for each class in runner and its plug-ins, for task=auto and tune.

    ./conf is left out: it may belong to another Hydra project, whose classes we must not import.
    """
    by_class: dict[str, dict[str, Any]] = {}
    for name, path in files(group, _roots()[:-1]).items():
        if (values := _installed_option(group, name, path)).get("_target_"):
            by_class.setdefault(values["_target_"], copy.deepcopy(values))
    return list(by_class.values())


@functools.cache
def _installed_option(group: str, name: str, path: Path) -> dict[str, Any]:
    values = plain(read(path))
    return (load(group, name) if values.keys() & {"defaults", group} else values) | {"name": name}


def plain(config: Any, resolve: bool = False) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve))


def to_yaml(values: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(escaped(values))


def job_yaml(config: dict[str, Any]) -> str:
    """A job's config.yaml. Under `resume`, running it would only find the job's own result."""
    header = "# To run this job again: python -m runner +experiment=<the path of this file>\n"
    return header + to_yaml(migrations.stamped("config", config | {"resume": False}))


_parsed = functools.lru_cache(maxsize=256)(OmegaConf.create)


def read(path: Path) -> DictConfig:
    """Files with the same text share what this returns, so do not change it."""
    try:
        node = _parsed(path.read_text(encoding="utf-8-sig"))
    except Exception as error:
        raise RefusedError(f"Cannot read {path} as UTF-8 YAML: {one_line(error)}") from None
    if not isinstance(node, DictConfig):
        raise RefusedError(f"{path} must hold keys and values, not a list.")
    return node


def read_experiment(path: Path) -> dict[str, Any]:
    if not (values := plain(read(path))):
        raise RefusedError(f"{path} is empty. Give it the keys that differ from the defaults.")
    return upgraded(values, path)


def upgraded(values: dict[str, Any], source: Path | str) -> dict[str, Any]:
    """A best.yaml or a job's config.yaml may be of another release."""
    try:
        return migrations.upgraded("config", values)
    except migrations.VersionError as error:
        raise RefusedError(f"Cannot read {source}: {error}.") from None
