"""Keeps passwords and tokens out of every file, param and message, and changes nothing else."""

import os
import re
from typing import Any
from urllib.parse import unquote

_SECRET_NAME = re.compile(r"(^|[_-])(TOKEN|PASSWORD|PASSWD|SECRET|\w*KEY|CREDENTIALS?|SIG)($|[_-])")
# A value under such a name is a secret however it looks. Under another, only if it looks random.
_CREDENTIAL_NAME = re.compile(
    r"((^|[_-])(TOKEN|SECRET|SIG|SIGNATURE)|PASSWORD|PASSWD|(API|ACCESS|SECRET|PRIVATE)[_-]?KEY)$"
)
_ORDINARY_NAME = re.compile(
    r"(^|[_-])(SORT|CACHE|PRIMARY|PARTITION|PUBLIC|GPG|BOS|EOS|PAD|UNK|MASK|SEP|CLS|PAGE)[_-]"
    r"(KEY|TOKEN)$"
)
_RANDOM = re.compile(r"^(hf_|sk-|gh[pous]_)|(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16}")
# Up to the last @, since people leave @ and / in a password unescaped. host:80/@me has no login.
_LOGIN = re.compile(r"(?<=://)([^\s/:@\[]*:(?!\d+[/?#])\S*|[^\s/:@]{16,})@")
_PARAMETER = re.compile(r"(?<=[?&;])([\w-]+)=([^&;\s]+)")
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
# A shorter value, such as "1" or "true", would blank ordinary words.
_MIN_LENGTH = 6

_known: set[str] = set()  # from addresses, and API keys
_in_config: set[str] = set()  # variables that a config reads


def remember(text: str) -> None:
    """Redacts a URL's secrets from now on, even where a library quotes them without the URL."""
    logins = [login.split(":", 1)[-1] for login in _LOGIN.findall(text)]
    _known.update(logins, map(unquote, logins))
    _known.update(value for name, value in _PARAMETER.findall(text) if _is_secret(name, value))
    remember_variables(text)


def remember_address(address: str) -> None:
    """For what is known to be one address, in which all that precedes an @ is a login."""
    remember(address)
    if ":" in (login := address.partition("://")[2].rpartition("@")[0]):
        _known.add(login.split(":", 1)[1])


def remember_secret(secret: str) -> None:
    _known.add(secret)


def remember_variables(config: str) -> None:
    _in_config.update(_VARIABLE.findall(config))


def redact(value: Any) -> Any:
    """Replaces each secret with ***, in a string or in nested lists and dicts.

    A password that is a plain word is left, unless the config read it from its variable: with
    DB_PASSWORD=openai, a model named openai-community/gpt2 gives nothing away.
    """
    variables = _secret_variables()
    secrets = {text for text in (*variables.values(), *_known) if not _is_plain(text)}
    secrets |= {variables[name] for name in _in_config & variables.keys()}
    return _without(value, sorted(secrets, key=len, reverse=True))


def scrub(text: str) -> str:
    """For what a library has said, which may quote any password. Plain ones go where whole."""
    text = redact(text)
    for word in filter(_is_plain, (*_secret_variables().values(), *_known)):
        if len(word) >= _MIN_LENGTH:
            text = re.sub(rf"(?<![\w./-]){word}(?![\w/-]|\.\w)", "***", text)
    return text


def _without(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    if "://" in value:
        value = _LOGIN.sub("***@", value)
    value = _PARAMETER.sub(lambda m: f"{m[1]}=***" if _is_secret(m[1], m[2]) else m[0], value)
    for secret in secrets:
        if len(secret) >= _MIN_LENGTH:
            value = value.replace(secret, "***")
    return value


def _secret_variables() -> dict[str, str]:
    # PWD is the working directory, and only in an address is it a password.
    return {k: v for k, v in os.environ.items() if k != "PWD" and _is_secret(k, v)}


def _is_secret(name: str, value: str) -> bool:
    name = name.upper()
    if name == "PWD" or (_CREDENTIAL_NAME.search(name) and not _ORDINARY_NAME.search(name)):
        return True
    is_named = _SECRET_NAME.search(name) and not _ORDINARY_NAME.search(name)
    # Such as HF_TOKEN_PATH or SSH_KEY, which name a file. Path.exists raises on a long value.
    return bool(is_named and _RANDOM.search(value) and not os.path.exists(value))  # noqa: PTH110


def _is_plain(text: str) -> bool:
    return len(text) < 16 and (text.isalpha() or text.isdigit())
