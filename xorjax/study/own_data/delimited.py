"""Reads records from CSV and TSV, as people and spreadsheets write them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xorjax.errors import InputError
from xorjax.study.own_data.columns import USUAL_NAMES, Reading, Record, folded, input_column, wanted_columns
from xorjax.study.own_data.settings import OwnTask

_DELIMITERS = "\t;|,"
"""In the order of preference, where two split a file equally well: text holds commas most often."""
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 10
_QUOTED = re.compile(r'\s*"((?:[^"]|"")*)"\s*')
Row = tuple[int, list[str]]


def delimited_records(text: str, source: str, task: OwnTask, reading: Reading) -> Iterator[Record]:
    with _long_fields():
        delimiter = max(_DELIMITERS, key=lambda delimiter: _fitness(text, delimiter, task))
        rows = _rows(text, delimiter, source)
    task = reading.guided(task, (cells for _, cells in rows[:_MAX_TITLE_ROWS]))
    width = _usual_width(rows)
    if width < 2:
        raise InputError(
            f"{source} needs two columns, an input and an output, separated by commas, semicolons or tabs. "
            "For parallel files, name both: train_file = ['inputs.txt', 'outputs.txt']"
        )
    start, has_header = _start(rows, width, task, source, reading.notes)
    number, first = rows[start]
    if any(_is_whole(cells, width) for _, cells in rows[:start]):
        reading.notes.append(
            f"{source}: line {number} is read as the header, so the {start} row(s) above it are skipped as a title. "
            "If they are data, set task.header = false"
        )
    body = rows[start + has_header :]
    used = [any(column < len(cells) and cells[column] for _, cells in body) for column in range(len(first))]
    names = first if has_header else [f"column {i + 1}" if is_used else "" for i, is_used in enumerate(used)]
    columns = reading.choose(names, has_header, task, f"{source}, line {number}")
    width = max(i + 1 for i, name in enumerate(first) if name or used[i])
    # A row that is short of a column which most rows fill has lost a value somewhere, perhaps before those wanted.
    filled = Counter(max(i for i, cell in enumerate(cells) if cell) for _, cells in body[:_SAMPLE_ROWS])
    last = max(*columns, *(min(i, width - 1) for i, _ in filled.most_common(1)))

    for number, cells in body:
        if any(cells[width:]):
            raise InputError(
                f"{source}, line {number} has {len(cells)} columns, but line {rows[start][0]} has {width}. "
                f"Put text that holds {delimiter!r} in double quotes"
            )
        if len(cells) <= last:
            raise InputError(f"{source}, line {number} ends before its column {names[last]!r}")
        # Two appended exports repeat their header.
        if not (has_header and cells == first):
            yield Record(source, number, *(cells[column] for column in columns))


def delimited_inputs(text: str, source: str, trained_on: str | int | None, notes: list[str]) -> list[str]:
    """The inputs of a file to predict from, which need have no outputs. `trained_on` is training's input column."""
    with _long_fields():
        delimiter = max(_DELIMITERS, key=lambda delimiter: _fitness(text, delimiter, OwnTask(name="pairs")))
        first = next(_parsed(text, delimiter, None), (0, [""]))[1]
        is_one_column = len(first) == 1 and input_column(first, trained_on) is not None
        rows = [] if is_one_column else _rows(text, delimiter, source)
        if (width := _usual_width(rows)) < 2:
            # Here an empty value is a whole row, and must keep its place.
            values = [cells[0].strip() for cells in csv.reader(io.StringIO(text), delimiter="\x1f") if cells]
            rows, width = [(0, [value]) for value in values], 1
    start = next((i for i, (_, cells) in enumerate(rows) if width == 1 or _is_whole(cells, width)), 0)
    line, names = rows[start] if rows else (1, [])
    column = input_column(names, trained_on)
    has_header = column is not None
    if column is None:
        if width > 1 and not (isinstance(trained_on, int) and trained_on <= width):
            wanted = trained_on if isinstance(trained_on, str) else "text"
            raise InputError(f"{source}, line {line} has no column {wanted!r}; it has {', '.join(names)[:200]}")
        column = trained_on - 1 if isinstance(trained_on, int) and width > 1 else 0
        notes.append(f"{source} has no header that names the input, so column {column + 1} of every row is one")
    for number, cells in (body := rows[start + has_header :]):
        if any(cells[len(names) :]) or len(cells) <= column:
            raise InputError(f"{source}, line {number} has {len(cells)} column(s), not {len(names)}")
    return [cells[column] for _, cells in body if not (has_header and width > 1 and cells == names)]


@contextmanager
def _long_fields() -> Iterator[None]:
    """The limit on an example's length has a better message than the one on a field's size."""
    limit = csv.field_size_limit(2**30)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _is_blank(cells: Sequence[str]) -> bool:
    """Also Excel's `sep=;`, and Markdown's code fences and the rule under its headers."""
    return not any(cells) or (cells[0].startswith(("sep=", "```")) and not any(cells[1:])) or _is_rule(cells)


def _is_rule(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"(:?---+:?)?", cell) for cell in cells)


def _parsed(text: str, delimiter: str, source: str | None) -> Iterator[Row]:
    """With a `source` to name, faulty quotes are an error."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=source is not None)
    number = 1
    try:
        for row in reader:
            if not _is_blank(cells := [cell.strip() for cell in row]):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        if source is not None:
            raise InputError(
                f"{source}, line {number}: a quote opens a value but does not end it. "
                'Put the whole value in double quotes, and write each quote inside it as ""'
            ) from None


def _rows(text: str, delimiter: str, source: str) -> list[Row]:
    if delimiter == "\t":
        # Most tab-separated files are written without quoting, and a sentence may well start with a quote.
        lines = enumerate(text.split("\n"), 1)
        rows = [(number, [_unquoted(cell) for cell in line.split("\t")]) for number, line in lines]
        rows = [row for row in rows if not _is_blank(row[1])]
        is_open = (cell.startswith('"') and cell.count('"') % 2 for _, cells in rows for cell in cells)
        widths = {len(cells) for _, cells in itertools.dropwhile(lambda row: len(row[1]) < 2, rows)}
        if len(widths) < 2 or not any(is_open):
            return rows
    # Spaces between a closing quote and the end of its line are no fault.
    return list(_parsed(_without_trailing_spaces(text), delimiter, source))


def _without_trailing_spaces(text: str) -> str:
    return "\n".join(line.rstrip(" ") for line in text.split("\n")) if " \n" in text or text.endswith(" ") else text


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell) if '"' in cell else None
    return (quoted[1].replace('""', '"') if quoted else cell).strip()


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(cells) for _, cells in rows[:_SAMPLE_ROWS])
    return max(widths, key=lambda width: (width > 1, widths[width]), default=0)


def _fitness(text: str, delimiter: str, task: OwnTask) -> tuple[bool, float]:
    """Ranks delimiters: first by giving a header, then by the share of rows that they split alike."""
    rows = list(itertools.islice(_parsed(text[: 2**20], delimiter, None), _SAMPLE_ROWS))
    width = _usual_width(rows)
    alike = sum(len(cells) == width for _, cells in rows) / len(rows) if width > 1 else 0
    return any(_known_names(cells, task) for _, cells in rows[:_MAX_TITLE_ROWS]) and alike > 0.3, alike


def _known_names(cells: Sequence[str], task: OwnTask) -> int:
    """How many of the two columns a row names."""
    keys = {folded(cell) for cell in cells if cell}
    wanted = wanted_columns(task).items()
    # A single letter is likelier a value than a name, unless its partner stands beside it.
    usual = keys if {"x", "y"} <= keys else keys - {"x", "y"}
    found = (folded(name) in keys if isinstance(name, str) else usual & {*USUAL_NAMES[role]} for role, name in wanted)
    return sum(map(bool, found)) if len(keys) > 1 else 0


def _start(rows: Sequence[Row], width: int, task: OwnTask, source: str, notes: list[str]) -> tuple[int, bool]:
    """The index of the first row below any title, and whether that row is a header."""
    top = [_known_names(cells, task) for _, cells in rows[:_MAX_TITLE_ROWS]]
    start = next((i for i, (_, cells) in enumerate(rows[:_MAX_TITLE_ROWS]) if _is_whole(cells, width)), 0)
    is_named = any(isinstance(name, str) for name in wanted_columns(task).values())
    if task.header is not False and (2 in top or (is_named and 1 in top)):
        return top.index(max(top)), True
    if task.header is not False and 1 in top[:start]:
        return top.index(1), True

    number, first = rows[start]
    has_header = is_named or _looks_like_header(first, rows[start + 1 :], top[start], task)
    has_header = has_header if task.header is None else task.header
    if has_header and task.name == "classification" and _is_second_header(rows[start + 1 :]):
        start += 1
        number, first = rows[start]
    if start and not has_header:
        notes.append(f"{source}: what stands above line {number} is not a whole row, and is skipped as a title")
    if task.header is None and not is_named and first != [str(i) for i in range(len(first))]:
        read, other = ("the header", "false") if has_header else ("data", "true")
        notes.append(f"{source}, line {number} is read as {read}. If that is wrong, set task.header = {other}")
    return start, has_header


def _is_whole(cells: Sequence[str], width: int) -> bool:
    return len(cells) >= width and sum(map(bool, cells)) > 1


def _is_second_header(rows: Sequence[Row]) -> bool:
    """Whether the first of these is the true header, below a title that holds the delimiter: it alone has a value
    of its own in a column where every other value repeats."""
    for column in range(len(rows[0][1]) if len(rows) > 10 else 0):
        counts = Counter(tuple(cells[column : column + 1]) for _, cells in rows)
        if len(counts) > 2 and [key for key, count in counts.items() if count < 5] == [(rows[0][1][column],)]:
            return counts[rows[0][1][column],] == 1 and all(len(cell.split()) == 1 for cell in rows[0][1])
    return False


def _looks_like_header(first: Sequence[str], body: Sequence[Row], known_names: int, task: OwnTask) -> bool:
    def is_unique(column: int) -> bool:
        return all(cells[column : column + 1] != [first[column]] for _, cells in body if cells != first)

    if list(first) == [str(i) for i in range(len(first))] and is_unique(0):
        return True  # what pandas writes for unnamed columns
    if task.name == "classification":
        return all(map(is_unique, range(len(first))))
    words = [len(" ".join(cells).split()) for _, cells in body[:_SAMPLE_ROWS]]
    return bool(known_names) or len(" ".join(first).split()) <= len(first) < min(words, default=0)
