"""Reads truth tables and rows of bits, as people and spreadsheets write them."""

import dataclasses
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from xorjax.core.errors import InputError
from xorjax.core.paths import is_file
from xorjax.data.table import ColumnKeys, Row, cell_at, check_widths, named_column, read_rows
from xorjax.data.text import FileFormat, Source, read_text
from xorjax.data.truth_table import TruthTable, check_num_inputs, is_table_name, named_table, table_from_rows

_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
_NUMBER = re.compile(r"([+-]?[01])(?:[.,]0*)?(?:e[+-]?0+)?")
# A spreadsheet's `#N/A` or `###` is a faulty value, and a lone `#` a column's name.
_COMMENT = re.compile(r"```|#(?!(|##+|[A-Z/0]+[!?]|N/A)$)")
_OWN_DATA_HINT = (
    "A file as the task is a truth table; for other data, set the task to classification, regression, pairs or text, "
    "and train_file"
)


class TableFormat(FileFormat):
    """How a truth table's file is read."""

    input: ColumnKeys = None
    """The columns of the file that hold the inputs, by name or by number from 1. Unset: all but the label."""


class Column(NamedTuple):
    number: int
    name: str  # empty in a file with no header
    cells: dict[int, str]  # by line

    def __str__(self) -> str:
        return repr(self.name) if self.name else f"column {self.number}"


def names_a_file(name: str, folder: Path) -> bool:
    return not is_table_name(name) and ("." in name or "/" in name or is_file(folder / name))


def load_table(name: str, label: str | None, folder: Path, keys: FileFormat) -> TruthTable:
    """The truth table of that name, or the one in that file, whose label is in the column so named, or the last."""
    if not names_a_file(name, folder):
        if label is not None and is_table_name(name):
            raise InputError(f"label = {label!r} names a column of a file, but the task is {name!r}")
        return named_table(name)
    path = folder / Path(name).expanduser()
    source = Source(str(path), keys)
    try:
        return _file_table(path, label, source)
    except InputError as error:
        if not is_file(path):
            raise
        sentence = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise InputError(f"{sentence} {_OWN_DATA_HINT}") from None


def _file_table(path: Path, label: str | None, source: Source) -> TruthTable:
    columns = read_columns(read_text(path, source), source)
    names = [column.name for column in columns]
    if label is not None and not names[-1]:
        raise InputError(f"{path} has no header, so no column is named {label!r}")
    label = label or next((own for own in reversed(names) if own.lower() in ("label", "output", "out", "target")), None)
    output = columns.pop(named_column(names, label or len(names), str(path)))
    lines = [line for line, cell in output.cells.items() if cell != "-"]
    labels = _bits(output, lines, source, ", or - for an open row. Set label if another column holds the outputs")
    inputs, rows = input_rows(columns, lines, source)
    check_num_inputs(len(inputs), f"{path}, beside its label,")
    entries = zip((f"line {line}" for line in lines), rows, labels, strict=True)
    table = table_from_rows(entries, f"{path}, with {output} as its label")
    if fixed := " and ".join(str(inputs[i]) for i in table.fixed_inputs):
        source.warn(f"has inputs that the others fix: {fixed}. If they are outputs, delete their columns")
    read_as = f"{path.name}, {len(lines)} rows: the inputs are {', '.join(map(str, inputs))} and the label {output}."
    return dataclasses.replace(table, name=path.name, read_as=read_as, notes=tuple(source.notes))


def read_columns(text: str, source: Source) -> list[Column]:
    """Reads a table's columns. Any lines may stand above the data, but from its first row on all must be rows."""
    rows = read_rows(text, source, ",;\t| ", _fitness)
    rows = [(line, [cell.strip('"') for cell in cells if cell != "|"]) for line, cells in rows if not _is_aside(cells)]
    start = next((i for i, (_, cells) in enumerate(rows) if _is_data(cells)), None)
    if start is None:
        raise InputError(f"{source.name} has no rows of 0/1, -1/1 or TRUE/FALSE. Does it need a delimiter or encoding?")
    above = rows[start - 1][1] if start else []
    # Two appended exports repeat their header.
    body = [(line, cells) for line, cells in rows[start:] if cells != above]
    used = sorted({i for _, cells in body for i, cell in enumerate(cells) if cell})
    names = {i: name for i, name in enumerate(above) if name}
    check_widths(body, max([len(body[0][1]), *(i + 1 for i in names)]), source)
    names = names if len(names) > 1 and all(i in names for i in used[1:]) else {}
    headers = sum(len(names) == sum(map(bool, cells)) for _, cells in rows[:start])
    if headers > 1 or len(set(names.values())) == 1:
        source.warn(f"has line {rows[start - 1][0]} read as its header. If that is no mistyped row, set skip_rows")
    # Empty margins are left out, and so are spacers that the header leaves unnamed.
    indices = sorted({*used, *names}) if names else range(used[0], used[-1] + 1)
    columns = [Column(i + 1, names.get(i, ""), {line: cell_at(row, i) for line, row in body}) for i in indices]
    return columns[1:] if len(columns) > 1 and _numbers_the_rows(columns[0], bool(names)) else columns


def input_rows(columns: list[Column], lines: list[int], source: Source) -> tuple[list[Column], list[tuple[int, ...]]]:
    """The columns that are inputs, and their bits on those lines. A named column with no bit in it holds remarks."""
    remarks = [column for column in columns if column.name and all(_bit(c) is None for c in column.cells.values())]
    for column in remarks:
        source.warn(f"has no bits in its column {column}, which is unused")
    inputs = [column for column in columns if column not in remarks]
    return inputs, list(zip(*(_bits(column, lines, source) for column in inputs), strict=True))


def _bits(column: Column, lines: list[int], source: Source, hint: str = "") -> list[int]:
    values = [_bit(column.cells[line]) for line in lines]
    if None in values:
        line = lines[values.index(None)]
        found = f"holds {column.cells[line][:40]!r}" if column.cells[line] else "is empty"
        hint += f". If this line is a title, set skip_rows = {line}" if line == lines[0] and not column.name else ""
        raise InputError(f"{source.at(line)}: column {column.number} {found}; expected 0/1, -1/1 or TRUE/FALSE{hint}")
    if 0 in values and -1 in values:
        found = f"both 0 (line {lines[values.index(0)]}) and -1 (line {lines[values.index(-1)]})"
        raise InputError(f"{source.name}: column {column.number} holds {found}; write its bits as 0/1 or as -1/1")
    return [int(value == 1) for value in values]


def _bit(cell: str) -> int | None:
    cell = re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", cell)).lower().strip("'\"\n\u200b")
    number = _NUMBER.fullmatch(cell)
    return int(number[1]) if number else _WORDS.get(cell)


def _fitness(rows: list[Row]) -> float:
    """Ranks delimiters by the lines of nothing but bits, or failing those by the share of bits."""
    bits = [[_bit(cell) is not None for cell in cells if cell.strip("|")] for _, cells in rows if not _is_aside(cells)]
    return sum(all(line) and len(line) > 1 for line in bits) or sum(map(sum, bits)) / (1 + sum(map(len, bits)))


def _is_aside(cells: list[str]) -> bool:
    """Whether a line is a comment, a code fence or a rule."""
    return bool(_COMMENT.match(cells[0])) or not "".join(cells).strip("-:=+|\u200b")


def _is_data(cells: list[str]) -> bool:
    """Whether a line is a row, even a faulty one, which must then be reported and not skipped as a title."""
    filled = [cell for cell in cells if cell not in ("", "-")]
    if len(filled) > 2 and filled == [str(i) for i in range(len(filled))]:
        return False  # the header that pandas writes for unnamed columns
    bits = [cell for cell in filled if _bit(cell) is not None]
    # A lone letter may be a column's name, as in `x,y` or `A,B,F`.
    return len(bits) == len(filled) or any(len(cell) > 1 or cell.isdigit() for cell in bits)


def _numbers_the_rows(column: Column, has_header: bool) -> bool:
    cells = list(column.cells.values())
    counts = any(cells == [str(first + i) for i in range(len(cells))] for first in (0, 1))
    return (counts and _bit(cells[-1]) is None) or (has_header and not column.name and "".join(cells).isdecimal())
