"""Reads a user's text file, however it was saved."""

import codecs
import os
from pathlib import Path

from xorjax.errors import InputError

MAX_BYTES = 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit: int = MAX_BYTES, notes: list[str] | None = None) -> str:
    """The file's text with `\\n` line ends and no byte-order mark. A guessed encoding is added to `notes`."""
    try:
        with path.open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, str(path), limit)
            return decode(file.read(limit + 1), str(path), limit, notes)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _check_size(size: int, source: str, limit: int) -> None:
    if size > limit:
        raise InputError(f"{source} is larger than the limit of {limit >> 20} MiB")


def decode(data: bytes, source: str, limit: int = MAX_BYTES, notes: list[str] | None = None) -> str:
    _check_size(len(data), source, limit)
    if data.startswith((b"\x1f\x8b", b"PAR1")):
        raise InputError(f"{source} is compressed or Parquet, not text; unpack it, or save it as CSV")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{source} is a workbook or an archive, not text; save it as CSV")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        place = f"{source}, line {data.count(10, 0, error.start) + 1} is not valid {error.encoding.upper()}"
        if notes is not None and not data[: error.start].isascii():
            raise InputError(f"{place}, though the lines above it are; save the whole file as UTF-8") from None
        # What Excel and Notepad write on Western Windows.
        text = data.decode("cp1252", errors="replace")
        if notes is not None:
            notes.append(f"{place}, so the file is read as Windows-1252. If that garbles it, save it as UTF-8")
    if "\0" in text:
        raise InputError(f"{source} is not a text file")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data.count(0) > len(data) // 4:
        return "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    return "utf-8"


def is_file(path: Path) -> bool:
    """Whether something other than a folder is there. Text too long to be a path is not."""
    try:
        return path.exists() and not path.is_dir()
    except (OSError, ValueError):
        return False
