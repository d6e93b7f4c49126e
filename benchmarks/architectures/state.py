"""What a sweep keeps on disk: a folder for each model, and in it a file for each cell."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from runner.result import write_whole

LIBRARY = "transformers"  # the column that builds a model, and records the library's own answers
# The cheapest comes first.
BACKENDS = ("eager", "native", "onnx", "ctranslate2", "openvino", "optimum", "compile")

Kind = Literal["causal", "seq2seq", "classifier", "embedder", "image"]
GENERATORS = ("causal", "seq2seq")
# `partly`: the same on some inputs, and refused on the others.
Outcome = Literal["same", "partly", "refused", "wrong", "stack trace", "not built", "not run"]
FAULTS = ("wrong", "stack trace")


@dataclass(frozen=True)
class Cell:
    outcome: Outcome
    reason: str = ""


class Row(NamedTuple):
    model_type: str
    kind: Kind

    @property
    def name(self) -> str:
        return f"{self.model_type}.{self.kind}"


# They differ most from each other. The tests run them, and a sweep starts with them.
VARIED = [
    *(Row(name, "causal") for name in ("gpt2", "llama", "mistral", "gemma3_text", "phi3")),
    *(Row(name, "causal") for name in ("stablelm", "bloom", "qwen3_moe", "mamba", "rwkv")),
    *(Row(name, "seq2seq") for name in ("t5", "bart", "marian")),
    *(Row(name, "classifier") for name in ("roberta", "modernbert", "deberta-v2", "fnet")),
    *(Row(name, "classifier") for name in ("xlnet", "qwen2")),
    *(Row(name, "image") for name in ("vit", "resnet")),
]


def read(state: Path, row: Row, column: str) -> Cell:
    path = state / row.name / f"{column}.json"
    return Cell(**json.loads(path.read_text())) if path.exists() else Cell("not run")


def write(state: Path, row: Row, column: str, cell: Cell) -> None:
    write_whole(state / row.name / f"{column}.json", json.dumps(asdict(cell)))


def forget(state: Path, row: Row, column: str) -> None:
    (state / row.name / f"{column}.json").unlink(missing_ok=True)
