"""Builds dataclasses from plain values, and refuses what their annotations do not allow."""

import dataclasses
import functools
import math
import re
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from runner.errors import RefusedError, one_line, suggest

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rule:
    description: str
    accepts: Callable[[Any], bool]


Count = Annotated[int, Rule("a whole number of 1 or more", lambda n: n >= 1)]
Index = Annotated[int, Rule("a whole number of 0 or more", lambda n: n >= 0)]
Positive = Annotated[float, Rule("a number above 0", lambda x: x > 0)]
Share = Annotated[float, Rule("a number from 0 to 1", lambda x: 0 <= x <= 1)]
TopP = Annotated[float, Rule("a number above 0, and at most 1", lambda x: 0 < x <= 1)]
Text = Annotated[str, Rule("a text that is not empty", lambda text: bool(text.strip()))]

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?)B|B)?", re.I)


def size_in_bytes(size: str | int) -> int:
    """Parses 2GiB in powers of 1,024 and 2GB in powers of 1,000. An invalid size gives 0."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        return 0
    power = " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


# A small bare number is more likely gigabytes without their unit than bytes.
Size = Annotated[
    Any, Rule("a size such as 2GiB, 512MiB or 80GB", lambda s: size_in_bytes(s) >= 10**6)
]

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a text",
    dict: "a mapping",
    list: "a list",
    types.NoneType: "null",
}


def locate(path: str) -> Any:
    """Imports `module.name`, or `module:Class.name`."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    # An export's modules have their own __import__, which finds its copy. importlib would not.
    return functools.reduce(getattr, name.split("."), __import__(module, fromlist=["_"]))


def path_of(target: Any) -> str:
    """The inverse of `locate`, for a function."""
    return f"{target.__module__}:{target.__qualname__}"


def hints(cls: Any) -> dict[str, Any]:
    """Each field's annotation. It wraps the cache, to which mypy would not pass a class."""
    return _hints(cls)


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    annotations = typing.get_type_hints(cls, include_extras=True)
    return {field.name: annotations[field.name] for field in dataclasses.fields(cls)}


def build(cls: type[T], values: Any, path: str = "") -> T:
    """Returns an instance of `cls`, or of the subclass that its `_target_` field names."""
    if not isinstance(values, dict):
        raise RefusedError(f"'{path}' must hold keys, not {values!r}. Set one, as {path}.<key>=.")
    if "_target_" in hints(cls):
        cls = _subclass(cls, values.get("_target_", getattr(cls, "_target_", None)), path)
    prefix, field_hints = f"{path}." if path else "", hints(cls)
    known = {key: value for key, value in values.items() if key in field_hints}
    unknown = {key: value for key, value in values.items() if key not in field_hints}
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    for field in fields:
        if field.metadata.get("open"):  # it collects the keys that are no fields
            given = check(dict, known.get(field.name, {}), prefix + field.name)
            known[field.name], unknown = given | unknown, {}
    for key in unknown:
        raise RefusedError(f"Unknown key '{prefix}{key}'. {suggest(str(key), field_hints)}")
    for field in fields:
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in known:
            raise RefusedError(f"The key '{prefix}{field.name}' is missing. Give it a value.")
    return cls(**{key: check(field_hints[key], known[key], prefix + key) for key in known})


def _subclass(base: type[T], target: Any, path: str) -> type[T]:
    if str(target).startswith("__main__."):
        raise RefusedError(f"A worker cannot import {target}. Move the class into a module.")
    try:
        cls = locate(str(target))
    except Exception as error:
        raise RefusedError(f"Cannot import {path}._target_={target}: {one_line(error)}") from error
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise RefusedError(f"{path}._target_={target} must name a subclass of {base.__name__}.")
    return cls


def check(hint: Any, value: Any, key: str) -> Any:
    """Returns `value`, built if `hint` is a dataclass. Raises RefusedError on a mismatch."""
    options = _options(hint)
    if isinstance(options[0], type) and dataclasses.is_dataclass(options[0]):
        return None if value is None and len(options) > 1 else build(options[0], value, key)
    if any(_matches(option, value) for option in options):
        return value
    message = f"{key} must be {' or '.join(map(_describe, options))}, not {value!r}."
    if takes_text(hint) and type(value) in (int, float):
        message += " Put it in quotes."
    raise RefusedError(message)


def takes_text(hint: Any) -> bool:
    for option in _options(hint):
        is_annotated = typing.get_origin(option) is Annotated
        if (typing.get_args(option)[0] if is_annotated else option) is str:
            return True
    return False


def _options(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _matches(hint: Any, value: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _matches(arguments[0], value) and arguments[1].accepts(value)
    if origin is Literal:
        return any(type(value) is type(one) and value == one for one in arguments)
    if origin is list:
        return type(value) is list and all(_matches(arguments[0], item) for item in value)
    if hint is float:
        return type(value) in (int, float) and math.isfinite(value)
    return hint is Any or type(value) is (origin or hint)


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return str(arguments[1].description)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    return _TYPE_NAMES.get(origin or hint, str(hint))
