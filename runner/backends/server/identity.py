"""What a server says of itself, and which of its models a job means."""

from dataclasses import dataclass, field
from typing import Any

from runner.backends.server.client import Client, Response
from runner.errors import JobError, suggest

LLAMA_CPP, VLLM = "llama.cpp", "vLLM"
_OWNERS = {"llamacpp": LLAMA_CPP, "vllm": VLLM, "sglang": "SGLang", "library": "Ollama"}
_MAX_LISTED = 12


@dataclass
class Identity:
    name: str | None  # of the model, in requests
    engine: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


def refusal(status: int | None, detail: str, url: str, has_key: bool) -> JobError | None:
    """For a status that no later request would change."""
    if status in (401, 403):
        fix = "Check the key in" if has_key else "Name the variable that holds a key with"
        return JobError(f"{url} refuses this client ({detail}). {fix} optimization.api_key_env.")
    if status and 300 <= status < 400:
        return JobError(f"{url} redirects, and is not followed. Give the final optimization.url.")
    return None


async def ask(client: Client, url: str, has_key: bool, named: str | None, usual: Any) -> Identity:
    """`named` is the user's `served_name`, and `usual` the job's model."""

    async def get(address: str) -> Response:
        response = await client.fetch(address)
        if error := refusal(response.status, response.error, address, has_key):
            raise error
        return response

    listing = await get(f"{url}/models")
    cards = _mapping(listing).get("data")
    cards = [c for c in cards if isinstance(c, dict)] if isinstance(cards, list) else []
    card = _chosen([card for card in cards if card.get("id")], named, usual)
    identity = Identity(named or card.get("id") or usual, _OWNERS.get(str(card.get("owned_by"))))
    facts = {"http_server": listing.server, "owned_by": card.get("owned_by")}
    facts |= {key: card.get(key) for key in ("root", "max_model_len")}
    facts |= card["meta"] if isinstance(card.get("meta"), dict) else {}
    # These two have routes of their own beside /v1.
    root = url.removesuffix("/v1")
    if identity.engine == LLAMA_CPP and root != url:
        props = _mapping(await get(f"{root}/props"))
        facts |= {"version": props.get("build_info"), "slots": props.get("total_slots")}
        facts["model_path"] = props.get("model_path")
    elif identity.engine == VLLM and root != url:
        facts["version"] = _mapping(await get(f"{root}/version")).get("version")
    identity.facts = {k: v for k, v in facts.items() if isinstance(v, str | int) and v != ""}
    return identity


def _mapping(response: Response) -> dict[str, Any]:
    return response.body if response.status == 200 and isinstance(response.body, dict) else {}


def _chosen(cards: list[dict[str, Any]], named: str | None, usual: str | None) -> dict[str, Any]:
    """llama-server answers to any name, so a wrong one shows only in its list."""
    for card in cards:
        names = [card["id"], str(card["id"]).removesuffix(":latest"), *(card.get("aliases") or ())]
        if (named or usual) in names:
            return card
    if len(cards) > bool(not named):
        offered = [str(card["id"])[:100] for card in cards]
        hint = suggest(named or str(usual), offered[:_MAX_LISTED])
        problem = f"has no model '{named}'" if named else f"has {len(cards)} models"
        raise JobError(f"The server {problem}. Set optimization.served_name. {hint}")
    return cards[0] if cards else {}
