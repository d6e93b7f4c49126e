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

_url_secrets: set[str] = set()


def remember(address: str) -> None:
    """Redacts a URL's secrets from now on, even where a library quotes them without the URL."""
    if login := address.partition("://")[2].rpartition("@")[0]:
        secret = login.split(":", 1)[-1]
        _url_secrets.update((secret, unquote(secret)))
    _url_secrets.update(value for _, value in _QUERY_SECRET.findall(address))


def redact(value: Any) -> Any:
    """Replaces each secret with ***, in a string or in nested lists and dicts."""
    if isinstance(value, dict):
        return {key: redact(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item) for item in value]
    if not isinstance(value, str):
        return value
    value = _QUERY_SECRET.sub(r"\1***", _LOGIN.sub("***@", value))
    secrets = {text for name, text in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(secrets | _url_secrets, key=len, reverse=True):
        if len(secret) >= _MIN_LENGTH:
            value = value.replace(secret, "***")
    return value
