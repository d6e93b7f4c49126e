"""Opens a file as bytes or as text, through gzip and within the size limits."""

import codecs
import contextlib
import gzip
import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

MAX_FILE_BYTES = 2 * 2**30
MAX_LINES = 20_000_000
MAX_ROW_CHARS = 8_000_000
MAX_TEXT_CHARS = 1_000_000

_SAMPLE_BYTES = 16 * 2**20
_BINARY = re.compile("[\0-\x06]")
_IS_BINARY = "it holds binary data. Save it as CSV, TXT or JSON Lines in UTF-8."


class FileError(Exception):
    """What is wrong with a file, and a hint to fix it. `Reader` adds the file's name."""


def check_size(size: int, lines: int = 0) -> None:
    if size > MAX_FILE_BYTES or lines > MAX_LINES:
        raise FileError(
            f"it is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB or {MAX_LINES:,} lines, "
            "unpacked. Set a low data.limit, or split the file."
        )


def check_whole(path: Path) -> None:
    """Refuses a file that is too large, far sooner than parsing it would."""
    check_size(path.stat().st_size)
    size = feeds = returns = 0
    with unpacked(path) as file:
        while block := file.read(2**20):
            size += len(block)
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
            check_size(size, max(feeds, returns))


def unpacked(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzip else path.open("rb")


@contextlib.contextmanager
def seekable(path: Path) -> Iterator[IO[bytes]]:
    """For a format that is read from its end: gzip can only seek by starting over."""
    with unpacked(path) as file:
        if not isinstance(file, gzip.GzipFile):
            yield file
            return
        check_whole(path)
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def guess_encoding(path: Path) -> str:
    with unpacked(path) as file:
        # CR alone makes chardet lean to Mac Roman.
        sample = file.read(_SAMPLE_BYTES).replace(b"\r", b"\n")
    if sample.isascii() and b"\0" not in sample:  # NUL is a sign of UTF-16
        return "utf-8"  # so that a later accent is right, or refused
    import chardet

    # A superset has the curly quotes that may come later.
    found = chardet.detect(sample, max_bytes=len(sample), prefer_superset=True)
    if not found["encoding"]:
        raise FileError(_IS_BINARY)
    return codecs.lookup(found["encoding"]).name.removesuffix("-sig")


def opened(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(unpacked(path), encoding)


def lines(path: Path, encoding: str) -> Iterator[str]:
    number = size = 0
    with opened(path, encoding) as file:
        while line := file.readline(MAX_ROW_CHARS + 1):
            number, size = number + 1, size + len(line)
            check_size(size, number)
            if _BINARY.search(line):
                raise FileError(_IS_BINARY)
            if len(line) > MAX_ROW_CHARS:
                raise FileError(
                    f"line {number} is over the limit of {MAX_ROW_CHARS:,} characters. "
                    "Put each text on a line of its own."
                )
            # Files joined with `cat` keep their byte-order marks. DOS tools end one with Ctrl-Z.
            if line := line.removeprefix("\ufeff").removesuffix("\x1a"):
                yield line
