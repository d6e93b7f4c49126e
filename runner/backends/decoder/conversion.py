"""What every export of a decoder does around building its graph. Runs in a process of its own."""

import functools
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from runner.backends import conversions
from runner.backends.decoder import check, parts
from runner.backends.decoder.calibration import round_by_gptq
from runner.backends.decoder.model import LIMIT, ORIGINAL_LENGTH
from runner.backends.decoder.original import Original
from runner.backends.harness import Harness
from runner.backends.scheme import DecoderScheme
from runner.schema import path_of
from runner.system import cache


def checked_decoder(
    source: Harness,
    folder: Path,
    scheme: DecoderScheme | None,
    calibration: list[list[int]],
    name: str,
    open_graph: check.OpenGraph,
    engine_version: str = "",
) -> parts.Decoder:
    """Returns the model's parts, once their graph in FP32 gives transformers' logits.

    The scheme prepares the weights first. So all that a quantized graph adds to the one that was
    checked is its rounding, and the recipes that prepare them alike share one check.
    """
    original, decoder = _prepared(source, scheme, calibration)

    def make(checked: Path) -> None:
        limit = check.check(original, decoder, open_graph, folder, name)
        (checked / LIMIT).write_text(json.dumps(limit))

    prepared = _preparation(scheme, decoder)
    key = conversions.identity(source) | {"engine": [name, engine_version], "prepared": prepared}
    checked = cache.entry("check", key, make, model=source.job.model.name)
    shutil.copyfile(checked / LIMIT, folder / LIMIT)
    (folder / ORIGINAL_LENGTH).write_text(json.dumps(decoder.original_length))
    _round(original, decoder, folder, scheme, calibration, f"converting to {name}")
    return decoder


def rounded_decoder(
    source: Harness, folder: Path, scheme: DecoderScheme, calibration: list[list[int]]
) -> parts.Decoder:
    """Returns the same parts for weights that go to no engine, and so have no graph to check."""
    original, decoder = _prepared(source, scheme, calibration)
    _round(original, decoder, folder, scheme, calibration, "writing the weights")
    return decoder


def _prepared(
    source: Harness, scheme: DecoderScheme | None, calibration: list[list[int]]
) -> tuple[Original, parts.Decoder]:
    original = Original(source)
    decoder = parts.read(original.model)
    if scheme:
        with original.calibrating():
            scheme.prepare(decoder, original, calibration)
    return original, decoder


def _preparation(scheme: DecoderScheme | None, decoder: parts.Decoder) -> Any:
    """Tells apart what `prepare` has made of the weights. None where it is no scheme's own."""
    if not scheme or type(scheme).prepare is DecoderScheme.prepare:
        return None
    scales = hashlib.sha256()
    for linear in decoder.matrices:
        for factors in (linear.input_scale, linear.output_scale):
            scales.update(b"-" if factors is None else factors.numpy().tobytes())
    function = path_of(type(scheme).prepare)
    # The key has all of our own code already, but none of a plug-in's.
    return [function, scales.hexdigest(), function.startswith("runner.") or scheme.identity]


def _round(
    original: Original,
    decoder: parts.Decoder,
    folder: Path,
    scheme: DecoderScheme | None,
    calibration: list[list[int]],
    stage: str,
) -> None:
    """GPTQ's rounding is done here. The nearest is done in `stage`, as each matrix is written."""
    if scheme and scheme.rounding == "gptq":
        with original.calibrating():
            round_by_gptq(original, decoder, scheme, calibration, folder)
    sizes = {linear: linear.weight.numel() for linear in decoder.matrices}
    advance = original.source.channel.countdown(stage, sum(sizes.values()))
    for linear, size in sizes.items():
        linear.on_read = functools.partial(advance, size)
