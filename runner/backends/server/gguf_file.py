"""Reads how a GGUF file is really quantized: from its tensors, whatever its name says."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import JobError, UnsupportedError, one_line
from runner.job import SERVED, Job
from runner.result import Measurement
from runner.system import cache

_FLOATS = {"F32": "fp32", "F16": "fp16", "BF16": "bf16", "F64": "fp64"}
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


class Gguf(NamedTuple):
    path: Path
    parameters: dict[str, int]  # by tensor type, the most first
    weights_bytes: int
    file_type: str | None  # the name of the mix that it was made with, such as Q4_K_M

    @property
    def main_type(self) -> str:
        return next(iter(self.parameters))

    def record(self, report: Measurement) -> None:
        total = sum(self.parameters.values())
        quantized = sum(count for kind, count in self.parameters.items() if kind not in _FLOATS)
        shares = (f"{kind} {count / total:.2%}" for kind, count in self.parameters.items())
        report.observed |= {"dtype": self.main_type, "tensor_types": ", ".join(shares)}
        report.observed["quantization"] = self.main_type if quantized else "none"
        if self.file_type:
            report.observed["gguf_file_type"] = self.file_type
        report.metrics["weights_bytes"] = self.weights_bytes
        if quantized:
            report.metrics["quantized_share"] = quantized / total


def of(job: Job) -> Gguf | None:
    """Returns the job's `model.file`, which must hold any precision that the job names."""
    if not job.model.file:
        return None
    gguf = read(job.model.local_file or _fetch(job))
    bits = re.search(r"\d", gguf.main_type)
    holds = _FLOATS.get(gguf.main_type) or f"int{bits and bits[0]}"
    if job.precision.format not in (SERVED, holds):
        raise UnsupportedError(
            f"{gguf.path.name} holds {gguf.main_type}, not {job.precision.name}. Unset precision."
        )
    return gguf


def read(path: Path) -> Gguf:
    """The library takes seconds over a vocabulary, so what it finds is cached."""
    paths = [path.with_name(name) for name in _shards(path.name)]
    if missing := [shard.name for shard in paths if not shard.is_file()]:
        raise JobError(f"{missing[0]} is missing. Put all the shards in one folder.")

    def make(folder: Path) -> None:
        (folder / "contents.json").write_text(json.dumps(_contents(paths)))

    key = [[str(p.resolve()), p.stat().st_size, p.stat().st_ctime_ns] for p in paths]
    folder = cache.entry("gguf", key, make, model=path.name)
    contents = json.loads((folder / "contents.json").read_bytes())
    return Gguf(paths[0], **contents)


def _shards(name: str) -> list[str]:
    count = int(match[1]) if (match := _SHARD.search(name)) else 1
    return [_SHARD.sub(f"-{n:05}-of-{count:05}", name) for n in range(1, count + 1)]


def _fetch(job: Job) -> Path:
    from runner.models.files import Files

    files, name = job.model.name and Files(job.model), str(job.model.file)
    if not files or name.startswith(("/", "~", ".")) or not files.find(name):
        where = f", here or in '{job.model.name}'" if files else ""
        raise JobError(f"There is no file '{name}'{where}. Check model.file.")
    shards = list(map(files.fetch, _shards(name)))
    return shards[0]


def _contents(paths: list[Path]) -> dict[str, Any]:
    import gguf

    parameters, size, file_type = Counter[str](), 0, None
    for path in paths:
        try:
            reader = gguf.GGUFReader(path)
        except (ValueError, LookupError, OverflowError) as error:
            raise JobError(
                f"{path} is no whole GGUF file, or has types that the gguf package lacks. Download "
                f"it again, or upgrade that package. ({one_line(error, 100)})"
            ) from error
        for tensor in reader.tensors:
            parameters[tensor.tensor_type.name] += int(tensor.n_elements)
            size += int(tensor.n_bytes)
        if field := reader.get_field("general.file_type"):
            names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
            file_type = names.get(field.contents())
    if not parameters:
        raise JobError(f"{paths[0]} holds no weights. Check model.file.")
    return {
        "parameters": dict(parameters.most_common()),
        "weights_bytes": size,
        "file_type": file_type,
    }
