"""Finds which fields one route of a strict server takes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from runner.backends.server.fields import Fields
from runner.errors import UnsupportedError

_LIMIT_NAMES = ("max_tokens", "max_completion_tokens")


@dataclass(frozen=True)
class Dialect:
    limit_name: str = _LIMIT_NAMES[0]
    refused: frozenset[str] = field(default_factory=frozenset)

    def body(self, fields: Fields, new_tokens: int) -> dict[str, Any]:
        """Raises UnsupportedError where the decoding needs a field that the server refuses."""
        if missing := self.refused & fields.needed.keys():
            raise UnsupportedError(
                f"The server refuses {' and '.join(sorted(missing))}, which this job needs. Use "
                "another server, or take that out of the chats or the decoding settings."
            )
        body = {name: value for name, value in fields.all().items() if name not in self.refused}
        return body | {self.limit_name: new_tokens}


def negotiate(refusal: Callable[[dict[str, Any]], str | None], fields: Fields) -> Dialect | str:
    """`refusal` sends a request for one token with these fields, and tells why it was refused.

    Returns that reason where not even a plain request is taken.
    """
    reasons = []
    for limit_name in _LIMIT_NAMES:
        if not (reason := refusal({limit_name: 1})):
            break
        reasons.append(reason)
    else:
        return reasons[0]
    values = fields.all()

    def refuses(names: Collection[str]) -> bool:
        return bool(refusal({limit_name: 1} | {name: values[name] for name in names}))

    if not refuses(values):
        return Dialect(limit_name)
    return Dialect(limit_name, frozenset(name for name in values if refuses([name])))
