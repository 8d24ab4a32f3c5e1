"""What in the user's examples would make the results mislead."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError
from xorjax.tasks.files.columns import Record, Records
from xorjax.tasks.files.doubts import doubt, is_strict
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.scaling import Table

_FEW_ROWS = 20
_FAR = 5
"""A number is suspect if it lies this many times the range of all the others away from them."""
_CODES = [sign * (10**digits - 1) for sign in (1, -1) for digits in range(2, 10)]
"""99, -999 and the like, which often stand for no value."""


def with_outputs(records: list[Record], task: OwnTask, notes: list[str]) -> list[Record]:
    """Refuses the records whose output is empty text, or leaves them out."""
    empty = [record for record in records if record.output == ""]
    if not empty or (task.missing == "keep" and task.name == "pairs"):
        return records
    found = (
        f"{empty[0].place}: the {'output' if task.name == 'pairs' else 'label'} is empty, as in {len(empty):,} row(s)"
    )
    if task.missing != "drop":
        other = ", or missing = 'keep' if the right answer is nothing" if task.name == "pairs" else ""
        doubt(f"{found}. Set missing = 'drop' to leave such rows out{other}")
        return records
    if len(empty) == len(records):
        raise InputError(f"{found}, which are all")
    notes.append(f"{found}. Such rows are dropped")
    return [record for record in records if record.output != ""]


def codes_for_no_value(table: Table) -> NDArray[np.bool_]:
    """Marks the numbers such as -999 that lie further from the rest of their column than its whole range."""
    marks = np.zeros(table.shape, bool)
    for column, values in enumerate(table.T if len(table) >= _FEW_ROWS and is_strict() else ()):
        is_code = np.isin(values, _CODES)
        others = values[~is_code & ~np.isnan(values)]
        if len(others) and (width := np.ptp(others)):
            marks[:, column] = is_code & ((values < others.min() - width) | (values > others.max() + width))
    return marks


def outliers(table: Table, names: Sequence[str], records: Sequence[Record]) -> Iterator[str]:
    """Tells of values that lie far from all others."""
    if len(table) < _FEW_ROWS:
        return
    for name, values in zip(names, table.T, strict=True):
        row = int(np.abs(values - np.median(values)).argmax())
        others = np.delete(values, row)
        if 0 < _FAR * np.ptp(others) < np.abs(others - values[row]).min():
            yield (
                f"{records[row].place}: {name!r} is {values[row]:.12g}, and all the others lie from "
                f"{others.min():.12g} to {others.max():.12g}. It is kept"
            )


def contradictions(records: Records) -> Iterator[str]:
    first: dict[Any, Record] = {}
    clashes: dict[Any, Record] = {}
    for record in (record for split in records.values() for record in split):
        if first.setdefault(record.input, record).output != record.output:
            clashes.setdefault(record.input, record)
    for key, record in list(clashes.items())[:1]:
        yield (
            f"{len(clashes):,} input(s) have contradictory outputs, and all are kept; the first has "
            f"{str(first[key].output)[:40]!r} at {first[key].place} and {str(record.output)[:40]!r} at {record.place}"
        )
