"""The stores that this user has named. A result names one too, but it may be someone else's."""

import contextlib
import hashlib
import os
from pathlib import Path

from runner.result import write_whole
from runner.system import cache

_CREDENTIALS = ("TOKEN", "USERNAME", "PASSWORD", "AUTH", "AWS_SIGV4", "CLIENT_CERT_PATH")


def remember(uri: str) -> None:
    with contextlib.suppress(OSError):
        if not _marker(uri).exists():
            write_whole(_marker(uri), "")


def may_contact(uri: str) -> bool:
    """Whether the user has named it, or MLflow has no credentials to send to it."""
    if uri.startswith("sqlite:") or _marker(uri).exists():
        return True
    has_credentials = any(os.environ.get(f"MLFLOW_TRACKING_{name}") for name in _CREDENTIALS)
    has_credentials |= any(
        Path.home().joinpath(n).exists() for n in (".mlflow/credentials", ".netrc")
    )
    # Database drivers and Databricks find credentials in many more places.
    return uri.startswith(("http://", "https://")) and not has_credentials


def _marker(uri: str) -> Path:
    digest = hashlib.sha256(f"{os.getuid()} {uri.rstrip('/')}".encode()).hexdigest()
    return cache.root() / "named-stores" / digest[:24]
