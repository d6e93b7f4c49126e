"""Finds the files that `data.path` names: one, a folder's, or a glob's."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.inputs.records import Medium, noun
from runner.inputs.source import FileError

FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), "conll"),
    **{".json": "json", ".parquet": "parquet", ".txt": "text"},
}
# With common formats that cannot be decoded, so that those are refused and not left out.
_MEDIA: dict[Medium, str] = {
    "image": "jpg jpeg jfif png webp bmp gif tif tiff ppm pgm avif jp2 heic heif",
    "audio": "wav flac mp3 ogg oga opus aif aiff au caf w64 sph m4a aac wma webm",
}
_MEDIUM_OF = {end: medium for medium, ends in _MEDIA.items() for end in ends.split()}
_CLUTTER = re.compile(r"\.|(readme|licen[sc]e)(\.(md|txt))?$|thumbs\.db$|desktop\.ini$", re.I)
# What lies beside the data: hidden files, locks, notes, and the files of `datasets` and Spark.
_NOT_DATA = re.compile(
    r"[._]|~\$|(readme|licen[sc]e)(\.|$)|(dataset_infos?|state)\.json$|cache-.*\.arrow$", re.I
)


def expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path raises for "~draft.csv")


def is_pattern(path: Path) -> bool:
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def stem(path: Path) -> str:
    return path.name.lower().partition(".")[0]


def data_files(folder: Path) -> list[Path]:
    """Those that lie in the folder itself."""
    return sorted(_data(filter(format_of, folder.iterdir())))


def beir_folder(path: Path) -> Path | None:
    """The folder in BEIR's layout that `path` is, or of whose qrels it is a split."""
    folder = path.parent.parent if path.parent.name == "qrels" else path
    return folder if os.path.isdir(folder / "qrels") else None  # noqa: PTH112 (see `_all`)


def medium_of(name: object) -> Medium | None:
    """Takes a file's name, or any cell of a table."""
    has_ending = isinstance(name, str) and "." in name[-5:]
    return _MEDIUM_OF.get(str(name)[-5:].rpartition(".")[2].lower()) if has_ending else None


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path raises for a text that is too long for a name)


def first_medium(path: Path) -> Medium | None:
    """Of the files that `path` names."""
    return next(filter(None, (medium_of(file.name) for file in _all(path))), None)


def media(path: Path, medium: Medium) -> tuple[list[Path], list[Path]]:
    """Returns the files of this medium, and the others that are no transcript of one."""
    found = sorted(_all(path), key=_natural)
    own = [file for file in found if medium_of(file.name) == medium]
    known = {*own, *(file.with_suffix(".txt") for file in own if medium == "audio")}
    return own, [file for file in found if file not in known]


def files(path: Path) -> list[Path]:
    """In natural order, so that part-2 comes before part-10."""
    if path.is_dir():
        found = _in_folder(path)
    elif is_pattern(path):
        found = _data(_matching(path))
        if not found:
            raise FileError("no file matches it. Check data.path.")
    elif path.exists() and not path.is_file():
        # A pipe would be empty for the second job of a sweep.
        raise FileError("it is a pipe or a device. Set data.path to a file.")
    else:
        return [path]
    found.sort(key=_natural)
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
    if not (found := _data(filter(format_of, _walk(folder, (".", "_"))))):
        if medium := first_medium(folder):
            raise FileError(
                f"it holds {noun(medium)}s, which this job does not take. Check data.path and "
                "model.name."
            )
        raise FileError(
            f"the folder holds no file that ends in {', '.join(FORMATS)}. For other names, set "
            "data.path to a glob."
        )
    return found


def _all(path: Path) -> Iterator[Path]:
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path raises for one that it may not look at)
    if not (is_folder or is_pattern(path)):
        return iter([path])
    found = _walk(path, (".", "__MACOSX"), links=True) if is_folder else _matching(path)
    return (file for file in found if not (_CLUTTER.match(file.name) or file.is_dir()))


def _walk(folder: Path, hidden: tuple[str, ...], links: bool = False) -> Iterator[Path]:
    """With `links`, it enters each linked folder once."""
    seen = {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=links):
        places = {name: Path(parent, name).resolve() for name in folders}
        folders[:] = [
            n for n in folders if not (n.startswith(hidden) or (links and places[n] in seen))
        ]
        seen.update(places.values())
        yield from (Path(parent, name) for name in names)


def _matching(pattern: Path) -> Iterator[Path]:
    return map(Path, glob.iglob(str(pattern), recursive=True))  # noqa: PTH207


def _natural(file: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file))


def _data(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() and not _NOT_DATA.match(path.name)]
