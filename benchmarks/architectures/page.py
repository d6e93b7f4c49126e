"""Writes a sweep's counts and tables into docs/architectures.md."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.architectures import state
from benchmarks.architectures.state import BACKENDS, LIBRARY, Cell, Row

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
_MARK = "<!-- python -m benchmarks.architectures --docs writes all that follows. -->"
_OUTCOMES = ("same", "partly", "refused", "wrong", "stack trace", "not run")
_TITLES = {
    "causal": "Causal generation",
    "seq2seq": "Encoder-decoder generation",
    "classifier": "Text classification",
    "embedder": "Embeddings",
    "image": "Image classification",
}


def counts(folder: Path, rows: Sequence[Row], backends: Sequence[str]) -> str:
    unbuilt = _unbuilt(folder, rows)
    kept = [row for row in rows if row not in unbuilt]
    lines = []
    for backend in backends:
        found = Counter(state.read(folder, row, backend).outcome for row in kept)
        lines.append([backend, *(str(found[outcome]) for outcome in _OUTCOMES)])
    return (
        f"{len(rows)} models of {len({row.model_type for row in rows})} types. {len(unbuilt)} of "
        "them have no tiny model that runs in transformers itself, and are in no count below.\n\n"
    ) + _table(["Back end", *_OUTCOMES], lines)


def write(folder: Path, rows: Sequence[Row]) -> None:
    libraries = ("transformers", "torch", "onnxruntime", "openvino", "ctranslate2")
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    parts = [_MARK, "## Counts", f"With {versions}.", counts(folder, rows, BACKENDS)]
    unbuilt, notes = _unbuilt(folder, rows), dict[str, int]()
    for kind, title in _TITLES.items():
        lines = []
        for row in sorted(row for row in rows if row.kind == kind and row not in unbuilt):
            cells = [_words(row, state.read(folder, row, backend), notes) for backend in BACKENDS]
            lines.append([row.model_type, *cells])
        parts += [f"## {title}", _table(["Type", *BACKENDS], lines)]
    reasons = [[str(number), _code(reason)] for reason, number in notes.items()]
    parts += ["## Reasons", _table(["Number", "Cause"], reasons)]
    errors = [[*row, _code(cell.reason)] for row, cell in sorted(unbuilt.items())]
    parts += ["## Not built", _table(["Type", "Kind", "Error of the tiny model"], errors)]
    introduction = PAGE.read_text().partition(_MARK)[0]
    PAGE.write_text(introduction + "\n\n".join(parts).replace(f"{folder}/", "") + "\n")


def _unbuilt(folder: Path, rows: Sequence[Row]) -> dict[Row, Cell]:
    cells = {row: state.read(folder, row, LIBRARY) for row in rows}
    return {row: cell for row, cell in cells.items() if cell.outcome == "not built"}


def _words(row: Row, cell: Cell, notes: dict[str, int]) -> str:
    """Numbers its reason in `notes`. Reasons that differ only in the type share a number."""
    if not cell.reason:
        return cell.outcome
    cause = cell.reason.partition(". ")[0].rstrip(".")  # the fix follows
    cause = re.sub(r"'[^']*/model'", "MODEL", cause)
    cause = re.sub(r"(?<=this model is )\S+|(?<=model type `)[^`]+", "TYPE", cause)
    cause = re.sub(r"(?<=generates with ).+(?=, and this model is)", "OTHER TYPES", cause)
    cause = re.sub(rf"(?<= ){re.escape(row.model_type)}\w*(?= )", "TYPE", cause)
    reason = textwrap.shorten(cause, 200)
    return f"{cell.outcome} ({notes.setdefault(reason, len(notes) + 1)})"


def _code(text: str) -> str:
    return "`" + text.replace("`", "'").replace("|", "\\|") + "`"


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])
