"""Chooses the text column and the label column."""

from collections.abc import Sequence

from runner.inputs.source import FileError
from runner.job import Data

# A column of the first group wins over one of the second.
TEXT_NAMES = (
    {"text", "texts", "prompt", "prompts"},
    {"body", "comment", "comments", "comment_text", "content", "input", "message", "question"}
    | {"review", "reviews", "review_text", "sentence", "sentences", "tweet"},
)
ALL_TEXT_NAMES = set().union(*TEXT_NAMES)


def fold(name: str) -> str:
    """Normalizes a column name: lower case, with underscores for whitespace."""
    return "_".join(name.casefold().split())


def choose(names: Sequence[str], data: Data, named: bool = True) -> tuple[int, int | None]:
    """Returns the text and label column indices. Unless `named`, `names` is the first data row."""
    if not names:
        raise FileError("its first row is empty. Put a text in each row.")
    label = None
    if data.label_column is not None:
        label = _find(names, data.label_column, "data.label_column", named)
    if data.column is None:
        text = _detect_text(names, label, named)
    else:
        text = _find(names, data.column, "data.column", named)
    if text == label:
        raise FileError(
            f"data.label_column is the column of the texts. Choose another: {_list(names, named)}."
        )
    return text, label


def _find(names: Sequence[str], column: int | str, key: str, named: bool) -> int:
    if isinstance(column, int):
        matches = [column] if column < len(names) else []
    else:
        exact = [i for i, name in enumerate(names) if named and name == column]
        matches = exact or [i for i, n in enumerate(names) if named and fold(n) == fold(column)]
    if len(matches) != 1:
        cause = "several columns are named" if matches else "there is no column"
        raise FileError(f"{cause} {column!r}. Set {key} to one of: {_list(names, named)}.")
    return matches[0]


def _detect_text(names: Sequence[str], label: int | None, named: bool) -> int:
    filled = [i for i, name in enumerate(names) if name.strip()]
    if len(names) == 1:
        return 0
    for group in TEXT_NAMES if named else ():
        matches = [i for i in filled if fold(names[i]) in group and i != label]
        if len(matches) == 1:
            return matches[0]
        if matches:
            break
    raise FileError(
        f"it is unclear which column holds the texts. Set data.column to one of: "
        f"{_list(names, named)}."
    )


def _list(names: Sequence[str], named: bool) -> str:
    shown = ", ".join(f"{i} ({name[:40]!r})" for i, name in enumerate(names[:40]))
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return shown + more + ("" if named else "; it has no header")
