"""Loads the cuBLAS of CUDA 12, which CTranslate2's wheel opens by name at its first product.

PyTorch brings the cuBLAS of its own CUDA version, and pip's folders are on no library path.
"""

import ctypes
from importlib import metadata

from runner.errors import UnsupportedError

PACKAGE = "nvidia-cublas-cu12"
_LIBRARY = "libcublas.so.12"


def load() -> None:
    """Takes pip's copy, or else the system's. Once it is loaded, its name alone finds it."""
    try:
        files = metadata.files(PACKAGE) or []
    except metadata.PackageNotFoundError:
        files = []
    # It finds libcublasLt in its own folder.
    path = next((str(file.locate()) for file in files if file.name == _LIBRARY), _LIBRARY)
    try:
        ctypes.CDLL(path)
    except OSError as error:
        raise UnsupportedError(
            f"On CUDA, CTranslate2 needs {_LIBRARY}. Run pip install {PACKAGE}. ({error})"
        ) from None
