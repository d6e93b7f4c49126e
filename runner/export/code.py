"""Copies runner's own code, and a plug-in's, into an export.

The copies get names of their own. So an export keeps the code that it was checked with, beside an
installed runner of any version and beside other exports.
"""

import hashlib
import importlib.util
import re
from pathlib import Path, PurePath
from typing import Any

_OWN = "runner"
# Of runner's top level, what no prediction needs.
_LEFT_OUT = ("__main__.py", "api", "conf", "config", "confirm", "reporting", "sweep", "tracking")
_OF_EXPORT = ("__init__", "answers", "engine", "harness", "intake", "pyfunc", "replay")


class Code:
    def __init__(self, targets: list[str]) -> None:
        """`targets` are the classes that the job names."""
        packages = sorted({_OWN, *(target.partition(".")[0] for target in targets)})
        self._files = {path: data for package in packages for path, data in _read(package).items()}
        digest = hashlib.sha256(b"".join(self._files.values())).hexdigest()
        self._suffix, names = f"_{digest[:10]}", "|".join(map(re.escape, packages))
        self._name = re.compile(
            rf"(?<![\w./-])({names})(?=\.[A-Za-z_]| import\b)|(?<=import )({names})(?=$| as )", re.M
        )
        self.packages = packages

    def renamed(self, value: Any) -> Any:
        """Takes source text, or a config, of which it changes each `_target_`."""
        if isinstance(value, str):
            return self._name.sub(lambda match: match[0] + self._suffix, value)
        if isinstance(value, list):
            return [self.renamed(item) if isinstance(item, dict) else item for item in value]
        return {
            key: self.renamed(item) if key == "_target_" or isinstance(item, dict | list) else item
            for key, item in value.items()
        }

    def write(self, folder: Path) -> list[Path]:
        """Returns the path of each package."""
        for path, data in self._files.items():
            top, *rest = path.parts
            name, dot, extension = top.partition(".")
            target = folder.joinpath(f"{name}{self._suffix}{dot}{extension}", *rest)
            target.parent.mkdir(parents=True, exist_ok=True)
            is_source = path.suffix == ".py"
            target.write_bytes(self.renamed(data.decode()).encode() if is_source else data)
        return sorted(folder.iterdir())


def _read(package: str) -> dict[PurePath, bytes]:
    spec = importlib.util.find_spec(package)
    assert spec
    if not spec.submodule_search_locations:
        return {PurePath(f"{package}.py"): Path(str(spec.origin)).read_bytes()}
    root = Path(next(iter(spec.submodule_search_locations)))
    names = (path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file())
    return {
        package / name: (root / name).read_bytes() for name in names if _is_needed(package, name)
    }


def _is_needed(package: str, name: PurePath) -> bool:
    if any(part == "__pycache__" or part.startswith(".") for part in name.parts):
        return False
    if package != _OWN:
        return True
    top = name.parts[0]
    return (
        name.suffix == ".py"
        and top not in _LEFT_OUT
        and (top != "export" or name.stem in _OF_EXPORT)
    )
