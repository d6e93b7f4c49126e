"""Where config files are found: the package's own, and those in the user's folder."""

import copy
import functools
import hashlib
import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import RefusedError, one_line, suggest
from runner.system.environment import CONFIG_ROOT

GROUPS = ("model", "task", "precision", "optimization", "hardware", "workload")
# Not "config", which another Hydra project in the user's ./conf would shadow.
PRIMARY = "runner_primary"
BY_PATH = "file_at_"


@functools.cache
def _packages() -> list[Path]:
    """Installed packages that bring conf/ or experiments/, by the entry point runner.config."""
    specs = (find_spec(entry.module) for entry in metadata.entry_points(group="runner.config"))
    return [Path(p) for spec in specs if spec for p in spec.submodule_search_locations or ()]


def _roots() -> list[Path]:
    return [CONFIG_ROOT, *_packages(), Path.cwd()]


def _escape_interpolations(value: Any) -> Any:
    """Escapes ${...}, so that a config reads back as it ran."""
    if isinstance(value, dict):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def quoted(text: str) -> str:
    """Quotes a string so that an override takes it literally."""
    return str(QuotedString(_escape_interpolations(text), Quote.single).with_quotes())


def config_loader() -> ConfigLoader:
    search_path = create_config_search_path(str(CONFIG_ROOT / "conf"))
    for root in _roots()[1:]:
        if (root / "conf").is_dir():
            search_path.prepend("user", f"file://{root / 'conf'}")
    return ConfigLoaderImpl(search_path)


def files(group: str, roots: list[Path] | None = None) -> dict[str, Path]:
    """Returns a group's option files by name. The user's take precedence over the package's."""
    folder = "experiments" if group == "experiment" else f"conf/{group}"
    patterns = ("*.yml", "*.yaml") if group == "experiment" else ("*.yaml",)
    return {
        path.stem: path
        for root in roots or _roots()
        for pattern in patterns
        for path in sorted((root / folder).glob(pattern))
    }


def check_option(group: str, name: str) -> None:
    known = files(group)
    if name not in known:
        hint = " For a Hub id or a folder, use model.name=." if group == "model" else ""
        raise RefusedError(f"Unknown {group} '{name}'. {suggest(name, known)}{hint}")
    read(known[name])


def load(group: str, name: str) -> dict[str, Any]:
    """Loads one option as its file defines it, without any overrides."""
    check_option(group, name)
    try:
        config = config_loader().load_configuration(f"{group}/{name}", [], RunMode.RUN)
        return dict(cast(dict[str, Any], OmegaConf.to_container(config[group], resolve=True)))
    except (HydraException, OmegaConfBaseException) as error:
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
    values = cast(dict[str, Any], OmegaConf.to_container(read(path)))
    return (load(group, name) if "defaults" in values else values) | {"name": name}


def to_yaml(values: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(_escape_interpolations(values))


def register() -> None:
    """Makes experiments/ a config group. A broken file is refused only when it is asked for."""
    store = ConfigStore.instance()
    store.store(PRIMARY, read(CONFIG_ROOT / "conf" / "config.yaml"))
    store.repo.pop("experiment", None)
    for name, path in files("experiment").items():
        try:
            store.store(name, read(path), group="experiment", package="_global_")
        except RefusedError:
            continue


def with_file_registered(override: str) -> str:
    """Lets +experiment= name a YAML file anywhere, such as a tune's best.yaml."""
    key, _, value = override.partition("=")
    if key.lstrip("+") != "experiment" or not value.strip("'\"").endswith((".yaml", ".yml")):
        return override
    path = Path(value.strip("'\"")).expanduser()
    if not path.is_file():
        raise RefusedError(f"There is no file '{path}'. Give its path, or an experiment's name.")
    name = BY_PATH + hashlib.sha256(bytes(path)).hexdigest()[:12]
    ConfigStore.instance().store(name, read(path), group="experiment", package="_global_")
    return f"+experiment={name}"


def read(path: Path) -> DictConfig:
    try:
        node = OmegaConf.create(path.read_text(encoding="utf-8-sig"))
    except Exception as error:
        raise RefusedError(f"Cannot read {path} as UTF-8 YAML: {one_line(error)}") from None
    if not isinstance(node, DictConfig):
        raise RefusedError(f"{path} must hold keys and values, not a list.")
    return node
