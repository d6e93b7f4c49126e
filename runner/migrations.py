"""The version of each kind of stored file, and what brings an older file up to date.

To change a format, raise its version, and add the step from the version before to `_STEPS`. A new
config key needs no step if its default is what older jobs ran with.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from runner import result
from runner.job import DERIVED_KEYS, Job, Workload
from runner.schema import hints, locate

Kind = Literal["result", "config", "export", "trials"]
Values = dict[str, Any]

KEY = "schema"
VERSIONS: dict[Kind, int] = {
    "result": result.SCHEMA,  # also a confirmation, and the MLflow run that is made from either
    "config": 2,  # best.yaml and a job's config.yaml
    "export": 2,  # settings.json, which only the export's own code reads
    "trials": 1,
}
_DEFAULT_NEW_TOKENS = {"agreement": 64, "tune": 64, "batch_search": 10}
_DTYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class VersionError(ValueError):
    """The message follows the file's name and a colon."""


def stamped(kind: Kind, values: Mapping[str, Any]) -> Values:
    """Returns what to write: `values`, after today's version."""
    return {KEY: VERSIONS[kind], **values}


def upgraded(kind: Kind, stored: Mapping[str, Any]) -> Values:
    """Returns what was read in today's format, without its version. With none, it is version 1."""
    values = dict(stored)
    version = check_version(kind, values.pop(KEY, 1))
    for written_in, step in _STEPS.get(kind, {}).items():
        if version <= written_in:
            step(values)
    return values


def check_version(kind: Kind, version: Any) -> int:
    if type(version) is not int or version < 1:
        raise VersionError(f"its {KEY} must be a whole number of 1 or more, not {version!r}")
    if version > VERSIONS[kind]:
        raise VersionError(
            f"a newer runner wrote it, with {KEY} {version}. "
            f"Upgrade runner, which reads up to {VERSIONS[kind]}"
        )
    return version


def add_new_keys(config: Values) -> None:
    """Gives a stored job's config the keys that were added since, with their defaults."""
    _add_defaults(config, Job)


def _add_defaults(section: Values, section_type: Any) -> None:
    for field in dataclasses.fields(section_type):
        is_derived = section_type is Job and field.name in DERIVED_KEYS
        if is_derived or field.name == "_target_" or field.metadata.get("open"):
            continue
        field_type = hints(section_type)[field.name]
        if dataclasses.is_dataclass(field_type):
            if isinstance(part := section.setdefault(field.name, {}), dict):
                _add_defaults(part, _named_class(part, field_type))
        elif field.default is not dataclasses.MISSING:
            section.setdefault(field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            section.setdefault(field.name, field.default_factory())


def _named_class(section: Values, base: Any) -> Any:
    """The subclass that `_target_` names, or else `base`. A stored file never imports a plug-in."""
    target = str(section.get("_target_"))
    if target.startswith(("runner.workloads.", "runner.backends.")):
        with contextlib.suppress(ImportError, AttributeError, ValueError, TypeError):
            if issubclass(named := locate(target), base):
                return named
    return base


def promised_raw_vectors(config: Mapping[Any, Any]) -> bool:
    """Whether this is a best.yaml of release 0.2.0, whose embeddings were not normalized."""
    return (
        KEY not in config and "task" not in config and "_target_" in config.get("optimization", {})
    )


def _config_1(config: Values, may_generate: bool = True) -> None:
    precision = config.get("precision")
    if isinstance(precision, dict) and str(precision.get("compute_dtype")) in _DTYPE_NAMES:
        precision["compute_dtype"] = _DTYPE_NAMES[precision["compute_dtype"]]
    if isinstance(precision, dict) and may_generate and _is_quantized_graph(config):
        precision.setdefault("rounding", "nearest")  # there was no other


def _is_quantized_graph(config: Values) -> bool:
    """Whether it is a stored job that may generate in integers. No experiment has `_target_`."""
    backend, workload = config.get("optimization"), config.get("workload")
    if not (isinstance(backend, dict) and isinstance(workload, dict) and "num_beams" in workload):
        return False
    has_graph = str(backend.get("_target_")).endswith((".runtime.Onnx", ".openvino.OpenVino"))
    precision = config["precision"]  # which got its `block_size` with those decoders
    return has_graph and "block_size" in precision and precision.get("format") in ("int8", "int4")


def _result_1(values: Values) -> None:
    config, observed = values["config"], values.get("observed", {})
    _config_1(config, may_generate=observed.get("task", "text-generation") == "text-generation")
    if "num_beams" in (keys := config["workload"]):  # it generates, and always had a length
        keys.setdefault("default_new_tokens", _DEFAULT_NEW_TOKENS.get(keys["name"], 32))
    workload = _named_class(config["workload"], Workload)
    if not values.get("layout") and workload is not Workload:
        values["layout"] = workload.layout()
    baseline, environment = observed.get("baseline"), values.get("environment", {})
    if isinstance(baseline, dict) and baseline.get("revision"):
        environment.setdefault("baseline_model_commit", baseline["revision"])


# By the version that a step starts from. It changes the values in place.
_STEPS: dict[Kind, dict[int, Callable[[Values], None]]] = {
    "result": {1: _result_1},
    "config": {1: _config_1},
}
