"""Names jobs by the settings in which they differ."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from runner.metric import ABSENT
from runner.result import Result, flatten

_ALWAYS = ("model.name", "precision.name")
# They follow from an option's name, or say nothing of the measurement.
_SHORT = {"optimization.attention": "attention"}
_NEVER = (
    "task.name",  # tables show the task that ran
    "precision.format",
    "hardware.device",
    "optimization.python",
    "tracking.uri",
    "output_dir",
    "resume",
    "timing.timeout",
)


def model_label(model: dict[str, Any]) -> str:
    """A preset's name stands for its changes, and random weights never pass for trained ones."""
    label = f"{model['name']} (random)" if model.get("random_weights") else model["name"]
    return model.get("preset") or label or ABSENT


def settings(configs: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """The model, the precision and each setting that varies: a short heading, and a value a job."""
    flat = [flatten(config | {"model": _shown(config["model"])}) for config in configs]
    keys = dict.fromkeys([*_ALWAYS, "workload.name", *(key for one in flat for key in one)])
    columns = {}
    for key in keys:
        varies = len({str(one[key]) for one in flat if key in one}) > 1
        if key in _NEVER or not (varies or key.startswith((*_ALWAYS, "model.config."))):
            continue
        values = [ABSENT if one.get(key) is None else str(one[key]) for one in flat]
        if key == "model.name" and len({PurePath(v).name for v in values}) == len(set(values)):
            values = [PurePath(value).name or value for value in values]
        columns[_SHORT.get(key) or key.removesuffix(".name").removeprefix("workload.")] = values
    return columns


def _shown(model: dict[str, Any]) -> dict[str, Any]:
    in_label = ("preset", "random_weights", *(("config",) if model.get("preset") else ()))
    return {key: model[key] for key in model if key not in in_label} | {"name": model_label(model)}


def labels(configs: Sequence[dict[str, Any]]) -> list[str]:
    columns = [
        values if heading in ("model", "precision") else [f"{heading}={value}" for value in values]
        for heading, values in settings(configs).items()
    ]
    return [" ".join(parts) for parts in zip(*columns, strict=True)]


def short_labels(configs: Sequence[dict[str, Any]], without: str = "") -> list[str]:
    """For jobs of one model: the back end, the precision, and each other setting that varies."""
    varied = {
        heading: values
        for heading, values in settings(configs).items()
        if heading not in ("precision", "optimization", without) and len(set(values)) > 1
        if not heading.startswith(("timing.", "tracking.", "profile"))
    }
    labels = []
    for index, config in enumerate(configs):
        own = [f"{h}={values[index]}" for h, values in varied.items() if values[index] != ABSENT]
        usual = [config["optimization"]["name"], config["precision"]["name"]]
        if library := config["workload"].get("library"):
            usual, own = [library], [text for text in own if text != f"library={library}"]
        labels.append(" ".join(usual + own))
    return labels


def texts_of(result: Result) -> str | None:
    """Tells one set of texts from another."""
    digest = result.observed.get("data_sha256")
    return digest and f"{result.observed.get('data_texts')} ({str(digest)[:6]})"


def labels_of(results: Sequence[Result]) -> list[str]:
    """As `labels`, with the texts where only they part two jobs."""
    plain = labels([{k: v for k, v in r.config.items() if k != "timing"} for r in results])
    if len(set(plain)) == len(plain):
        return plain
    return [f"{label} texts={texts_of(r)}" for label, r in zip(plain, results, strict=True)]
