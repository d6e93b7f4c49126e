"""A table's columns with a sample of their values: finds the one that a name or a user means."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from runner.inputs import chats, locations
from runner.inputs.names import fold
from runner.inputs.source import FileError

_MAX_LISTED, _MAX_DEPTH = 40, 4


class Column(NamedTuple):
    name: str
    position: int
    path: tuple[str, ...] = ()  # into a nested value

    def of(self, cells: Any) -> Any:
        value = cells[self.position]
        for key in self.path:
            value = children(value).get(key)
        return value

    def child(self, key: str) -> "Column":
        return Column(f"{self.name}.{key}", self.position, (*self.path, key))


class Header:
    """Unless `is_named`, `first_row` holds data. `gaps` are positions that some rows lack.

    A `key` is the one under `data` that names a column, such as `label_column`.
    """

    def __init__(
        self, first_row: Sequence[str], sample: Sequence[Any], is_named: bool, gaps: Container[int]
    ) -> None:
        self.first_row, self.sample, self.is_named, self.gaps = first_row, sample, is_named, gaps
        self.columns = [Column(name if is_named else str(i), i) for i, name in enumerate(first_row)]
        self.taken: dict[Column, str] = {}

    def free(self) -> list[Column]:
        return [column for column in self.columns if column not in self.taken]

    def values(self, column: Column) -> list[Any]:
        return [value for value in map(column.of, self.sample) if value not in (None, "", [])]

    def named(self, *names: str) -> Column | None:
        """The free column with the first of these names that just one has."""
        for name in names:
            matches = [column for column in self.free() if fold(column.name) == name]
            if len(matches) == 1:
                return matches[0]
        return None

    def take(self, given: int | str, key: str) -> Column:
        """The column that the user has named."""
        matches = self.find(given)
        if len(matches) != 1:
            cause = "several columns are named" if matches else "there is no column"
            raise FileError(f"{cause} {given!r}. {self.offer(key)}")
        column = matches[0]
        if column in self.taken:
            raise FileError(f"{given!r} is already data.{self.taken[column]}. {self.offer(key)}")
        if not (self.suits(column, key) or (key == "column" and self.holds_files(column))):
            offer = self.offer(key, column)
            raise FileError(f"{given!r} holds lists or objects, not a text. {offer}")
        self.taken[column] = key
        return column

    def suits(self, column: Column, key: str = "column") -> bool:
        """By its first value. Later rows are checked as they are read."""
        value = next(iter(self.values(column)), None)
        if key == "label_column" and isinstance(value, list):
            return all(map(is_scalar, value))
        return is_scalar(value) or (key == "column" and self.holds_chats(column))

    def holds_chats(self, column: Column) -> bool:
        return any(map(chats.is_chat, self.values(column)[:1])) or self.holds_turns(column)

    def holds_turns(self, column: Column) -> bool:
        """MT-Bench lists the texts of a user's turns."""
        values = self.values(column) if fold(column.name) == "turns" else []
        return bool(values) and all(isinstance(v, list) and is_scalar(v[0]) for v in values)

    def holds_files(self, column: Column, medium: Any = None) -> bool:
        return any(locations.holds_file(value, medium) for value in self.values(column))

    def offer(self, key: str = "column", first: Column | None = None) -> str:
        """A sentence that lists the columns and the nested fields that `take` would accept."""
        columns = [c for c in self.columns if key != "column" or c.position not in self.gaps]
        if first:
            columns = list(dict.fromkeys([first, *columns]))
        usable = (inner for column in columns for inner in self._usable(column, key))
        shown = [
            c.name if c.path else f"{c.position} ({self.first_row[c.position][:40]!r})"
            for c in itertools.islice(usable, _MAX_LISTED + 1)
        ]
        if not shown:
            return f"No column is left that data.{key} could name. Check the file."
        listed = ", ".join(shown[:_MAX_LISTED]) + (" and more" if shown[_MAX_LISTED:] else "")
        return f"Set data.{key} to one of: {listed}{'' if self.is_named else '; it has no header'}."

    def find(self, given: int | str) -> list[Column]:
        """By its position or exact name, or else in any letter case, or else as a dotted path."""
        if isinstance(given, int):
            return self.columns[given : given + 1]
        if not self.is_named:
            return []
        exact = [column for column in self.columns if column.name == given]
        folded = [column for column in self.columns if fold(column.name) == fold(given)]
        nested = [
            Column(given, column.position, tuple(given[len(column.name) + 1 :].split(".")))
            for column in self.columns
            if given.casefold().startswith(f"{column.name}.".casefold())
        ]
        return exact or folded or list(filter(self.values, nested))

    def _usable(self, column: Column, key: str) -> Iterator[Column]:
        values = self.values(column)
        if column in self.taken or (self.sample and not values):
            return
        if self.suits(column, key):
            yield column
        elif self.is_named and len(column.path) < _MAX_DEPTH:
            count = 2 if isinstance(values[0], list) else _MAX_LISTED
            for name in list(children(values[0]))[:count]:
                if "." not in name:
                    yield from self._usable(column.child(name), key)


def is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)


def children(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}
