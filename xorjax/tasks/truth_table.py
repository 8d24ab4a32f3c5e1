"""Truth tables, complete or partial: by name, from arrays, or from a file as people and spreadsheets write it."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xorjax.core.errors import InputError, is_file, suggestion
from xorjax.tasks.files.table import REMARKS, ColumnKeys, Row, cell_at, column_index, find_table, folded, split_rows
from xorjax.tasks.files.text import EncodingError, FileFormat, Source, read_text, refuse_guess

MAX_INPUTS = 8

Bits = tuple[int, ...]

_RULES: dict[str, Callable[[Bits], int]] = {
    "xor": lambda row: sum(row) % 2,
    "xnor": lambda row: 1 - sum(row) % 2,
    "and": all,
    "or": any,
    "nand": lambda row: not all(row),
    "nor": lambda row: not any(row),
    "parity": lambda row: sum(row) % 2,
    "majority": lambda row: 2 * sum(row) > len(row),
}
_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
_NUMBER = re.compile(r"([+-]?[01])(?:[.,]0*)?(?:e[+-]?0+)?")
# A spreadsheet's `#N/A` or `###` is a faulty value, and a lone `#` a column's name.
_COMMENT = re.compile(r"```|#(?!(|##+|[A-Z/0]+[!?]|N/A)$)")


@dataclass(frozen=True)
class TruthTable:
    """Distinct rows of bits in counting order, with their labels. The other fields are for display only."""

    rows: tuple[Bits, ...]
    labels: tuple[int, ...]
    name: str = field(default="table", compare=False)
    read_as: str = field(default="", compare=False)
    """This says which columns of its file became the inputs and the label."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """The user must be warned of these."""

    @property
    def num_inputs(self) -> int:
        return len(self.rows[0])

    @property
    def tokens(self) -> NDArray[np.float64]:
        """Gives the rows as the block reads them: -1 for 0, +1 for 1."""
        return 2.0 * np.array(self.rows) - 1

    @property
    def signs(self) -> NDArray[np.float64]:
        """Gives the sign that each row's logit must have."""
        return 2.0 * np.array(self.labels) - 1

    @property
    def code(self) -> str:
        """Writes the outputs in counting order, with `-` for a row that the table leaves open."""
        label_of = dict(zip(self.rows, self.labels, strict=True))
        return "".join(str(label_of.get(row, "-")) for row in all_rows(self.num_inputs))


def all_rows(num_inputs: int) -> tuple[Bits, ...]:
    return tuple(itertools.product((0, 1), repeat=num_inputs))


def row_text(row: Bits) -> str:
    return "".join(map(str, row))


def is_table_name(name: str) -> bool:
    return name.strip().lower().partition(":")[0] in (*_RULES, "table")


def named_table(name: str) -> TruthTable:
    """Makes the table for `xor`, `parity:3`, `table:0110` and the like."""
    rule, colon, argument = (part.strip() for part in name.lower().partition(":"))
    if rule == "table":
        return _coded_table(argument, name)
    if rule not in _RULES:
        hint = suggestion(rule, [*_RULES, "table:0110"])
        raise InputError(f"unknown task {name!r}: it is neither a truth table's name nor a file. {hint}")
    if not colon:
        argument = "3" if rule in ("parity", "majority") else "2"
    if not (argument.isdecimal() and len(argument) < 9):
        raise InputError(f"task {name!r}: give the number of inputs after the colon, as in {rule}:3")
    _check_num_inputs(int(argument), f"task {name!r}")
    rows = all_rows(int(argument))
    return TruthTable(rows, tuple(int(_RULES[rule](row)) for row in rows), name)


def _coded_table(code: str, name: str) -> TruthTable:
    num_inputs = len(code).bit_length() - 1
    if set(code) - set("01-") or len(code) != 2**num_inputs:
        raise InputError(
            f"task {name!r}: after 'table:' come 2, 4, 8, ... outputs in counting order, "
            "each 0, 1 or - (left open), as in table:0110"
        )
    _check_num_inputs(num_inputs, "the table")
    entries = zip(all_rows(num_inputs), code, strict=True)
    return table_from_rows(((row_text(row), row, int(bit)) for row, bit in entries if bit != "-"), name)


def _check_num_inputs(count: int, source: str) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise InputError(f"{source} has {count} inputs; a truth table has from 1 to {MAX_INPUTS}")


def table_from_rows(entries: Iterable[tuple[str, Bits, int]], name: str) -> TruthTable:
    """Makes a table from (place, inputs, label) in any order. Repeats are merged; `place` names a row in errors."""
    seen: dict[Bits, tuple[str, int]] = {}
    for place, row, label in entries:
        first_place, first_label = seen.setdefault(row, (place, label))
        if label != first_label:
            raise InputError(
                f"{name}: {first_place} and {place} contradict each other: "
                f"inputs {row_text(row)} are labelled {first_label} and {label}"
            )
    if not seen:
        raise InputError(f"{name}: the table has no rows")
    rows = tuple(sorted(seen))
    return TruthTable(rows, tuple(seen[row][1] for row in rows), name)


def table_from_arrays(inputs: ArrayLike, labels: ArrayLike) -> TruthTable:
    rows, outputs = as_bits(inputs, "X"), as_bits(labels, "y")
    if rows.ndim != 2 or outputs.shape not in ((len(rows),), (len(rows), 1)):
        raise InputError(
            f"expected X of shape (rows, inputs) and y of shape (rows,), got {rows.shape} and {outputs.shape}"
        )
    _check_num_inputs(rows.shape[1], "X")
    pairs = enumerate(zip(rows.tolist(), outputs.ravel().tolist(), strict=True))
    return table_from_rows(((f"X[{i}]", tuple(row), label) for i, (row, label) in pairs), "(X, y)")


def as_bits(values: ArrayLike | Sequence[Bits], name: str) -> NDArray[np.int8]:
    """Converts 0/1, -1/+1 or booleans to 0/1."""
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of 0/1, -1/1 or booleans: {error}") from None
    is_bad = ~np.isin(numbers, (-1, 0, 1))
    if is_bad.any():
        place = np.argwhere(is_bad)[0].tolist()
        raise InputError(f"{name}{place} is {numbers[tuple(place)]:g}; expected 0/1, -1/1 or booleans")
    if numbers.ndim and ((numbers == -1).any(axis=0) & (numbers == 0).any(axis=0)).any():
        raise InputError(f"a column of {name} holds both -1 and 0; write its bits as 0/1 or as -1/1")
    return (numbers > 0).astype(np.int8)


class TableFormat(FileFormat):
    """How a truth table's file is read."""

    input: ColumnKeys = None
    """The columns of the file that hold the inputs, by name or by number from 1. Unset: all but the label."""


class BitColumn(NamedTuple):
    """A column of a file, whose cells should be bits."""

    number: int
    name: str  # empty in a file with no header
    cells: dict[int, str]  # by line

    def __str__(self) -> str:
        return repr(self.name) if self.name else f"column {self.number}"


def names_a_file(name: str, folder: Path) -> bool:
    return not is_table_name(name) and ("." in name or "/" in name or is_file(folder / name))


def load_table(name: str, label: str | None, folder: Path, keys: TableFormat) -> TruthTable:
    """Gives the truth table of that name, or the one in that file, whose outputs are in the column `label`."""
    if not names_a_file(name, folder):
        for key, column in {"label": label, "input": keys.input}.items():
            if column is not None and is_table_name(name):
                raise InputError(f"{key} = {column!r} names a column of a file, but the task is {name!r}")
        return named_table(name)
    path = folder / Path(name).expanduser()
    try:
        return _file_table(path, label, keys)
    except InputError as error:
        if isinstance(error, EncodingError) or not is_file(path):
            raise
        sentence = str(error) if str(error).endswith((".", "?")) else f"{error}."
        remedy = "set the task to classification, regression, pairs or text, and train_file"
        raise InputError(f"{sentence} A file as the task is a truth table; for other data, {remedy}") from None


def _file_table(path: Path, label: str | None, keys: TableFormat) -> TruthTable:
    source = Source(str(path), keys)
    columns = read_columns(read_text(path, source), source)
    names = [column.name for column in columns]
    if label is not None and not names[-1]:
        raise InputError(f"{path} has no header, so no column is named {label!r}")
    usual = [name for name in names if name.lower() in ("label", "output", "out", "target")]
    last = len(names) - 1 if folded(names[-1]) in REMARKS and _has_no_bits(columns[-1]) else len(names)
    output = columns.pop(column_index(names, label or (usual[-1] if usual else last), source.name))
    lines = [line for line, cell in output.cells.items() if cell != "-"]
    labels = _bits(output, lines, source, ", or - for an open row. Set label if another column holds the outputs")
    inputs = _named_inputs(columns, output, keys.input, source) if keys.input else without_remarks(columns, source)
    rows = bit_rows(inputs, lines, source)
    _check_num_inputs(len(inputs), f"{path}, beside its label,")
    entries = zip((f"line {line}" for line in lines), rows, labels, strict=True)
    table = table_from_rows(entries, f"{path}, with {output} as its label (the key label names another)")
    if not keys.input:
        _check_guessed_inputs(inputs, columns, output, source)
    read_as = f"{path.name}, {len(lines)} rows: the inputs are {', '.join(map(str, inputs))} and the label {output}."
    return replace(table, name=path.name, read_as=read_as, notes=tuple(source.notes))


def _named_inputs(columns: list[BitColumn], output: BitColumn, keys: Any, source: Source) -> list[BitColumn]:
    by_index = {column.number - 1: column for column in (*columns, output)}
    names = [by_index[i].name if i in by_index else "" for i in range(max(by_index) + 1)]
    indices = [column_index(names, key, source.name) for key in (keys if isinstance(keys, tuple) else [keys])]
    if len(set(indices) & set(by_index) - {output.number - 1}) < len(indices):
        raise InputError(f"{source.name}: input must name different columns of bits, and not the label {output}")
    return [by_index[i] for i in indices]


def _check_guessed_inputs(inputs: list[BitColumn], columns: list[BitColumn], output: BitColumn, source: Source) -> None:
    """Refuses a table in which an input may be a second output, or a column without bits an input."""
    hint = "Name the inputs with the key input, as in input = ['A', 'B'] or [1, 2]"
    rows = _count_rows(inputs)
    if len(inputs) < len(columns) and rows < _count_rows(columns):
        remark = next(column for column in columns if column not in inputs)
        refuse_guess(f"{source.name}: {remark} has no bits, but tells rows apart as an input would. {hint}")
    # A table's outputs stand together, at one end.
    free = inputs[::-1] if inputs[1:] and output.number < inputs[1].number else inputs
    while len(free) > 2 and _count_rows(free[:-1]) == rows and _count_rows(free[-1:]) > 1:
        free = free[:-1]
    # In a few rows of a large table, some inputs follow from the others by chance.
    if len(free) < len(inputs) and 2 * rows > 2 ** len(free):
        fixed = " and ".join(str(column) for column in inputs if column not in free)
        refuse_guess(f"{source.name}: the other inputs determine {fixed}, as they would a second output. {hint}")


def _count_rows(columns: list[BitColumn]) -> int:
    """Counts the different rows of these columns, open rows included."""
    values = ([cell if _bit(cell) is None else _bit(cell) for cell in column.cells.values()] for column in columns)
    return len(set(zip(*values, strict=True)))


def read_columns(text: str, source: Source) -> list[BitColumn]:
    """Reads a table's columns. Any lines may stand above the data, but from its first row on all must be rows."""
    rows, _ = split_rows(text, source, ",;\t| ", _fitness)
    rows = [(line, [cell.strip('"') for cell in cells if cell != "|"]) for line, cells in rows if not _is_aside(cells)]
    table = find_table(rows, source, score=lambda _: 0, guess=lambda rows, _: _guess_header(rows, source))
    used = [i for i, name in enumerate(table.names) if name or any(table.column(i))]
    names = table.names if table.has_header else [""] * len(table.names)
    # Empty margins are left out, and so are spacers that the header leaves unnamed.
    indices = used if table.has_header else range(used[0], used[-1] + 1)
    columns = [BitColumn(i + 1, names[i], {line: cell_at(row, i) for line, row in table.rows}) for i in indices]
    return columns[1:] if len(columns) > 1 and _numbers_the_rows(columns[0], table.has_header) else columns


def _guess_header(rows: list[Row], source: Source) -> tuple[int, bool]:
    """The data starts at the first row of bits. The row above is a header if it names all columns but an index."""
    start = next((i for i, (_, cells) in enumerate(rows) if _is_data(cells)), None)
    if start is None:
        raise InputError(f"{source.name} has no rows of 0/1, -1/1 or TRUE/FALSE. Does it need a delimiter or encoding?")
    line, above = rows[start - 1] if start else (0, [])
    used = sorted({i for _, cells in rows[start:] for i, cell in enumerate(cells) if cell})
    names = list(filter(None, above))
    if len(names) < 2 or not all(cell_at(above, i) for i in used[1:]):
        return start, False
    has_another_header = any(len(names) == sum(map(bool, cells)) for _, cells in rows[: start - 1])
    is_mistyped = has_another_header or len(set(names)) == 1 or set(names) <= set("OoIl")
    if is_mistyped and len(set(names)) < len(names) and source.keys.skip_rows is None:
        hint = f"Mend it, or if it is the header set skip_rows = {line - 1}"
        refuse_guess(f"{source.at(line)} may be a mistyped row. {hint}")
    return start - 1, True


def without_remarks(columns: list[BitColumn], source: Source) -> list[BitColumn]:
    """Leaves out the named columns that have no bit in them."""
    remarks = [column for column in columns if column.name and _has_no_bits(column)]
    for column in remarks:
        source.warn(f"has no bits in its column {column}, which is unused")
    return [column for column in columns if column not in remarks]


def _has_no_bits(column: BitColumn) -> bool:
    return all(_bit(cell) is None for cell in column.cells.values())


def bit_rows(columns: list[BitColumn], lines: list[int], source: Source) -> list[Bits]:
    return list(zip(*(_bits(column, lines, source) for column in columns), strict=True))


def _bits(column: BitColumn, lines: list[int], source: Source, hint: str = "") -> list[int]:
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


def _numbers_the_rows(column: BitColumn, has_header: bool) -> bool:
    cells = list(column.cells.values())
    counts = any(cells == [str(first + i) for i in range(len(cells))] for first in (0, 1))
    return (counts and _bit(cells[-1]) is None) or (has_header and not column.name and "".join(cells).isdecimal())
