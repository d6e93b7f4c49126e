"""Chooses the code that an export holds: what its task, back end and scheme import."""

import ast
import fnmatch
import hashlib
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from runner.job import Mode

_OWN = "runner"
_ROOT = Path(__file__).parents[2]
_ENTRY = "runner.runtime.pyfunc"

# Modules that a function imports to measure, to read a file or to convert a model. An export never
# calls those functions. An import at the top of a module is always followed.
_NEVER_PREDICTS = (
    *("runner.bench", "runner.execution.*", "runner.inputs.*", "runner.support"),
    *("runner.models.check_inputs", "runner.models.digest"),
    *("runner.backends.conversions", "runner.backends.tracing", "runner.backends.*check"),
    *("runner.backends.*.export", "runner.backends.*.builder", "runner.backends.*.converter"),
    *("runner.backends.*.smoothing", "runner.backends.*.rotation"),
    *("runner.backends.decoder.parts", "runner.backends.decoder.blocks"),
    "runner.backends.decoder.published",
    *("runner.backends.decoder.calibration", "runner.backends.decoder.harm"),
    *("runner.backends.ctranslate2.architectures", "runner.backends.native.compiler"),
)
# The half of a back end that serves the other mode.
_OTHER_HALF: dict[Mode, tuple[str, ...]] = {
    "forward": ("runner.backends.*.decoder.*",),
    "generate": ("runner.backends.*.encoder",),
}


class Code:
    """Unchanged copies of modules, in one package whose name is their digest."""

    def __init__(self, targets: Iterable[str], mode: Mode) -> None:
        """`targets` are the paths of the classes that the job names."""
        modules = {_ENTRY, *(_module_of(target) for target in targets)}
        self.packages = sorted({module.partition(".")[0] for module in modules})
        self.files: dict[PurePath, bytes] = {}
        for package in self.packages:
            if package != _OWN:
                self.files |= _plugin_files(package)
        # A plug-in is carried whole, with all that it may import of ours.
        for path, source in self.files.items():
            if path.suffix == ".py":
                modules |= {name for name, _ in _imports(source)}
        self.files |= _own_files(modules, _NEVER_PREDICTS + _OTHER_HALF[mode])
        self.files[PurePath("__init__.py")] = Path(__file__).with_name("namespace.py").read_bytes()
        digest = hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()
        self.name = f"runner_{digest[:10]}"
        self.loader_module = f"{self.name}.{_ENTRY}"

    def write(self, folder: Path) -> Path:
        """Returns the package's folder."""
        for path, data in self.files.items():
            target = folder / self.name / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
        return folder / self.name


def _module_of(target: str) -> str:
    return target.partition(":")[0] if ":" in target else target.rpartition(".")[0]


def _own_files(modules: set[str], left_out: tuple[str, ...]) -> dict[PurePath, bytes]:
    """Returns runner's files for these modules, and for all that they import."""
    files: dict[PurePath, bytes] = {}
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        path = _own_path(module)
        if not path or path in files:
            continue
        files[path] = (_ROOT / path).read_bytes()
        waiting.append(module.rpartition(".")[0])
        for name, is_in_function in _imports(files[path]):
            is_left_out = any(fnmatch.fnmatchcase(name, pattern) for pattern in left_out)
            if not (is_in_function and is_left_out):
                waiting.append(name)
    return files


def _own_path(module: str) -> PurePath | None:
    """None for another package's module, and for a name that is no module."""
    parts = module.split(".")
    if parts[0] != _OWN:
        return None
    paths = (PurePath(*parts, "__init__.py"), PurePath(*parts).with_suffix(".py"))
    return next((path for path in paths if (_ROOT / path).is_file()), None)


def _imports(source: bytes) -> Iterator[tuple[str, bool]]:
    """Yields each module that may be imported by its full name, and whether in a function."""
    try:
        waiting: list[tuple[ast.AST, bool]] = [(ast.parse(source), False)]
    except SyntaxError:  # a plug-in's template, which nothing can import
        return
    while waiting:
        node, is_in_function = waiting.pop()
        if isinstance(node, ast.Import):
            yield from ((alias.name, is_in_function) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if _own_path(name) else str(node.module), is_in_function
        elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            waiting += [(child, is_in_function) for child in node.orelse]
        else:
            is_in_function |= isinstance(node, ast.FunctionDef)
            waiting += [(child, is_in_function) for child in ast.iter_child_nodes(node)]


def _plugin_files(package: str) -> dict[PurePath, bytes]:
    spec = importlib.util.find_spec(package)
    assert spec
    if not spec.submodule_search_locations:
        return {PurePath(f"{package}.py"): Path(str(spec.origin)).read_bytes()}
    root, files = Path(spec.submodule_search_locations[0]), {}
    for path in root.rglob("*"):
        name = PurePath(package, path.relative_to(root))
        is_hidden = any(part == "__pycache__" or part.startswith(".") for part in name.parts)
        if path.is_file() and not is_hidden:
            files[name] = path.read_bytes()
    return files
