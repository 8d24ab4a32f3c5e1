"""Turns a tree of arrays into the files of an Orbax checkpoint, in memory, and back."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xorjax.store.files import replacing

Files = dict[str, bytes]


def to_files(arrays: dict[str, Any]) -> Files:
    return dict(_alone(_save, arrays))


def from_files(files: Files) -> dict[str, Any]:
    return dict(_alone(_load, files))


def read_files(folder: Path) -> Files:
    paths = (path for path in folder.rglob("*") if path.is_file())
    # File managers drop files of their own into any folder that they show.
    ours = (path for path in paths if not path.name.startswith(".") and path.name.lower() != "desktop.ini")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in ours}


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as file:
            file.write(content)


def _save(arrays: dict[str, Any]) -> Files:
    with _orbax() as (orbax, scratch):
        orbax.save(scratch, arrays)
        # Its note of success names the scratch path, which means nothing to whoever gets the checkpoint.
        files = read_files(scratch).items()
        return {
            name: text.replace(bytes(scratch), b"arrays") if name.endswith(".txt") else text for name, text in files
        }


def _load(files: Files) -> Any:
    with _orbax() as (orbax, scratch):
        write_files(scratch, files)
        return orbax.load(scratch)


def _alone(function: Callable[[Any], Any], argument: Any) -> Any:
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
    """Orbax, and a scratch path for it.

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
