"""Checkpoints: arrays saved by Orbax, and a JSON index that describes them and holds their digest.

A save writes its arrays under a new name and then switches the index, so a kill at any moment leaves the
old model or the new one.
"""

import hashlib
import json
import logging
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xorjax import __version__
from xorjax.errors import CheckpointError
from xorjax.store.files import FORMAT_VERSION, check_writable, read_versioned, replacing, write_json

INDEX = "model.json"
_KIND = "xorjax model"
_ARRAYS_NAME = re.compile(r"arrays-[0-9a-f]{8}")


def check_destination(folder: Path) -> str | None:
    """Refuses a place that cannot take a model. Gives the arrays' name if a model is there already."""
    check_writable(folder)
    if not (folder / INDEX).exists():
        return None
    try:
        name = str(read_versioned(folder / INDEX, _KIND).get("arrays"))
    except ValueError as error:
        raise CheckpointError(f"refusing to replace a file: {error}") from None
    return name if _ARRAYS_NAME.fullmatch(name) else None


def save_checkpoint(folder: Path, description: dict[str, Any], arrays: dict[str, Any]) -> None:
    """`arrays` is a tree of NumPy arrays. Other files in the folder are left alone."""
    check_destination(folder)
    with _orbax() as (orbax, scratch):
        orbax.save(scratch, arrays)
        files = _read_files(scratch)

    name = f"arrays-{secrets.token_hex(4)}"
    index = {"kind": _KIND, "format_version": FORMAT_VERSION, "xorjax": __version__, **description, "arrays": name}
    try:
        _write_files(folder / name, files)
        previous = check_destination(folder)
    except (OSError, ValueError):
        shutil.rmtree(folder / name, ignore_errors=True)
        raise
    write_json(folder / INDEX, index | {"digest": _digest(index, files)})
    if previous:
        shutil.rmtree(folder / previous, ignore_errors=True)


def load_checkpoint(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The description and the arrays, once the digest shows that both are as they were saved."""
    if not (folder / INDEX).is_file():
        inside = sorted(str(path.parent) for depth in ("*", "*/*") for path in folder.glob(f"{depth}/{INDEX}"))
        problem = f"it holds no {INDEX}" if folder.exists() else "there is no such folder"
        hint = f". Did you mean {inside[0]}?" if inside else ""
        raise CheckpointError(f"no model at {folder}: {problem}{hint}")
    index = read_versioned(folder / INDEX, _KIND, CheckpointError)
    digest, name = index.pop("digest", None), str(index.get("arrays"))
    try:
        files = _read_files(folder / name) if _ARRAYS_NAME.fullmatch(name) else {}
    except OSError as error:
        raise CheckpointError(f"cannot read the model at {folder}: {error}") from None
    if digest != _digest(index, files):
        raise CheckpointError(f"the model at {folder} is damaged: its files do not match their digest")
    with _orbax() as (orbax, scratch):
        _write_files(scratch, files)
        return index, orbax.load(scratch)


def _read_files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    # File managers drop files of their own into any folder that they show.
    ours = (path for path in paths if not path.name.startswith(".") and path.name.lower() != "desktop.ini")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in ours}


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as file:
            file.write(content)


def _digest(index: dict[str, Any], files: dict[str, bytes]) -> str:
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return "sha256:" + hashlib.sha256(json.dumps([index, hashes], sort_keys=True).encode()).hexdigest()


@contextmanager
def _orbax() -> Iterator[tuple[Any, Path]]:
    """Orbax, and a scratch path for it.

    It never sees the user's path, since it reads `[`, `*` and `?` as a pattern and silently loses data there.
    The root log handler that it adds is removed, since that would disable the caller's `logging.basicConfig`.
    """
    handlers = logging.root.handlers[:]
    try:
        import jax
        from orbax.checkpoint import v1

        context = v1.Context()
        if jax.distributed.is_initialized():
            # Orbax would wait for every process of the cluster to save.
            context.multiprocessing.primary_host = jax.process_index()
            context.multiprocessing.active_processes = {jax.process_index()}
        with tempfile.TemporaryDirectory() as scratch, context:
            yield v1, Path(scratch, "arrays").absolute()
    finally:
        logging.root.handlers[:] = handlers
