"""Which column holds the texts, and which the labels."""

from collections.abc import Sequence

from runner.inputs.source import FileError
from runner.job import Data

# A column of the first group wins over one of the second.
TEXT_NAMES = (
    {"text", "texts", "prompt", "prompts"},
    {"body", "comment", "comments", "comment_text", "content", "input", "message", "question"}
    | {"review", "reviews", "review_text", "sentence", "sentences", "tweet"},
)


def fold(name: str) -> str:
    """A name without what makes no difference: letter case, and the spelling of its spaces."""
    return "_".join(name.casefold().split())


def choose(names: Sequence[str], data: Data, named: bool = True) -> tuple[int, int | None]:
    """The positions of text and label. Without `named`, `names` is just the first row."""
    if not names:
        raise FileError("its first row is empty. Put a text in each row.")
    label = None
    if data.label_column is not None:
        label = _find(names, data.label_column, "data.label_column", named)
    if data.column is None:
        text = _obvious(names, label, named)
    else:
        text = _find(names, data.column, "data.column", named)
    if text == label:
        raise FileError(
            f"data.label_column is the column of the texts. Choose another: {_list(names, named)}."
        )
    return text, label


def _find(names: Sequence[str], wanted: int | str, key: str, named: bool) -> int:
    if isinstance(wanted, int):
        found = [wanted] if wanted < len(names) else []
    else:
        found = [i for i, name in enumerate(names) if named and name == wanted]
        found = found or [i for i, name in enumerate(names) if named and fold(name) == fold(wanted)]
    if len(found) != 1:
        cause = "several columns are named" if found else "there is no column"
        raise FileError(f"{cause} {wanted!r}. Set {key} to one of: {_list(names, named)}.")
    return found[0]


def _obvious(names: Sequence[str], label: int | None, named: bool) -> int:
    filled = [i for i, name in enumerate(names) if name.strip()]
    if len(names) == 1:
        return 0
    for group in TEXT_NAMES if named else ():
        found = [i for i in filled if fold(names[i]) in group and i != label]
        if len(found) == 1:
            return found[0]
        if found:
            break
    raise FileError(
        f"it is unclear which column holds the texts. Set data.column to one of: "
        f"{_list(names, named)}."
    )


def _list(names: Sequence[str], named: bool) -> str:
    shown = ", ".join(f"{i} ({name[:40]!r})" for i, name in enumerate(names[:40]))
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return shown + more + ("" if named else "; it has no header")
