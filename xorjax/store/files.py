"""Writes that a kill or a full disk leaves whole or not at all, setting aside, and the versioned JSON files."""

import itertools
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from xorjax.core.errors import CheckpointError, InputError

FORMAT_VERSION = 1
_SET_ASIDE = "set-aside"


class NewerFormatError(CheckpointError):
    """A later release wrote the file."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file to write, which takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def unique_name() -> str:
    """Gives a file's name that sorts after all the earlier ones."""
    return f"{time.time_ns():020}-{secrets.token_hex(4)}"


def set_aside(folder: Path, paths: Iterable[Path]) -> Path:
    """Moves these paths of a folder to a new place inside it, which it gives."""
    places = (folder / _SET_ASIDE / str(number) for number in itertools.count(1))
    place = next(place for place in places if not os.path.lexists(place))
    for path in paths:
        target = place / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    return place


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def read_versioned(path: Path, kind: str, error: type[InputError] = InputError) -> dict[str, Any]:
    """A JSON file that xorjax wrote as that kind of thing, in a format that this release reads."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as cause:
        raise error(f"{path} is damaged or unreadable: {cause}") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, from a newer xorjax; "
            f"this release reads up to version {FORMAT_VERSION}. Upgrade xorjax."
        )
    if type(version) is not int or version < 1 or content.get("kind") != kind:
        raise error(f"{path} is damaged, or is not that of a {kind}")
    return dict(content)


def is_damaged(path: Path, kind: str) -> bool:
    """Whether a file is there that neither this release nor a later one wrote as that kind of thing."""
    try:
        read_versioned(path, kind)
    except InputError as error:
        return path.exists() and not isinstance(error, NewerFormatError)
    return False


def check_writable(folder: Path) -> None:
    """Makes the folder and tries a write, since permission bits do not tell of a read-only or full disk."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".probe.{secrets.token_hex(4)}.partial"
        try:
            probe.write_bytes(b"\0")
        finally:
            probe.unlink(missing_ok=True)
    except FileExistsError:
        raise InputError(f"cannot write to {folder}: it is a file, not a folder") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
