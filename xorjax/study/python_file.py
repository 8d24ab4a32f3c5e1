"""Loads the function that `file.py:function` names."""

import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xorjax.errors import InputError, suggestion
from xorjax.study.text import is_file


def named_file(name: str, folder: Path) -> tuple[Path, str] | None:
    if name.endswith(".py"):
        raise InputError(f"{name!r}: name the function too, as in {name}:my_function")
    file, colon, function = name.rpartition(".py:")
    return (folder / Path(f"{file}.py").expanduser(), function) if colon else None


def function_in(path: Path, name: str) -> Callable[..., Any]:
    if not is_file(path):
        raise InputError(f"cannot read {path}: there is no such file")
    # As for a script, so that it can import what lies beside it.
    sys.path.insert(0, folder := str(path.parent.absolute()))
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"{path} failed: {failure(error)}") from error
    finally:
        sys.path.remove(folder)
    functions = {key: value for key, value in names.items() if callable(value) and not key.startswith("__")}
    if name not in functions:
        raise InputError(f"{path} has no function {name!r}. {suggestion(name, functions)}")
    return functions[name]


def failure(error: Exception, function: Callable[..., Any] | None = None) -> str:
    """The error and where it arose: with a `function`, the last line that ran in that function's own file."""
    frames = traceback.extract_tb(error.__traceback__)
    own = getattr(getattr(function, "__code__", None), "co_filename", None)
    frame = next((frame for frame in reversed(frames) if own in (None, frame.filename)), None)
    place = f" ({Path(frame.filename).name}, line {frame.lineno})" if frame and type(error) is not SyntaxError else ""
    message = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {message}{place}"
