"""Reads the examples that a Python caller holds, and the rows of numbers that one asks a regression about."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.examples import Input, as_rows, as_tokens, checked_example
from xorjax.tasks.files.columns import Record
from xorjax.tasks.files.numbers import is_number, read_full_rows
from xorjax.tasks.files.table import column_index
from xorjax.tasks.scaling import Mark, Table
from xorjax.tasks.settings import MAX_LISTED


@dataclass(frozen=True, eq=False)
class InMemory:
    """Examples given from Python. In a study, this takes the place of the task's name."""

    records: tuple[Record, ...] = field(repr=False)
    __name__: str
    columns: tuple[str, ...] = ()
    """These name a regression's numeric inputs, of which each record holds the cells."""
    output: str = "y"


def in_memory(X: Any, y: Any, name: str | None) -> InMemory:
    """Outputs that are lists make the task "pairs", fractions make it "regression", and others are labels.

    `name` overrules that.
    """
    if name not in (None, "classification", "regression", "pairs"):
        raise InputError(f"task = {name!r}: with (X, y), choose 'classification', 'regression' or 'pairs'")
    if not all(isinstance(side, Iterable) and not isinstance(side, str) for side in (X, y)):
        raise InputError("X and y must be lists, with an entry for each example")
    inputs, outputs = as_rows(X), as_rows(y)
    if name != "pairs" and getattr(y, "shape", ())[1:] == (1,):
        outputs = np.ravel(y).tolist()
    if len(inputs) != len(outputs) or not inputs:
        raise InputError(f"X has {len(inputs):,} entries and y has {len(outputs):,}; they need the same, above 0")
    if len(inputs) > MAX_LISTED:
        raise InputError(f"X has {len(inputs):,} entries, past the limit of {MAX_LISTED:,}")
    if name == "regression" or (name is None and are_amounts(outputs)):
        return _regression(X, inputs, outputs, getattr(y, "name", None))
    if name is None and _may_be_whole_amounts(outputs):
        raise InputError("y may hold amounts or labels. Say which: config={'task': 'regression'} or 'classification'")
    name = name or ("pairs" if hasattr(outputs[0], "__len__") and not isinstance(outputs[0], str) else "classification")
    records = []
    for index, (x, output) in enumerate(zip(inputs, outputs, strict=True)):
        try:
            records.append(Record("X", index, _sequence(x), _sequence(output) if name == "pairs" else _label(output)))
        except InputError as error:
            raise InputError(f"example {index} of X and y: {error}") from None
    return InMemory(tuple(records), name)


def _sequence(value: Any) -> str | Input:
    return str(value) if isinstance(value, str) else as_tokens(value)


def _label(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)
    _, label = checked_example(((), int(value) if isinstance(value, float) and value.is_integer() else value))
    if isinstance(label, tuple):
        raise InputError("a label must be text or a whole number, not a list")
    return label


def _distinct_numbers(values: Iterable[Any]) -> set[float]:
    return {float(value) for value in values if isinstance(value, Real) and math.isfinite(value)}


def are_amounts(outputs: Iterable[Any]) -> bool:
    """Whether there are fractions, and more values than labels with a slip among them would have."""
    numbers = _distinct_numbers(outputs)
    return len(numbers) > 3 and any(number % 1 for number in numbers)


def _may_be_whole_amounts(outputs: list[Any]) -> bool:
    """Whether there are many numbers, which hardly repeat or are too scattered to number classes."""
    numbers = _distinct_numbers(outputs)
    return len(numbers) > 10 and (2 * len(numbers) > len(outputs) or max(numbers) - min(numbers) > 2 * len(numbers))


def _as_cells(row: Any) -> tuple[str, ...]:
    """Writes a number, or a row of them, as a file would hold it. So one reader checks them all."""
    row = row.tolist() if hasattr(row, "tolist") else row
    values = row if isinstance(row, list | tuple) else [row]
    return tuple(str(int(value) if isinstance(value, bool | np.bool_) else value) for value in values)


def _regression(X: Any, inputs: list[Any], outputs: list[Any], output_name: Any) -> InMemory:
    """A frame, or rows of one length without text, are numeric columns. Other inputs are text or tokens."""
    targets = list(map(_as_cells, outputs))
    if several := [index for index, cells in enumerate(targets) if len(cells) != 1]:
        raise InputError(f"example {several[0]} of X and y: a regression predicts one number for each input")
    heads = list(getattr(X, "columns", ()))
    rows: list[Any] = [row if isinstance(row, Sized) else [row] for row in inputs]
    has_text = any(isinstance(row, str) or any(isinstance(item, str) for item in row) for row in rows)
    is_table = len(heads) > 1 or (not has_text and len(set(map(len, rows))) == 1 and len(rows[0]) > 0)

    def record(index: int) -> Record:
        try:
            given = _as_cells(inputs[index]) if is_table else _sequence(inputs[index])
        except InputError as error:
            raise InputError(f"example {index} of X and y: {error}; rows of numbers need one length") from None
        return Record("X", index, given, targets[index][0])

    are_named = heads and all(isinstance(head, str) for head in heads) and len(set(heads)) == len(heads)
    columns = (tuple(heads) if are_named else tuple(f"x{i + 1}" for i in range(len(rows[0])))) if is_table else ()
    output = output_name if isinstance(output_name, str) and output_name not in columns else "y"
    records = tuple(map(record, range(len(inputs))))
    return InMemory(records, "regression", columns, f"{output}'" if output in columns else output)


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
    if heads := _column_keys(getattr(X, "columns", ()), names):
        X = np.asarray(X, object)[:, [column_index(heads, name, "X") for name in names]]
    rows = list(np.asarray(X) if hasattr(X, "__array__") else X)
    cells = [_row_cells(row, names, f"input {number}") for number, row in enumerate(rows, first)]
    is_typed = all(isinstance(row, str) and "=" not in row for row in rows)
    usual = (trained or ".") if is_typed else "."
    return read_full_rows(cells, names, lambda index: f"input {index + first}", decimal, usual)


def _column_keys(keys: Iterable[Any], names: Sequence[str]) -> list[str]:
    """Gives the keys by which to pick a frame's or a dict's values, or none if either side numbers its columns."""
    heads = [str(key) for key in keys] if any(isinstance(key, str) for key in keys) else []
    is_counted = all(re.fullmatch(r"(x|column )\d+", name) and name not in heads for name in names)
    return [] if is_counted else heads


def _row_cells(row: Any, names: Sequence[str], place: str) -> Sequence[str]:
    if hasattr(row, "keys"):
        keys, values = list(row.keys()), [value for _, value in row.items()]
        heads = _column_keys(keys, names)
        row = [values[column_index(heads, name, place)] for name in names] if heads else values
    cells = _split_row(row, names) if isinstance(row, str) else _as_cells(row)
    if len(cells) != len(names):
        wanted = ", ".join(names)[:300]
        raise InputError(f"{place} has {len(cells):,} value(s), but the model takes {len(names):,}: {wanted}")
    return cells


def _split_row(text: str, names: Sequence[str]) -> Sequence[str]:
    """Cuts a row that is written with its names, or at whichever delimiter gives a cell for each name."""
    before, *parts = re.split(rf"(?:^|,)\s*({'|'.join(map(re.escape, names))})\s*=", text)
    if not before and sorted(parts[::2]) == sorted(names):
        named = dict(zip(parts[::2], parts[1::2], strict=True))
        return [named[name].strip() for name in names]
    ways = [text.split(delimiter) for delimiter in (";", "\t", ",", None)]
    fitting = [cells for cells in ways if len(cells) == len(names)]
    best = max(fitting, key=lambda cells: sum(map(is_number, cells))) if fitting else max(ways, key=len)
    return [cell.strip() for cell in best]
