"""Which columns of a file hold a regression's inputs and its output."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from xorjax.core.errors import InputError
from xorjax.tasks.files.columns import INPUTS, ROW_NUMBERS, Reading, may_be_an_input
from xorjax.tasks.files.doubts import doubt, is_strict
from xorjax.tasks.files.numbers import are_mostly_numbers, is_missing, is_number
from xorjax.tasks.files.table import REMARKS, SAMPLE_ROWS, Row, cell_at, folded, named_column

_PLAINEST_OUTPUTS = ("output", "target", "label", "y")
_OUTPUTS = (*_PLAINEST_OUTPUTS, "score", "rating", "value", "price")
_HINT = "Name them with task.input and task.output"
_LIMIT = "A regression reads one column of text, or else columns of numbers"


@dataclass
class NumberReading(Reading):
    """The reading of a regression's files, whose input may be several columns."""

    names: tuple[str, ...] = ("input", "output")
    """What the user is told of `columns`."""
    first_copies: dict[int, int] = field(default_factory=dict)
    """For each line of the first file, the index of the first row that is the same in all but its row number."""
    unused: dict[str, dict[int, str]] = field(default_factory=dict)
    """The cells, by line, of each column that is neither read nor row numbers, in the file that was read last."""

    sampled_rows: ClassVar[int | None] = None

    def wanted(self, names: Sequence[str]) -> tuple[str | int | None, ...]:
        """The inputs and then the output: the first file's, or else the task's."""
        given, output = super().wanted(())
        return self.columns or (*(given if isinstance(given, tuple) else [given]), output)

    def known_names(self, cells: Sequence[str]) -> int:
        keys = {folded(cell) for cell in cells if cell}
        *inputs, output = self.wanted(cells)

        def is_named(own: str | int | None, usual: Sequence[str]) -> bool:
            return not keys.isdisjoint([folded(own)] if isinstance(own, str) else usual)

        return any(is_named(own, INPUTS) for own in inputs) + is_named(output, _OUTPUTS) if len(keys) > 1 else 0

    def choose(self, names: Sequence[str], place: str, rows: Sequence[Row], has_header: bool = True) -> list[int]:
        """The columns that the task names, or else those that their names and their values suggest."""
        *inputs, output = (None if name is None else named_column(names, name, place) for name in self.wanted(names))
        usable = [i for i, name in enumerate(names) if folded(name) not in ROW_NUMBERS]
        numeric = numeric_columns(rows)
        if output is None:
            output = _likely_output(names, [i for i in usable if i not in inputs], numeric, len(usable))
        others = [i for i in usable if i != output]
        found = _likely_inputs(names, others, numeric) if None in inputs else [i for i in inputs if i is not None]
        filled = {i for _, cells in rows[:SAMPLE_ROWS] for i, cell in enumerate(cells) if not is_missing(cell)}
        texts = [repr(names[i]) for i in found or others if i in filled - numeric]
        if output is not None and texts and len(found or others) > 1:
            raise InputError(
                f"{place} has text in {' and '.join(texts)[:200]}. {_LIMIT}. "
                "Join the inputs into one column, or name those to read with task.input"
            )
        if output is None or not found:
            listed = ", ".join(name + " (text)" * (i not in numeric) for i, name in enumerate(names))
            raise InputError(f"{place}: cannot tell which column is which, of {listed[:300]}. {_HINT}")
        chosen = [*found, output]
        if twice := [i for i in chosen if chosen.count(i) > 1]:
            raise InputError(f"{place}: the column {names[twice[0]]!r} is named twice among the inputs and the output")
        unused = [i for i in others if i not in found]
        if None in inputs and unused:
            used, left = (", ".join(repr(names[i]) for i in own)[:200] for own in (found, unused))
            outcome = f"the input is {used}, with {left} unused"
            is_plain = folded(names[found[0]]) in INPUTS[:2]
            if any(may_be_an_input(names, i, rows) or (i in numeric and not is_plain) for i in unused):
                doubt(f"{place}: set task.input to say whether {outcome}. {_LIMIT}")
            self.notes.append(f"{place}: {outcome}. {_HINT}")
        self.unused = {folded(names[i]): {line: cell_at(cells, i) for line, cells in rows} for i in unused}
        if not self.columns:
            self._remember(names, chosen, has_header)
            others = sorted({*usable, *chosen} - {chosen[-1]})
            self.first_copies = first_copies(
                {line: (tuple(cell_at(cells, i) for i in others), cell_at(cells, chosen[-1])) for line, cells in rows}
            )
        return chosen

    def _remember(self, names: Sequence[str], chosen: Sequence[int], has_header: bool) -> None:
        is_named = has_header and all(names[i] and names.count(names[i]) == 1 for i in chosen)
        self.columns = tuple(names[i] if is_named else i + 1 for i in chosen)
        self.names = tuple(names[i] if is_named else f"column {i + 1}" for i in chosen)


def numeric_columns(rows: Sequence[Row]) -> set[int]:
    """The columns that hold mostly numbers in the first rows."""
    sample = [cells for _, cells in rows[:SAMPLE_ROWS]]
    width = max(map(len, sample), default=0)
    return {i for i in range(width) if are_mostly_numbers([cell_at(cells, i) for cells in sample])}


def heads_numbers(rows: Sequence[Row]) -> bool:
    """Whether the first row has words, and no number, above the columns of numbers."""
    heads = [cell_at(rows[0][1], i) for i in numeric_columns(rows[1:])]
    return not any(map(is_number, heads)) and not all(map(is_missing, heads))


def _likely_output(names: Sequence[str], free: Sequence[int], numeric: set[int], columns: int) -> int | None:
    """The one column with a usual name, or the only one of numbers, or the second of two."""
    plainest, usual = ([i for i in free if folded(names[i]) in own] for own in (_PLAINEST_OUTPUTS, _OUTPUTS))
    guesses = plainest, usual, [i for i in free if i in numeric], free[-1:] if columns == 2 else []
    return next((guess[0] for guess in guesses if len(guess) == 1), None)


def _likely_inputs(names: Sequence[str], free: Sequence[int], numeric: set[int]) -> list[int]:
    """The other columns but remarks, if they hold numbers or are only one. Otherwise the text with a usual name."""
    free = [i for i in free if i in numeric or folded(names[i]) not in REMARKS] or free
    if len(free) == 1 or numeric.issuperset(free):
        return list(free)
    texts = [i for i in free if i not in numeric and folded(names[i]) in INPUTS]
    return texts if len(texts) == 1 else []


def first_copies(rows: Mapping[int, tuple[Hashable, Hashable]]) -> dict[int, int]:
    """Gives the copies of a row one number. Each row is given by its line, as its other cells and its output.

    Where the same cells have several outputs, equal rows are chance. To keep those together would leave only the other
    outputs to learn from.
    """
    outputs = Counter(cells for cells, _ in set(rows.values()))
    keys = {line: line if outputs[row[0]] > 1 and is_strict() else row for line, row in rows.items()}
    first: dict[Hashable, int] = {}
    return {line: first.setdefault(key, len(first)) for line, key in keys.items()}
