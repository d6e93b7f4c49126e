"""Which inputs each part of a tune gets, and how long their answers are.

Some are for the search, and the rest are held out for the validation. The budget caps every part,
by what the baseline has been measured to take.
"""

import functools
import hashlib
import heapq
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.errors import UnsupportedError
from runner.inputs import calibration, spool
from runner.inputs.builtin import CALIBRATION_PAIRS, CALIBRATION_PROMPTS, CALIBRATION_TEXTS
from runner.inputs.reader import Reader
from runner.inputs.records import Record
from runner.job import Data, Job
from runner.search.problem import Candidate
from runner.session import Session
from runner.tasks.generative import GenerativeTask
from runner.tasks.task import Task
from runner.workloads import bulk, gate
from runner.workloads.tune import corpus
from runner.workloads.tune.keys import BATCH_SIZE, TuneKeys

_MIN_TEXTS, _MIN_FOR_SEARCH = 4, 3
_MAX_TEXTS, _MAX_FOR_SEARCH, _SHARE_FOR_SEARCH = 20_000, 512, 0.2
# Shares of the budget, for the baseline: one call, a pass over the search's inputs, and its
# answers to the held-out ones, which may take twice that where the gate needs the inputs.
_CALL_SHARE, _SEARCH_SHARE, _ANSWERS_SHARE = 0.01, 0.015, 0.15
_SHARE_OF_TIME_LEFT = 0.2  # for those answers, where the first validation comes late
_AFFORDABLE_ROWS = 16
_MIN_HELD_OUT = 3
_LIKELY_MISSES = 0.75  # of those that the bound allows
_TRIAL_TOKENS = 32
_SHORTER_ANSWERS = (32, 16)  # new tokens

_TOO_FEW = (
    f"A tune needs {_MIN_TEXTS} different texts or queries, to hold some out for the validation. "
    "Give data.path a larger file."
)


class _Amounts(NamedTuple):
    least_searched: int
    least_timed: int
    timed_share: float  # of the budget, for the baseline's run in a round


# A forward pass is timed for long, since few texts sort into batches that are full of padding.
_AMOUNTS = {"forward": _Amounts(8, 16, 0.025), "generate": _Amounts(2, 2, 0.007)}


class Drawn(NamedTuple):
    rank: bytes  # in a seeded shuffle
    place: int  # in the file
    record: Record


@dataclass(frozen=True)
class Plan:
    """What the validations compare."""

    count: int
    keys: dict[str, Any]  # that shorten the answers


class Inputs:
    def __init__(self, tune: TuneKeys, job: Job, task: Task, session: Session) -> None:
        self.tune, self.task = tune, task
        self.job = tune.narrow(job, task, session)  # with the workload that runs the task
        self.searched: list[Drawn] = []
        self.held_out: list[Drawn] = []
        if "search_text" in task.takes:
            self.searched, self.held_out = split_queries(spool.read(session.scratch), job.seed)
        elif builtin := self.job.workload.builtin_texts:
            self.searched, self.held_out = split(spool.read(session.scratch), job.seed, builtin)
        self.calibration: str | None = job.get(calibration.KEY)  # for the recipes that take it
        if self.job.workload.mode != "generate":
            _refuse_calibration_keys(job)
        elif job.data.path and not (self.calibration or task.takes_files):
            self._set_calibration_apart()
        self._amounts = _AMOUNTS[self.job.workload.mode]
        # With no miss, a lower precision needs so many inputs.
        self.least_for_gate = gate.count_to_pass(1, tune.strictest_bound)
        # Whether the work for an input is a number of new tokens.
        self.counts_tokens = isinstance(task, GenerativeTask) and not task.answers_whole

    def _set_calibration_apart(self) -> None:
        """Takes up to half of the search's prompts, so that not even a trial compares on them."""
        count = min(calibration.COUNT, len(self.searched) // 2)
        prompts = [drawn.record.input for drawn in self.searched[-count:]]
        is_unseen = calibration.is_none_of(prompts)
        searched, held_out = (
            [drawn for drawn in part if is_unseen(drawn.record)]
            for part in (self.searched, self.held_out)
        )
        if searched and held_out:  # unless they differ in nothing but white space
            self.searched, self.held_out = searched, held_out
            self.calibration = calibration.packed(prompts)

    @property
    def most_held_out(self) -> Plan:
        return Plan(len(self.held_out), {})

    def for_search(self, items_per_s: float) -> list[Drawn]:
        affordable = int(_SEARCH_SHARE * self.tune.budget_s * items_per_s)
        return self.searched[: max(self._amounts.least_searched, self.tune.workers, affordable)]

    def shortened(self, job: Job) -> Job:
        """A trial generates fewer tokens, unless there is a bound on the whole call's latency."""
        if self._trial_share == 1:
            return job
        return job.updated({"workload.new_tokens": _TRIAL_TOKENS})

    @property
    def _trial_share(self) -> float:
        """Of the work for a whole answer."""
        if self.tune.max_latency_ms or not self.counts_tokens:
            return 1
        return min(1, _TRIAL_TOKENS / self.tune.measured_tokens)

    def max_rows(self, baseline: Candidate[Job]) -> int:
        """The largest batch that there are the inputs and the time for."""
        metrics = baseline.trials[0].metrics
        affordable = int(_CALL_SHARE * self.tune.budget_s * metrics["items_per_s"])
        rows = max(_AFFORDABLE_ROWS, affordable)
        if not self.counts_tokens and self.searched:  # prompts are repeated to fill a batch
            rows = min(rows, int(metrics["items"]))
        return min(rows, len(self.held_out)) if self.held_out else rows

    def timed_items(self, baseline: Candidate[Job], plan: Plan) -> int:
        items_per_s = baseline.trials[0].metrics["items_per_s"] * self._trial_share
        affordable = int(self._amounts.timed_share * self.tune.budget_s * items_per_s)
        wanted = self.tune.timed_items or max(self._amounts.least_timed, affordable)
        return min(wanted, plan.count) or 1

    def answers_in_bulk(self, baseline: Job) -> bool:
        """A bound on whole answers is on those of the baseline's own call."""
        if not self.counts_tokens or self.task.takes_files or self.tune.min_exact_match:
            return False
        return bulk.suits(baseline)

    def plan(
        self, baseline: Job, trial_answer_s: float, first_token_s: float, left_s: float
    ) -> Plan:
        """Takes the baseline's time for one answer of a trial, and for a batch's first token.

        The gate counts inputs. To get enough, answers are shortened, and then get more time.
        """
        share_s = min(_ANSWERS_SHARE * self.tune.budget_s, _SHARE_OF_TIME_LEFT * left_s)
        prompt_s = min(trial_answer_s, first_token_s / baseline.get(BATCH_SIZE))
        token_s = (trial_answer_s - prompt_s) / (self._trial_share * self.tune.measured_tokens)
        if self.answers_in_bulk(baseline):
            token_s *= bulk.STEP_COST
        wanted = self._wanted_for_gate
        keys, answer_s = {}, prompt_s + self.tune.measured_tokens * token_s
        for tokens in _SHORTER_ANSWERS:
            if wanted * answer_s > share_s and self._may_shorten_to(tokens):
                keys = {"workload.default_new_tokens": tokens}
                answer_s = prompt_s + tokens * token_s
        affordable = int(share_s / answer_s)
        count = max(_MIN_HELD_OUT, affordable, min(wanted, 2 * affordable))
        return Plan(min(count, len(self.held_out)), keys)

    def _may_shorten_to(self, tokens: int) -> bool:
        """A given length stays. Exact matches, scores and recordings take whole answers."""
        tune = self.tune
        needs_whole = tune.min_exact_match or tune.is_scored(self.job)
        if self.job.workload.mode != "generate" or tune.new_tokens or needs_whole:
            return False
        return tokens < self.tune.measured_tokens and (self.counts_tokens or not self.job.data.path)

    @functools.cached_property
    def _wanted_for_gate(self) -> int:
        bound = max((bound for bound in self.tune.planned_bounds if 0 < bound < 1), default=0)
        if not (bound and self.held_out):
            return 0
        needed = gate.count_to_pass(1 - _LIKELY_MISSES * (1 - bound), bound)
        rows_per_input = len(self.held_out) / self.evidence(self.most_held_out)
        return min(len(self.held_out), math.ceil(needed * rows_per_input))

    def evidence(self, plan: Plan) -> int:
        """How many inputs the gate will count. A query is one, whatever its passages."""
        records = (drawn.record for drawn in self.held_out[: plan.count])
        return len({record.text for record in records if not record.is_passage})

    def are_too_few(self, plan: Plan) -> bool:
        """Whether a lower precision would fail the gate even with no miss."""
        return bool(self.held_out) and self.evidence(plan) < self.least_for_gate

    def is_lossy(self, job: Job) -> bool:
        return job.precision.format != self.job.as_baseline().precision.format


def _refuse_calibration_keys(job: Job) -> None:
    """A tune passes these only to the settings that take them, and here none would."""
    for key in (calibration.KEY, "precision.rounding"):
        if job.get(key) not in (None, "nearest"):
            raise UnsupportedError(f"{key} is for a model that generates text. Unset it.")


def split(records: Iterable[Record], seed: int, builtin: str) -> tuple[list[Drawn], list[Drawn]]:
    """Both parts are shuffled, so that any prefix is a fair sample. A repeat counts once.

    `builtin` names the workload's built-in texts.
    """
    drawn: dict[bytes, Drawn] = {}
    for place, record in enumerate(records):
        # Pairs with one first text, such as a query's, stay together.
        texts = filter(None, (record.text, record.pair))
        rank = b"".join(
            hashlib.blake2b(f"{seed} {t}".encode(), digest_size=12).digest() for t in texts
        )
        drawn.setdefault(rank, Drawn(rank, place, record))
        if len(drawn) >= 2 * _MAX_TEXTS:
            drawn = {item.rank: item for item in heapq.nsmallest(_MAX_TEXTS, drawn.values())}
    shuffled = sorted(drawn.values())[:_MAX_TEXTS]
    count = _count_for_search(len(shuffled))
    while count < len(shuffled) and shuffled[count].record.text == shuffled[count - 1].record.text:
        count += 1
    # Quantization is calibrated on these, except in the workload whose inputs they are.
    built_in = list(Reader(Data(), CALIBRATION_PAIRS, ["pair"]))
    built_in += Reader(Data(), CALIBRATION_PROMPTS)
    if builtin != CALIBRATION_TEXTS:
        built_in += Reader(Data(), CALIBRATION_TEXTS)
    seen = {(record.text, record.pair) for record in built_in}
    held_out = [
        item for item in shuffled[count:] if (item.record.text, item.record.pair) not in seen
    ]
    if not held_out or count + len(held_out) < _MIN_TEXTS:
        raise UnsupportedError(_TOO_FEW)
    return shuffled[:count], held_out


def split_queries(records: Iterable[Record], seed: int) -> tuple[list[Drawn], list[Drawn]]:
    """As `split`, for queries and a corpus. The parts share passages, and no query."""
    queries, passages = corpus.shuffled(records, seed)
    if len(queries) < _MIN_TEXTS:
        raise UnsupportedError(_TOO_FEW)

    def part(own: list[corpus.Placed], most: int) -> list[Drawn]:
        placed = itertools.islice(corpus.with_passages(own, passages), most)
        return [Drawn(b"", place, record) for place, record in placed]

    count = _count_for_search(len(queries))
    return part(queries[:count], _MAX_FOR_SEARCH), part(queries[count:], _MAX_TEXTS)


def _count_for_search(total: int) -> int:
    return min(_MAX_FOR_SEARCH, max(_MIN_FOR_SEARCH, round(total * _SHARE_FOR_SEARCH)))
