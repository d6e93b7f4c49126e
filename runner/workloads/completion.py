"""Answers the prompts that `runner.load` or an export is given, as `generate` would each alone."""

from typing import Any

from runner.backends.decoding import DecodingKeys
from runner.backends.harness import Harness
from runner.backends.loaded import PromptIds, ignore_step
from runner.inputs.batches import chunks
from runner.models import padding
from runner.workloads.teacher_forcing import texts_of

Row = tuple[list[int], int]  # a prompt's tokens, and the most new ones that it may get


def complete(
    harness: Harness,
    keys: DecodingKeys,
    prompts: list[Any],
    batch_size: int,
    new_tokens: int | None,
) -> list[str]:
    """The limit is the call's, or else the user's, or else the saved one, or else the measured."""
    task: Any = harness.task
    checkpoint, asked = harness.checkpoint, new_tokens or keys.new_tokens
    if asked and checkpoint.positions and not checkpoint.is_causal:
        checkpoint.need_positions(asked + 1, f"{asked:,} new tokens")
    rows: list[Row] = []
    tokenized = checkpoint.never_empty(task.tokenize(prompts, asked or 1))
    for ids, prompt in zip(tokenized, prompts, strict=True):
        rows.append((PromptIds(ids, prompt), asked or _default_limit(harness, keys, len(ids))))
    lengths, longest = [len(ids) for ids, _ in rows], max(limit for _, limit in rows)
    texts: dict[int, str] = {}
    for group in padding.prompt_groups(harness.config, lengths, longest):
        for batch in chunks(group, batch_size):
            answers = _answer(harness, keys, [rows[index] for index in batch])
            texts.update(zip(batch, answers, strict=True))
    return [texts[index] for index in range(len(rows))]


def _default_limit(harness: Harness, keys: DecodingKeys, prompt_tokens: int) -> int:
    """As in transformers, a limit that nobody has asked for ends with the model's positions."""
    checkpoint = harness.checkpoint
    limit = checkpoint.saved_limit(prompt_tokens) or keys.default_new_tokens
    if not checkpoint.positions:
        return limit
    return min(limit, checkpoint.positions - (prompt_tokens if checkpoint.is_causal else 1))


def _answer(harness: Harness, keys: DecodingKeys, batch: list[Row]) -> list[str]:
    """A batch runs up to its lowest limit. A row that this has cut short runs again, alone."""
    lowest = min(limit for _, limit in batch)
    model, decoding = harness.loaded, harness.decoding(keys, lowest)
    # A server's texts and the best of several beams do not show whether the limit has mattered.
    hides_the_cut = harness.backend.is_served or decoding.num_beams > 1
    if hides_the_cut and any(limit > lowest for _, limit in batch):
        return [_answer(harness, keys, [row])[0] for row in batch]
    placed = model.place_prompts([ids for ids, _ in batch])
    generated = model.generate(placed, decoding, ignore_step, False)
    texts = texts_of(harness, [generated])
    for index, (_, limit) in enumerate(batch):
        if limit > lowest and len(generated.tokens[index]) == lowest:
            (texts[index],) = _answer(harness, keys, [batch[index]])
    return texts
