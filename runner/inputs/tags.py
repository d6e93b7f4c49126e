"""Words with a tag each, as the files for named entities hold them."""

from collections.abc import Sequence

from runner.inputs.header import Column, Header, is_scalar
from runner.inputs.records import Tag
from runner.job import Data

_WORDS = ("tokens", "words")
_TAGS = ("ner_tags", "ner_labels", "ner", "tags", "labels")


def columns_of(header: Header, data: Data) -> tuple[Column, Column] | None:
    """The columns that list each row's words and their tags, where a table has both."""
    words = _of_lists(header, data.column) or _of_lists(header, *_WORDS)
    given = data.label_column
    tags = _of_lists(header, *_TAGS) if given is None else _of_lists(header, given)
    if not words or not tags or words == tags:
        return None
    # A post has lists of tokens and of tags too, with no tag for each word.
    pairs = [(words.of(row), tags.of(row)) for row in header.sample]
    lists = [pair for pair in pairs if all(isinstance(cell, list) and cell for cell in pair)]
    matches = sum(len(first) == len(second) for first, second in lists)
    return (words, tags) if 2 * matches > len(lists) else None


def _of_lists(header: Header, *names: int | str | None) -> Column | None:
    for name in names:
        for column in header.find(name) if name is not None else []:
            first = next(iter(header.values(column)), None)
            if isinstance(first, list) and all(map(is_scalar, first)):
                return column
    return None


def located(text: str, words: Sequence[str], tags: Sequence[str]) -> list[Tag] | None:
    """Finds each word in the text. None where it does not hold them in this order."""
    found, end = [], 0
    for word, tag in zip(words, tags, strict=True):
        if (start := text.find(word, end)) < 0:
            return None
        end = start + len(word)
        found.append(Tag(start, end, tag))
    return found
