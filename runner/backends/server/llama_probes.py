"""What llama-server can be asked about a job before any request is timed."""

import heapq
import json
from collections.abc import Iterable

from runner.backends.served import Prompt
from runner.backends.server.client import Client
from runner.errors import UnsupportedError

_COUNTED = 64  # of the prompts with the most bytes


async def longest_prompt(client: Client, root: str, prompts: Iterable[Prompt]) -> int:
    """In tokens, with the file's own template. A prompt that it refuses fails when it is sent."""
    longest = 0
    for prompt in heapq.nlargest(_COUNTED, prompts, key=_size):
        text: object = prompt
        if isinstance(prompt, dict):
            text = (await client.fetch(f"{root}/apply-template", prompt)).mapping.get("prompt", "")
        counted = await client.fetch(f"{root}/tokenize", {"content": text, "add_special": True})
        longest = max(longest, len(counted.mapping.get("tokens", ())))
    return longest


def _size(prompt: Prompt) -> int:
    return len(json.dumps(prompt, ensure_ascii=False).encode(errors="replace"))


async def check_end_token(client: Client, url: str, name: str | None, token: int) -> None:
    """It takes its end tokens from the GGUF file, and a request can add none."""
    forced = {"prompt": "a", "max_tokens": 2, "logit_bias": [[token, 1000]], "ignore_eos": False}
    answer = await client.fetch(f"{url}/completions", forced | {"model": name, "temperature": 0})
    choices = answer.mapping.get("choices") or [{}]
    if choices[0].get("finish_reason") != "stop":
        raise UnsupportedError(
            f"llama.cpp does not end an answer at token {token}, which the generation config's "
            "eos_token_id lists. Convert the model again, or set "
            "model.generation_config.eos_token_id."
        )
