"""Jobs in a few words: the settings in which they differ, what they read, and what really ran."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from runner.facts import Facts
from runner.inputs.records import noun
from runner.job import DTYPE_NAMES, SERVED
from runner.metric import ABSENT
from runner.result import Result, flatten
from runner.system.progress import printable

_ALWAYS = ("model.name", "precision.name")
# Shown by their last part, where that tells them apart.
_PATHS = ("model.name", "model.file", "optimization.draft")
_LONGEST_VALUE = 120
_MAKERS_WORDS = re.compile(r"\((R|TM)\)| (CPU|Processor)\b")
_SHORT = {"optimization.attention": "attention", "optimization.draft": "draft"}
# These follow from an option's name, or do not affect the measurement.
_NEVER = (
    "task.name",  # tables show the task that ran
    "precision.format",
    "hardware.device",
    "optimization.python",
    "tracking.uri",
    "tracking.run_name",
    "output_dir",
    "resume",
    "timing.timeout",
)


def model_label(model: dict[str, Any]) -> str:
    """Returns the preset's name if there is one, else the model's, marking random weights."""
    label = f"{model['name']} (random)" if model.get("random_weights") else model["name"]
    return model.get("preset") or label or ABSENT


def machine_of(result: Result) -> str:
    env = result.environment
    return _MAKERS_WORDS.sub(
        "", str(env.get("gpus") or env.get("gpu") or env.get("cpu_model") or ABSENT)
    )


def configs(results: Sequence[Result]) -> list[dict[str, Any]]:
    """What their labels are made from. Weights that ran as floats never pass for quantized."""
    found = []
    for result in results:
        config = result.config
        if result.facts.dequantized and config["precision"]["name"] not in DTYPE_NAMES:
            name = f"{config['precision']['name']} as floats"
            config = config | {"precision": config["precision"] | {"name": name}}
        found.append(config)
    return found


def settings(configs: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """Returns a column of values, one per job, for model, precision and each varying setting."""
    flat = [
        flatten(job | {"model": _shown(job["model"]), "precision": _brief(job["precision"])})
        for job in configs
    ]
    keys = dict.fromkeys([*_ALWAYS, "workload.name", *(key for job in flat for key in job)])
    columns = {}
    for key in keys:
        varies = len({str(job[key]) for job in flat if key in job}) > 1
        if key in _NEVER or not (varies or key.startswith((*_ALWAYS, "model.config."))):
            continue
        values = [ABSENT if job.get(key) is None else str(job[key]) for job in flat]
        if key in _PATHS and len({PurePath(v).name for v in values}) == len(set(values)):
            values = [PurePath(value).name or value for value in values]
        columns[_SHORT.get(key) or key.removesuffix(".name").removeprefix("workload.")] = values
    return columns


def _shown(model: dict[str, Any]) -> dict[str, Any]:
    in_label = {"preset", "random_weights"} | ({"config"} if model.get("preset") else set())
    return {key: model[key] for key in model if key not in in_label} | {"name": model_label(model)}


def _brief(precision: dict[str, Any]) -> dict[str, Any]:
    """A mapping is one value. A tune's layers and packed prompts are too long to show."""
    brief = dict(precision)
    for key, value in precision.items():
        if len(text := str(value)) > _LONGEST_VALUE:
            brief[key] = "#" + hashlib.sha256(text.encode()).hexdigest()[:6]
        elif isinstance(value, dict):
            brief[key] = text
    return brief


def labels(configs: Sequence[dict[str, Any]]) -> list[str]:
    """A job with no model goes by its workload."""
    found = settings(configs)
    named = zip(found["model"], configs, strict=True)
    found["model"] = [c["workload"]["name"] if name == ABSENT else name for name, c in named]
    columns = [
        values if heading in ("model", "precision") else [f"{heading}={value}" for value in values]
        for heading, values in found.items()
    ]
    return [" ".join(parts) for parts in zip(*columns, strict=True)]


def short_labels(configs: Sequence[dict[str, Any]], without: str = "") -> list[str]:
    """Labels the jobs of one model by back end, precision and each other varying setting."""
    varied = {
        heading: values
        for heading, values in settings(configs).items()
        if heading not in ("precision", "optimization", without) and len(set(values)) > 1
        if not heading.startswith(("timing.", "tracking.", "profile"))
    }
    labels = []
    for index, config in enumerate(configs):
        extra = [f"{h}={values[index]}" for h, values in varied.items() if values[index] != ABSENT]
        base = [config["optimization"]["name"], config["precision"]["name"]]
        base = [word for word in base if word != SERVED]
        if library := config["workload"].get("library"):
            base, extra = [library], [text for text in extra if text != f"library={library}"]
        labels.append(" ".join(base + extra))
    return labels


def texts_of(result: Result) -> str | None:
    """Identifies a job's inputs by their count and a short digest."""
    facts = result.facts
    return f"{facts.data_texts} ({facts.data_sha256[:6]})" if facts.data_sha256 else None


def what_was_read(result: Result) -> str | None:
    facts = result.facts
    if not facts.data_kind:
        return None
    inputs = plural(noun(facts.data_kind), facts.data_texts)
    count = facts.data_queries or facts.data_texts
    if facts.data_queries:
        passages = facts.data_texts - count
        inputs = "queries" if count > 1 else "query"
        inputs += f" and {passages:,} {plural('passage', passages)}"
    source = f"read {count:,} {'built-in ' if facts.data_builtin else ''}{inputs}"
    if facts.data_files > 1:
        source += f" in {facts.data_files:,} files"
    if facts.data_columns and not facts.data_builtin:
        columns = plural("column", facts.data_columns.count(", ") + 1)
        source += f" from {columns} {facts.data_columns}"
    if facts.data_encoding:
        source += f", as {facts.data_encoding}"
    clauses = [source]
    if facts.data_answers:
        clauses.append(f"answers from {facts.data_answers}")
    counts = {"blank": facts.data_blank, "short": facts.data_short}
    dropped = [f"{count:,} {why}" for why, count in counts.items() if count]
    clauses.append(f"dropped {' and '.join(dropped) or 'none'}")
    if facts.chat_template is not None:
        clauses.append("applied the chat template" if facts.chat_template else "no chat template")
    if facts.whole_transcripts:
        clauses.append("each is transcribed whole, whatever new_tokens and fixed_length say")
    return printable("; ".join(clauses))


def labels_of(results: Sequence[Result]) -> list[str]:
    """Like `labels`, but adds the texts if two jobs would otherwise share a label."""
    base = labels(
        [{k: v for k, v in config.items() if k != "timing"} for config in configs(results)]
    )
    if len(set(base)) == len(base):
        return base
    return [f"{label} texts={texts_of(r)}" for label, r in zip(base, results, strict=True)]


def plural(word: str, count: int) -> str:
    return f"{word}s" if count > 1 else word


def status_of(result: Result) -> str:
    if limit := result.facts.limited_by:
        # A search's result is a batch size, which timing noise does not affect.
        return f"{result.status}, limited by {limit}"
    words: list[str] = [result.status]
    metrics = result.metrics
    if not all(value for name, value in metrics.items() if name.endswith("steady")):
        words.append("overloaded" if "schedule_lag_max_ms" in metrics else "unsteady")
    if result.status == "ok" and metrics.get("failed_items"):
        words.append(f"{metrics['failed_items']:,} failed")
    if not metrics.get("gate_passed", 1):
        words.append("gate missed")
    return ", ".join(words)


def task_of(facts: Facts) -> str:
    if facts.unused_head:
        return f"{facts.task} ({facts.unused_head} without its head)"
    return facts.task or ABSENT


def served(facts: Facts) -> str:
    if not facts.served_model:
        return ABSENT
    precision = next(iter(_told(facts.quantization, facts.dtype)), "an unknown precision")
    if facts.gguf_file_type not in (None, precision):
        precision = f"{facts.gguf_file_type} (mostly {precision})"
    return f"{facts.served_model.rpartition('/')[2]} in {precision}"


def ran_as(facts: Facts) -> str:
    if facts.served_model:
        return ", ".join([*_told(facts.engine, facts.device), served(facts)])
    parts = _told(facts.engine, facts.provider or facts.device, facts.dtype)
    if facts.layers_by_type:
        counts = (f"{count} {kind}" for kind, count in facts.layers_by_type.items())
        parts.append(f"{' + '.join(counts)} layers")
    elif facts.quantized_layers:
        parts.append(f"{facts.quantized_layers} {facts.quantization or 'quantized'} layers")
    if facts.dequantized:
        parts.append(f"{facts.quantization or 'quantized'} weights turned into floats")
    if facts.adapter:
        parts.append("adapter merged")
    if facts.trained:
        parts.append(f"training {facts.trained}")
    if facts.gradient_checkpointing:
        parts.append("gradient checkpointing")
    if facts.attention:
        parts.append(f"{facts.attention} attention")
    if facts.autocast:
        parts.append(f"autocast to {facts.autocast}")
    if facts.compiled_graphs:
        parts.append(f"{facts.compiled_graphs} compiled {plural('graph', facts.compiled_graphs)}")
    if facts.draft:
        parts.append(f"drafted by {PurePath(facts.draft).name}")
    if facts.prefix_cache:
        parts.append("prefix cache")
    return ", ".join(parts)


def _told(*values: str | None) -> list[str]:
    return [value for value in values if value and value not in ("unknown", "none")]
