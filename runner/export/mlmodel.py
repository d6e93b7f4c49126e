"""Writes an export's MLmodel file, with its signature, input example and requirements."""

import logging
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from runner.export.worker import Prepared
from runner.inputs.examples import FORMS
from runner.job import Job
from runner.runtime import config
from runner.tracking import store
from runner.workloads import predictions

# All that `load_model` and `mlflow models serve` need. The rest of MLflow is its tracking server.
_PACKAGES = ("mlflow-skinny", "pandas")


def save(folder: Path, job: Job, prepared: Prepared, code: Path, loader_module: str) -> None:
    mlflow = store.import_mlflow()
    logging.getLogger("mlflow.pyfunc").setLevel(logging.WARNING)
    pinned = [f"{name}=={metadata.version(name)}" for name in _PACKAGES]
    example: Any = prepared.input_example
    if prepared.signature.takes_role:
        example = (example, {"role": "query"})
    mlflow.pyfunc.save_model(
        str(folder),
        loader_module=loader_module,
        code_paths=[str(code)],
        pip_requirements=pinned + prepared.requirements,
        signature=_signature(prepared),
        input_example=example,
        model_config=config.defaults(job, prepared.signature),
    )


def _signature(prepared: Prepared) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

    is_string = all(FORMS[kind].is_string for kind in prepared.signature.takes)
    inputs = Schema([ColSpec("string" if is_string else AnyType())])
    outputs = Schema([ColSpec(_type_of(predictions.loads(prepared.answers)))])
    params = []
    if prepared.signature.takes_new_tokens:
        params.append(ParamSpec("new_tokens", "long", None))
    if prepared.signature.takes_role:
        params.append(ParamSpec("role", "string", None))
    signature = ModelSignature(inputs, outputs, ParamSchema(params) if params else None)
    # As for a model with type hints, MLflow then hands over the list as it is. It would otherwise
    # make a DataFrame of it, which cannot hold texts beside pairs, or chats of several lengths.
    signature._is_signature_from_type_hint = True
    return signature


def _type_of(values: list[Any]) -> Any:
    """The type of MLflow's that all these values have."""
    from mlflow.types.schema import AnyType, Array, DataType, Object, Property

    scalars = {str: DataType.string, float: DataType.double, int: DataType.long}
    if len(kinds := set(map(type, values))) != 1:
        return AnyType()
    if (kind := kinds.pop()) is np.ndarray:
        return Array(DataType.float)
    if kind is list:
        return Array(_type_of([item for value in values for item in value]))
    if kind is dict and (keys := dict.fromkeys(key for value in values for key in value)):
        columns = {key: [value[key] for value in values if key in value] for key in keys}
        return Object(
            [Property(k, _type_of(own), len(own) == len(values)) for k, own in columns.items()]
        )
    return scalars.get(kind) or AnyType()
