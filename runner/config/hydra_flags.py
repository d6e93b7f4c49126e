"""Hydra's flags that show something and run nothing: --cfg, --info and shell completion."""

import contextlib
import functools
import io
import os
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from runner.config import compose, options
from runner.config.catalog import HYDRA_ERRORS, PRIMARY, Catalog
from runner.config.composer import Composer
from runner.config.hydra_internals import Hydra, as_current
from runner.config.overrides import normalized
from runner.errors import RefusedError, one_line
from runner.system.redact import redact

_BUILT_IN_TARGET = re.compile(r"runner\.(backends|tasks|workloads)\.[\w.]+")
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
    path = [] if package in (None, "_global_") else str(package).split(".")
    documents = []
    for number, overrides in enumerate(composer):
        with composer.job_config(overrides, number) as job:
            names = _checked_names(composer, job, overrides)
            whole = job if kind == "job" else composer.whole_config(overrides, number)
            values = _values(composer, whole, kind, path, resolve)
        for (group, key), name in names.items():
            if key in values.get(group, ()) and "${" not in str(values[group][key]):
                values[group][key] = name
        documents.append(_document(values, path))
    return str(redact("---\n".join(documents)))


def _values(
    composer: Composer, whole: DictConfig, kind: str, path: list[str], resolve: bool
) -> dict[str, Any]:
    """The top-level keys that `kind` and `path` select. Only those need to resolve."""
    values = options.plain(whole)
    if kind != "all":
        values = {k: v for k, v in values.items() if (k == "hydra") == (kind == "hydra")}
    if path:
        values = {key: value for key, value in values.items() if key == path[0]}
    if resolve:
        with composer.resolving(whole):
            for key, value in values.items():
                if isinstance(value, dict | list):
                    values[key] = options.plain(whole[key], resolve=True)
                elif not OmegaConf.is_missing(whole, key):
                    values[key] = whole[key]
    if kind == "hydra" and "hydra" in values:
        del values["hydra"]["help"], values["hydra"]["hydra_help"]
    return values


def _document(values: Any, path: list[str]) -> str:
    for key in path:
        if not (isinstance(values, dict) and key in values):
            raise RefusedError(f"--package: the config has no '{'.'.join(path)}'. Try --cfg all.")
        values = values[key]
    if not path:
        return "".join(_section(pickle.dumps({key: value})) for key, value in values.items())
    if isinstance(values, dict | list):
        return f"# @package {'.'.join(path)}\n{OmegaConf.to_yaml(values)}"
    return f"{values}\n"


@functools.lru_cache(maxsize=256)
def _section(pickled: bytes) -> str:
    """A sweep's jobs share most of their sections, and writing YAML is slow."""
    return OmegaConf.to_yaml(pickle.loads(pickled))


def _checked_names(
    composer: Composer, config: DictConfig, overrides: list[str]
) -> dict[tuple[str, str], Any]:
    """Returns what a job fills in after Hydra has composed it, and refuses typos as a run would.

    It does neither where that takes an import of someone else's _target_.
    """
    try:
        values = composer.resolved(config)
    except RefusedError:
        return {}  # Hydra shows a config that it cannot resolve
    sections = [value for value in values.values() if isinstance(value, dict)]
    baseline = values.get("baseline")
    if isinstance(baseline, dict) and isinstance(name := baseline.get("optimization"), str):
        sections.append(composer.catalog.option("optimization", name))
    targets = [str(section["_target_"]) for section in sections if "_target_" in section]
    if not all(map(_BUILT_IN_TARGET.fullmatch, targets)):
        return {}
    job = compose.to_job(composer, values, overrides)
    names = {(group, "name"): job.get(group) for group in options.GROUPS if group != "task"}
    return names | {
        ("task", "name"): job.task.get("name"),
        ("tracking", "experiment"): job.tracking.experiment,
    }


def option_names(catalog: Catalog) -> str:
    """For --help."""
    lines = [f"  {group}: {', '.join(catalog.names(group))}" for group in options.GROUPS]
    lines.append(f"  +experiment: {', '.join(catalog.names('experiment'))}")
    return "\n".join(["config options:", *lines])


def info(composer: Composer, kind: str) -> str:
    composer.whole_config(overrides := next(iter(composer)))  # refuses what Hydra would raise on
    hydra = Hydra("runner", composer.catalog.loader)
    with as_current(OmegaConf.create()):
        given = normalized(overrides, composer.catalog.groups)
        return _printed(hydra.show_info, kind, PRIMARY, given)


def hydra_help(catalog: Catalog, parser: Any, arguments: Any) -> str:
    return _printed(Hydra("runner", catalog.loader).hydra_help, None, parser, arguments)


def completion(catalog: Catalog, overrides: list[str]) -> str:
    # Hydra reads the line and the program's name from the process, which ends after this.
    line = os.environ.get("COMP_LINE", "runner ")
    os.environ["COMP_LINE"] = re.sub(r"^.*? -m runner\b", "runner", line)
    is_uninstall = any(text.startswith("uninstall=") for text in overrides)
    sys.argv[0] = "python" if is_uninstall else "runner.py"
    try:
        text = _printed(Hydra("runner", catalog.loader).shell_completion, PRIMARY, overrides)
    except HYDRA_ERRORS as error:
        if any(text.startswith("query=") for text in overrides):
            return ""  # a line that is still being typed need not parse
        hint = "Use -sc install=bash, or uninstall=, with bash, zsh or fish."
        raise RefusedError(f"{hint} ({one_line(error)})") from None
    for old, new in _FOR_A_MODULE.items():
        text = text.replace(old, new)
    if any(override.endswith("install=zsh") for override in overrides):
        return f"autoload -Uz bashcompinit && bashcompinit\n{text}"  # Hydra gives it bash's script
    return text


def _printed(function: Callable[..., None], *arguments: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return str(redact(output.getvalue()))
