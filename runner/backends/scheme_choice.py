"""Chooses a job's scheme: the one that `precision.recipe` names, or else the engine's default."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from runner.backends.candidates import PUBLISHED
from runner.backends.scheme import DECODERS, ONNX_ENCODER, DecoderScheme, Scheme, bytes_of_format
from runner.errors import RefusedError, UnsupportedError, suggest
from runner.job import BUILT_IN_FORMATS, Job
from runner.schema import build, hints

if TYPE_CHECKING:
    from runner.backends.harness import Harness

# With no recipe, a job takes the first that suits the engine, the model and the device.
_DEFAULTS = ("bitsandbytes", "smooth", "static", "weight_only")
# Only the DECODERS take these. Other quantized models refuse them.
CALIBRATION_KEYS = ("rounding", "calibration", "layers")


def is_published(job: Job) -> bool:
    return job.precision.recipe == PUBLISHED


def installed(job: Job, engine: str = "") -> list[Scheme]:
    """Every scheme, or those of one engine, each with the job's format and keys.

    A published checkpoint has its own scheme alone, since the others round float weights.
    """
    schemes = []
    for option in job.scheme_options:
        if (option["name"] == PUBLISHED) != is_published(job):
            continue
        try:
            scheme = build(Scheme, option, "precision")
        except RefusedError:
            if option["name"] == job.precision.recipe:
                raise
            continue  # a plug-in that this interpreter cannot import, and that the job does not use
        if not engine or engine in scheme.formats:
            given = {k: v for k, v in job.precision.scheme_keys.items() if k in scheme.all_keys}
            place = {"engine": engine, "format": job.precision.format}
            schemes.append(build(Scheme, option | given | place, "precision"))
    return schemes


def tuned_keys(job: Job) -> list[str]:
    """Every `precision.<key>` that a `Setting` can set. Null means that the user gave none."""
    return [f"precision.{name}" for name in ("recipe", "compute_dtype", *job.all_scheme_keys)]


def describe(job: Job, engine: str | None) -> list[str]:
    """The job's arithmetic in words, such as ["int8", "smooth", "in blocks of 64"]."""
    precision = job.precision
    words = [precision.name]
    if not precision.quantized:
        return [*words, "dequantized"] if is_published(job) else words
    makers = {scheme.name: scheme for scheme in _makers(job)}
    if precision.recipe in makers:
        scheme = dataclasses.replace(makers[precision.recipe], engine=engine or "")
        if len(makers) > 1 or is_published(job):
            words.append(scheme.name)
        for key in scheme.keys:
            value = getattr(scheme, key)
            if value is not None and (key, value) != ("rounding", "nearest"):
                words.append(_in_words(job, key, value))
    if precision.compute_dtype:
        words.append(f"computed in {precision.compute_dtype}")
    return words


def check_keys(job: Job) -> None:
    """Raises RefusedError for a recipe, format, key or value that no scheme has."""
    precision, names = job.precision, [option["name"] for option in job.scheme_options]
    if precision.recipe and precision.recipe not in names:
        raise RefusedError(
            f"precision.recipe must be one of {', '.join(names)}, not '{precision.recipe}'."
        )
    for key in precision.scheme_keys.keys() - job.all_scheme_keys:
        hint = suggest(key, job.config()["precision"].keys() - {key})
        raise RefusedError(f"Unknown key 'precision.{key}'. {hint}")
    if precision.format in BUILT_IN_FORMATS and not precision.scheme_keys:
        return
    formats = {*BUILT_IN_FORMATS, *(name for s in installed(job) for name in _all_formats(s))}
    if precision.format not in formats:
        raise RefusedError(
            f"precision.format must be one of {', '.join(sorted(formats))}, not "
            f"'{precision.format}'."
        )


def able(job: Job, engine: str) -> list[Scheme]:
    """Returns the schemes that can make the job's format for this engine."""
    return [scheme for scheme in installed(job, engine) if scheme.format in scheme.formats[engine]]


def possible(job: Job, engine: str) -> list[Scheme]:
    """The schemes that the config leaves, the preferred one first. Raises UnsupportedError."""
    if not job.precision.quantized:
        return []
    schemes = {scheme.name: scheme for scheme in able(job, engine)}
    if not schemes and is_published(job):
        raise UnsupportedError(
            f"There is no kernel for published {job.precision.format} weights in {engine}. Use "
            "optimization=eager, or precision=fp32, which turns them into floats."
        )
    if not schemes:
        raise UnsupportedError(
            f"There is {job.precision.format} only for {_places(_makers(job))}. Use int8 here."
        )
    named = _named(job)
    if not named:
        defaults = [schemes[name] for name in _DEFAULTS if name in schemes]
        return defaults or list(schemes.values())
    if named.name in schemes:
        return [schemes[named.name]]
    places = _places([named])
    reason = f"is for {places}" if places else f"has no {named.format}"
    if len(schemes) == 1:
        fix = f"Here there is only the recipe {next(iter(schemes))}. Unset precision.recipe."
    else:
        fix = f"Here, set precision.recipe to {' or '.join(schemes)}."
    raise UnsupportedError(f"The recipe {named.name} {reason}. {fix}")


def of_decoder(job: Job, engine: str | None) -> DecoderScheme | None:
    """The scheme that a job prefers, where it quantizes a decoder for one of the DECODERS."""
    if not (engine and engine in DECODERS) or is_published(job):
        return None
    try:
        schemes = possible(job, engine)
    except UnsupportedError:
        return None  # the job itself will tell why
    return next((scheme for scheme in schemes if isinstance(scheme, DecoderScheme)), None)


def choose(
    harness: Harness, engine: str, cannot_run: Callable[[Any], str | None] = lambda _: None
) -> Any:
    """Returns the first scheme that suits the model and the device, or None for floats.

    It becomes `harness.scheme`. `cannot_run(scheme)` gives the engine's own reason against one.
    """
    job, reasons = harness.job, []
    # Such as a draft's job, which has the precision of another model.
    if bool(harness.checkpoint.published) != is_published(job):
        job = job.updated({"precision.recipe": None if is_published(job) else PUBLISHED})
    for scheme in possible(job, engine):
        # An export names the scheme that it was made with.
        if harness.exported or not (reason := _objection(scheme, harness) or cannot_run(scheme)):
            harness.scheme = scheme
            harness.measurement.observed["recipe"] = scheme.name
            if isinstance(scheme, DecoderScheme) and engine in DECODERS:
                harness.measurement.observed |= scheme.observe_decoder(harness.config)
            return scheme
        reasons.append(reason)
    if reasons:
        raise UnsupportedError(reasons[-1])
    return None


def unused_keys(job: Job, schemes: list[Scheme]) -> list[str]:
    """Warnings for the keys that none of `schemes` takes. Some keys raise UnsupportedError."""
    precision = job.precision
    unused = [key for key in precision.scheme_keys if not any(key in s.keys for s in schemes)]
    # Neither value asks for anything.
    unused = [key for key in unused if precision.scheme_keys[key] is not False]
    unused = [key for key in unused if precision.scheme_keys[key] != "nearest"]
    only_warns = not precision.quantized or any(scheme.engine in DECODERS for scheme in schemes)
    for key in [] if is_published(job) else unused:  # so that a sweep can hold a float model too
        if key in hints(DecoderScheme) and not (key in CALIBRATION_KEYS and only_warns):
            raise UnsupportedError(
                f"precision.{key} is for generation with optimization=native, onnx or openvino, in "
                "int8 or int4. Unset it."
            )
    is_dequantized = is_published(job) and not precision.quantized
    if precision.recipe not in [None, *(scheme.name for scheme in schemes)] and not is_dequantized:
        unused.append("recipe")
    # A ready-made or traced ONNX graph computes in the type that it holds.
    has_own_dtype = job.model.file or any(scheme.engine == ONNX_ENCODER for scheme in schemes)
    if precision.compute_dtype and (has_own_dtype or not precision.quantized):
        unused.append("compute_dtype")
    if precision.quantized:
        maker = schemes[0].name if schemes else f"optimization={job.optimization.name}"
        return [
            f"precision.{key} does not apply to {precision.format} by {maker}." for key in unused
        ]
    # Only a warning, so that one sweep can hold floats and integers.
    return [f"precision.{key} is for quantized models, and does not apply here." for key in unused]


def bytes_per_weight(job: Job, engine: str | None) -> float | None:
    """Of a quantized layer, for an estimate that loads nothing. None stands for floats."""
    if not job.precision.quantized:
        return None
    if engine and able(job, engine):
        return possible(job, engine)[0].bytes_per_weight
    return bytes_of_format(job.precision.format)


def pinned(job: Job, scheme: Scheme | None) -> Job:
    """Returns the job with the scheme that it ran with, and no trace of any other.

    It is for a model that has been converted, so it holds none of the calibration's prompts.
    """
    job = dataclasses.replace(job, calibrations={})
    values = dict.fromkeys(f"precision.{key}" for key in job.precision.scheme_keys)
    values["precision.recipe"] = scheme.name if scheme else None
    if not scheme:
        return dataclasses.replace(job.updated(values), scheme_options=[])
    keys = {key: getattr(scheme, key) for key in scheme.keys if key != "calibration"}
    values |= {f"precision.{key}": value for key, value in keys.items()}
    option = {"_target_": scheme._target_, "name": scheme.name, **keys}
    return dataclasses.replace(job.updated(values), scheme_options=[option])


def _named(job: Job) -> Scheme | None:
    """The recipe's scheme. A format with only one has no choice, so one sweep can mix formats."""
    if not job.precision.recipe:
        return None
    if len(makers := _makers(job)) == 1:
        return makers[0]
    return next(scheme for scheme in installed(job) if scheme.name == job.precision.recipe)


def _makers(job: Job) -> list[Scheme]:
    """The schemes that make the job's format for any engine."""
    return [scheme for scheme in installed(job) if scheme.format in _all_formats(scheme)]


def _objection(scheme: Scheme, harness: Harness) -> str | None:
    if harness.device.is_cuda and not scheme.runs_on_cuda:
        return f"The recipe {scheme.name} does not run on CUDA. Unset precision.recipe."
    return scheme.cannot_convert(harness)


def _all_formats(scheme: Scheme) -> set[str]:
    return {name for names in scheme.formats.values() for name in names}


def _places(schemes: list[Scheme]) -> str:
    """The engines for which these make their format, in words."""
    names = (name for s in schemes for name, formats in s.formats.items() if s.format in formats)
    backends: dict[str, list[str]] = {}  # by the words before them
    for name in dict.fromkeys(names):
        work, sign, backend = name.rpartition("=")
        backends.setdefault(work + sign, []).append(backend)
    return ", and for ".join(work + " or ".join(own) for work, own in backends.items())


def _in_words(job: Job, key: str, value: Any) -> str:
    if key == "rounding":
        return "by GPTQ"
    if key == "calibration":
        from runner.inputs import calibration  # which an export does not hold

        return f"calibrated on {_digest(calibration.given(job))}"
    if key == "layers":
        return f"with {len(value)} wider layers {_digest(value)}"
    if key == "block_size":
        return f"in blocks of {value}"
    return "with a float head" if key == "float_head" and value else f"{key}={value}"


def _digest(value: Any) -> str:
    """Tells apart what is too long to show."""
    return "#" + hashlib.sha256(json.dumps(value).encode()).hexdigest()[:4]
