"""Splits delimited text into rows of cells: the one reader of truth tables, own data and files to predict from."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from xorjax.core.errors import InputError, suggestion
from xorjax.data.text import MAX_BYTES, MAX_DATA_BYTES, Source

SAMPLE_ROWS = 200
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


def _one_or_several(columns: Any) -> Any:
    if columns in ([], ()):
        raise ValueError("should name at least one column")
    return tuple(columns) if isinstance(columns, list) else columns


ColumnKey = str | Annotated[int, Field(ge=1)]
"""A column as a study names it: by its header, or by its number from 1."""
ColumnKeys = Annotated[ColumnKey | tuple[ColumnKey, ...] | None, BeforeValidator(_one_or_several)]


def read_rows(text: str, source: Source, delimiters: str, fitness: Callable[[list[Row]], float]) -> list[Row]:
    """The rows, split at the first of the delimiters that gives the fittest first rows."""
    start, trial = text[:MAX_BYTES], Source(source.name, source.keys)
    scores = {each: fitness(_split(start, each, trial)[:SAMPLE_ROWS]) for each in source.keys.delimiter or delimiters}
    delimiter, *rivals = (each for each, score in scores.items() if score == max(scores.values()))
    if source.is_data and rivals and scores[delimiter] and delimiter != "\t":
        source.warn(f"is split at {delimiter!r}. If {rivals[0]!r} is right, set delimiter")
    return _split(text, delimiter, source)


def _split(text: str, delimiter: str, source: Source) -> list[Row]:
    """Splits text at one delimiter, and warns where its quotes are in doubt.

    Unless `quoting` says, quotes follow CSV's rules. Between tabs they are often text, so there the file decides.
    """
    if source.keys.quoting is not None or '"' not in text:
        return _parsed(text, delimiter, source.keys.quoting is not False, source)
    if delimiter == "\t":
        plain = _parsed(text, delimiter, False, source)
        doubts = [line for line, cells in plain for cell in cells if cell.startswith('"')]
        quoting = bool(doubts) and _is_quoted(plain)
        rows = _parsed(text, delimiter, True, source) if quoting else plain
    else:
        quoting, rows = True, _parsed(text, delimiter, True, source)
        # Two stray quotes make one value of the rows between them.
        doubts = [line for line, row in rows for cell in row if "\n" in cell and (delimiter in cell or len(row) == 1)]
    if doubts and (source.is_data or delimiter != "\t"):
        joined = sum(cell.count("\n") for _, cells in rows for cell in cells)
        outcome = f"lose their quotes and take in {joined:,} more line(s)" if quoting else "keep their quotes as text"
        hint = "Set quoting = false to keep quotes as text, or quoting = true if they follow CSV's rules"
        source.warn(f"has {len(doubts):,} value(s) that {outcome}, from line {doubts[0]}. {hint}")
    return rows


def _parsed(text: str, delimiter: str, quoting: bool, source: Source) -> list[Row]:
    """The rows as the `csv` module reads them, less the empty lines. In data, a faulty quote is an error."""
    # The limit on an example's length has a better message than the one on a field's size.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DATA_BYTES))
    lines = (line.rstrip(" \n") + "\n" for line in io.StringIO(text))
    quote = '"' if quoting else None
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=source.is_data)
    rows, line = [], source.first_line
    try:
        for cells in reader:
            rows.append((line, [cell if "\n" in cell else cell.strip() for cell in cells]))
            line = source.first_line + reader.line_num
    except csv.Error:
        hint = 'Write each quote inside a quoted value as "", or keep all quotes as text with quoting = false'
        raise InputError(f"{source.at(line)}: a quote opens a value but does not end it. {hint}") from None
    # In a single column, an empty value is a whole row.
    return [(line, cells) for line, cells in rows if any(cells) or len(cells) == 1]


def _is_quoted(rows: list[Row]) -> bool:
    """Whether every quote is as CSV writes it, or else a quoted line break or tab explains a row's odd width."""
    if all(_QUOTED.fullmatch(cell) for _, cells in rows for cell in cells if '"' in cell):
        return True
    width = usual_width(rows)
    shapes = ((len(cells), sum(cell.count('"') % 2 for cell in cells)) for _, cells in rows)
    return any((unpaired > 0 and own < width) or (unpaired > 1 and own > width) for own, unpaired in shapes)


def cell_at(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells in the first rows, and more than one if any has more."""
    widths = Counter(len(cells) for _, cells in rows[:SAMPLE_ROWS])
    return max(widths, key=lambda width: (width > 1, widths[width]), default=0)


def check_widths(rows: Sequence[Row], width: int, source: Source) -> None:
    if long := [line for line, cells in rows if any(cells[width:])]:
        raise InputError(f"{source.at(long[0])} has more columns than {width}. Quote its values, or set delimiter")


def named_column(names: Sequence[str], name: str | int, place: str) -> int:
    """The index of the column with that number or that name: as it is spelt, or else in any case."""
    matches = [i for i, own in enumerate(names) if name in (own, i + 1)]
    matches = matches or [i for i, own in enumerate(names) if isinstance(name, str) and folded(own) == folded(name)]
    if not matches:
        raise InputError(f"{place} has no column {name!r}. {suggestion(str(name), names)[:300]}")
    if len(matches) > 1:
        raise InputError(f"{place} has {len(matches)} columns named {name!r}")
    return matches[0]


def folded(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
