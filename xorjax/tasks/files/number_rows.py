"""Reads the rows of numbers that a trained regression is asked about: from Python, from arguments or from a file."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.files.delimited import delimited_numbers, has_semicolons
from xorjax.tasks.files.in_memory import cells_of
from xorjax.tasks.files.numbers import Mark, Place, is_number, read_numbers
from xorjax.tasks.files.records import JSON_SUFFIXES, json_rows
from xorjax.tasks.files.table import named_column
from xorjax.tasks.files.text import Source
from xorjax.tasks.scaling import Table


def row_text(names: Sequence[str], values: Iterable[float]) -> str:
    """Writes a row as in "age=59, bmi=32.1", which `given_table` reads back."""
    return ", ".join(f"{name}={repr(value).removesuffix('.0')}" for name, value in zip(names, values, strict=True))


def given_table(X: Any, names: Sequence[str], decimal: Mark | None, trained: Mark | None, first: int = 1) -> Table:
    """Reads a frame or dicts by the names of the columns, and other rows in their order. A row may be one text.

    `decimal` is the mark that the user has given, and `trained` the one that the training data had. Messages
    number the rows from `first`.
    """
    if isinstance(X, str | Mapping) or not isinstance(X, Iterable):
        raise InputError("X must be a list of rows; for one row, write [row]")
    if heads := _heads(getattr(X, "columns", ()), names):
        X = np.asarray(X, object)[:, [named_column(heads, name, "X") for name in names]]
    rows = list(np.asarray(X) if hasattr(X, "__array__") else X)
    cells = [_row_cells(row, names, f"input {number}") for number, row in enumerate(rows, first)]
    is_typed = all(isinstance(row, str) and "=" not in row for row in rows)
    usual = (trained or ".") if is_typed else "."
    return _table(cells, names, lambda index: f"input {index + first}", decimal, usual)


def file_table(
    text: str,
    source: Source,
    names: Sequence[str],
    columns: Sequence[str | int],
    decimal: Mark | None,
    trained: Mark | None,
) -> Table:
    """Reads a file's rows. `columns` are training's, by name or by number."""
    if not text.strip(' \t\n,;|"'):
        rows = []
    elif Path(source.name).suffix.lower() in JSON_SUFFIXES or text.lstrip("[ \n").startswith("{"):
        rows = json_rows(text, source, lambda keys, place, _: [named_column(keys, own, place) for own in columns])
    else:
        rows = delimited_numbers(text, source, columns)
    usual = trained if trained == "," else None if has_semicolons(text, rows) else "."
    return _table([cells for _, cells in rows], names, lambda index: source.at(rows[index][0]), decimal, usual)


def _heads(keys: Iterable[Any], names: Sequence[str]) -> list[str]:
    """The names by which to pick a frame's or a dict's values, or none if either side only numbers its columns."""
    heads = [str(key) for key in keys] if any(isinstance(key, str) for key in keys) else []
    is_counted = all(re.fullmatch(r"(x|column )\d+", name) and name not in heads for name in names)
    return [] if is_counted else heads


def _row_cells(row: Any, names: Sequence[str], place: str) -> Sequence[str]:
    if hasattr(row, "keys"):
        keys, values = list(row.keys()), [value for _, value in row.items()]
        heads = _heads(keys, names)
        row = [values[named_column(heads, name, place)] for name in names] if heads else values
    cells = _split(row, names) if isinstance(row, str) else cells_of(row)
    if len(cells) != len(names):
        wanted = ", ".join(names)[:300]
        raise InputError(f"{place} has {len(cells):,} value(s), but the model takes {len(names):,}: {wanted}")
    return cells


def _split(text: str, names: Sequence[str]) -> Sequence[str]:
    """Cuts a row that is written with its names, or at whichever delimiter gives a cell for each name."""
    before, *parts = re.split(rf"(?:^|,)\s*({'|'.join(map(re.escape, names))})\s*=", text)
    if not before and sorted(parts[::2]) == sorted(names):
        named = dict(zip(parts[::2], parts[1::2], strict=True))
        return [named[name].strip() for name in names]
    ways = [text.split(delimiter) for delimiter in (";", "\t", ",", None)]
    fitting = [cells for cells in ways if len(cells) == len(names)]
    best = max(fitting, key=lambda cells: sum(map(is_number, cells))) if fitting else max(ways, key=len)
    return [cell.strip() for cell in best]


def _table(
    rows: Sequence[Sequence[str]], names: Sequence[str], place: Place, decimal: Mark | None, usual: Mark | None
) -> Table:
    table = read_numbers({name: [row[i] for row in rows] for i, name in enumerate(names)}, place, decimal, usual)
    for row, column in np.argwhere(np.isnan(table))[:1]:
        raise InputError(f"{place(row)}: {names[column]!r} is {rows[row][column]!r}, and the model needs a number")
    return table
