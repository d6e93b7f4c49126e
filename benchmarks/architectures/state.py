"""What a sweep keeps on disk: a folder for each model, and in it a file for each cell."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from runner.result import write_whole

LIBRARY = "transformers"  # the column that builds a model, and records the library's own answers
BACKENDS = ("eager", "onnx", "ctranslate2", "openvino", "optimum", "compile")  # the cheapest first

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


def read(state: Path, row: Row, column: str) -> Cell:
    path = state / row.name / f"{column}.json"
    return Cell(**json.loads(path.read_text())) if path.exists() else Cell("not run")


def write(state: Path, row: Row, column: str, cell: Cell) -> None:
    write_whole(state / row.name / f"{column}.json", json.dumps(asdict(cell)))


def forget(state: Path, row: Row, column: str) -> None:
    (state / row.name / f"{column}.json").unlink(missing_ok=True)
