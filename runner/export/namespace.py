"""The code of one export, under a package name of its own.

Its modules are unchanged copies, so they import `runner` and any plug-in by those names. Each gets
an `__import__` that finds them in this folder, as the modules of a `torch.package` do. So an export
keeps the code that it was checked with, beside an installed runner and beside other exports.

An export holds this file as its package's `__init__.py`.
"""

import builtins
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_CARRIED = {path.stem for path in Path(__file__).parent.iterdir()}


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    package = name.partition(".")[0]
    if level or package not in _CARRIED:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{__name__}.{name}", globals, locals, fromlist)
    # `import a.b` binds a, and `from a.b import c` reads a.b.
    return module if fromlist else sys.modules[f"{__name__}.{package}"]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


sys.meta_path.insert(0, _Finder())
