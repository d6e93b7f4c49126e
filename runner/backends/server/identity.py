"""What a server says of itself, and which of its models a job means."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

from runner.backends.server.client import Client, NoServerError, Response
from runner.backends.server.fields import LLAMA_CPP, SGLANG, VLLM
from runner.backends.server.quoting import quoted
from runner.errors import JobError, suggest

_OWNERS = {"llamacpp": LLAMA_CPP, "vllm": VLLM, "sglang": SGLANG, "library": "Ollama"}
_MAX_LISTED = 12
_SIZES = ("n_vocab", "n_embd", "n_params", "n_ctx_train", "vocab_type", "size")  # llama-server's
_LOADING_S = 60.0  # how long a server at a `url` is waited for, with no `ready_timeout_s`


@dataclass
class Identity:
    name: str | None  # of the model, in requests
    engine: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def context(self) -> int | None:
        """The most tokens that llama-server holds for one request."""
        return self.facts.get("context")


def root_of(url: str) -> str:
    return url.removesuffix("/v1")


async def is_ready(client: Client, url: str) -> bool:
    """An older llama-server lists its model while it loads. A server may have no /health."""
    with contextlib.suppress(NoServerError):
        if (await client.fetch(f"{url}/models")).status < 500:
            return (await client.fetch(f"{root_of(url)}/health")).status != 503
    return False


async def await_loading(client: Client, url: str, timeout_s: float | None) -> None:
    """For a server that runs already. Raises NoServerError at once where there is none."""
    await client.fetch(f"{url}/models")
    timeout_s, start = timeout_s or _LOADING_S, time.monotonic()
    with contextlib.suppress(NoServerError):
        while (health := await client.fetch(f"{root_of(url)}/health")).status == 503:
            if time.monotonic() - start > timeout_s:
                raise JobError(
                    f"The server was not ready after {timeout_s:g} s ({health.error}). Wait, or "
                    "set optimization.ready_timeout_s."
                )
            await asyncio.sleep(0.2)


def refusal(status: int | None, detail: str, url: str, has_key: bool) -> JobError | None:
    """For a status that no later request would change."""
    if status in (401, 403):
        fix = "Check the key in" if has_key else "Name the variable that holds a key with"
        return JobError(f"{url} refuses this client ({detail}). {fix} optimization.api_key_env.")
    if status and 300 <= status < 400:
        return JobError(f"{url} redirects, and is not followed. Give the final optimization.url.")
    return None


async def ask(
    client: Client, url: str, has_key: bool, named: str | None, model: str | None
) -> Identity:
    """`named` is the user's `served_name`, and `model` the job's."""

    async def get(address: str) -> Response:
        response = await client.fetch(address)
        if error := refusal(response.status, response.error, address, has_key):
            raise error
        return response

    listing = await get(f"{url}/models")
    cards = listing.mapping.get("data")
    cards = [c for c in cards if isinstance(c, dict)] if isinstance(cards, list) else []
    card = _chosen([card for card in cards if card.get("id")], named, model)
    identity = Identity(named or card.get("id") or model, _OWNERS.get(str(card.get("owned_by"))))
    texts = {"http_server": listing.server} | {key: card.get(key) for key in ("owned_by", "root")}
    counts = {key: _part(card, "meta").get(key) for key in _SIZES}
    counts["max_model_len"] = card.get("max_model_len")
    # These two have routes of their own beside /v1.
    root = root_of(url)
    if identity.engine == LLAMA_CPP and root != url:
        props = (await get(f"{root}/props")).mapping
        texts |= {"version": props.get("build_info"), "model_path": props.get("model_path")}
        counts["slots"] = props.get("total_slots")
        counts["context"] = _part(props, "default_generation_settings").get("n_ctx")
    elif identity.engine == VLLM and root != url:
        texts["version"] = (await get(f"{root}/version")).mapping.get("version")
    identity.facts = {key: quoted(text, 500) for key, text in texts.items() if text}
    identity.facts |= {key: count for key, count in counts.items() if isinstance(count, int)}
    return identity


def _part(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    part = mapping.get(key)
    return part if isinstance(part, dict) else {}


def _chosen(cards: list[dict[str, Any]], named: str | None, model: str | None) -> dict[str, Any]:
    """llama-server answers to any name, so a wrong one shows only in its list."""
    for card in cards:
        names = [card["id"], str(card["id"]).removesuffix(":latest"), *(card.get("aliases") or ())]
        if (named or model) in names:
            return card
    if (named and cards) or len(cards) > 1:
        offered = [quoted(card["id"], 100) for card in cards]
        hint = suggest(named or str(model), offered[:_MAX_LISTED])
        problem = f"has no model '{named}'" if named else f"has {len(cards)} models"
        raise JobError(f"The server {problem}. Set optimization.served_name. {hint}")
    return cards[0] if cards else {}
