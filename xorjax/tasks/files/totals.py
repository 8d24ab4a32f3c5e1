"""Finds the rows in which a spreadsheet adds up its data."""

import math
import re
from collections.abc import Sequence

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.files.doubts import doubt, is_strict
from xorjax.tasks.files.numbers import are_mostly_numbers, is_missing, is_number, read_numbers
from xorjax.tasks.files.table import SAMPLE_ROWS, Row, cell_at
from xorjax.tasks.files.text import Source

_NAME = re.compile(r"((\w+ |sub-?)?totals?|sum|count|average|mean|summe|gesamt|totale|totaal|合計|合计|합계|итого) ?:?")
_FEW_ROWS = 5
"""Fewer rows add up to the next one by chance."""


def without_totals(rows: list[Row], output: int, source: Source, choice: str | None) -> list[Row]:
    """Leaves out a row that is named as a total and is one. A row with only one of these signs needs a `choice`."""
    if choice == "keep" or not is_strict():
        return rows
    named = {line: cells for line, cells in rows if _is_named(cells)}
    data = [cells for line, cells in rows if line not in named]
    # A name that many rows have is a value, or a subtotal's.
    sure = {line for line, cells in named.items() if len(named) < _FEW_ROWS and _is_total(cells, data)}
    totals = sure | _subtotals(rows, named) | _odd_last_rows(rows, named, data)
    if len(data) > _FEW_ROWS and _is_unnamed_total(data[-1], data[:-1], output):
        totals.add(max(line for line, _ in rows if line not in named))
    if totals != sure and choice is None:
        hint = "Set totals = 'drop' to leave such rows out, or totals = 'keep' if they are data"
        doubt(f"{source.at(min(totals - sure))} looks like a total of other rows. {hint}")
    if totals:
        source.warn(f"has {len(totals):,} row(s) of totals, from line {min(totals)}. They are skipped")
    return [row for row in rows if row[0] not in totals]


def _is_named(cells: list[str]) -> bool:
    """Whether a row has nothing but a word such as "Total" and numbers."""
    names = [cell for cell in cells if _NAME.fullmatch(cell.lower())]
    return 0 < len(names) < len(cells) and all(cell in names or is_number(cell) or is_missing(cell) for cell in cells)


def _subtotals(rows: list[Row], named: dict[int, list[str]]) -> set[int]:
    """The lines of the named rows that add up the rows since the one before."""
    lines, start = set(), 0
    for index, (line, cells) in enumerate(rows):
        if line in named:
            if "total" in "".join(cells).lower() and _is_total(cells, [own for _, own in rows[start:index]]):
                lines.add(line)
            start = index + 1
    return lines


def _odd_last_rows(rows: list[Row], named: dict[int, list[str]], data: Sequence[list[str]]) -> set[int]:
    """The lines of the named rows at the end, unless they pass for data, as the review "average" may."""
    lines = set()
    for line, cells in reversed(rows):
        if line not in named:
            break
        name = next(cell for cell in cells if _NAME.fullmatch(cell.lower()))
        is_a_value = sum(name in own for own in named.values()) > 1
        others = [(i, cell) for i, cell in enumerate(cells) if cell != name]
        if not is_a_value and not all(any(cell_at(own, i) == cell for own in data) for i, cell in others):
            lines.add(line)
    return lines


def _is_total(cells: list[str], others: Sequence[list[str]]) -> bool:
    # A spreadsheet saves its numbers as it shows them, rounded.
    return any(_adds_up(cells, others, column, tolerance=1e-3) for column in range(len(cells)))


def _is_unnamed_total(cells: list[str], others: Sequence[list[str]], output: int) -> bool:
    # Whole numbers must add up exactly, since a power of two is within 1 of the sum of those before it.
    return _adds_up(cells, others, output, tolerance=1e-15 if cell_at(cells, output).isdigit() else 1e-6)


def _adds_up(cells: list[str], others: Sequence[list[str]], column: int, tolerance: float) -> bool:
    """Whether a row has the sum of the others' numbers in this column, or the count of their texts."""
    cell = cell_at(cells, column)
    if len(others) < 2 or not is_number(cell):
        return False
    above = [cell_at(own, column) for own in others]
    if not are_mostly_numbers(above[:SAMPLE_ROWS]):
        return cell == str(len(above))
    try:
        numbers = read_numbers({"": [*above, cell]}, str)[:, 0]
    except InputError:
        return False
    terms, total = numbers[:-1], numbers[-1]
    # Whole numbers around 0 add up to another by chance.
    stands_out = total not in terms and (total % 1 or abs(total) > np.nanmax(np.abs(terms)))
    return bool(stands_out) and math.isclose(total, np.nansum(terms), rel_tol=tolerance)
