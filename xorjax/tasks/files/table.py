"""The one reader of delimited tables: truth tables, own data, inputs to predict from, and runs to compare."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from xorjax.core.errors import InputError, suggestion
from xorjax.tasks.files.numbers import is_number
from xorjax.tasks.files.text import IS_LENIENT, MAX_BYTES, MAX_DATA_BYTES, Source, refuse_guess
from xorjax.tasks.scaling import Mark

SAMPLE_ROWS = 200
REMARKS = ("note", "notes", "remark", "remarks", "comments")
"""These name a column that is neither an input nor an output."""
ONE_COLUMN = "\x1f"
"""No text holds this delimiter, so it leaves each line whole."""
DELIMITERS = ONE_COLUMN + "\t;|,"
"""Of two that split a file equally well, the first is preferred: text holds commas most often."""
_TITLE_ROWS = 10
_MARKUP = re.compile(r"(:?---+:?|sep=.?|```\w*)?")  # the rule under a Markdown header, Excel's `sep=;`, a code fence
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTING_HINT = "Set quoting = false to keep quotes as text, or quoting = true if they follow CSV's rules"

Row = tuple[int, list[str]]
"""A row is the line on which it starts, and its cells."""
HeaderScore = Callable[[list[str]], int]
"""Scores a row by the columns that it names: 0 for none, 1 if that may be chance, and more if it is the header."""
HeaderGuess = Callable[[list[Row], int], tuple[int, bool]]
"""Takes the rows and the index of the first full one. Says where the table starts, and whether with a header."""


def _one_or_several(columns: Any) -> Any:
    if columns in ([], ()):
        raise ValueError("should name at least one column")
    return tuple(columns) if isinstance(columns, list) else columns


ColumnKey = str | Annotated[int, Field(ge=1)]
"""A study names a column by its header, or by its number from 1."""
ColumnKeys = Annotated[ColumnKey | tuple[ColumnKey, ...] | None, BeforeValidator(_one_or_several)]


@dataclass(frozen=True)
class TextTable:
    """The cells of a table, all as text."""

    source: Source
    first: Row
    """This is the header, or without one the first of the `rows`."""
    rows: list[Row]
    has_header: bool = True
    titles: Sequence[Row] = ()
    usual_mark: Mark | None = "."
    """Where no number shows the decimal mark, this is assumed. Between semicolons, 1.234 may be a whole number."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """These columns cannot be picked, for these reasons."""

    @property
    def place(self) -> str:
        return self.source.at(self.first[0])

    @cached_property
    def names(self) -> list[str]:
        """Without a header, the columns that hold anything are numbered."""
        if self.has_header:
            return self.first[1]
        return [f"column {i + 1}" if any(self.column(i)) else "" for i in range(len(self.first[1]))]

    def column(self, index: int, limit: int | None = None) -> list[str]:
        return [cell_at(cells, index) for _, cells in self.rows[:limit]]

    def pick(self, columns: Sequence[int]) -> list[Row]:
        """Gives the rows with these columns alone."""
        if faults := [self.faults[column] for column in columns if column in self.faults]:
            raise InputError(faults[0])
        self.check_short_rows(columns, SAMPLE_ROWS)
        return [(line, [cells[column] for column in columns]) for line, cells in self.rows]

    def check_short_rows(self, needed: Sequence[int] = (), limit: int | None = None) -> None:
        """Refuses a row that ends before a needed column, or before one that most rows fill: its values may shift."""
        sample = self.rows[:limit]
        filled = Counter(i for _, cells in sample for i, cell in enumerate(cells) if cell)
        last = max([0, *needed, *(i for i, count in filled.items() if 2 * count > len(sample))])
        if short := [line for line, cells in self.rows if len(cells) <= last]:
            raise InputError(f"{self.source.at(short[0])} ends before its column {self.names[last]!r}")


def read_table(
    text: str,
    source: Source,
    score: HeaderScore,
    guess: HeaderGuess,
    delimiters: str = DELIMITERS,
    title_rows: int = _TITLE_ROWS,
) -> TextTable:
    """Reads a table whose values may be any text."""

    def fitness(rows: list[Row]) -> float:
        """A header counts most, and then the share of the rows that are split alike."""
        widths, width = [len(cells) for _, cells in rows], usual_width(rows)
        alike = widths.count(width) / len(rows) if width > 1 else 0
        header_score = max((score(cells) for _, cells in rows[:title_rows]), default=0)
        if header_score and alike > 0.3:
            return 1 + alike
        return alike if widths.count(1) <= len(rows) / 2 or header_score > 1 else 0

    rows, delimiter = split_rows(text, source, delimiters, fitness)
    if usual_width(rows) > 1:
        markup = [line for line, cells in rows if all(map(_MARKUP.fullmatch, cells))]
        rows = drop_rows(rows, markup, "of markup", source) or rows
    table = find_table(rows, source, score, guess, title_rows)
    return replace(table, usual_mark=None) if delimiter == ";" else table


def find_table(
    rows: list[Row], source: Source, score: HeaderScore, guess: HeaderGuess, title_rows: int = _TITLE_ROWS
) -> TextTable:
    """Parts rows into titles, a header and data.

    The header is the row near the top that names the wanted columns best. If none surely does, the values decide, and
    only the caller's `guess` knows what they should be.
    """
    top = [cells for _, cells in rows[: title_rows if source.keys.skip_rows is None else 1]]
    scores = list(map(score, top))
    if max(scores, default=0) > 1:
        start, has_header = scores.index(max(scores)), True
    else:
        width = usual_width(rows)
        full_rows = (i for i, cells in enumerate(top) if len(cells) >= width and sum(map(bool, cells)) > 1)
        start, has_header = guess(rows, next(full_rows, 0))
    first, body = rows[start][1], rows[start + has_header :]
    if long := [line for line, cells in body if any(cells[len(first) :])]:
        raise InputError(f"{source.at(long[0])} has more columns than {len(first)}. Quote its values, or set delimiter")
    if has_header and len(first) > 1:
        # Two appended exports repeat their header.
        spelling = str if IS_LENIENT.get() else folded
        header = list(map(spelling, first))
        again = [line for line, row in body if spelling(row[0]) == header[0] and list(map(spelling, row)) == header]
        body = drop_rows(body, again, "with the header again", source)
    return TextTable(source, rows[start], body, has_header, titles=rows[:start])


def drop_rows(rows: list[Row], lines: Iterable[int], description: str, source: Source) -> list[Row]:
    """Leaves out the rows on these lines, with a warning."""
    if skipped := set(lines):
        source.warn(f"has {len(skipped):,} row(s) {description}, from line {min(skipped)}. They are skipped")
    return [row for row in rows if row[0] not in skipped]


def split_rows(
    text: str, source: Source, delimiters: str, fitness: Callable[[list[Row]], float]
) -> tuple[list[Row], str]:
    """Splits text at the first of the delimiters that gives the fittest rows, and says which that is."""
    start, trial = text[:MAX_BYTES], Source(source.name, source.keys)
    samples = {each: _split(start, each, trial)[0][:SAMPLE_ROWS] for each in source.keys.delimiter or delimiters}
    scores = {each: fitness(rows) for each, rows in samples.items()}
    delimiter, *rivals = (each for each, score in scores.items() if score == max(scores.values()))
    # A comma in a number or before a space is punctuation.
    if all(is_number(cell) or not re.search(",(?! )", cell) for _, cells in samples[delimiter] for cell in cells):
        rivals = [rival for rival in rivals if rival != ","]
    if rivals and source.is_data and scores[delimiter] and delimiter != "\t":
        refuse_guess(f"{source.name} may be split at {delimiter!r} or at {rivals[0]!r}. Set delimiter")
    rows, is_quoted = _split(text, delimiter, source)
    if is_quoted and source.keys.quoting is None:
        _check_joined_rows(text, rows, delimiter, source)
        if delimiter == "\t" and source.is_data:
            _check_needless_quotes(text, source)
    return rows, delimiter


def _split(text: str, delimiter: str, source: Source) -> tuple[list[Row], bool]:
    """Splits text at one delimiter, and says whether it has quotes that were read by CSV's rules.

    They are unless `quoting` says otherwise. Between tabs they are often text, so there the file decides.
    """
    quoting = '"' in text and source.keys.quoting is not False
    if quoting and source.keys.quoting is None and delimiter == "\t":
        quoting = _follows_csv_quoting(_parse(text, delimiter, False, source))
    return _parse(text, delimiter, quoting, source), quoting


def _parse(text: str, delimiter: str, quoting: bool, source: Source) -> list[Row]:
    """Gives the rows as the `csv` module reads them, less the empty ones. In data, a faulty quote is an error."""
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


def _follows_csv_quoting(rows: list[Row]) -> bool:
    """Whether every quote is as CSV writes it, or else a quoted line break or tab explains a row's odd width."""
    quoted = [cell for _, cells in rows for cell in cells if '"' in cell]
    if not any(cell.startswith('"') for cell in quoted):
        return False
    usual = usual_width(rows)
    shapes = ((len(cells), sum(cell.count('"') % 2 for cell in cells)) for _, cells in rows)
    is_explained = ((unpaired > 0 and width < usual) or (unpaired > 1 and width > usual) for width, unpaired in shapes)
    return all(map(_QUOTED.fullmatch, quoted)) or any(is_explained)


def _check_joined_rows(text: str, rows: list[Row], delimiter: str, source: Source) -> None:
    """Refuses a quoted value whose lines would be rows without its quotes, as those between two stray quotes are."""
    spans = {line: 1 + sum(cell.count("\n") for cell in cells) for line, cells in rows}
    if max(spans.values(), default=1) == 1:
        return
    lines, width = [""] * source.first_line + text.split("\n"), usual_width(rows)
    single_lines = [(line, cells) for line, cells in rows if spans[line] == 1]
    end_values = {cell for _, cells in single_lines for cell in (cells[0], cells[-1]) if cell}
    unquoted = [lines[line] for line, _ in single_lines if '"' not in lines[line]]
    has_spaces = any(f"{delimiter} " in line for line in unquoted[-SAMPLE_ROWS:])
    always_ends_in_a_value = all(cells[-1] for _, cells in single_lines)

    def is_row(line: str) -> bool:
        cells = [cell.strip() for cell in line.split(delimiter)]
        # A space or the line's end follows each comma in prose, and in most files neither follows a delimiter.
        is_prose = f"{delimiter} " in line and not has_spaces and end_values.isdisjoint((cells[0], cells[-1]))
        is_prose |= not cells[-1] and always_ends_in_a_value
        return len(cells) >= width and not is_prose

    for line, cells in rows:
        joined = [content for content in lines[line : line + spans[line]] if content.strip()]
        # Only a program that knows CSV's rules doubles the quotes inside a value.
        is_escaped = any('"' in cell and "\n" in cell for cell in cells)
        if len(joined) > 1 and not is_escaped and 2 * sum(map(is_row, joined)) > len(joined):
            found = f"a quote joins {len(joined):,} lines that may each be a row"
            refuse_guess(f"{source.at(line)}: {found}. {_QUOTING_HINT}")


def _check_needless_quotes(text: str, source: Source) -> None:
    """Refuses quotes between tabs that may be text: a program quotes all its texts, or else those that need it."""
    rows = [(line, [cell for cell in cells if cell]) for line, cells in _parse(text, "\t", False, source)]
    quoted = [(line, cell) for line, cells in rows for cell in cells if '"' in cell]
    if any(not _QUOTED.fullmatch(cell) or '""' in cell[1:-1] for _, cell in quoted):
        return
    has_bare_text = any('"' not in cell and not is_number(cell) for _, cells in rows if cells[1:] for cell in cells)
    if has_bare_text and (needless := [(line, cell) for line, cell in quoted if not re.search("[,;]", cell)]):
        line, cell = needless[0]
        refuse_guess(f"{source.at(line)}: the quotes of {cell[:40]} may be part of its text. {_QUOTING_HINT}")


def cell_at(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def usual_width(rows: Sequence[Row]) -> int:
    """Gives the commonest number of cells in the first rows, and more than one if any has more."""
    widths = Counter(len(cells) for _, cells in rows[:SAMPLE_ROWS])
    return max(widths, key=lambda width: (width > 1, widths[width]), default=0)


def column_index(names: Sequence[str], key: ColumnKey, place: str) -> int:
    """Finds the column with that number or that name: as it is spelt, or else in any case."""
    matches = [i for i, name in enumerate(names) if key in (name, i + 1)]
    matches = matches or [i for i, name in enumerate(names) if isinstance(key, str) and folded(name) == folded(key)]
    if not matches:
        raise InputError(f"{place} has no column {key!r}. {suggestion(str(key), names)[:300]}")
    if len(matches) > 1:
        raise InputError(f"{place} has {len(matches)} columns named {key!r}")
    return matches[0]


def folded(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
