"""Reads truth tables and rows of bits, as people and spreadsheets write them."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xorjax.core.errors import InputError
from xorjax.core.paths import is_file
from xorjax.tasks.files.doubts import doubt
from xorjax.tasks.files.table import (
    REMARKS,
    ColumnKey,
    ColumnKeys,
    Row,
    cell_at,
    check_widths,
    folded,
    named_column,
    read_rows,
)
from xorjax.tasks.files.text import EncodingError, FileFormat, Source, read_text
from xorjax.tasks.truth_table import Bits, TruthTable, check_num_inputs, is_table_name, named_table, table_from_rows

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


def load_table(name: str, label: str | None, folder: Path, keys: TableFormat) -> TruthTable:
    """The truth table of that name, or the one in that file, whose label is in the column so named, or the last."""
    if not names_a_file(name, folder):
        for key, column in {"label": label, "input": keys.input}.items():
            if column is not None and is_table_name(name):
                raise InputError(f"{key} = {column!r} names a column of a file, but the task is {name!r}")
        return named_table(name)
    path = folder / Path(name).expanduser()
    source = Source(str(path), keys)
    try:
        return _file_table(path, label, keys.input, source)
    except InputError as error:
        if isinstance(error, EncodingError) or not is_file(path):
            raise
        sentence = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise InputError(f"{sentence} {_OWN_DATA_HINT}") from None


def _file_table(path: Path, label: str | None, wanted: ColumnKeys, source: Source) -> TruthTable:
    columns = read_columns(read_text(path, source), source)
    names = [column.name for column in columns]
    if label is not None and not names[-1]:
        raise InputError(f"{path} has no header, so no column is named {label!r}")
    label = label or next((own for own in reversed(names) if own.lower() in ("label", "output", "out", "target")), None)
    last = len(names) - 1 if folded(names[-1]) in REMARKS and _has_no_bits(columns[-1]) else len(names)
    output = columns.pop(named_column(names, label or last, str(path)))
    lines = [line for line, cell in output.cells.items() if cell != "-"]
    labels = _bits(output, lines, source, ", or - for an open row. Set label if another column holds the outputs")
    inputs = without_remarks(columns, source) if wanted is None else _named_inputs(columns, output, wanted, source)
    rows = bit_rows(inputs, lines, source)
    check_num_inputs(len(inputs), f"{path}, beside its label,")
    entries = zip((f"line {line}" for line in lines), rows, labels, strict=True)
    table = table_from_rows(entries, f"{path}, with {output} as its label (the key label names another)")
    if wanted is None:
        _check_guessed_inputs(inputs, columns, output, source)
    read_as = f"{path.name}, {len(lines)} rows: the inputs are {', '.join(map(str, inputs))} and the label {output}."
    return dataclasses.replace(table, name=path.name, read_as=read_as, notes=tuple(source.notes))


def _named_inputs(columns: list[Column], output: Column, wanted: ColumnKeys, source: Source) -> list[Column]:
    by_index = {column.number - 1: column for column in (*columns, output)}
    names = [by_index[i].name if i in by_index else "" for i in range(max(by_index) + 1)]
    keys: Sequence[ColumnKey] = wanted if isinstance(wanted, tuple) else [wanted or ""]
    indices = [named_column(names, key, source.name) for key in keys]
    if len(set(indices) & set(by_index) - {output.number - 1}) < len(indices):
        raise InputError(f"{source.name}: input must name different columns of bits, and not the label {output}")
    return [by_index[i] for i in indices]


def _check_guessed_inputs(inputs: list[Column], columns: list[Column], output: Column, source: Source) -> None:
    """Refuses a table in which an input may be a second output, or a column without bits an input."""
    hint = "Name the inputs with the key input, as in input = ['A', 'B'] or [1, 2]"
    rows = _count_rows(inputs)
    if len(inputs) < len(columns) and rows < _count_rows(columns):
        remark = next(column for column in columns if column not in inputs)
        doubt(f"{source.name}: {remark} has no bits, but tells rows apart as an input would. {hint}")
    # A table's outputs stand together, at one end.
    free = inputs[::-1] if inputs[1:] and output.number < inputs[1].number else inputs
    while len(free) > 2 and _count_rows(free[:-1]) == rows and _count_rows(free[-1:]) > 1:
        free = free[:-1]
    # In a few rows of a large table, some inputs follow from the others by chance.
    if len(free) < len(inputs) and 2 * rows > 2 ** len(free):
        fixed = " and ".join(str(column) for column in inputs if column not in free)
        doubt(f"{source.name}: the other inputs determine {fixed}, as they would a second output. {hint}")


def _count_rows(columns: list[Column]) -> int:
    """How many different rows these columns have, open rows included."""
    values = ([cell if _bit(cell) is None else _bit(cell) for cell in column.cells.values()] for column in columns)
    return len(set(zip(*values, strict=True)))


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
    different = set(names.values())
    is_mistyped = len(different) < len(names) and (headers > 1 or len(different) == 1 or different <= set("OoIl"))
    if is_mistyped and source.keys.skip_rows is None:
        line = rows[start - 1][0]
        doubt(f"{source.at(line)} may be a mistyped row. Mend it, or if it is the header set skip_rows = {line - 1}")
    # Empty margins are left out, and so are spacers that the header leaves unnamed.
    indices = sorted({*used, *names}) if names else range(used[0], used[-1] + 1)
    columns = [Column(i + 1, names.get(i, ""), {line: cell_at(row, i) for line, row in body}) for i in indices]
    return columns[1:] if len(columns) > 1 and _numbers_the_rows(columns[0], bool(names)) else columns


def without_remarks(columns: list[Column], source: Source) -> list[Column]:
    """Leaves out the named columns that have no bit in them."""
    remarks = [column for column in columns if column.name and _has_no_bits(column)]
    for column in remarks:
        source.warn(f"has no bits in its column {column}, which is unused")
    return [column for column in columns if column not in remarks]


def _has_no_bits(column: Column) -> bool:
    return all(_bit(cell) is None for cell in column.cells.values())


def bit_rows(columns: list[Column], lines: list[int], source: Source) -> list[Bits]:
    return list(zip(*(_bits(column, lines, source) for column in columns), strict=True))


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
