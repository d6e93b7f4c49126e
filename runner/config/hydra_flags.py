"""Hydra's flags that show something and run nothing: --cfg, --info and shell completion."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from omegaconf import DictConfig, OmegaConf

from runner.config import compose, options
from runner.config.catalog import HYDRA_ERRORS, PRIMARY, Catalog
from runner.config.composer import Composer, unresolved
from runner.config.hydra_internals import Hydra, as_current
from runner.config.overrides import normalized
from runner.errors import RefusedError, one_line
from runner.system.redact import redact

# What a job fills in after Hydra has composed it.
_FILLED = ("model.name", "tracking.experiment", *(f"{group}.name" for group in options.GROUPS))
# Hydra's scripts know `python script.py`. This teaches them `python -m runner`.
_FOR_A_MODULE = {
    'if [ "${words[0]}" == "python" ]; then': (
        'if [ "${words[*]:1:2}" == "-m runner" ]; then\n        helper="${words[*]:0:3}"\n'
        '    elif [ "${words[0]}" != "python" ]; then\n        return\n'
        '    elif [ "${words[0]}" == "python" ]; then'
    ),
    "hydra_bash_completion python\n": "hydra_bash_completion python python3\n",
    'if test "$parts[1]" = "python" -o': (
        'if test "$parts[2..3]" = "-m runner"\n        set cmd "$parts[1..3]"\n'
        '    else if test "$parts[1]" = "python" -o'
    ),
    "__fish_seen_subcommand_from runner.py": "__fish_seen_subcommand_from runner",
}


def config(composer: Composer, kind: str, package: str | None, resolve: bool) -> str:
    """--cfg: a YAML document for each job."""
    hydra, documents = Hydra("runner", composer.catalog.loader), []
    for number, overrides in enumerate(composer):
        whole = composer.whole_config(overrides, number)
        _check_and_fill(composer, whole, overrides)
        if package not in (None, "_global_") and not _has(whole, str(package)):
            raise RefusedError(f"--package: the config has no '{package}'. Try --cfg all.")
        with composer.resolving(whole), mock.patch.object(hydra, "compose_config") as composed:
            composed.return_value = whole
            # Here, since Hydra would first cut off the keys that the part refers to.
            part = whole if package in (None, "_global_") else OmegaConf.select(whole, str(package))
            if resolve and OmegaConf.is_config(part):
                OmegaConf.resolve(part)
            documents.append(_printed(hydra.show_cfg, PRIMARY, [], kind, package, False))
    return "---\n".join(documents)


def _has(config: DictConfig, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(config, parent, throw_on_resolution_failure=False)
    return isinstance(node, DictConfig) and name in node.keys()  # noqa: SIM118


def _check_and_fill(composer: Composer, config: DictConfig, overrides: list[str]) -> None:
    """Refuses typos as a run would, unless that takes an import of someone else's _target_."""
    try:
        values = composer.resolved(config)
    except RefusedError:
        return  # Hydra shows a config that it cannot resolve
    sections = [value for value in values.values() if isinstance(value, dict)]
    baseline = values.get("baseline")
    if isinstance(baseline, dict) and isinstance(name := baseline.get("optimization"), str):
        sections.append(composer.catalog.option("optimization", name))
    ours = re.compile(r"runner\.(backends|tasks|workloads)\.[\w.]+")
    if all(
        ours.fullmatch(str(section["_target_"])) for section in sections if "_target_" in section
    ):
        job, given = compose.to_job(composer, values, overrides).config(), unresolved(config)
        for group, _, name in (key.partition(".") for key in _FILLED):
            if name in given.get(group, ()) and "${" not in str(given[group][name]):
                config[group][name] = job[group][name]


def info(composer: Composer, kind: str) -> str:
    composer.whole_config(overrides := next(iter(composer)))  # refuses what Hydra would raise on
    hydra = Hydra("runner", composer.catalog.loader)
    with as_current(OmegaConf.create()):
        given = normalized(overrides, composer.catalog.groups)
        return _printed(hydra.show_info, kind, PRIMARY, given)


def hydra_help(catalog: Catalog, parser: Any, arguments: Any) -> str:
    return _printed(Hydra("runner", catalog.loader).hydra_help, None, parser, arguments)


def completion(catalog: Catalog, overrides: list[str]) -> str:
    line = re.sub(r"^.*? -m runner\b", "runner", os.environ.get("COMP_LINE", "runner "))
    program = "python" if any(t.startswith("uninstall=") for t in overrides) else "runner.py"
    hydra = Hydra("runner", catalog.loader)
    with mock.patch.dict(os.environ, COMP_LINE=line), mock.patch.object(sys, "argv", [program]):
        try:
            text = _printed(hydra.shell_completion, PRIMARY, overrides)
        except HYDRA_ERRORS as error:
            if any(text.startswith("query=") for text in overrides):
                return ""  # a line that is still being typed need not parse
            hint = "Use -sc install=bash, or uninstall=, with bash, zsh or fish."
            raise RefusedError(f"{hint} ({one_line(error)})") from None
    for old, new in _FOR_A_MODULE.items():
        text = text.replace(old, new)
    is_zsh = any(text.endswith("install=zsh") for text in overrides)
    # Hydra gives zsh the script of bash.
    return "autoload -Uz bashcompinit && bashcompinit\n" * is_zsh + text


def _printed(function: Callable[..., None], *arguments: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return str(redact(output.getvalue()))
