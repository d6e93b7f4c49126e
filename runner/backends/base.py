"""What a plug-in imports: `open_backend` for a workload, and the rest for a back end."""

from runner.backends.decoding import Decoding
from runner.backends.harness import Harness, open_backend
from runner.backends.interface import Backend, Setting, Target
from runner.backends.loaded import LoadedModel
from runner.models.protocols import Generated

__all__ = [
    "Backend",
    "Decoding",
    "Generated",
    "Harness",
    "LoadedModel",
    "Setting",
    "Target",
    "open_backend",
]
