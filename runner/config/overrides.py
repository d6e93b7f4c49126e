"""Parses command-line overrides more leniently than Hydra does, and expands sweeps."""

import functools
import itertools
import json
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from runner import job, schema
from runner.config.hydra_internals import Loader
from runner.config.options import installed, plain, read
from runner.errors import RefusedError
from runner.result import flatten
from runner.system.environment import CONFIG_ROOT
from runner.tasks.task import Task

_SECTIONS = {
    "model.": job.Model,
    "baseline.model.": job.Model,
    "hardware.": job.Hardware,
    "data.": job.Data,
    "tracking.": job.Tracking,
    "": job.Job,
}
_TEXT_KEYS = {
    prefix + name
    for prefix, section in _SECTIONS.items()
    for name, hint in schema.hints(section).items()
    if schema.takes_text(hint)
} | {"workload.save_to", "precision.calibration", "hydra.run.dir", "hydra.sweep.dir"}
_SERVER_KEY = r"(optimization|baseline\.server)\."
_TEXT_OF_SERVER = re.compile(_SERVER_KEY + r"(url|served_name|api_key_env|command|args)")
_COMMAND_LINE = re.compile(_SERVER_KEY + r"(command|args)")  # which keeps its commas
# Mappings that take any key, so that it needs no +.
_OPEN_KEYS = re.compile(
    r"^\+*(?=((baseline\.)?model\.(generation_)?config|baseline\.server|tracking\.tags)[.=]|task\.)"
)
_HYDRA_SYNTAX = re.compile(r"""^['"]|^(choice|range)\(.*\)$|\$\{""")
MAX_JOBS = 10_000


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def normalized(overrides: Sequence[str], groups: Container[str]) -> list[str]:
    """Rewrites what users may type here, and Hydra would refuse."""
    texts = []
    for text in overrides:
        if text.startswith("~") and text[1:] in _defaults():
            text = f"++{text[1:]}={json.dumps(_defaults()[text[1:]])}"
        elif text.startswith("~") and "=" not in text and key_of(text) not in groups:
            texts.append(f"{key_of(text)}=0")  # Hydra takes a key that is null for a missing one
        texts.append(text)
    return [_OPEN_KEYS.sub("++", re.sub("^(?=experiment=)", "+", text)) for text in texts]


@functools.cache
def _defaults() -> dict[str, Any]:
    """Of the keys that belong to no option. An interpolation may need one that is deleted."""
    values = plain(read(CONFIG_ROOT / "conf" / "config.yaml"))
    return flatten({key: values[key] for key in values.keys() - {"defaults", "hydra"}})


def expand(overrides: Sequence[str], loader: Loader) -> list[list[str]]:
    """Returns a list of overrides for each job. The last sweep varies fastest."""
    choices, count = [], 1
    for text in overrides:
        choices.append(list(itertools.islice(_choices(text, loader), MAX_JOBS + 1)))
        count *= len(choices[-1])
        if not 0 < count <= MAX_JOBS:
            raise RefusedError(f"A sweep has 1 to {MAX_JOBS:,} jobs. Change '{text}'.")
    return [list(combination) for combination in itertools.product(*choices)]


def _choices(text: str, loader: Loader) -> Iterable[str]:
    left, equals, value = text.partition("=")
    key = key_of(text)
    is_command_line = _COMMAND_LINE.fullmatch(key)
    is_list_of_words = is_command_line and value.startswith("[")
    if equals and _takes_text(key):
        if not (is_list_of_words or _HYDRA_SYNTAX.search(value)):
            # Hydra's grammar refuses März.csv, and reads the revision 123e456 as infinity.
            is_sentence = key.startswith("task.") and ", " in value
            is_whole = is_command_line or is_sentence or _is_path(value)
            parts = [value] if is_whole else value.split(",")
            return (f"{left}={_literal(key, part)}" for part in parts)
        if _is_plain_interpolation(value):  # such as ${now:%H-%M} run 1
            return [f"{left}={_literal(key, value)}"]
    if key == "workload.resident" and not value.startswith("["):
        return (f"{left}=[{_literal(key, name)}]" for name in value.split(","))
    override = _parse(text, loader)
    if not override.is_sweep_override():
        return [text]
    if not override.is_discrete_sweep():
        raise RefusedError(f"'{text}' has no list of values. Use a,b,c or range(1,4).")
    return (f"{left}={value}" for value in override.sweep_string_iterator())


def _takes_text(key: str) -> bool:
    group, _, name = key.partition(".")
    if group != "task" or not name:
        is_listed = key in _TEXT_KEYS or bool(_TEXT_OF_SERVER.fullmatch(key))
        return is_listed or key.startswith("tracking.tags.")
    tasks = (schema.build(Task, task, "task") for task in installed("task") if name in task)
    return any(schema.takes_text(schema.hints(type(task))[name]) for task in tasks)


def _is_plain_interpolation(value: str) -> bool:
    """Whether it holds ${...}, and outside of that no quote, comma or function of Hydra's."""
    outside = re.sub(r"\$\{.*\}", "", value)
    is_syntax = re.search(r"""['",]|^(choice|range)\(""", outside) or "},$" in value
    return outside != value and not is_syntax


def _is_path(value: str) -> bool:
    try:
        return Path(value).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def _literal(key: str, value: str) -> str:
    is_position = key.endswith("column") and re.fullmatch(r"-?[0-9]+", value)
    if value == "null" or is_position or (key, value.lower()) == ("data.pair_column", "false"):
        return value
    return str(QuotedString(value, Quote.single).with_quotes())


def _parse(text: str, loader: Loader) -> Override:
    try:
        return OverridesParser.create(loader).parse_overrides([text])[0]
    except HydraException:
        raise RefusedError(
            f"Cannot read '{text}'. Check the key, and write an unusual value as 'key=\"value\"'."
        ) from None
