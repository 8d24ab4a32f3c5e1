"""Reads a user's text file, however it was saved."""

import codecs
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


def read_text(path: Path) -> str:
    """The file's text with `\\n` line ends and no byte-order mark."""
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def decode(data: bytes, source: str) -> str:
    if len(data) > MAX_BYTES:
        raise InputError(f"{source} is larger than the limit of {MAX_BYTES >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{source} is a workbook or an archive, not text; save it as CSV")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        # What Excel and Notepad write on Western Windows. Values are ASCII, so a wrong guess only garbles names.
        text = data.decode("cp1252", errors="replace")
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
