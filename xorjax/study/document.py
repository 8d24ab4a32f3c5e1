"""Finds and parses study files, and the `--set` values that override them."""

import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xorjax.core.errors import InputError, suggestion
from xorjax.core.paths import is_file
from xorjax.tasks.files.text import read_text

_PIECES = re.compile(r"""\B"[^"]*"|\B'[^']*'|.""", re.DOTALL)
"""A quoted text, or any one character."""


class Misfit(InputError):
    """A point of a grid whose values do not go together, and which the study leaves out."""


@dataclass(frozen=True)
class Document:
    """A study as written. Its relative paths start from `folder`."""

    name: str
    source: str
    content: dict[str, Any]
    folder: Path = Path()
    encoding: Any = None
    """How a trained model that it goes on from has encoded its data."""
    complete: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Works out the values of one cell from those that are written for it, by dotted key. It may raise `Misfit`."""


def bundled_studies() -> dict[str, Path]:
    in_wheel, in_checkout = Path(__file__).parent / "bundled", Path(__file__).parents[2] / "sweeps"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_document(study: str | os.PathLike[str]) -> Document:
    """The bundled study of that name, or else the TOML file at that path."""
    bundled, source = bundled_studies(), os.fspath(study)
    path = bundled[study] if isinstance(study, str) and study in bundled else Path(source).expanduser()
    if not is_file(path):
        raise InputError(f"{source!r} is neither a file nor a bundled study. {suggestion(path.stem, bundled)}")
    try:
        return Document(path.stem, source, tomllib.loads(read_text(path)), path.parent)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}") from None


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parses `KEY=VALUE` with a TOML value. Quotes and a list's brackets may be left out, as shells eat them."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise InputError(f"--set {text!r}: expected KEY=VALUE, as in --set d_k=2")
    try:
        return key, _parse_value(value)
    except InputError as error:
        raise InputError(
            f"--set {text!r}: {error}. Put each text in double quotes and the whole in single quotes, "
            """as in --set 'frozen=[["q", "k"], ["v"]]'"""
        ) from None


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        pass
    if text in ("True", "False"):
        return text == "True"
    if text != "," and len(items := _items(text)) > 1:
        return list(map(_parse_value, items))
    if text.startswith("[") and text.endswith("]"):
        return [_parse_value(item) for item in _items(text[1:-1]) if item]
    if text.startswith("{") and text.endswith("}"):
        entries = (item.partition("=") for item in _items(text[1:-1]))
        return {name.strip(): _parse_value(value.strip()) for name, _, value in entries}
    try:
        return float(text) if "." in text else text
    except ValueError:
        return text


def _items(text: str) -> list[str]:
    """Cuts at the commas that are outside all brackets and quotes."""
    items, depth = [""], 0
    for piece in _PIECES.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if depth < 0:
            break
        if piece == "," and not depth:
            items.append("")
        else:
            items[-1] += piece
    if depth and "," in text:
        raise InputError("its brackets do not match")
    return [text] if depth else [item.strip() for item in items]
