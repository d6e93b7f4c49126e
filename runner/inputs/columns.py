"""Chooses the columns that hold the inputs, their labels and their references."""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from runner.inputs import beside, chats, paths
from runner.inputs.records import Medium
from runner.inputs.source import FileError
from runner.job import Data

# A column of an earlier group wins over one of a later group.
TEXT_NAMES = (
    {"text", "texts", "prompt", "prompts"},
    {"body", "comment", "comments", "comment_text", "content", "input", "message", "question"}
    | {"review", "reviews", "review_text", "sentence", "sentences", "tweet"},
    {"feedback", "instruction", "query"},
)
ALL_TEXT_NAMES = set().union(*TEXT_NAMES)
PAIR_NAMES = (
    *(("query", second) for second in ("passage", "document", "text")),
    *(("question", "context"), ("premise", "hypothesis"), ("sentence1", "sentence2")),
    ("text", "text_pair"),
)
# Alpaca's names, and then Dolly's.
_INSTRUCTIONS = (("instruction", "input", "output"), ("instruction", "context", "response"))
LAYOUT_NAMES = [{names[0], names[-1]} for names in (*PAIR_NAMES, *_INSTRUCTIONS)]
_MEDIA_ANSWERS = {
    "image": ("label", "class", "category"),
    "audio": ("transcription", "transcript", "sentence", "text", "reference"),
}
_MAX_LISTED, _MAX_DEPTH = 40, 4

# `input` follows an instruction in its prompt. `beside` is a dict of the keys of `beside.KEYS`.
Role = Literal["text", "input", "pair", "label", "references", "beside"]
Fields = dict[Role, Any]  # a row's values. A blank row has none


class Column(NamedTuple):
    name: str
    position: int
    path: tuple[str, ...] = ()  # into a nested value

    def of(self, cells: Any) -> Any:
        value = cells[self.position]
        for key in self.path:
            value = _children(value).get(key)
        return value


def fold(name: str) -> str:
    """Normalizes a column name: lower case, with underscores for whitespace."""
    return "_".join(name.casefold().split())


def is_known_header(names: set[str]) -> bool:
    """Takes folded names."""
    return bool(names & ALL_TEXT_NAMES) or any(names >= layout for layout in LAYOUT_NAMES)


class Columns:
    """A format's reader calls `choose` once, and then `pick` for each row.

    Unless `pairs`, a file of pairs gives single texts, and `unused` names the other column.
    With a `medium`, the texts are the paths of such files.
    """

    def __init__(self, data: Data, pairs: bool = False, medium: Medium | None = None) -> None:
        self.data, self.pairs, self.medium = data, pairs, medium
        self.has_media = False
        self.chosen: dict[Role, Column] = {}
        self.neighbors: list[Column] = []  # those that may hold what stands beside a prompt
        self.unused: str | None = None
        self.has_pairs = False
        self.warnings: list[str] = []

    def pick(self, cells: Any) -> Fields:
        """`cells` gives a value for the position of each chosen column, and of each neighbor."""
        fields = {role: column.of(cells) for role, column in self.chosen.items()}
        if self.neighbors:
            row = {column.name: column.of(cells) for column in self.neighbors}
            fields["beside"] = self.beside(row)
        return fields

    def beside(self, row: dict[str, Any]) -> dict[str, Any]:
        """Those of a row's other values that bear on its prompt, such as `tools`."""
        text = self.chosen["text"]
        if text.path and not text.path[0].isdigit():  # inside an object, as in `body.messages`
            outer = text.name.removesuffix("." + ".".join(text.path))
            cell = next((row[key] for key in row if fold(key) == fold(outer)), None)
            row = _children(Column("", 0, text.path[:-1]).of([cell]))
        taken = {fold(column.name) for column in self.chosen.values()}
        return beside.of({fold(key): row[key] for key in row if fold(key) not in taken})

    def choose(
        self,
        names: Sequence[str],
        sample: Sequence[Any],
        named: bool = True,
        gaps: Container[int] = (),
    ) -> None:
        """`sample` holds the first rows. Unless `named`, `names` is the first of them.

        `gaps` are the positions of keys that some of those rows lack.
        """
        if not names:
            raise FileError("its first row is empty. Put a text in each row.")
        data, table = self.data, _Table(names, sample, named, gaps)
        given: dict[Role, Any] = {"text": data.column, "pair": data.pair_column}
        chosen = self.chosen = {}
        given["label"] = data.label_column
        for role, value in given.items():
            if value is not None and value is not False:
                chosen[role] = table.take(value, role)
        files = table.media(self.medium)
        self.has_media = bool(files)
        if self.medium:
            chosen["text"] = chosen.get("text") or table.only_column(files, "paths")
            labels = filter(None, map(table.named, _MEDIA_ANSWERS[self.medium]))
            if "label" not in chosen and (column := next(labels, None)):
                chosen["label"] = column
            return
        usual = None if data.pair_column is False else table.usual_pair(chosen)
        if "text" not in chosen and not usual:
            chosen |= table.batch_request() or table.instructions()
        if "text" not in chosen:
            single = None if usual and self.pairs else table.usual_text()
            chosen["text"] = single or (usual[0] if usual else table.only_column(files[:1]))
            if not (single or usual) and len(names) > 1:  # a task that takes them reads it again
                self.warnings.append(
                    f"The paths in the column {chosen['text'].name!r} were read as texts. "
                    "Set data.column."
                )
        first, second = usual or (chosen["text"], chosen.get("pair"))
        chosen["text"] = table.first_turn(chosen["text"])
        self.neighbors = table.neighbors(chosen["text"])
        self.has_pairs = second is not None
        if second and self.pairs:
            chosen["pair"] = second
            if answers := table.named("answers") or table.named("answer"):
                chosen["references"] = answers
        elif second:
            chosen.pop("pair", None)
            self.unused = (first if chosen["text"] == second else second).name


_KEYS = {"text": "data.column", "pair": "data.pair_column", "label": "data.label_column"}


class _Table:
    def __init__(
        self, names: Sequence[str], sample: Sequence[Any], named: bool, gaps: Container[int]
    ) -> None:
        self.sample, self.is_named, self.gaps = sample, named, gaps
        self.columns = [Column(n if named else str(i), i) for i, n in enumerate(names)]
        self.first_row, self.taken = names, dict[Column, str]()

    def named(self, name: str) -> Column | None:
        matches = [c for c in self._free() if self.is_named and fold(c.name) == name]
        return matches[0] if len(matches) == 1 else None

    def take(self, given: int | str, role: Role) -> Column:
        """Returns the column that the user has named."""
        if isinstance(given, int):
            matches = self.columns[given : given + 1]
        else:
            named = self.columns if self.is_named else []
            matches = [column for column in named if column.name == given]
            matches = matches or [column for column in named if fold(column.name) == fold(given)]
            matches = matches or self._nested(given, named)
        inside: list[Column] = []
        if len(matches) != 1:
            cause = f"{'several columns are named' if matches else 'there is no column'} {given!r}"
        elif matches[0] in self.taken:
            cause = f"{given!r} is already {self.taken[matches[0]]}"
        elif self._values(matches[0]) and not self._suits(matches[0], role):
            cause = f"{given!r} holds lists or objects, not a text"
            inside = matches
        else:
            self.taken[matches[0]] = _KEYS[role]
            return matches[0]
        raise FileError(f"{cause}. {self._offer(role, inside)}")

    def usual_pair(self, chosen: dict[Role, Column]) -> tuple[Column, Column] | None:
        """The first pair of usual names that fits what the user has chosen."""
        for first, second in PAIR_NAMES:
            pair = [
                chosen.get(role) or self.named(name)
                for role, name in zip(_PAIR_ROLES, (first, second), strict=True)
            ]
            if pair[0] and pair[1] and [fold(c.name) for c in pair if c] == [first, second]:
                is_text = all(_is_scalar(v) for c in pair if c for v in self._values(c))
                return (pair[0], pair[1]) if is_text else None
        return None

    def batch_request(self) -> dict[Role, Column]:
        """In OpenAI's batch files, `body` holds each request."""
        if body := self.named("body"):
            for key in ("messages", "prompt", "input"):
                column = Column(f"{body.name}.{key}", body.position, (key,))
                if self._values(column) and self._suits(column, "text"):
                    return {"text": column}
        return {}

    def neighbors(self, text: Column) -> list[Column]:
        own = [self.columns[text.position]] if text.path else []
        return own + [c for c in self._free() if self.is_named and fold(c.name) in beside.KEYS]

    def instructions(self) -> dict[Role, Column]:
        # A `text` beside them holds the answer too, but a `prompt` is ready to be asked.
        for names in () if self.named("prompt") else _INSTRUCTIONS:
            text, addition, answer = map(self.named, names)
            is_label = any(fold(column.name) == names[2] for column in self.taken)
            if text and (answer or is_label or addition):
                found: dict[Role, Any] = {"text": text, "input": addition, "references": answer}
                return {role: column for role, column in found.items() if column}
        return {}

    def usual_text(self) -> Column | None:
        usable = [c for c in self._free() if self.is_named and self._suits(c, "text")]
        groups = [[c for c in usable if fold(c.name) in names] for names in TEXT_NAMES]
        talks = [c for c in usable if not all(map(_is_scalar, self._values(c)[:1]))]
        matches = next(filter(None, [*groups[:2], talks, groups[2]]), [])
        return matches[0] if len(matches) == 1 else None

    def media(self, medium: Medium | None) -> list[Column]:
        """The columns that hold the paths of this medium's files, or of any medium's."""
        found = ((c, set(map(paths.medium_of, self._values(c))) - {None}) for c in self.columns)
        return [c for c, media in found if media and (not medium or medium in media)]

    def only_column(self, likely: Sequence[Column], what: str = "texts") -> Column:
        if len(likely) == 1:
            return likely[0]
        if len(self.columns) == 1 and self._free() and self._suits(self.columns[0], "text"):
            return self.columns[0]
        if len(self.columns) == 1 and self._free():
            raise FileError(f"it holds lists or objects, not a text. {self._offer('text')}")
        raise FileError(f"it is unclear which column holds the {what}. {self._offer('text')}")

    def first_turn(self, column: Column) -> Column:
        """MT-Bench lists a user's turns, of which only the first can be asked by itself."""
        is_turns = self._is_turns(column)
        return (
            Column(f"{column.name}.0", column.position, (*column.path, "0")) if is_turns else column
        )

    def _free(self) -> list[Column]:
        return [column for column in self.columns if column not in self.taken]

    def _values(self, column: Column) -> list[Any]:
        return [v for v in map(column.of, self.sample) if v is not None and v not in ("", [])]

    def _is_turns(self, column: Column) -> bool:
        is_list = [isinstance(v, list) and _is_scalar(v[0]) for v in self._values(column)]
        return fold(column.name) == "turns" and bool(is_list) and all(is_list)

    def _suits(self, column: Column, role: Role) -> bool:
        suits: Callable[[Any], bool] = {
            "text": lambda value: _is_scalar(value) or chats.is_chat(value),
            "label": lambda v: all(map(_is_scalar, v if isinstance(v, list) else [v])),
        }.get(role, _is_scalar)
        # Later rows are checked as they are read.
        return all(map(suits, self._values(column)[:1])) or (
            role == "text" and self._is_turns(column)
        )

    def _nested(self, given: str, columns: list[Column]) -> list[Column]:
        """Reads `given` as a dotted path."""
        heads = (c for c in columns if given.casefold().startswith(f"{c.name}.".casefold()))
        paths = (
            Column(given, c.position, tuple(given[len(c.name) + 1 :].split("."))) for c in heads
        )
        return [column for column in paths if self._values(column)]

    def _usable(self, column: Column, role: Role) -> Iterator[Column]:
        """Yields the column, or else the fields inside it, that `take` would accept."""
        values = self._values(column)
        if column in self.taken or (self.sample and not values):
            return
        if self._suits(column, role):
            yield column
        elif len(column.path) < _MAX_DEPTH:
            keys = list(_children(values[0]))[: 2 if isinstance(values[0], list) else _MAX_LISTED]
            for key in (key for key in keys if "." not in key and self.is_named):
                inner = Column(f"{column.name}.{key}", column.position, (*column.path, key))
                yield from self._usable(inner, role)

    def _offer(self, role: Role, first: Sequence[Column] = ()) -> str:
        columns = [c for c in self.columns if role != "text" or c.position not in self.gaps]
        usable = (
            inner for c in dict.fromkeys([*first, *columns]) for inner in self._usable(c, role)
        )
        shown = [
            c.name if c.path else f"{c.position} ({self.first_row[c.position][:40]!r})"
            for c in itertools.islice(usable, _MAX_LISTED + 1)
        ]
        if not shown:
            return f"No column is left that {_KEYS[role]} could name. Check the file."
        listed = ", ".join(shown[:_MAX_LISTED]) + (" and more" if shown[_MAX_LISTED:] else "")
        return (
            f"Set {_KEYS[role]} to one of: {listed}{'' if self.is_named else '; it has no header'}."
        )


_PAIR_ROLES: tuple[Role, Role] = ("text", "pair")


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}
