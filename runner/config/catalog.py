"""One command's search path and primary config, and what Hydra composes from them."""

import contextlib
import copy
import functools
import hashlib
import importlib.util
import itertools
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from runner.config import hydra_internals, options, schemes
from runner.errors import RefusedError, one_line, suggest
from runner.system.environment import CONFIG_ROOT
from runner.system.progress import say

# Not "config", which another Hydra project in the user's ./conf would shadow.
PRIMARY, _DEFAULTS = "runner_primary", "runner_defaults"
HYDRA_ERRORS = (HydraException, OmegaConfBaseException, YAMLError, ValueError, OSError)
# Besides its name, the keys that make an option what it is.
_IDENTITY = {
    "task": ("_target_",),
    "precision": ("format",),
    "optimization": ("_target_", "python"),
    "hardware": ("device",),
    "workload": ("_target_",),
}


class Catalog:
    """The arguments are Hydra's flags. `overrides` are read for hydra.searchpath alone."""

    def __init__(
        self,
        overrides: Sequence[str] = (),
        config_path: str | None = None,
        config_name: str | None = None,
        config_dir: str | None = None,
        only_shows: bool = False,
    ) -> None:
        setup_globals()
        options.register_resolvers()
        self._store = ConfigStore.instance()
        self._options: dict[tuple[str, str], Any] = {}
        self.installed = functools.cache(options.installed)  # once for all the command's jobs
        self._store.repo.pop("experiment", None)
        flags = {"--config-path": config_path, "--config-dir": config_dir}
        first = {flag: _folder(flag, path) for flag, path in flags.items() if path}
        self.loader = self.browser = options.config_loader(first)
        primary = self._read_primary(config_path, config_name)
        if searchpath := _searchpath(overrides, primary):
            if only_shows:
                for path in searchpath:
                    _list_without_running(path)
            # Hydra extends `loader` by itself as it composes. This one lists and loads options.
            self.browser = options.config_loader(first, searchpath)
        for source in self.browser.get_sources():
            if not source.available():
                say(f"Warning: hydra.searchpath names {source.path}, which is not there.")
        self._register_experiments()
        self._register_primary(primary)

    def names(self, group: str) -> list[str]:
        return self.browser.repository.get_group_options(group)

    @functools.cached_property
    def groups(self) -> set[str]:
        listed = self.browser.repository.get_group_options("", ObjectType.GROUP)
        return {*listed, "experiment"}

    def has(self, group: str, name: Any) -> bool:
        return isinstance(name, str) and self.browser.repository.config_exists(f"{group}/{name}")

    def check_option(self, group: str, name: str) -> None:
        """Raises RefusedError if there is no such option, or its file cannot be read."""
        if path := options.files(group).get(name):
            read = options.read_experiment if group == "experiment" else options.read
            read(path)
        if not self.has(group, name):
            hint = " For a Hub id or a folder, use model.name=." if group == "model" else ""
            raise RefusedError(
                f"Unknown {group} '{name}'. {suggest(name, self.names(group))}{hint}"
            )

    def option(self, group: str, name: str) -> dict[str, Any]:
        """Returns one option as its file defines it, without any overrides."""
        if (group, name) not in self._options:
            self.check_option(group, name)
            self._options[group, name] = options.load(group, name, self.browser)
        return copy.deepcopy(self._options[group, name])

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "provider=.* is not available")
            return self.loader.load_configuration(
                PRIMARY, list(overrides), RunMode.RUN, from_shell=False
            )

    def with_files_registered(self, override: str) -> str:
        """Lets +experiment= name YAML files anywhere, such as a tune's best.yaml."""
        key, _, value = override.partition("=")
        if key.lstrip("+") != "experiment" or not options.is_yaml(value := value.strip("'\"")):
            return override
        listed = [value] if Path(value).expanduser().is_file() else value.split(",")
        return f"+experiment={','.join(map(self._register_file, listed))}"

    def _register_file(self, name: str) -> str:
        if not options.is_yaml(name):
            return name
        path = Path(name).expanduser()
        if not path.is_file():
            path = next((p for p in options.files("experiment").values() if p.name == name), path)
        if not path.is_file():
            raise RefusedError(
                f"There is no file '{path}'. Give its path, or an experiment's name."
            )
        name = options.BY_PATH + hashlib.sha256(bytes(path)).hexdigest()[:12]
        self._store_experiment(name, path)
        return name

    def _register_experiments(self) -> None:
        """Makes experiments/ a config group. A broken file is refused only when it is asked for."""
        for name, path in options.files("experiment").items():
            if not self.has("experiment", name):  # as a file of Hydra's own experiment group
                with contextlib.suppress(RefusedError):
                    self._store_experiment(name, path)

    def _store_experiment(self, name: str, path: Path) -> None:
        values = self._with_options_chosen(options.read_experiment(path))
        self._store.store(name, values, group="experiment", package="_global_")

    def _with_options_chosen(self, values: dict[str, Any]) -> dict[str, Any]:
        """A saved config holds whole options and no defaults list. This gives it one.

        Its options then replace the default ones, and the command line can replace them in turn.
        """
        if "defaults" in values:
            return values
        chosen: dict[str, Any] = {}
        for group, keys in _IDENTITY.items():
            section = values.get(group)
            if not (isinstance(section, dict) and {"name", keys[0]} <= section.keys()):
                continue
            chosen[group] = None  # its option is gone, but the section holds all that it needs
            if self.has(group, section["name"]):
                chosen[group] = section.pop("name")
                option = self.option(group, chosen[group])
                for key in keys:
                    if key in option and section.get(key) == option[key]:
                        section.pop(key, None)
        model = values.get("model")
        if chosen and isinstance(model, dict) and self.has("model", model.get("preset")):
            chosen["model"] = model["preset"]
        if chosen and values.get("task", {}).get("name") == "auto":
            del values["task"]["name"]
        return values | {"defaults": [{f"override /{g}": name} for g, name in chosen.items()]}

    def _read_primary(self, config_path: str | None, name: str | None) -> dict[str, Any]:
        """Returns the user's own primary config, with its defaults list, or {} if there is none."""
        if not (name or config_path):
            return {}
        stem = (name or "config").removesuffix(".yaml")
        sources = self.loader.get_sources() if name else self.loader.get_sources()[:1]
        if Path(stem).is_absolute() or (name and options.is_yaml(name) and Path(name).is_file()):
            sources = [*sources, hydra_internals.FileConfigSource("command-line", ".")]
        source = next((source for source in sources if source.is_config(stem)), None)
        if not source:
            raise RefusedError(
                f"Found no {stem}.yaml on the search path. Give its folder with --config-path, "
                "and its name with --config-name."
            )
        try:
            config = source.load_config(stem).config
        except HYDRA_ERRORS as error:
            raise RefusedError(f"Cannot read {stem}.yaml: {one_line(error)}") from None
        if not (isinstance(config, DictConfig) and len(config)):
            raise RefusedError(f"{stem}.yaml holds no keys. Give it some, or leave it out.")
        return options.upgraded(options.plain(config), f"{stem}.yaml")

    def _register_primary(self, primary: dict[str, Any]) -> None:
        """The user's primary config gets our keys, and our option of each group that it omits."""
        values = options.plain(options.read(CONFIG_ROOT / "conf" / "config.yaml"))
        groups = [entry for entry in values.pop("defaults") if isinstance(entry, dict)]
        self._store.store(_DEFAULTS, values | {"precision": schemes.precision_keys()})
        primary = self._with_options_chosen(primary)
        if not isinstance(listed := primary["defaults"], list):
            raise RefusedError("defaults must be a list, such as [{model: gpt2}].")
        listed = listed if "_self_" in listed else [*listed, "_self_"]
        keys = [str(key) for entry in listed if isinstance(entry, dict) for key in entry]
        chosen = {key.split()[-1].lstrip("/") for key in keys if "override" not in key}
        if any(isinstance(entry, str) and entry != "_self_" for entry in listed):
            # The files that it includes may choose groups too.
            self._store.store(PRIMARY, primary | {"defaults": listed})
            chosen |= hydra_internals.chosen_groups(self.loader, PRIMARY)
        missing = [entry for entry in groups if not entry.keys() & chosen]
        self._store.store(PRIMARY, primary | {"defaults": [_DEFAULTS, *missing, *listed]})


def _list_without_running(path: str) -> None:
    """Hydra imports a pkg:// path to list its files. A package that has not run lists the same."""
    parts = re.split("[./]", path.removeprefix("pkg://")) if path.startswith("pkg://") else []
    for name in itertools.accumulate(filter(None, parts), lambda parent, part: f"{parent}.{part}"):
        if name not in sys.modules:
            try:
                spec = importlib.util.find_spec(name)
            except ImportError:  # its parent is a plain module
                return
            if not spec:
                return
            sys.modules[name] = importlib.util.module_from_spec(spec)


def _folder(flag: str, path: str) -> str:
    if "://" in path:
        return path
    # Hydra takes --config-path from the program's folder, and users of a package from their own.
    bases = [Path.cwd(), Path(__file__).parents[1]] if flag == "--config-path" else [Path.cwd()]
    for base in bases:
        if (folder := base / Path(path).expanduser()).is_dir():
            return f"file://{folder.resolve()}"
    raise RefusedError(f"{flag}: there is no folder '{path}'. Name the folder of your configs.")


def _searchpath(overrides: Sequence[str], primary: dict[str, Any]) -> list[str]:
    given = [text for text in overrides if text.lstrip("+").startswith("hydra.searchpath=")]
    try:
        paths = OmegaConf.select(OmegaConf.create(primary), "hydra.searchpath") or []
        paths = hydra_internals.parse(given[0]).value() if given else list(paths)
    except (*HYDRA_ERRORS, TypeError) as error:
        raise RefusedError(f"Cannot read hydra.searchpath: {one_line(error)}") from None
    if not (isinstance(paths, list) and all(isinstance(path, str) for path in paths)):
        raise RefusedError("hydra.searchpath must be a list, such as [file:///etc/my-configs].")
    return paths
