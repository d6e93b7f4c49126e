"""Finds what makes a config run code of its author's choice. docs/hydra.md lists the same."""

import re
from collections.abc import Iterator
from typing import Any

from runner.config import options

_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")
_PROGRAMS = ("python", "command", "trust_remote_code")
# A server's flags may run code, and its address gets the user's texts and any variable as a key.
_SERVER_KEYS = ("args", "url", "api_key_env")


def unsafe_keys(values: dict[str, Any]) -> Iterator[str]:
    """Takes a config that is not resolved, and yields each such key with its value."""
    offered = {
        (f"{group}.{key}", str(option[key]))
        for group in ("task", "optimization", "workload")
        for option in options.installed(group)
        for key in ("_target_", *_PROGRAMS)
        if key in option
    }
    offered |= {("baseline.optimization", name) for name in options.files("optimization")}
    for key, value in _leaves(values):
        names = key.split(".")
        runs_code = (
            key == "baseline.optimization"
            or not {"_target_", "cases", *_PROGRAMS, *_SERVER_KEYS}.isdisjoint(names)
            # transformers takes a Hub repository of kernels as an implementation.
            or ("config" in names and re.search("implementation|auto_map", key))
            # A resolver reads the environment, and so could send a secret to the Hub as a name.
            or _INTERPOLATION.search(str(value))
        )
        if value and runs_code and (key, str(value)) not in offered:
            yield f"{key}={value}"


def _leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict | list):
        yield path, node
        return
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _leaves(item, f"{path}.{key}".lstrip("."))
