"""Decodes a file to text: gzip, encodings, line endings and size limits."""

import codecs
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

MAX_FILE_BYTES = 2 * 2**30
MAX_LINES = 20_000_000
MAX_ROW_CHARS = 8_000_000
MAX_TEXT_CHARS = 1_000_000

_CHUNK = 2**16
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV",
    b"%PDF-": "a PDF. Save its texts as TXT",
    b"{\\rtf": "rich text. Save it as plain text",
    b"\x1f\x8b": "gzipped twice. Unpack it once",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip",
    b"BZh91AY": "packed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Run git lfs pull",
}
_BINARY = re.compile("[\0-\x06]")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_MULTIBYTE = re.compile("[^\0-\x7f\udc80-\udcff]")
# Western words have an accent here and there; Cyrillic or Asian ones are runs of such bytes.
_STRAY_RUN = re.compile("[\udc80-\udcff]{4,}")


class FileError(Exception):
    """What is wrong with a file, and a hint to fix it. `Texts` adds the file's name."""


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


def check_whole(path: Path) -> None:
    """Refuses a file that is too large, far sooner than parsing it would."""
    check_size(path.stat().st_size)
    size = feeds = returns = 0
    with unpacked(path) as file:
        while block := file.read(2**20):
            size += len(block)
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
            check_size(size, max(feeds, returns))


def chunks(path: Path) -> Iterator[str]:
    """Yields the decoded text in chunks, with line endings normalized to \\n."""
    with unpacked(path) as file:
        encoding = _encoding(file.read(1024))
        file.seek(0)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        text, count = io.TextIOWrapper(file, encoding, errors), 0
        for chunk in _repaired(iter(lambda: text.read(_CHUNK), "")):
            if _BINARY.search(chunk):
                raise FileError("it holds binary data. Save it as CSV, TXT or JSON Lines in UTF-8.")
            count += chunk.count("\n")
            check_size(file.tell(), count)
            yield chunk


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


def _encoding(head: bytes) -> str:
    for magic, description in _UNSUPPORTED_FORMATS.items():
        if head.startswith(magic):
            raise FileError(f"it is {description}.")
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 + min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def _repaired(pieces: Iterable[str]) -> Iterator[str]:
    """Decodes as Windows-1252 if the file is not UTF-8, which may only show late in the file."""
    utf8 = legacy = False
    for piece in pieces:
        if not piece.isascii():
            if stray := len(_STRAY_BYTE.findall(piece)):
                legacy = True
                # A pair of Windows-1252 bytes is sometimes valid UTF-8 by chance.
                utf8 |= len(_MULTIBYTE.findall(piece)) >= stray
            else:
                utf8 = True
            if legacy:
                if utf8 or len("".join(_STRAY_RUN.findall(piece))) > max(12, stray / 2):
                    raise UnicodeError
                piece = piece.encode("utf-8", "surrogateescape").decode("cp1252")
        yield piece
