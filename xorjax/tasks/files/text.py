"""Reads a user's text file: as its keys say, or else however it was saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from charset_normalizer import from_bytes
from pydantic import AfterValidator, BeforeValidator, Field

from xorjax.core.config import Config
from xorjax.core.errors import InputError

MAX_BYTES = 2**20
MAX_DATA_BYTES = 128 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# At the library's own limit of 0.2, it refuses Portuguese and prices in euros. Other scripts read as cp1252 pass 1.6.
_MAX_CHAOS = 1.25
_ARCHIVES = (b"\x1f\x8b", b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "none": False, "true": True, "false": False}
_IN_WORDS = BeforeValidator(lambda value: _WORDS.get(str(value).lower(), value))
IS_LENIENT = ContextVar("is_lenient", default=False)


class EncodingError(InputError):
    """A file's bytes are not text in the encoding that was given or found."""


def refuse_guess(message: str) -> None:
    """Refuses data that can be read in two ways. The message names the key that settles it."""
    if not IS_LENIENT.get():
        raise InputError(message)


@contextmanager
def lenient_reading() -> Iterator[None]:
    """Lets every guess stand, and keeps totals and rows that are in two splits.

    This rebuilds the data of a model that was trained without those checks. The caller must compare the result's
    digest with the saved one, and nothing may train on it.
    """
    token = IS_LENIENT.set(True)
    try:
        yield
    finally:
        IS_LENIENT.reset(token)


def _one_character(delimiter: str) -> str:
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("should be tab, space, or one character other than a quote or a line end")
    return delimiter


class FileFormat(Config):
    """How a file is read, be it a truth table or own data."""

    encoding: str | None = None
    """Any of Python's, such as `shift_jis`. Unset: UTF-8, UTF-16 or UTF-32 with its mark, or Windows-1252."""
    delimiter: Annotated[str, _IN_WORDS, AfterValidator(_one_character)] | None = None
    """One character, `tab`, or `space` for any spaces and tabs. Unset: a comma, semicolon, tab or bar, and for truth
    tables also spaces."""
    quoting: Annotated[bool, _IN_WORDS] | None = None
    """True for CSV's rules, and false to keep every quote as text. Unset: found from the file."""
    skip_rows: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    """The lines above the header, or above the data if there is none. Unset: titles are found."""


@dataclass(frozen=True)
class Source:
    """A file that is being read, with the user's keys for it and the warnings so far."""

    name: str
    keys: FileFormat = field(default_factory=FileFormat)
    notes: list[str] = field(default_factory=list)
    is_data: bool = False
    """Data may hold any text and be large, which truth tables and study files do not."""

    @property
    def first_line(self) -> int:
        return (self.keys.skip_rows or 0) + 1

    def at(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def warn(self, text: str) -> None:
        self.notes.append(f"{self.name} {text}")


def read_text(path: Path, source: Source | None = None) -> str:
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_DATA_BYTES + 1), source or Source(str(path)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def decode(data: bytes, source: Source) -> str:
    """Gives the text below the skipped lines, with `\\n` line ends and no byte-order mark."""
    if len(data) > (limit := MAX_DATA_BYTES if source.is_data else MAX_BYTES):
        raise InputError(f"{source.name} is larger than the limit of {limit >> 20} MiB")
    if data.startswith(_ARCHIVES):
        raise InputError(f"{source.name} is compressed, Parquet or a workbook, not text; unpack it, or save it as CSV")
    encoding = source.keys.encoding or _encoding_of(data, source)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise EncodingError(f"{source.at(line)} is not valid {encoding}; mend it, or set encoding") from None
    except (LookupError, ValueError):
        raise InputError(f"unknown encoding {encoding!r}; give one such as utf-8, utf-16, cp1252 or gbk") from None
    if "\0" in text:
        raise EncodingError(f"{source.name} is not text in {encoding}; if it is text, set encoding, such as utf-16-le")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    skipped = source.first_line - 1
    return "".join(text.split("\n", skipped)[skipped:])


def _encoding_of(data: bytes, source: Source) -> str:
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=_MAX_CHAOS, preemptive_behaviour=False).best()
    # At any threshold, the library takes some UTF-8 with a damaged byte for cp1252.
    if match is None or (match.encoding == "cp1252" and _is_mostly_utf8(data)):
        return "utf_8"
    if match.encoding == "cp1252":
        source.warn("is not UTF-8, so it is read as cp1252. If that garbles it, set encoding")
    return match.encoding


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether UTF-8's characters outweigh the bytes that are none. As cp1252, each of them would be garbled."""
    text = data.decode("utf-8", errors="ignore")
    valid = len(text.encode())
    return 1.5 * (valid - len(text)) >= len(data) - valid
