"""A result as MLflow takes it: its run's name, and its keys and values within MLflow's limits."""

import getpass
import hashlib
import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from runner.job import OWN_TAGS
from runner.metric import ABSENT
from runner.reporting import naming
from runner.reporting.groups import grouped
from runner.result import Result, flatten
from runner.system.redact import redact

_MAX_VALUE, _MAX_KEY = 6000, 250
_IN_EVERY_NAME = ("model", "workload", "optimization", "precision")


def varied_settings(configs: Sequence[dict[str, Any]]) -> list[str]:
    """For each job of a command, what tells it from the others of its workload."""
    labels = [""] * len(configs)
    by_workload = grouped(range(len(configs)), lambda i: configs[i]["workload"]["name"])
    for indices in by_workload.values():
        for heading, values in naming.settings([configs[i] for i in indices]).items():
            for index, value in zip(indices, values, strict=True):
                if heading not in _IN_EVERY_NAME and value != ABSENT:
                    labels[index] = f"{labels[index]} {heading}={value}".strip()
    return labels


def run_name(result: Result, varied: str) -> str:
    (config,) = naming.configs([result])
    model = PurePath(naming.model_label(config["model"])).name if config["model"]["name"] else ""
    engine = f"{config['optimization']['name']} {config['precision']['name']}"
    setting = result.facts.winner or result.facts.fastest or engine
    parts = (model, config["workload"]["name"], setting, varied)
    return " ".join(filter(None, map(str, parts)))


def tags(result: Result, users_tags: dict[str, Any]) -> dict[str, str]:
    """The user's tags cannot replace those that a run is found by."""
    info = {"status": result.status, "result_id": result.id, "result_schema": result.schema}
    info |= {"error": result.error, "warnings": " ".join(result.warnings)}
    info |= flatten(result.observed, "observed.") | flatten(result.environment, "environment.")
    allowed = {k: v for k, v in flatten(users_tags).items() if k.partition(".")[0] not in OWN_TAGS}
    return texts(allowed | {key: value for key, value in info.items() if value not in (None, "")})


def context_tags() -> dict[str, Any]:
    """What MLflow's own `start_run` would take from the environment."""
    context = json.loads(os.environ.get("MLFLOW_RUN_CONTEXT") or "{}")
    try:
        context.setdefault("mlflow.user", getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        context.setdefault("mlflow.user", str(os.getuid()))
    if parent := os.environ.get("MLFLOW_RUN_ID"):
        context["mlflow.parentRunId"] = parent
    return dict(redact(context))


def texts(values: dict[str, Any]) -> dict[str, str]:
    """config.yaml keeps the full values."""
    return {k: ("null" if v is None else str(v))[:_MAX_VALUE] for k, v in keyed(values).items()}


def keyed(values: dict[str, Any]) -> dict[str, Any]:
    """Renames the keys that MLflow would refuse. Two that would become one each get a digest."""
    names = {key: _valid(key) for key in values}
    counts = Counter(names.values())
    for key, name in names.items():
        if name != key and counts[name] > 1:
            digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:6]
            names[key] = f"{name[: _MAX_KEY - 7]}_{digest}"
    return {names[key]: value for key, value in values.items()}


def _valid(key: str) -> str:
    name = re.sub(r"[^/\w.\- :]", "_", key)[:_MAX_KEY]
    is_odd_path = posixpath.normpath(name) != name or name == "." or name.startswith(("..", "/"))
    return (re.sub("[/.]", "_", name) or "_") if is_odd_path else name
