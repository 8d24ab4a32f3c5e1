"""Checkpoints: arrays saved by Orbax, and a JSON index that describes them and holds their digest.

A save writes its arrays under a new name and then switches the index, so a kill at any moment leaves the
old model or the new one.
"""

import hashlib
import json
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

from xorjax import __version__
from xorjax.core.errors import CheckpointError
from xorjax.core.progress import Progress
from xorjax.store.files import FORMAT_VERSION, check_writable, read_versioned, set_aside, write_json
from xorjax.store.orbax_files import Files, from_files, read_files, to_files, write_files

INDEX = "model.json"
_KIND = "xorjax model"
_ARRAYS_NAME = re.compile(r"arrays-[0-9a-f]{8}")


def check_destination(folder: Path) -> None:
    """Refuses a place that cannot take a model."""
    check_writable(folder)
    try:
        if (folder / INDEX).exists():
            read_versioned(folder / INDEX, _KIND)
    except ValueError as error:
        raise CheckpointError(f"refusing to replace a file: {error}") from None


def checkpoint_paths(folder: Path) -> list[Path]:
    """Lists what a folder holds of a checkpoint. The index, which makes it one, comes last."""
    return [*sorted(path for path in folder.glob("*") if _ARRAYS_NAME.fullmatch(path.name)), *folder.glob(INDEX)]


def save_checkpoint(folder: Path, description: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Writes a checkpoint of a tree of NumPy arrays. One that was edited is set aside, and other files stay."""
    check_destination(folder)
    files, previous = to_files(arrays), None
    try:
        previous = _verified(folder)[0]["arrays"] if (folder / INDEX).exists() else None
    except CheckpointError:
        place = set_aside(folder, checkpoint_paths(folder))
        Progress(quiet=True).warn(f"the model at {folder} was edited or damaged, and is set aside in {place}")

    name = f"arrays-{secrets.token_hex(4)}"
    index = {"kind": _KIND, "format_version": FORMAT_VERSION, "xorjax": __version__, **description, "arrays": name}
    try:
        write_files(folder / name, files)
        write_json(folder / INDEX, index | {"digest": _digest(index, files)})
    except OSError:
        shutil.rmtree(folder / name, ignore_errors=True)
        raise
    if previous:
        shutil.rmtree(folder / previous, ignore_errors=True)


def load_checkpoint(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The description and the arrays, once the digest shows that both are as they were saved."""
    if folder.is_file():
        raise CheckpointError(f"no model at {folder}: it is a file, and a saved model is the folder of a {INDEX}")
    if not (folder / INDEX).is_file():
        inside = sorted(str(path.parent) for depth in ("*", "*/*") for path in folder.glob(f"{depth}/{INDEX}"))
        problem = f"it holds no {INDEX}" if folder.exists() else "there is no such folder"
        hint = f". Did you mean {inside[0]}?" if inside else ""
        raise CheckpointError(f"no model at {folder}: {problem}{hint}")
    index, files = _verified(folder)
    return index, from_files(files)


def _verified(folder: Path) -> tuple[dict[str, Any], Files]:
    index = read_versioned(folder / INDEX, _KIND, CheckpointError)
    digest, name = index.pop("digest", None), str(index.get("arrays"))
    try:
        files = read_files(folder / name) if _ARRAYS_NAME.fullmatch(name) else {}
    except OSError as error:
        raise CheckpointError(f"cannot read the model at {folder}: {error}") from None
    if digest != _digest(index, files):
        raise CheckpointError(f"the model at {folder} is damaged: its files do not match their digest")
    return index, files


def _digest(index: dict[str, Any], files: dict[str, bytes]) -> str:
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return "sha256:" + hashlib.sha256(json.dumps([index, hashes], sort_keys=True).encode()).hexdigest()
