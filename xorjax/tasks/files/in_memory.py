"""Examples that a Python caller holds."""

import math
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.examples import as_rows, as_tokens, checked_example
from xorjax.tasks.files.columns import Record
from xorjax.tasks.settings import MAX_LISTED


@dataclass(frozen=True, eq=False)
class InMemory:
    """Examples given from Python. In a study, this takes the place of the task's name."""

    records: tuple[Record, ...] = field(repr=False)
    __name__: str
    columns: tuple[str, ...] = ()
    """The names of a regression's numeric inputs, of which each record holds the cells."""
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

    def record(index: int) -> Record:
        left, right = (str(side) if isinstance(side, str) else side for side in (inputs[index], outputs[index]))
        try:
            left = left if isinstance(left, str) else as_tokens(left)
            if name == "pairs":
                return Record("X", index, left, right if isinstance(right, str) else as_tokens(right))
            is_whole = isinstance(right, float) and right.is_integer()
            if isinstance(label := checked_example(((), int(right) if is_whole else right))[1], tuple):
                raise InputError("a label must be text or a whole number, not a list")
        except InputError as error:
            raise InputError(f"example {index} of X and y: {error}") from None
        return Record("X", index, left, label)

    return InMemory(tuple(map(record, range(len(inputs)))), name)


def are_amounts(outputs: Iterable[Any]) -> bool:
    """Whether there are fractions, and more values than labels with a slip among them would have."""
    numbers = {float(output) for output in outputs if isinstance(output, Real) and math.isfinite(output)}
    return len(numbers) > 3 and any(number % 1 for number in numbers)


def _may_be_whole_amounts(outputs: list[Any]) -> bool:
    """Whether there are many numbers, which hardly repeat or are too scattered to number classes."""
    numbers = {float(output) for output in outputs if isinstance(output, Real) and math.isfinite(output)}
    return len(numbers) > 10 and (2 * len(numbers) > len(outputs) or max(numbers) - min(numbers) > 2 * len(numbers))


def cells_of(row: Any) -> tuple[str, ...]:
    """Writes a number, or a row of them, as a file would hold it. So one reader checks them all."""
    row = row.tolist() if hasattr(row, "tolist") else row
    values = row if isinstance(row, list | tuple) else [row]
    return tuple(str(int(value) if isinstance(value, bool | np.bool_) else value) for value in values)


def _regression(X: Any, inputs: list[Any], outputs: list[Any], output_name: Any) -> InMemory:
    """A frame, or rows of one length without text, are numeric columns. Other inputs are text or tokens."""
    targets = list(map(cells_of, outputs))
    if several := [index for index, cells in enumerate(targets) if len(cells) != 1]:
        raise InputError(f"example {several[0]} of X and y: a regression predicts one number for each input")
    heads = list(getattr(X, "columns", ()))
    rows: list[Any] = [row if isinstance(row, Sized) else [row] for row in inputs]
    has_text = any(isinstance(row, str) or any(isinstance(item, str) for item in row) for row in rows)
    is_table = len(heads) > 1 or (not has_text and len(set(map(len, rows))) == 1 and len(rows[0]) > 0)

    def record(index: int) -> Record:
        row = inputs[index]
        try:
            given = cells_of(row) if is_table else str(row) if isinstance(row, str) else as_tokens(row)
        except InputError as error:
            raise InputError(f"example {index} of X and y: {error}; rows of numbers need one length") from None
        return Record("X", index, given, targets[index][0])

    are_named = heads and all(isinstance(head, str) for head in heads) and len(set(heads)) == len(heads)
    columns = (tuple(heads) if are_named else tuple(f"x{i + 1}" for i in range(len(rows[0])))) if is_table else ()
    output = output_name if isinstance(output_name, str) and output_name not in columns else "y"
    records = tuple(map(record, range(len(inputs))))
    return InMemory(records, "regression", columns, output + "'" * (output in columns))
