"""What a task is: it owns its inputs, its answers, and what agreement means."""

from __future__ import annotations

import contextlib
import enum
import re
from abc import ABC
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

from runner import stats
from runner.errors import UnsupportedError
from runner.inputs.records import ONE_MESSAGE_HINT, Kind, noun
from runner.job import Job
from runner.models.files import Files
from runner.models.tables import BASE_MODELS
from runner.result import Measurement
from runner.schema import Rule

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

_SCORER = re.compile(r"exact|number|json|(?!__main__:)\w+(\.\w+)*:\w+(\.\w+)*")
ScorerName = Annotated[
    str,
    Rule(
        "exact, number, json, or a function in a module, as my_module:my_function",
        lambda name: bool(_SCORER.fullmatch(name)),
    ),
]


class Match(enum.IntEnum):
    """How well a task suits a checkpoint. task=auto takes the best from FALLBACK up."""

    NO = 0
    ON_REQUEST = 1
    FALLBACK = 2
    SAVED_FOR = 3
    IMPLIED = 4  # by the job's inputs or keys


@dataclass
class Task(ABC):
    """A subclass's fields are the keys of its YAML file. `load` adds what depends on the model."""

    _target_: str
    name: str
    scorer: ScorerName | None = field(default=None, kw_only=True)  # needs no line in that file

    # The end of the name of its transformers auto class: AutoModelFor<head>.
    head: ClassVar[str]
    # In place of the workload's: a file in runner/inputs, or an absolute path.
    builtin_texts: ClassVar[str | None] = None
    takes: ClassVar[tuple[Kind, ...]] = ("text",)
    has_tokenizer: ClassVar[bool] = True
    # The field of the model's output that it reads. None is the logits or the last hidden states.
    output_name: ClassVar[str | None] = None
    # The metrics in a sweep's table, in place of the workload's.
    columns: ClassVar[tuple[str, ...] | None] = None

    is_loaded = False
    is_repeatable = False

    @classmethod
    def match(cls, files: Files) -> Match:
        if not any(name.endswith(f"For{cls.head}") for name in files.heads):
            return Match.NO
        return Match.ON_REQUEST if files.has_modules else Match.SAVED_FOR

    def suits(self, job: Job, files: Files) -> Match:
        """Like `match`, for a task whose choice also depends on the job."""
        return self.match(files)

    def for_checkpoint(self, files: Files) -> Task:
        """Returns what runs these files, where a task has a class for each kind of model.

        Another class gets its own `_target_`, and then the keys that the job sets.
        """
        return self

    @contextlib.contextmanager
    def repeatable(self) -> Iterator[None]:
        """Within this block, nothing is sampled, and a chat template is not told today's date."""
        self.is_repeatable = True
        try:
            yield
        finally:
            self.is_repeatable = False

    @property
    def noun(self) -> str:
        """What messages call one input."""
        return noun(self.takes[0])

    @property
    def takes_files(self) -> bool:
        """Whether an input is the path of a file."""
        return self.takes[0] in ("image", "audio")

    @property
    def has_fixed_shape(self) -> bool:
        """Whether all its inputs give arrays of one shape, so that nothing is sorted or padded."""
        return False

    def check_kind(self, kind: Kind) -> None:
        if kind in self.takes:
            return
        if self.takes_files:
            fix = "Set data.path to a folder of them, or to a table of their paths."
        elif kind == "chat":
            fix = ONE_MESSAGE_HINT
        else:
            fix = "Name both columns with data.column and data.pair_column, or choose another task."
        taken = " or ".join(f"{noun(name)}s" for name in self.takes)
        raise UnsupportedError(f"{self.name} takes {taken}, and these are {noun(kind)}s. {fix}")

    def head_for(self, checkpoint: Checkpoint) -> str:
        return self.head

    def needs_weight(self, name: str, head: str) -> bool:
        """Whether a checkpoint that lacks this weight would give other answers."""
        # A masked language model was saved without the pooler of its base model.
        is_unread_pooler = head in BASE_MODELS and "pooler" in name
        return self.output_name == "pooler_output" or not is_unread_pooler

    def fixed_tokens(self, checkpoint: Checkpoint) -> int | None:
        """The tokens that every prompt takes, where they cannot be chosen."""
        return None

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        """Runs in a worker, before the weights load."""
        self.checkpoint, self.is_loaded = checkpoint, True
        if self.has_tokenizer:
            self.tokenizer = checkpoint.tokenizer

    def packages(self) -> list[str]:
        """What an export needs besides transformers and what reads its inputs. Needs `load`."""
        return []

    def observe(self) -> dict[str, Any]:
        """Facts for the result's `observed`. `compare` gets those of both sides."""
        return {}

    @property
    def stated_max_length(self) -> int | None:
        """The tokenizer's limit. One that has none says 1e30."""
        return self.tokenizer.model_max_length if self.tokenizer.model_max_length < 10**6 else None


class Answered(NamedTuple):
    """What a scorer gets for one input, besides the input itself."""

    position: int  # among the job's records
    answer: Any  # as `runner.load` returns it
    references: list[Any]  # of which the one that scores best counts
    description: str | None  # of the answer, for a table


class Side(NamedTuple):
    """The baseline or the candidate of an agreement."""

    observed: dict[str, Any]
    predictions: Iterable[Any]  # in the order of the texts; read from disk at each pass


@dataclass(kw_only=True)
class Comparison(Measurement):
    """Its metrics hold `top1_agreement`."""

    counts: str  # what that is the share of, in words, for the table
    inputs: str = ""  # what `compared_items` counts, as "texts"; by default, the task's inputs
    changed: Sequence[bool] = ()  # for each text
    is_vacuous: bool = False  # neither side gave anything to compare, so no gate is passed
    details: dict[str, Sequence[Any]] = field(default_factory=dict)  # listed with those texts
    expected_agreement: float | None = None  # a guess at `top1_agreement` on many more texts
    change: dict[str, float] | None = None  # the fields of `score_change`'s `scores.Change`

    @classmethod
    def of_texts(cls, same: Sequence[bool], counts: str) -> Comparison:
        """Agreement as the share of texts whose answer is the same."""
        metrics = stats.rate("top1_agreement", int(sum(same)), len(same))
        return cls(counts=counts, changed=[not kept for kept in same], metrics=metrics)
