"""Puts tables, models and reports into an output folder, in the place of those that were there.

New files are written to a draft first, so a failure leaves the old ones whole. Then all the old ones go before any new
one comes, so a kill never leaves files of two studies. A list of digests tells which files are as xorjax wrote them.
Only those are deleted, and the others are set aside.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from xorjax.core.config import digest
from xorjax.core.errors import InputError
from xorjax.core.formatting import listed
from xorjax.store.checkpoint import checkpoint_paths
from xorjax.store.files import FORMAT_VERSION, read_versioned, set_aside, write_json
from xorjax.store.folder import FIGURES, MODELS, RESERVED, STORE, TABLES, read_manifest
from xorjax.store.orbax_files import read_files
from xorjax.store.snapshot import SNAPSHOT

EVERYTHING = ("",)
_KIND = "xorjax list of files"
_LIST = "files.json"
_OLDER_LISTS = ("occasional.json", "statistics.json", "report.json")
_UNKNOWN = "unknown"

Digests = Mapping[str, str]
"""By path within the folder. A saved model counts as one file."""


@contextmanager
def drafting(folder: Path, outdated: tuple[str, ...], warn: Callable[[str], None]) -> Iterator[Path]:
    """Yields an empty draft of a claimed folder. If nothing fails, what is written there then moves into the folder.

    Earlier files of xorjax's whose paths start with one of `outdated` go, even if the draft has none in their place.
    """
    draft = folder / STORE / ".draft"
    shutil.rmtree(draft, ignore_errors=True)
    (draft / STORE).mkdir(parents=True)
    try:
        yield draft
        _publish(draft, folder, outdated, warn)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, folder: Path, outdated: tuple[str, ...], warn: Callable[[str], None]) -> None:
    known, new = _known_files(folder), _drafted_files(draft)
    found = {
        name: _digest(folder, name)
        for name in sorted(known.keys() | new.keys())
        if (name in new or name.startswith(outdated)) and any(map(os.path.lexists, _paths(folder, name)))
    }
    for name in sorted(found.keys() - known.keys()):
        if found[name] != new[name] and not _is_model(name):
            warn(f"{folder / name} was not written by xorjax and is left as it is; move it away to get xorjax's")
            del found[name], new[name]

    digests = {name: known[name] for name in known if known[name] != _UNKNOWN and not name.startswith(outdated)}
    write_json(draft / _LIST, {"kind": _KIND, "format_version": FORMAT_VERSION, "files": digests | new})
    # The snapshot marks a study as finished, so it is the first to go and the last to come.
    if SNAPSHOT.startswith(outdated):
        (folder / SNAPSHOT).unlink(missing_ok=True)
    # An unedited file that is not outdated stays until its successor takes its place in one step.
    in_the_way = {name: own for name, own in found.items() if name.startswith(outdated) or own != known.get(name)}
    _clear(folder, in_the_way, known, new, warn)
    (draft / _LIST).replace(folder / STORE / _LIST)
    stored = sorted((draft / STORE).iterdir(), key=lambda path: path == draft / SNAPSHOT)
    for path in [*(path for name in new for path in _paths(draft, name)), *stored]:
        target = folder / path.relative_to(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)


def _clear(folder: Path, found: Digests, known: Digests, new: Digests, warn: Callable[[str], None]) -> None:
    """Takes the `found` files out of the way. It deletes only those whose loss costs nothing."""
    edited = [name for name in found if found[name] not in (known.get(name), new.get(name))]
    earlier_models = [name for name in found if _is_model(name) and name not in new and name not in edited]
    for names, why in ((edited, "may have been edited"), (earlier_models, "came from an earlier study")):
        if names:
            place = set_aside(folder, [path for name in names for path in _paths(folder, name)])
            warn(f"set aside in {place} what {why}: {listed(names, 8)}")
    for name in found:
        for path in _paths(folder, name):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        # A model's folder goes too, unless it holds something else.
        with suppress(OSError):
            (folder / name).rmdir()


def _known_files(folder: Path) -> dict[str, str]:
    """Gives the files that xorjax may have written, with their digests as far as those are recorded."""
    names = list(RESERVED)
    with suppress(InputError):
        names += [f"{MODELS}/{name}" for name in read_manifest(folder)["models"]]
    recorded: dict[str, str] = {}
    for path in filter(Path.exists, (folder / STORE / name for name in (*_OLDER_LISTS, _LIST))):
        try:
            recorded |= read_versioned(path, _KIND)["files"]
        except (InputError, KeyError):
            names += [f"{place}/{file.name}" for place in (FIGURES, TABLES) for file in (folder / place).glob("*")]
    known = dict.fromkeys(names, _UNKNOWN) | recorded
    return {name: known[name] for name in known if not Path(name).is_absolute() and ".." not in Path(name).parts}


def _drafted_files(draft: Path) -> dict[str, str]:
    paths = [*draft.glob("*.*"), *(path for place in (FIGURES, TABLES, MODELS) for path in (draft / place).glob("*"))]
    names = sorted(path.relative_to(draft).as_posix() for path in paths)
    return {name: _digest(draft, name) for name in names}


def _is_model(name: str) -> bool:
    return PurePosixPath(name).parent.name == MODELS


def _paths(folder: Path, name: str) -> list[Path]:
    return checkpoint_paths(folder / name) if _is_model(name) else [folder / name]


def _digest(folder: Path, name: str) -> str:
    if _is_model(name):
        return digest([_digest_at(path) for path in _paths(folder, name)])
    return _digest_at(folder / name)


def _digest_at(path: Path) -> str:
    if not path.is_file():
        return digest({name: hashlib.sha256(content).hexdigest() for name, content in read_files(path).items()})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
