"""Decodes a file to text: gzip, encodings, line endings and size limits."""

import codecs
import contextlib
import gzip
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

MAX_FILE_BYTES = 2 * 2**30
MAX_LINES = 20_000_000
MAX_ROW_CHARS = 8_000_000
MAX_TEXT_CHARS = 1_000_000

_CHUNK, _SAMPLE_BYTES = 2**16, 2**20
# Of the lines with more than ASCII. Few lines in any other encoding are valid UTF-8 by chance.
_MIN_UTF8_SHARE = 0.02
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip archive, or a spreadsheet not named .xlsx. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as .xlsx or CSV",
    b"%PDF-": "a PDF. Save its texts as TXT",
    b"{\\rtf": "rich text. Save it as plain text",
    b"\x1f\x8b": "gzipped twice. Unpack it once",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip",
    b"BZh91AY": "packed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Run git lfs pull",
}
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


def gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def unpacked(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if gzipped(path) else path.open("rb")


@contextlib.contextmanager
def seekable(path: Path) -> Iterator[IO[bytes]]:
    """For a format that is read from its end: gzip can only seek by starting over."""
    with unpacked(path) as file:
        if not gzipped(path):
            yield file
            return
        check_whole(path)
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def check_whole(path: Path) -> None:
    """Refuses a file that is too large, far sooner than parsing it would."""
    check_size(path.stat().st_size)
    size = feeds = returns = 0
    with unpacked(path) as file:
        while block := file.read(2**20):
            size += len(block)
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
            check_size(size, max(feeds, returns))


def chunks(path: Path, encoding: str | None, guessed: set[str]) -> Iterator[str]:
    """Yields the text in chunks, with \\n for each line end. Adds any guess to `guessed`."""
    with unpacked(path) as file:
        head = file.read(32)
        for magic in filter(head.startswith, _UNSUPPORTED_FORMATS):
            raise FileError(f"it is {_UNSUPPORTED_FORMATS[magic]}.")
        file.seek(0)
        newlines, count = io.IncrementalNewlineDecoder(None, translate=True), 0
        for number, piece in enumerate(_decoded(file, encoding, guessed)):
            chunk = newlines.decode(piece if number else piece.removeprefix("\ufeff"))
            if _BINARY.search(chunk):
                raise FileError(_IS_BINARY)
            count += chunk.count("\n")
            check_size(file.tell(), count)
            if chunk:
                yield chunk


def _decoded(file: IO[bytes], encoding: str | None, guessed: set[str]) -> Iterator[str]:
    """ASCII tells nothing of the encoding, so the sample starts at the first block with more."""
    blocks = iter(lambda: file.read(_CHUNK), b"")
    for block in () if encoding else blocks:
        if not block.isascii() or b"\0" in block:
            sample = block + file.read(_SAMPLE_BYTES)
            guessed.add(encoding := _encoding(sample))
            file.seek(-len(sample), io.SEEK_CUR)
            break
        yield block.decode()
    if encoding:
        yield from codecs.iterdecode(blocks, encoding)


def _encoding(sample: bytes) -> str:
    """A file that is UTF-8 in part is taken for UTF-8, so that its other lines are refused."""
    others = [line for line in sample.splitlines() if not line.isascii()]
    valid = sum(line.decode(errors="ignore").encode() == line for line in others)
    if b"\0" not in sample and valid > _MIN_UTF8_SHARE * len(others):
        return "utf-8"
    import chardet

    # CR alone makes it lean to Mac Roman. A superset has the curly quotes that may come later.
    sample = sample.replace(b"\r", b"\n")
    found = chardet.detect(sample, max_bytes=len(sample), prefer_superset=True)
    if not found["encoding"]:
        raise FileError(_IS_BINARY)
    return codecs.lookup(found["encoding"]).name.removesuffix("-sig")


def lines(pieces: Iterable[str]) -> Iterator[str]:
    """Splits at \\n alone: `splitlines` would also cut a text at U+0085 or U+2028."""
    rest, number = "", 1
    for piece in pieces:
        *complete, rest = (rest + piece).split("\n")
        for line in complete:
            # Files joined with `cat` keep their byte-order marks.
            yield line.removeprefix("\ufeff") + "\n"
        number += len(complete)
        if len(rest) > MAX_ROW_CHARS:
            raise FileError(
                f"line {number} is over the limit of {MAX_ROW_CHARS:,} characters. "
                "Put each text on a line of its own."
            )
    # DOS tools end a file with Ctrl-Z.
    if rest := rest.removesuffix("\x1a"):
        yield rest
