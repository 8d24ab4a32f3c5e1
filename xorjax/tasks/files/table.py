"""Splits delimited text into rows of cells: the one reader of truth tables, own data and files to predict from."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from xorjax.core.errors import InputError, suggestion
from xorjax.tasks.files.doubts import doubt
from xorjax.tasks.files.numbers import is_number
from xorjax.tasks.files.text import MAX_BYTES, MAX_DATA_BYTES, Source

SAMPLE_ROWS = 200
REMARKS = ("note", "notes", "remark", "remarks", "comments")
"""The names of a column that is neither an input nor an output."""
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTING_HINT = "Set quoting = false to keep quotes as text, or quoting = true if they follow CSV's rules"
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
    samples = {each: _split(start, each, trial)[0][:SAMPLE_ROWS] for each in source.keys.delimiter or delimiters}
    scores = {each: fitness(rows) for each, rows in samples.items()}
    delimiter, *rivals = (each for each, score in scores.items() if score == max(scores.values()))
    if source.is_data and scores[delimiter] and delimiter != "\t":
        for rival in rivals:
            if rival != "," or not _are_commas_punctuation(samples[delimiter]):
                doubt(f"{source.name} may be split at {delimiter!r} or at {rival!r}. Set delimiter")
    rows, is_quoted = _split(text, delimiter, source)
    if is_quoted and source.keys.quoting is None:
        _check_joined_rows(text, rows, delimiter, source)
        if delimiter == "\t" and source.is_data:
            _check_needless_quotes(text, source)
    return rows


def _are_commas_punctuation(rows: list[Row]) -> bool:
    """Whether each comma is in a number or before a space."""
    return all(is_number(cell) or not re.search(",(?! )", cell) for _, cells in rows for cell in cells)


def _split(text: str, delimiter: str, source: Source) -> tuple[list[Row], bool]:
    """Splits text at one delimiter, and says whether it has quotes that were read by CSV's rules.

    They are unless `quoting` says otherwise. Between tabs they are often text, so there the file decides.
    """
    quoting = '"' in text and source.keys.quoting is not False
    if quoting and source.keys.quoting is None and delimiter == "\t":
        plain = _parsed(text, delimiter, False, source)
        quoting = any(cell.startswith('"') for _, cells in plain for cell in cells) and _is_quoted(plain)
    return _parsed(text, delimiter, quoting, source), quoting


def _check_joined_rows(text: str, rows: list[Row], delimiter: str, source: Source) -> None:
    """Refuses a quoted value whose lines would be rows without its quotes, as those between two stray quotes are."""
    spans = {line: 1 + sum(cell.count("\n") for cell in cells) for line, cells in rows}
    if max(spans.values(), default=1) == 1:
        return
    lines, width = [""] * source.first_line + text.split("\n"), usual_width(rows)
    whole = [(line, cells) for line, cells in rows if spans[line] == 1]
    ends = {cell for _, cells in whole for cell in (cells[0], cells[-1]) if cell}
    unquoted = [lines[line] for line, _ in whole if '"' not in lines[line]]
    has_spaces = any(f"{delimiter} " in line for line in unquoted[-SAMPLE_ROWS:])
    always_ends_in_a_value = all(cells[-1] for _, cells in whole)

    def is_row(line: str) -> bool:
        cells = [cell.strip() for cell in line.split(delimiter)]
        # A space or the line's end follows each comma in prose, and in most files neither follows a delimiter.
        is_prose = f"{delimiter} " in line and not has_spaces and ends.isdisjoint((cells[0], cells[-1]))
        is_prose |= not cells[-1] and always_ends_in_a_value
        return len(cells) >= width and not is_prose

    for line, cells in rows:
        own = [content for content in lines[line : line + spans[line]] if content.strip()]
        # Only a program that knows CSV's rules doubles the quotes inside a value.
        is_escaped = any('"' in cell and "\n" in cell for cell in cells)
        if len(own) > 1 and not is_escaped and 2 * sum(map(is_row, own)) > len(own):
            doubt(f"{source.at(line)}: a quote joins {len(own):,} lines that may each be a row. {_QUOTING_HINT}")


def _check_needless_quotes(text: str, source: Source) -> None:
    """Refuses quotes between tabs that may be text: a program quotes all its texts, or else those that need it."""
    rows = [(line, [cell for cell in cells if cell]) for line, cells in _parsed(text, "\t", False, source)]
    quoted = [(line, cell) for line, cells in rows for cell in cells if '"' in cell]
    if any(not _QUOTED.fullmatch(cell) or '""' in cell[1:-1] for _, cell in quoted):
        return
    unquoted = [line for line, cells in rows if len(cells) > 1 and not all('"' in c or is_number(c) for c in cells)]
    if unquoted and (needless := [(line, cell) for line, cell in quoted if not re.search("[,;]", cell)]):
        line, cell = needless[0]
        doubt(f"{source.at(line)}: the quotes of {cell[:40]} may be part of its text. {_QUOTING_HINT}")


def _parsed(text: str, delimiter: str, quoting: bool, source: Source) -> list[Row]:
    """The rows as the `csv` module reads them, less the empty lines. In data, a faulty quote is an error."""
    # The limit on an example's length has a better message than the one on a field's size.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DATA_BYTES))
    text = text.replace("\t", " ") if delimiter == " " else text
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
