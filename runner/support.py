"""Where runner can run. `make` runs this file too, so it keeps to the syntax of Python 3.6."""

import sys

# Hydra 1.3 crashes on Python 3.14.
PYTHONS = ((3, 11), (3, 12), (3, 13))


def problem() -> str:
    """Returns why runner cannot run here, or an empty text."""
    if sys.platform != "linux":
        name = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        return f"runner needs Linux, and this is {name}. Use a Linux machine, a container or WSL."
    if sys.version_info[:2] not in PYTHONS:
        found = ".".join(map(str, sys.version_info[:2]))
        return (
            f"runner needs Python 3.11 to 3.13, and this is {found}. "
            "Use one of those, as in: make run PYTHON=python3.12"
        )
    return ""


if __name__ == "__main__":
    print(problem())
