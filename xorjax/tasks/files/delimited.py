"""Finds the header of a CSV or TSV file of own data, and reads the values below it."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median

from xorjax.core.errors import InputError
from xorjax.tasks.files.columns import Reading, input_column, input_names
from xorjax.tasks.files.doubts import doubt, is_strict
from xorjax.tasks.files.number_columns import heads_numbers
from xorjax.tasks.files.numbers import is_missing, is_number
from xorjax.tasks.files.table import (
    SAMPLE_ROWS,
    Row,
    cell_at,
    check_widths,
    folded,
    named_column,
    read_rows,
    usual_width,
)
from xorjax.tasks.files.text import Source
from xorjax.tasks.files.totals import without_totals

_UNSPLIT = "\x1f"
_DELIMITERS = _UNSPLIT + "\t;|,"
"""In the order of preference, where two split a file equally well: text holds commas most often."""
_TITLE_ROWS = 10
_MARKUP = re.compile(r"(:?---+:?|sep=.?|```\w*)?")
"""The rule under a Markdown header, Excel's `sep=;`, and a code fence."""
_NAME = re.compile(r"[^\W\d][\w()-]*( [\w()-]+)?")
"""What a column is mostly called: one or two words, with no punctuation."""


def delimited_rows(text: str, source: Source, reading: Reading) -> list[Row]:
    """The input and the output of each row."""
    rows, start = _rows(text, source, _DELIMITERS, reading.known_names)
    if usual_width(rows) < 2:
        raise InputError(
            f"{source.name} has no columns. It needs two, as in LABEL<tab>TEXT, TEXT,LABEL, TEXT;LABEL or TEXT|LABEL, "
            "or a delimiter to match. Also read: JSON Lines, 'IN: ... OUT: ...', and train_file = ['in.txt', 'out.txt']"
        )
    start, has_header = _find_header(rows, start, source, reading)
    (line, first), body = rows[start], _body(rows, start, has_header, source)
    if not body:
        return []
    used = [any(cell_at(cells, i) for _, cells in body) for i in range(len(first))]
    names = first if has_header else [f"column {i + 1}" if is_used else "" for i, is_used in enumerate(used)]
    _check_margin(body, names, source, reading)
    if has_semicolons(text, body):
        reading.with_semicolons.add(source.name)
    columns = reading.choose(names, source.at(line), body, has_header)
    return _values(without_totals(body, columns[-1], source, reading.task.totals), names, columns, source)


def _check_margin(rows: list[Row], names: list[str], source: Source, reading: Reading) -> None:
    """Refuses a few values to the right of the last named column, where a delimiter without quotes would push them."""
    last = max((i for i, name in enumerate(names) if name), default=len(names))
    spilt = {line: cells[last] for line, cells in rows if any(cells[last + 1 :])}
    if not spilt:
        return
    usual = {cell_at(cells, last) for line, cells in rows if line not in spilt}
    shifted = [line for line, cell in spilt.items() if cell not in usual]
    task = reading.task
    if shifted and 2 * len(spilt) < len(rows) and None in (task.input, task.label or task.output):
        hint = "Quote its values, or if that is a remark, name the columns with task.input and task.output"
        doubt(f"{source.at(shifted[0])} has a value to the right of the last named column. {hint}")
    source.warn("has values to the right of its last named column, which are unused")


def delimited_inputs(text: str, source: Source, trained_on: str | int | None) -> list[Row]:
    """The input of each row, in a file that need have no outputs. `trained_on` is training's input column."""
    delimiters = _UNSPLIT if input_names([text.lstrip().partition("\n")[0].strip(' "')], trained_on) else _DELIMITERS
    rows, start = _rows(text, source, delimiters, lambda cells: len(input_names(cells, trained_on)))
    line, names = rows[start]
    column = input_column(names, trained_on, source.at(line))
    has_header = bool(input_names(names, trained_on))
    body = _body(rows, start, has_header, source)
    inputs = _values(body, names, [column], source)
    if not has_header and source.keys.skip_rows is None and _is_terse(inputs) and _NAME.fullmatch(names[column]):
        hint = f"Set --skip-rows {line} if it is a header, or --skip-rows {line - 1} if it is an input"
        doubt(f"{source.at(line)} does not name training's input column. {hint}")
    if names[column].lower() not in (str(trained_on).lower(), "text", "input"):
        source.warn(f"does not name training's input, so that is column {column + 1} of its last {len(body):,} row(s)")
    return sorted(inputs + [(line, [""]) for line in _empty_lines(inputs)]) if len(names) == 1 else inputs


def _empty_lines(rows: list[Row]) -> list[int]:
    """The lines between the rows of a single column. That is how a spreadsheet saves an empty cell."""
    pairs = itertools.pairwise(rows)
    return [gap for (line, cells), (below, _) in pairs for gap in range(line + 1 + cells[0].count("\n"), below)]


def delimited_numbers(text: str, source: Source, columns: Sequence[str | int]) -> list[Row]:
    """The numeric inputs of each row: by their names, or else by their order. `columns` are training's."""
    wanted = {folded(column) for column in columns if isinstance(column, str)}
    top = text.lstrip().partition("\n")[0].strip(' "')
    is_one_column = len(columns) == 1 and (folded(top) in wanted or is_number(top))
    delimiters = _UNSPLIT if is_one_column else _DELIMITERS
    rows, start = _rows(text, source, delimiters, lambda cells: len(wanted.intersection(map(folded, cells))))
    line, first = rows[start]
    is_named = not wanted.isdisjoint(map(folded, first))
    has_header = is_named or not any(is_number(cell) or is_missing(cell) for cell in first)
    body = _body(rows, start, has_header, source)
    if is_one_column and (gaps := _empty_lines(body)):
        raise InputError(f"{source.at(gaps[0])} is empty, and the model needs a number")
    if len(first) == len(columns) and not (wanted and has_header):
        return _values(body, first, list(range(len(first))), source)
    place = source.at(line) + ", which should be a header," * bool(wanted and not has_header)
    return _values(body, first, [named_column(first, column, place) for column in columns], source)


def has_semicolons(text: str, rows: Sequence[Row]) -> bool:
    return text.count(";") >= len(rows)


def _rows(text: str, source: Source, delimiters: str, is_header: Callable[[list[str]], int]) -> tuple[list[Row], int]:
    """The rows, and the index of the first whole one. Any above it are a title."""

    def fitness(rows: list[Row]) -> float:
        """A header counts most, and then the share of the rows that are split alike."""
        widths, width = [len(cells) for _, cells in rows], usual_width(rows)
        alike = widths.count(width) / len(rows) if width > 1 else 0
        if alike > 0.3 and any(is_header(cells) for _, cells in rows[:_TITLE_ROWS]):
            return 1 + alike
        return alike if widths.count(1) <= len(rows) / 2 else 0

    rows = read_rows(text, source, delimiters, fitness)
    width = usual_width(rows)
    markup = [(line, cells) for line, cells in rows if width > 1 and all(map(_MARKUP.fullmatch, cells))]
    rows = _without(rows, markup, "of markup", source) or rows
    is_whole = [len(cells) >= width and sum(map(bool, cells)) > 1 for _, cells in rows[:_TITLE_ROWS]]
    return rows, is_whole.index(True) if any(is_whole) and source.keys.skip_rows is None else 0


def _body(rows: list[Row], start: int, has_header: bool, source: Source) -> list[Row]:
    """The rows of data in the table that starts at that index."""
    line, first = rows[start]
    for above, cells in rows[:start]:
        if len(cells) == len(first) and all(cells) and not _is_unique([(above, cells), *rows[start + 1 :]]):
            hint = f"Set skip_rows = {line - 1} if the table starts at line {line}, or else header = false"
            doubt(f"{source.at(above)} looks like data, but line {line} like the header. {hint}")
    rows = _without(rows, rows[:start], f"above the table (set skip_rows = {line - 1}, or 0 for data)", source)
    check_widths(rows, len(first), source)
    # Two appended exports repeat their header.
    spelling = folded if is_strict() else str
    header = list(map(spelling, first)) if has_header and len(first) > 1 else None
    again = [
        row for row in rows[1:] if header and spelling(row[1][0]) == header[0] and list(map(spelling, row[1])) == header
    ]
    return _without(rows[has_header:], again, "with the header again", source)


def _without(rows: list[Row], odd: list[Row], kind: str, source: Source) -> list[Row]:
    if lines := dict(odd):
        source.warn(f"has {len(lines):,} row(s) {kind}, from line {min(lines)}. They are skipped")
    return [row for row in rows if row[0] not in lines]


def _values(rows: list[Row], names: list[str], columns: list[int], source: Source) -> list[Row]:
    """Picks these columns from each row.

    A row that ends before a column which most rows fill is an error: the value that it lost may be one of these.
    """
    filled = Counter(i for _, cells in rows[:SAMPLE_ROWS] for i, cell in enumerate(cells) if cell)
    last = max(columns + [i for i, count in filled.items() if 2 * count > len(rows[:SAMPLE_ROWS])])
    if short := [line for line, cells in rows if len(cells) <= last]:
        raise InputError(f"{source.at(short[0])} ends before its column {names[last]!r}")
    return [(line, [cells[column] for column in columns]) for line, cells in rows]


def _find_header(rows: list[Row], start: int, source: Source, reading: Reading) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header."""
    task = reading.task
    known = [reading.known_names(cells) for _, cells in rows[: _TITLE_ROWS if task.skip_rows is None else 1]]
    is_named = any(isinstance(name, str) for name in reading.wanted(()))
    # One usual name may be chance, unless the user gave it or it stands where no whole row does.
    if task.header is not False and (2 in known or 1 in (known if is_named else known[:start])):
        return known.index(max(known)), True
    is_labelled, first = task.name == "classification", rows[start][1]
    is_numbered = first == [str(i) for i in range(len(first))]  # as pandas names columns
    seems_header = _is_unique(rows[start:]) if is_labelled else known[start] > 0 or _is_terse(rows[start:])
    if task.name == "regression":
        seems_header = heads_numbers(rows[start:]) or not rows[start + 1 :]
        is_named |= seems_header and known[start] > 0
    seems_header |= is_numbered and _is_unique([(line, cells[:1]) for line, cells in rows[start:]])
    has_header = (is_named or seems_header) if task.header is None else task.header
    if is_labelled and has_header and task.skip_rows is None and _is_second_header(rows[start + 1 :]):
        start += 1
    if task.header is None and not is_named:
        if not is_numbered and _may_be_misread(rows[start:], has_header, task.name):
            doubt(f"{source.at(rows[start][0])} may be a header or an example. Set header = true or header = false")
        read, other = ("the header", "false") if has_header else ("data", "true")
        source.notes.append(f"{source.at(rows[start][0])} is read as {read}. If that is wrong, set header = {other}")
    return start, has_header


def _may_be_misread(rows: list[Row], has_header: bool, task_name: str) -> bool:
    """Whether the words of the first row speak against the guess that it is a header, or that it is none."""
    first = [cell for cell in rows[0][1] if cell]
    are_names = all(map(_NAME.fullmatch, first))
    if task_name == "classification":
        # A header's label is in no other row, and nor is a rare one.
        columns = zip(*(cells for _, cells in rows[1:]), strict=False)
        labels = min(map(Counter, columns), key=len, default=Counter())
        return has_header and not are_names and 1 in labels.values()
    if task_name == "pairs":
        words = [len(" ".join(cells).split()) for _, cells in rows[:SAMPLE_ROWS]]
        is_brief = words[0] == len(first) or words[0] < median(words)
        return not are_names if has_header else are_names and is_brief and _is_unique(rows)
    return False


def _is_unique(rows: list[Row]) -> bool:
    """Whether no value of the first row recurs in its column, but in copies of that row. An empty cell has none."""
    first = rows[0][1]
    columns = [i for i, cell in enumerate(first) if cell or not is_strict()]
    return not any(cells[i : i + 1] == [first[i]] for _, cells in rows if cells != first for i in columns)


def _is_second_header(rows: list[Row]) -> bool:
    """Whether the first of these is the header, below a title: it has single words, and the only rare label."""
    counts = map(Counter, zip(*(cells for _, cells in rows[1:]), strict=False))
    labels = (set(own) for own in counts if len(own) > 1 and min(own.values()) >= 5)
    return any(own.isdisjoint(rows[0][1]) for own in labels) and " " not in "".join(rows[0][1])


def _is_terse(rows: list[Row]) -> bool:
    """Whether the first row has one word in each column, and every row below it more."""
    first, *below = (len(" ".join(cells).split()) for _, cells in rows[:SAMPLE_ROWS])
    return first <= len(rows[0][1]) < min(below, default=0)
