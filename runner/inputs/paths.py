"""Finds the files that `data.path` names: one, a folder's, or a glob's."""

import glob
import os
import re
from pathlib import Path

from runner.inputs.source import FileError

FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **{".json": "json", ".parquet": "parquet", ".txt": "text"},
}
# What lies beside the data: hidden files, locks, notes, and the files of `datasets` and Spark.
_NOT_DATA = re.compile(
    r"[._]|~\$|(readme|licen[sc]e)(\.|$)|(dataset_infos?|state)\.json$|cache-.*\.arrow$", re.I
)


def expanded(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:  # "~draft.csv" names no user
        return Path(path)


def is_pattern(path: Path) -> bool:
    return not path.exists() and glob.has_magic(str(path))


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def files(path: Path) -> list[Path]:
    """In natural order, so that part-2 comes before part-10."""
    if path.is_dir():
        found = _in_folder(path)
    elif is_pattern(path):
        found = _data(list(map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
        if not found:
            raise FileError("no file matches it. Check data.path.")
    elif path.exists() and not path.is_file():
        # A pipe would be empty for the second job of a sweep.
        raise FileError("it is a pipe or a device. Set data.path to a file.")
    else:
        return [path]
    found.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    examples = {format_of(file) or "text": file.name for file in found}
    if len(examples) > 1:
        raise FileError(
            f"it holds files of several formats ({', '.join(examples.values())}). Set data.path to "
            "one file, or to a glob of one format."
        )
    return found


def _in_folder(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        splits = sorted(path.name for path in folder.iterdir() if path.is_dir())
        raise FileError(f"it holds splits. Add one to data.path: {', '.join(splits)}.")
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        paths += [Path(parent, name) for name in names if format_of(Path(name))]
    if not (found := _data(paths)):
        raise FileError(
            f"the folder holds no file that ends in {', '.join(FORMATS)}. For other names, set "
            "data.path to a glob."
        )
    return found


def _data(paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() and not _NOT_DATA.match(path.name)]
