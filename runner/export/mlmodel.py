"""Writes an export's MLmodel file, with its signature, input example and requirements."""

import logging
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from runner.tracking import store


def requirements() -> list[str]:
    """All that `load_model` and `mlflow models serve` need. The rest of MLflow is its server."""
    return [f"{name}=={metadata.version(name)}" for name in ("mlflow-skinny", "pandas")]


def save(
    folder: Path, takes: list[str], answers: list[Any], has_length: bool, **options: Any
) -> None:
    """With `has_length`, a call may set `new_tokens`. `options` go to MLflow's `save_model`."""
    mlflow = store.import_mlflow()
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

    logging.getLogger("mlflow.pyfunc").setLevel(logging.WARNING)

    is_text = takes in (["text"], ["image"], ["audio"])
    inputs = Schema([ColSpec("string" if is_text else AnyType())])
    params = ParamSchema([ParamSpec("new_tokens", "long", None)]) if has_length else None
    signature = mlflow.models.ModelSignature(inputs, Schema([ColSpec(_type_of(answers))]), params)
    # As for a model with type hints, MLflow then hands over the list as it is. It would otherwise
    # make a DataFrame of it, which cannot hold texts beside pairs, or chats of several lengths.
    signature._is_signature_from_type_hint = True
    mlflow.pyfunc.save_model(str(folder), signature=signature, **options)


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
