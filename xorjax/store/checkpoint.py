"""Checkpoints: arrays saved by Orbax, and a JSON index that describes them and holds their digest.

A save writes its arrays under a new name and then switches the index, so a kill at any moment leaves the
old model or the new one.
"""

import hashlib
import json
import logging
import os
import pickle
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xorjax import __version__
from xorjax.core.errors import CheckpointError
from xorjax.core.progress import Progress
from xorjax.store.files import FORMAT_VERSION, check_writable, read_versioned, replacing, set_aside, write_json

INDEX = "model.json"
_KIND = "xorjax model"
_ARRAYS_NAME = re.compile(r"arrays-[0-9a-f]{8}")

FileBytes = dict[str, bytes]
"""The content of each file in a folder, by its path there."""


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
    files, previous = _outside_cluster(_orbax_save, arrays), None
    try:
        previous = _verified(folder)[0]["arrays"] if (folder / INDEX).exists() else None
    except CheckpointError:
        place = set_aside(folder, checkpoint_paths(folder))
        Progress(quiet=True).warn(f"the model at {folder} was edited or damaged, and is set aside in {place}")

    name = f"arrays-{secrets.token_hex(4)}"
    index = {"kind": _KIND, "format_version": FORMAT_VERSION, "xorjax": __version__, **description, "arrays": name}
    try:
        _write_files(folder / name, files)
        write_json(folder / INDEX, index | {"digest": _digest(index, files)})
    except OSError:
        shutil.rmtree(folder / name, ignore_errors=True)
        raise
    if previous:
        shutil.rmtree(folder / previous, ignore_errors=True)


def load_checkpoint(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives the description and the arrays, once the digest shows that both are as they were saved."""
    if folder.is_file():
        raise CheckpointError(f"no model at {folder}: it is a file, and a saved model is the folder of a {INDEX}")
    if not (folder / INDEX).is_file():
        inside = sorted(str(path.parent) for depth in ("*", "*/*") for path in folder.glob(f"{depth}/{INDEX}"))
        problem = f"it holds no {INDEX}" if folder.exists() else "there is no such folder"
        hint = f". Did you mean {inside[0]}?" if inside else ""
        raise CheckpointError(f"no model at {folder}: {problem}{hint}")
    index, files = _verified(folder)
    return index, _outside_cluster(_orbax_load, files)


def _verified(folder: Path) -> tuple[dict[str, Any], FileBytes]:
    index = read_versioned(folder / INDEX, _KIND, CheckpointError)
    digest, name = index.pop("digest", None), str(index.get("arrays"))
    try:
        files = read_files(folder / name) if _ARRAYS_NAME.fullmatch(name) else {}
    except OSError as error:
        raise CheckpointError(f"cannot read the model at {folder}: {error}") from None
    if digest != _digest(index, files):
        raise CheckpointError(f"the model at {folder} is damaged: its files do not match their digest")
    return index, files


def _digest(index: dict[str, Any], files: FileBytes) -> str:
    return "sha256:" + hashlib.sha256(json.dumps([index, file_hashes(files)], sort_keys=True).encode()).hexdigest()


def file_hashes(files: FileBytes) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def read_files(folder: Path) -> FileBytes:
    paths = (path for path in folder.rglob("*") if path.is_file())
    # File managers drop files of their own into any folder that they show.
    ours = (path for path in paths if not path.name.startswith(".") and path.name.lower() != "desktop.ini")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in ours}


def _write_files(folder: Path, files: FileBytes) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as file:
            file.write(content)


def _orbax_save(arrays: dict[str, Any]) -> FileBytes:
    with _orbax() as (orbax, scratch):
        orbax.save(scratch, arrays)
        # Its note of success names the scratch path, which means nothing to whoever gets the checkpoint.
        files = read_files(scratch).items()
        return {
            name: text.replace(bytes(scratch), b"arrays") if name.endswith(".txt") else text for name, text in files
        }


def _orbax_load(files: FileBytes) -> Any:
    with _orbax() as (orbax, scratch):
        _write_files(scratch, files)
        return orbax.load(scratch)


def _outside_cluster(function: Callable[[Any], Any], argument: Any) -> Any:
    """Calls a function, in a process of its own if this is a cluster. There Orbax would wait for all the others."""
    import jax

    if not jax.distributed.is_initialized():
        return function(argument)
    script = "import pickle, sys; f, x = pickle.load(sys.stdin.buffer); pickle.dump(f(x), sys.stdout.buffer)"
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    request = pickle.dumps((function, argument))
    done = subprocess.run(
        [sys.executable, "-c", script], input=request, capture_output=True, env=variables, check=False
    )
    if done.returncode:
        raise OSError(f"Orbax failed: {done.stderr.decode(errors='replace')[-500:]}")
    return pickle.loads(done.stdout)


@contextmanager
def _orbax() -> Iterator[tuple[Any, Path]]:
    """Yields Orbax, and a scratch path for it.

    It never sees the user's path, since it reads `[`, `*` and `?` as a pattern and silently loses data there.
    The root log handler that it adds is removed, since that would disable the caller's `logging.basicConfig`.
    """
    handlers = logging.root.handlers[:]
    try:
        from orbax.checkpoint import v1

        with tempfile.TemporaryDirectory() as scratch:
            yield v1, Path(scratch, "arrays").absolute()
    finally:
        logging.root.handlers[:] = handlers
