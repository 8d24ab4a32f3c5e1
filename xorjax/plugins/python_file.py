"""Loads the function that `file.py:function` names."""

import inspect
import os
import runpy
import sysconfig
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from xorjax.core.config import digest
from xorjax.core.errors import InputError, suggestion
from xorjax.core.paths import is_file
from xorjax.plugins.helper_modules import HelperModules, is_installed

_NOT_THE_USERS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep, "<frozen ")


def named_file(name: str, folder: Path) -> tuple[Path, str] | None:
    """Splits `file.py:function` into the path and the function's name. Any other name gives None."""
    if name.endswith(".py"):
        raise InputError(f"{name!r}: name the function too, as in {name}:my_function")
    file, colon, function = name.rpartition(".py:")
    return (folder / Path(f"{file}.py").expanduser(), function) if colon else None


def function_in(path: Path, name: str) -> Callable[..., Any]:
    """Runs the file, and gives its function or class of that name. Like a script, it can import what lies beside it."""
    if not is_file(path):
        raise InputError(f"cannot read {path}: there is no such file")
    helpers = HelperModules(path.parent.absolute())
    try:
        with helpers.in_use():
            names = runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"{path} failed: {failure(error)}") from error
    functions = {key: value for key, value in names.items() if callable(value) and not key.startswith("__")}
    if name not in functions:
        raise InputError(f"{path} has no function {name!r}. {suggestion(name, functions)}")
    return functions[name] if inspect.isclass(functions[name]) else helpers.lent_to(functions[name])


def failure(error: Exception, function: Callable[..., Any] | None = None) -> str:
    """Describes an error, and names the last line of the user's own that ran, or else where `function` is written."""
    frames, code = traceback.extract_tb(error.__traceback__), _code_of(function)
    own = [frame for frame in frames if _is_the_users(frame.filename) or (code and frame.filename == code.co_filename)]
    place = _place(own[-1].filename, own[-1].lineno) if own else definition(function)
    message = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {message}{'' if isinstance(error, SyntaxError) else place}"


def _is_the_users(file: str) -> bool:
    return not (is_installed(file) or file.startswith(_NOT_THE_USERS))


def definition(function: Callable[..., Any] | None) -> str:
    """Says where a function, or a class's call, is written, as in " (mine.py, line 3)"."""
    code = _code_of(function)
    return _place(code.co_filename, code.co_firstlineno) if code else ""


def _code_of(function: Any) -> CodeType | None:
    function = function.func if isinstance(function, partial) else function
    function = function.__call__ if inspect.isclass(function) else function
    return getattr(function and inspect.unwrap(function), "__code__", None)


def _place(file: str, line: int | None) -> str:
    return f" ({Path(file).name}, line {line})"


def file_digest(path: Path) -> str:
    """Identifies a source file, whatever its line ends."""
    return digest(path.read_bytes().replace(b"\r\n", b"\n").hex())
