"""All that is used of Hydra's private API. Its public one serves only an @hydra.main script."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

__all__ = ["FileConfigSource", "Hydra", "create_config_search_path", "get_args_parser"]

_PARSER = OverridesParser.create()


class _Repository(ConfigRepository):
    def __deepcopy__(self, memo: Any) -> "_Repository":
        """Hydra copies it for each composition, and with it every config in the ConfigStore."""
        return copy.copy(self)


class Loader(ConfigLoaderImpl):
    def __init__(self, search_path: ConfigSearchPath) -> None:
        self.config_search_path, self.repository = search_path, _Repository(search_path)


def chosen_groups(loader: Loader, config_name: str) -> set[str]:
    """Returns no group where the defaults list is not whole without ours."""
    try:
        defaults = loader.compute_defaults_list(config_name, [], RunMode.MULTIRUN)
    except (HydraException, RecursionError):
        return set()
    return set(defaults.overrides.known_choices)


@functools.lru_cache(maxsize=2**14)
def parse(override: str) -> Override:
    return _PARSER.parse_overrides([override])[0]


def apply(overrides: Sequence[str], config: DictConfig) -> None:
    """The last step of a composition: the overrides that set values, and choose no option."""
    ConfigLoaderImpl._apply_overrides_to_config(list(map(parse, overrides)), config)


@contextlib.contextmanager
def as_current(config: DictConfig) -> Iterator[None]:
    """Makes ${hydra:...} read this config. The caller may be in a Hydra job of its own."""
    previous = HydraConfig.instance().cfg
    HydraConfig.instance().cfg = config  # type: ignore[assignment]
    try:
        yield
    finally:
        HydraConfig.instance().cfg = previous
