"""Reads columns of numbers as people and spreadsheets write them: 1,234.5 or 1.234,5 or 1 234,5, with units or none."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError
from xorjax.tasks.scaling import Mark

Place = Callable[[int], str]
"""Names where the value of that index stands, as in "prices.csv, line 7"."""

LARGEST = 1e30
_MARKS: tuple[Mark, Mark] = (".", ",")
_MARK_NAMES = {".": "a decimal point", ",": "a decimal comma"}
_MISSING = {"", "-", "--", "?", ".", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_PLAIN_SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{FULLWIDTH HYPHEN-MINUS}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
    | {"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{FULLWIDTH FULL STOP}": "."}
)
_UNIT = re.compile(r"^([+-]?) ?([$£¥\u20a0-\u20bf]) ?| ?([%$£¥\u20a0-\u20bf])$")


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    thousands = rf"[1-9]\d?\d?(?:[{other} ']\d\d\d)+"
    lakhs = r"[1-9]\d?(?:,\d\d)+,\d\d\d"
    grouped = f"{thousands}|{lakhs}" if other == "," else thousands
    plain = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    return re.compile(rf"[+-]?(?:{plain}|(?:{grouped})(?:[{mark}]\d*)?)")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_AS_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or says that there is no value, as NA does."""
    return cell.translate(_PLAIN_SIGNS).strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    """Whether a cell is a number with one decimal mark or the other."""
    digits, _ = _without_unit(cell)
    return any(pattern.fullmatch(digits) for pattern in _PATTERNS.values())


def are_mostly_numbers(cells: Sequence[str]) -> bool:
    """Whether over half of the cells that have a value are numbers."""
    filled = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_number, filled)) > len(filled)


def read_numbers(
    columns: Mapping[str, Sequence[str]], place: Place, decimal: Mark | None = None, usual: Mark | None = "."
) -> NDArray[np.float64]:
    """Gives an array of shape (rows, columns), with NaN for what `is_missing`. Any other word is an error.

    Args:
        columns: The cells, by the name of their column.
        decimal: The mark, if the user has said. Otherwise each column's values show it, or else the other columns'.
        usual: The mark to assume where nothing shows it. A value that then holds the other mark is refused.
    """
    shown = {name: decimal or shown_mark(cells) for name, cells in columns.items()}
    read = []
    for name, cells in columns.items():
        mark = shown[name] or shared_mark(shown.values()) or _assumed_mark(name, cells, place, usual)
        read.append(_column(name, cells, place, mark))
    return np.array(read, np.float64).T


def read_full_rows(
    rows: Sequence[Sequence[str]], names: Sequence[str], place: Place, decimal: Mark | None, usual: Mark | None
) -> NDArray[np.float64]:
    """Reads rows as `read_numbers` reads columns, but refuses a missing number."""
    table = read_numbers({name: [row[i] for row in rows] for i, name in enumerate(names)}, place, decimal, usual)
    if np.isnan(table).any():
        row, column = np.argwhere(np.isnan(table))[0]
        raise InputError(f"{place(row)}: {names[column]!r} is {rows[row][column]!r}, and the model needs a number")
    return table


def shared_mark(marks: Iterable[Mark | None]) -> Mark | None:
    """Gives the decimal mark on which the columns agree, if any of them shows one."""
    shown = set(filter(None, marks))
    return shown.pop() if len(shown) == 1 else None


def shown_mark(cells: Sequence[str]) -> Mark | None:
    """Gives the decimal mark of the first cell that can be read in only one way."""
    for cell in cells:
        if not cell.isdecimal():
            digits, _ = _without_unit(cell)
            fitting = [mark for mark in _MARKS if _PATTERNS[mark].fullmatch(digits)]
            if len(fitting) == 1:
                return fitting[0]
    return None


def _assumed_mark(name: str, cells: Sequence[str], place: Place, usual: Mark | None) -> Mark:
    """Chooses the mark of a column in which every cell can be read in both ways, or refuses to."""
    doubtful = [mark for mark in _MARKS if mark != usual]
    for index, cell in enumerate(cells):
        if any(mark in cell for mark in doubtful) and is_number(cell):
            digits, _ = _without_unit(cell)
            point, comma = (f"{float(digits.translate(_AS_PYTHON[mark])):g}" for mark in _MARKS)
            raise InputError(
                f"{place(index)}: {name!r} is {cell!r}, which may be {point} or {comma}. "
                "Set decimal = 'point' for the first, or decimal = 'comma' for the second"
            )
    return usual or "."


def _column(name: str, cells: Sequence[str], place: Place, mark: Mark) -> list[float]:
    values: list[float] = []
    first_with: dict[str, int] = {}

    def refusal(reason: str) -> InputError:
        return InputError(f"{place(len(values))}: {name!r} is {cells[len(values)][:40]!r}, {reason}")

    for cell in cells:
        digits, unit = (cell, "") if _PATTERNS[mark].fullmatch(cell) else _without_unit(cell)
        if not _PATTERNS[mark].fullmatch(digits):
            if is_number(cell):
                raise refusal(f"but the column is read with {_MARK_NAMES[mark]}. Write all its numbers alike")
            if not is_missing(cell):
                raise refusal("which is not a number")
            values.append(np.nan)
            continue
        if unit not in first_with:
            # A price may go without its sign, but 0.5 beside 50% may mean either.
            for other, index in first_with.items():
                if (unit and other) or "%" in (unit, other):
                    raise refusal(f"in another unit than {cells[index]!r} ({place(index)})")
            first_with[unit] = len(values)
        if abs(value := float(digits.translate(_AS_PYTHON[mark]))) > LARGEST:
            raise refusal(f"past the limit of {LARGEST:g}")
        values.append(value)
    return values


def _without_unit(cell: str) -> tuple[str, str]:
    """Gives a cell's sign and digits, and its percent or currency sign. An accountant's (5) is -5."""
    text = cell.translate(_PLAIN_SIGNS).strip()
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    if unit := _UNIT.search(text):
        return (unit[1] or "") + text[: unit.start()] + text[unit.end() :], unit[2] or unit[3]
    return text, ""
