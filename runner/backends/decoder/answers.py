"""Samples a model's own answers to the prompts that calibrate it."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import DynamicCache

from runner.backends import conversions, layer_settings
from runner.backends.decoder import parts
from runner.backends.decoder.original import Original
from runner.backends.harness import Harness
from runner.backends.transformers_model import cache_argument
from runner.inputs import batches
from runner.models import check_inputs
from runner.system import cache

PROMPT_TOKENS = 320  # at most
_TOKENS, _TOKENS_OF_A_LARGE_MODEL = 96, 48  # each takes a pass over all the weights
_TEMPERATURE = 0.8  # greedy answers of a small model repeat themselves, and so show less
_CACHE_BYTES = 1_500_000_000  # or a byte for each parameter, if that is more


def positions(harness: Harness) -> int:
    """A longer row would pass the last position, or change the rotary frequencies."""
    stated = harness.checkpoint.positions
    limit = check_inputs.limit(harness.config, stated)
    return limit.length if limit else stated or 2 * PROMPT_TOKENS


def answered(original: Original, rows: list[list[int]]) -> list[list[int]]:
    """Returns each prompt with the model's answer. All the recipes share them, in the cache."""
    source = original.source
    most = _TOKENS_OF_A_LARGE_MODEL if original.is_large else _TOKENS
    count = min(most, positions(source) - max(map(len, rows)))

    def make(folder: Path) -> None:
        groups = _groups(original, [len(row) + count for row in rows])
        answers: dict[int, list[int]] = {}
        advance = source.channel.countdown(
            "answering the calibration's prompts", count * len(groups)
        )
        generator = torch.Generator().manual_seed(0)
        for group in groups:
            sampled = _sample(original, [rows[index] for index in group], count, generator, advance)
            answers |= dict(zip(group, sampled, strict=True))
        (folder / "answers.json").write_text(json.dumps([answers[i] for i in range(len(rows))]))

    key = conversions.identity(source) | {"prompts": rows, "new_tokens": count}
    folder = cache.entry("calibration", key, make, model=source.job.model.name)
    answers = json.loads((folder / "answers.json").read_bytes())
    return [row + answer for row, answer in zip(rows, answers, strict=True)]


def _groups(original: Original, lengths: list[int]) -> list[list[int]]:
    """The rows that are sampled together: as many as have room for their keys and values."""
    config = original.model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    bytes_per_token = 2 * len(original.layers) * heads * layer_settings.head_size(config) * 4
    tokens = max(_CACHE_BYTES, original.parameters) // bytes_per_token
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [sorted(group) for group in batches.within_budget(order, lengths, tokens)]


@torch.no_grad()
def _sample(
    original: Original,
    rows: list[list[int]],
    count: int,
    generator: torch.Generator,
    advance: Callable[[int], None],
) -> list[list[int]]:
    """Goes on past an answer's end, where a chat model writes the next turn."""
    padded, body = batches.pad(rows, 0, left=True), parts.body(original.model)
    ids, mask = torch.tensor(padded["input_ids"]), torch.tensor(padded["attention_mask"])
    past, chosen = {cache_argument(body): DynamicCache()}, []
    for _ in range(count):
        places = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = body(
            input_ids=ids, attention_mask=mask, position_ids=places, use_cache=True, **past
        )
        logits = parts.logits(original.model, output.last_hidden_state[:, -1])
        ids = draw(original.source, logits / _TEMPERATURE, generator)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        chosen.append(ids)
        advance(1)
    return torch.cat(chosen, 1).tolist()


def draw(source: Harness, logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Samples a token for each row, with one random number. `multinomial` takes one a logit."""
    running = logits.softmax(-1).cumsum(-1)
    if running[:, -1].isnan().any():
        raise source.not_finite()
    points = torch.rand(len(logits), 1, generator=generator) * running[:, -1:]
    return torch.searchsorted(running, points)
