"""Keeps passwords and tokens out of every file, param and message."""

import os
import re
from typing import Any
from urllib.parse import unquote

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|PASSWORD|PASSWD|SECRET|KEY|CREDENTIALS?)($|_)", re.I)
# Up to the last @, since people leave @ and / in a password unescaped.
_LOGIN = re.compile(r"(?<=://)\S*@")
_QUERY_SECRET = re.compile(
    r"([?&;][\w-]*(?:token|password|pwd|secret|key|sig)[\w-]*=)([^&\s]+)", re.I
)
# A shorter value, such as "1" or "true", would blank ordinary words.
_MIN_LENGTH = 6

_from_addresses: set[str] = set()


def remember(address: str) -> None:
    """Hides an address's secrets from now on, also where a library quotes them alone."""
    if login := address.partition("://")[2].rpartition("@")[0]:
        secret = login.split(":", 1)[-1]
        _from_addresses.update((secret, unquote(secret)))
    _from_addresses.update(value for _, value in _QUERY_SECRET.findall(address))


def redact(value: Any) -> Any:
    """A text, or nested texts, with *** in place of each secret."""
    if isinstance(value, dict):
        return {key: redact(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item) for item in value]
    if not isinstance(value, str):
        return value
    value = _QUERY_SECRET.sub(r"\1***", _LOGIN.sub("***@", value))
    secrets = {text for name, text in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(secrets | _from_addresses, key=len, reverse=True):
        if len(secret) >= _MIN_LENGTH:
            value = value.replace(secret, "***")
    return value
