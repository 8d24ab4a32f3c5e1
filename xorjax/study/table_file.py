"""Reads rows of bits from delimited text, as people and spreadsheets write it."""

import csv
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from xorjax.errors import InputError, suggestion
from xorjax.study.text import is_file, read_text
from xorjax.tasks.truth_table import Row, TruthTable, check_num_inputs, is_table_name, named_table, table_from_rows

_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
_NUMBER = re.compile(r"([+-]?[01])(?:[.,]0*)?(?:e[+-]?0+)?")
_Line = tuple[int, list[str]]


@dataclass(frozen=True)
class BitRows:
    """The data of a file: each row with its line number, and the columns' names if there is a header."""

    header: tuple[str, ...] | None
    lines: tuple[int, ...]
    rows: tuple[Row, ...]


def names_a_file(name: str, folder: Path) -> bool:
    return not is_table_name(name) and ("." in name or "/" in name or is_file(folder / name))


def load_table(name: str, label: str | None, folder: Path) -> TruthTable:
    """The truth table of that name, or the one in that file."""
    if names_a_file(name, folder):
        return read_table(folder / Path(name).expanduser(), label)
    table = named_table(name)
    if label is not None:
        raise InputError(f"label = {label!r} names a column of a file, but the task is {name!r}")
    return table


def read_table(path: Path, label: str | None = None) -> TruthTable:
    """A truth table with one column an input, and the label last or in the column named `label`."""
    data = parse_bit_rows(read_text(path), str(path))
    width = len(data.rows[0])
    check_num_inputs(width - 1, f"{path}, beside its label,")
    column = width - 1 if label is None else _label_column(data, label, path)
    entries = (
        (f"line {line}", row[:column] + row[column + 1 :], row[column])
        for line, row in zip(data.lines, data.rows, strict=True)
    )
    table = table_from_rows(entries, str(path))
    return TruthTable(table.rows, table.labels, path.name)


def _label_column(data: BitRows, label: str, path: Path) -> int:
    if data.header is None:
        raise InputError(f"{path} has no header, so no column is named {label!r}")
    matches = [i for i, name in enumerate(data.header) if name == label.strip()]
    matches = matches or [i for i, name in enumerate(data.header) if name.casefold() == label.strip().casefold()]
    if not matches:
        raise InputError(f"{path} has no column {label!r}. {suggestion(label, data.header)}")
    if len(matches) > 1:
        raise InputError(f"{path} has {len(matches)} columns named {label!r}")
    return matches[0]


def parse_bit_rows(text: str, source: str) -> BitRows:
    """Any lines may stand above the data. From the first row of data on, every line must be a whole row."""
    lines = max((_split(text, delimiter, source) for delimiter in ",;\t| "), key=_count_bits)
    start = next((i for i, (_, cells) in enumerate(lines) if _is_data(cells)), None)
    if start is None:
        raise InputError(f"{source} has no rows of 0/1, -1/1 or TRUE/FALSE")
    above = lines[start - 1][1] if start else []
    # Two pasted or appended exports repeat their header.
    body = [(number, cells) for number, cells in lines[start:] if cells != above]

    columns = _data_columns(body, above, source)
    names = tuple(_cell(above, column) for column in columns)
    values = [[_value(cells, column, number, source) for column in columns] for number, cells in body]
    for column, seen in zip(columns, zip(*values, strict=True), strict=True):
        if 0 in seen and -1 in seen:
            raise InputError(
                f"{source}: column {column + 1} holds both 0 (line {body[seen.index(0)][0]}) and "
                f"-1 (line {body[seen.index(-1)][0]}); write its bits as 0/1 or as -1/1"
            )
    rows = tuple(tuple(int(value > 0) for value in row) for row in values)
    return BitRows(names if all(names) else None, tuple(number for number, _ in body), rows)


def _split(text: str, delimiter: str, source: str) -> list[_Line]:
    """The lines that hold anything, but for comments and the rules of a Markdown table."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [(reader.line_num, [cell.strip().strip("\u200b") for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{source}, line {reader.line_num}: {error}") from None
    return [(number, cells) for number, cells in lines if "".join(cells).strip("-:=+") and not _is_aside(cells[0])]


def _is_aside(first_cell: str) -> bool:
    """A comment or a code fence. A spreadsheet's `#N/A` or `###` is a faulty value, and a lone `#` a column's name."""
    return first_cell.startswith(("#", "```")) and not re.fullmatch(r"#|#{3,}|#[A-Z/0]+[!?]|#N/A", first_cell)


def _count_bits(lines: list[_Line]) -> tuple[int, int]:
    """Ranks delimiters: first by lines of nothing but bits, then by bits, as `1,0;0,0` splits both ways."""
    bits = [[_bit(cell) is not None for cell in cells if cell] for _, cells in lines[:200]]
    return sum(all(line) and len(line) > 1 for line in bits), sum(map(sum, bits))


def _bit(cell: str) -> int | None:
    cell = unicodedata.normalize("NFKC", cell).lower().replace("\u2212", "-").replace("\u2013", "-").strip("'")
    number = _NUMBER.fullmatch(cell)
    return int(number[1]) if number else _WORDS.get(cell)


def _is_data(cells: list[str]) -> bool:
    """Whether a line is a row, even a faulty one, which must then be reported and not skipped as a title."""
    filled = [cell for cell in cells if cell]
    if len(filled) > 2 and filled == [str(i) for i in range(len(filled))]:
        return False  # the header that pandas writes for unnamed columns
    bits = [cell for cell in filled if _bit(cell) is not None]
    # A lone letter may be a column's name, as in `x,y` or `A,B,F`.
    return len(bits) == len(filled) or any(len(cell) > 1 or cell.isdigit() for cell in bits)


def _data_columns(body: list[_Line], above: list[str], source: str) -> list[int]:
    """The columns but for empty margins, spacers that the header leaves unnamed, and one that numbers the rows."""
    filled = [{column for column, cell in enumerate(cells) if cell} for _, cells in body]
    used = sorted(set().union(*filled))
    named = {column for column, cell in enumerate(above) if cell}
    for (number, _), own in zip(body, filled, strict=True):
        if max(own) > max(len(body[0][1]) - 1, *named, 0):
            raise InputError(f"{source}, line {number} has more columns than line {body[0][0]}")
    is_header = len(named) > 1 and named >= set(used[1:])
    columns = sorted({*used, *named}) if is_header else list(range(used[0], used[-1] + 1))
    first = [_cell(cells, columns[0]) for _, cells in body]
    is_count = first in ([str(i + start) for i in range(len(body))] for start in (0, 1))
    is_unnamed = is_header and columns[0] not in named and all(cell.isdecimal() for cell in first)
    has_index = len(columns) > 1 and (is_unnamed or (is_count and _bit(first[-1]) is None and len(body) > 1))
    return columns[1:] if has_index else columns


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _value(cells: list[str], column: int, line: int, source: str) -> int:
    cell = _cell(cells, column)
    value = _bit(cell)
    if value is None:
        found = f"holds {cell[:40]!r}" if cell else "is empty"
        raise InputError(f"{source}, line {line}: column {column + 1} {found}; expected 0/1, -1/1 or TRUE/FALSE")
    return value
