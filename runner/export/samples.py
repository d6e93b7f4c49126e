"""Chooses the built-in inputs that an export is checked on. None is the user's own."""

from typing import Any, NamedTuple, get_args

from runner.errors import JobError, UnsupportedError
from runner.inputs import examples
from runner.inputs.records import Kind, SearchRole
from runner.runtime import replay
from runner.runtime.engine import Engine
from runner.runtime.generation import Generating, task_of

_TEXTS, _MIN_PROMPTS, _MAX_PROMPTS, _REPLAYED = 24, 5, 9, 8
# A saved limit may be thousands of tokens, which the library would take minutes for on a CPU.
_MAX_CHECKED_TOKENS = 256


class Samples(NamedTuple):
    by_kind: dict[Kind, list[Any]]  # of the kinds that this model takes, its usual one first
    new_tokens: int | None = None  # with None, each side of the check finds its own limit
    takes_role: bool = False

    @property
    def inputs(self) -> list[Any]:
        inputs = [value for values in self.by_kind.values() for value in values]
        if self.takes_role:
            return [
                {"role": role, "text": text} for role in get_args(SearchRole) for text in inputs
            ]
        return inputs

    def for_replay(self) -> list[Any]:
        """A few small ones, which the export answers each time that it loads."""
        small = (examples.without_files(kind, values) for kind, values in self.by_kind.items())
        return [value for values in small for value in values][:_REPLAYED]


def choose(engine: Engine) -> Samples:
    """They fill several batches, and for an encoder, some pass its length limit."""
    job, takes = engine.harness.job, engine.signature.takes
    own_file = engine.harness.task.builtin_texts
    if engine.signature.takes_new_tokens:
        count = min(_MAX_PROMPTS, max(_MIN_PROMPTS, job.get("workload.batch_size") + 2))
        prompts = {kind: examples.usual(kind, "prompts.txt", count) for kind in takes}
        return _prompts_that_fit(engine, prompts)
    if engine.signature.takes_role:
        texts = examples.usual("text", "comments.csv", _TEXTS) + examples.overlong("text")
        return Samples({"text": texts}, takes_role=True)
    files = {"text": own_file or "comments.csv", "pair": None if "text" in takes else own_file}
    by_kind = {}
    for kind in sorted(takes, key=lambda kind: job.has_pairs and kind != "pair"):
        by_kind[kind] = examples.usual(kind, files.get(kind) or "", _TEXTS)
        by_kind[kind] += examples.overlong(kind)
    return Samples(by_kind)


def _prompts_that_fit(engine: Engine, prompts: dict[Kind, list[Any]]) -> Samples:
    """Sets `new_tokens` where the model's own limit is too high, or leaves too few prompts."""
    is_too_high = _limit(engine, 0) > _MAX_CHECKED_TOKENS
    for new_tokens in (_MAX_CHECKED_TOKENS if is_too_high else None, replay.NEW_TOKENS):
        kept: dict[Kind, list[Any]] = {}
        for kind, values in prompts.items():
            if fitting := [prompt for prompt in values if _fits(engine, prompt, new_tokens)]:
                kept[kind] = fitting
        if 2 * len(Samples(kept).inputs) >= len(Samples(prompts).inputs):
            break
    if not kept:
        raise JobError("The model has too few positions for the built-in prompts of the check.")
    return Samples(kept, new_tokens)


def _fits(engine: Engine, prompt: Any, new_tokens: int | None) -> bool:
    """False where the positions end first, or where no chat template takes the prompt."""
    task = task_of(engine.harness)
    try:
        limit = new_tokens or _limit(engine, len(task.tokenize([prompt])[0]))
        task.tokenize([prompt], max(limit, replay.NEW_TOKENS))
    except UnsupportedError:
        return False
    return True


def _limit(engine: Engine, prompt_tokens: int) -> int:
    """The new tokens of a call that sets no limit."""
    keys = engine.workload
    assert isinstance(keys, Generating)
    saved = engine.harness.checkpoint.saved_limit(prompt_tokens)
    return keys.new_tokens or saved or keys.default_new_tokens
