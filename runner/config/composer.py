"""Turns a command's overrides into the config of each job, with Hydra. It imports no _target_."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.config import hydra_internals, launcher, options
from runner.config.catalog import HYDRA_ERRORS, Catalog
from runner.config.overrides import MAX_JOBS, expand, key_of, normalized
from runner.errors import RefusedError, one_line, suggest
from runner.result import flatten
from runner.system import redact

_HYDRA_KEYS = (
    *("hydra.mode", "hydra.sweeper.params", "hydra/launcher", "hydra.launcher."),
    *("hydra.searchpath", "hydra.run.dir", "hydra.sweep.dir"),
    *("hydra.job.name", "hydra.job.config."),
)
# These ask for what is so already.
_HYDRA_HABITS = ("hydra.job.chdir=false", "hydra.output_subdir=null")
_READS_HYDRA = re.compile(r"\$\{\s*hydra[.:]")

_OVERRIDE = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")  # in a case; quotes may hold spaces


@dataclass
class _Base:
    """What Hydra composed from the overrides that choose options, or that set its own keys."""

    whole: DictConfig
    job: DictConfig  # a copy without `hydra`, which takes each job's values in turn
    values: dict[str, Any]  # of that copy, unresolved
    choices: dict[str, str | None]
    reads_hydra: bool


class Composer:
    """A composition takes tens of milliseconds, so jobs that differ only in values share one."""

    def __init__(self, overrides: Sequence[str], multirun: bool, **flags: Any) -> None:
        for text in overrides:
            redact.remember(text)
        self.catalog = Catalog(overrides, **flags)
        self._bases: dict[tuple[str, ...], _Base] = {}
        # Of resolvers, so that ${now:...} is one time in all the jobs.
        self._cache: Any = defaultdict(dict)
        self._given = {key_of(text) for text in overrides}
        overrides = list(map(self.catalog.with_files_registered, overrides))
        self._combinations = expand(overrides, self.catalog.browser)
        mode = self.base(self._combinations[0]).whole.hydra.mode
        self.multirun = multirun or (mode is not None and mode.name == "MULTIRUN")
        if len(self._combinations) > 1 and not self.multirun:
            raise RefusedError(
                "Values with commas make a sweep. Add -m, or put a text in quotes and a list in "
                "[brackets]."
            )

    def __len__(self) -> int:
        """The number of jobs, if all the combinations have as many cases as the first."""
        return len(self._combinations) * len(self._additions(self._combinations[0]))

    def __iter__(self) -> Iterator[list[str]]:
        """Yields each job's overrides, with those of its experiment's cases and sweeps."""
        additions: dict[int, list[tuple[str, ...]]] = {}
        count = 0
        for overrides in self._combinations:
            if (key := id(self.base(overrides))) not in additions:
                additions[key] = self._additions(overrides)
            if (count := count + len(additions[key])) > MAX_JOBS:
                raise RefusedError(f"A sweep has 1 to {MAX_JOBS:,} jobs. Sweep fewer values.")
            yield from ([*extra, *overrides] for extra in additions[key])

    def _additions(self, overrides: list[str]) -> list[tuple[str, ...]]:
        config = self.base(overrides).whole
        # The user's model takes the place of the experiment's.
        given = self._given | ({"model"} if "model.name" in self._given else set())
        with _resolving():
            params, cases = config.hydra.sweeper.get("params") or {}, config.get("cases") or [""]
            if not (OmegaConf.is_list(cases) or cases == [""]) or {*map(type, cases)} != {str}:
                raise RefusedError(
                    "cases must be a list of texts, such as '- model=gpt2 precision=bf16'."
                )
            swept = [f"{key}={value}" for key, value in params.items()]
            listed = (swept + _OVERRIDE.findall(case) for case in cases)
            texts = [[text for text in case if key_of(text) not in given] for case in listed]
        # Hydra would import a pkg:// path, also for --cfg, and before any check of trust.
        if any(key_of(text).startswith("hydra.searchpath") for case in texts for text in case):
            raise RefusedError(
                "A case cannot set hydra.searchpath. Set it on the command line, or in a primary "
                "config."
            )
        added = (tuple(extra) for case in texts for extra in expand(case, self.catalog.browser))
        return list(dict.fromkeys(added))

    def base(self, overrides: Sequence[str]) -> _Base:
        if (key := tuple(filter(self._shapes_composition, overrides))) not in self._bases:
            whole = self._compose(key)
            choices = options.plain(whole.hydra.runtime.choices)
            values = _without_hydra(whole)
            redact.remember_variables(str(values))
            job = OmegaConf.create(values)
            OmegaConf.set_struct(job, True)
            reads_hydra = bool(_READS_HYDRA.search(str(values)))
            self._bases[key] = _Base(whole, job, values, choices, reads_hydra)
        return self._bases[key]

    def unresolved(self) -> dict[str, Any]:
        """What the files hold, before any value is overridden. A sweep is listed with the cases."""
        base = self.base(self._combinations[0])
        swept = options.plain(base.whole.hydra.sweeper).get("params")
        return base.values | {"hydra": {"cases": swept}}

    def _shapes_composition(self, override: str) -> bool:
        key = key_of(override)
        is_group = key in self.catalog.groups and not override.partition("=")[2].startswith("{")
        return is_group or key.startswith(("hydra", "cases")) or "/" in key or "@" in key

    def values(self, overrides: Sequence[str], number: int = 0) -> dict[str, Any]:
        """Returns a job's keys, resolved."""
        with self.job_config(overrides, number) as config:
            return self.resolved(config)

    @contextlib.contextmanager
    def job_config(self, overrides: Sequence[str], number: int) -> Iterator[DictConfig]:
        """Yields a config to read within the block. It has `hydra` only if a value refers to it."""
        base = self.base(overrides)
        if base.reads_hydra or any(map(_READS_HYDRA.search, overrides)):
            yield self.whole_config(overrides, number)
            return
        texts = [text for text in overrides if not self._shapes_composition(text)]
        try:
            hydra_internals.apply(normalized(texts, self.catalog.groups), base.job)
        except HYDRA_ERRORS as error:
            raise self._explain(error, overrides) from None
        yield base.job
        with open_dict(base.job):  # undoing the overrides is far quicker than a copy for each job
            for key in {re.split(r"[.\[]", key_of(text))[0] for text in texts}:
                if key in base.values:
                    base.job[key] = base.values[key]
                else:
                    del base.job[key]

    def whole_config(self, overrides: Sequence[str], number: int = 0) -> DictConfig:
        config = self._compose(overrides)
        config.hydra.job.num, config.hydra.job.id = number, str(number)
        config.hydra.runtime.output_dir = f"${{runner.absolute:${{hydra.{self._folder_key}}}}}"
        return config

    @property
    def _folder_key(self) -> str:
        """Hydra's choice, unless the command line sets only the other one."""
        is_sweep = self.multirun or len(self) > 1
        keys = ["sweep.dir", "run.dir"] if is_sweep else ["run.dir", "sweep.dir"]
        return next((key for key in keys if f"hydra.{key}" in self._given), keys[0])

    def folder(self) -> Path:
        """The command's folder. An interpolation in it takes the first job's values."""
        with self.resolving(config := self.whole_config(next(iter(self)))):
            return Path(str(OmegaConf.select(config.hydra, self._folder_key))).expanduser()

    @contextlib.contextmanager
    def resolving(self, config: DictConfig) -> Iterator[None]:
        OmegaConf.set_cache(config, self._cache)
        with hydra_internals.as_current(config), _resolving():
            yield
        self._cache = OmegaConf.get_cache(config)

    def resolved(self, config: DictConfig) -> dict[str, Any]:
        with self.resolving(config):
            keys = (str(key) for key in config if key not in ("hydra", "cases"))
            return {key: _resolved(config[key]) for key in keys}

    def _compose(self, overrides: Sequence[str]) -> DictConfig:
        for text in overrides:
            key, value = key_of(text), text.partition("=")[2].strip("'\"")
            is_named = key == "experiment" and not value.startswith(("[", options.BY_PATH))
            is_option = not (text.startswith("~") or value.startswith("{"))
            if (key in options.GROUPS or is_named) and is_option:
                self.catalog.check_option(key, value)
            is_used = key.startswith(_HYDRA_KEYS) or text.lower().lstrip("+") in _HYDRA_HABITS
            if key.startswith("hydra") and not is_used:
                hint = (
                    " To move the results, set output_dir or hydra.run.dir." if "dir" in key else ""
                )
                raise RefusedError(f"'{key}' has no effect here. Remove it.{hint}")
        try:
            return self.catalog.compose(normalized(overrides, self.catalog.groups))
        except RecursionError:
            raise RefusedError("A config includes itself. Check its defaults list.") from None
        except HYDRA_ERRORS as error:
            raise self._explain(error, overrides) from None
        except KeyError as error:
            raise RefusedError(f"hydra.job.env_copy: set the variable {error}.") from None

    def _explain(self, error: Exception, overrides: Sequence[str]) -> RefusedError:
        if match := re.match(r"Could not override '([^']+)'\.\nTo append", str(error)):
            config = self._compose([text for text in overrides if key_of(text) != match[1]])
            known = [*flatten(_without_hydra(config)), *options.GROUPS]
            if match[1].startswith("hydra.launcher."):
                known = [f"hydra.launcher.{key}" for key in config.hydra.launcher]
            group, _, name = match[1].partition(".")
            if group == "optimization" and name in self.catalog.option(group, "server"):
                return RefusedError(f"'{match[1]}' is a server's key. Add optimization=server.")
            return RefusedError(f"Unknown key '{match[1]}'. {suggest(match[1], known)}")
        if match := re.search(r"Could not find 'hydra/launcher/([^']+)'", str(error)):
            launcher.check_installed(match[1])
        if match := re.search(r"Could not (?:find|load) '(\w+)/([^']+)'", str(error)):
            self.catalog.check_option(match[1], match[2])
        cause = f" {one_line(error.__cause__)}" if error.__cause__ else ""
        return RefusedError(f"Cannot compose the config: {one_line(error)}{cause}")


def _without_hydra(config: DictConfig) -> dict[str, Any]:
    return {key: value for key, value in options.plain(config).items() if key != "hydra"}


def _resolved(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


@contextlib.contextmanager
def _resolving() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        if "RecursionError" in str(error):
            raise RefusedError(
                "Cannot resolve the config: a value refers to itself. With job.override_dirname, "
                "list its key in hydra.job.config.override_dirname.exclude_keys."
            ) from None
        raise RefusedError(f"Cannot resolve the config: {one_line(error)}") from None
