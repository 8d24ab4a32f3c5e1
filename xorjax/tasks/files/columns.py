"""Which columns of a file hold the input and the output."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from xorjax.core.errors import InputError
from xorjax.tasks.files.doubts import doubt
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.files.table import REMARKS, SAMPLE_ROWS, Row, cell_at, folded, named_column

INPUTS = ("input", "text", "source", "src", "sentence", "review", "message", "question", "prompt", "x")
_OUTPUTS = ("label", "output", "target", "tgt", "class", "category", "sentiment", "answer", "completion", "y")
ROW_NUMBERS = ("", "id", "index", "idx", "#", "no.", "unnamed: 0")
_TIME = re.compile(r"^.{0,24}\d:\d\d.{0,16}$")
"""A date with its time of day, which has several words and is no sentence."""


class Record(NamedTuple):
    source: str
    line: int
    input: Any
    """Text from a file, or the cells of several columns. From Python, it may be a tuple of tokens."""
    output: Any

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}" if self.source != "X" else f"X[{self.line}]"


Records = Mapping[str, Sequence[Record]]
"""The records of each split."""


@dataclass
class Reading:
    """What reading a task's files has found so far. The later files follow the first."""

    task: OwnTask
    notes: list[str] = field(default_factory=list)
    columns: tuple[str | int, ...] = ()
    """The input's and the output's in the first file: their names, or with no header their numbers."""
    read_as: str = ""
    is_label_first: bool = False
    with_semicolons: set[str] = field(default_factory=set)
    """The files that are split at semicolons, as they are where 1.234 is a whole number."""

    sampled_rows: ClassVar[int | None] = SAMPLE_ROWS
    """How many rows `choose` needs to see, or None for all."""

    def wanted(self, names: Sequence[str]) -> tuple[Any, ...]:
        """The first file's input and output if these names have both, or else the task's."""
        if self.columns and all(isinstance(own, str) and folded(own) in map(folded, names) for own in self.columns):
            return self.columns
        return self.task.input, self.task.label if self.task.output is None else self.task.output

    def known_names(self, cells: Sequence[str]) -> int:
        """How many of the two columns a row names."""
        keys = {folded(cell) for cell in cells if cell}
        # A single letter is likelier a value than a name, unless its partner stands beside it.
        usual = keys if {"x", "y"} <= keys else keys - {"x", "y"}
        sides = zip(self.wanted(cells), (INPUTS, _OUTPUTS), strict=True)
        found = [folded(own) in keys if isinstance(own, str) else not usual.isdisjoint(names) for own, names in sides]
        return sum(found) if len(keys) > 1 else 0

    def choose(self, names: Sequence[str], place: str, rows: Sequence[Row], has_header: bool = True) -> list[int]:
        """The columns that the task names; else those with the usual names; else the only ones left."""
        role = "label" if self.task.name == "classification" else "output"
        hint = f"Name them with task.input and task.{role}"
        limit = "The input is one column, so to read several, join them into one"
        found = self._found_by_name(names, place)
        rest = [i for i, name in enumerate(names) if i not in found and folded(name) not in ROW_NUMBERS]
        if None in found and len(rest) != found.count(None):
            raise InputError(
                f"{place}: cannot tell which column is which, of {', '.join(names)[:300]}. {hint}. {limit}"
            )
        if found == [None, None] and role == "label":
            # An input has one label, so the labels are the column with fewer values.
            first, second = (len({cells[i] for _, cells in rows if i < len(cells)}) for i in rest)
            if first < second < 2 * first and not self.columns:
                raise InputError(f"{place}: {names[rest[0]]!r} repeats like a label, but may be the input. {hint}")
            rest = rest[::-1] if first < second or (first == second and self.is_label_first) else rest
        chosen = [rest.pop(0) if i is None else i for i in found]
        if chosen[0] == chosen[1]:
            raise InputError(f"{place}: the input and the {role} are the same column, {names[chosen[0]]!r}")
        outcome = f"the input is {names[chosen[0]]!r} and the {role} {names[chosen[1]]!r}"
        texts = [i for i in rest if may_be_an_input(names, i, rows) and not _spells_out(rows, i, chosen[1])]
        if texts and self.wanted(names)[0] is None:
            doubt(f"{place}: the input may be {names[chosen[0]]!r} or {names[texts[0]]!r}. Set task.input. {limit}")
        if rest and None in self.wanted(names):
            self.notes.append(f"{place}: {outcome}; {', '.join(repr(names[i]) for i in rest)[:200]} unused. {hint}")
        if not self.columns:
            is_named = has_header and all(names[i] and names.count(names[i]) == 1 for i in chosen)
            self.columns = tuple(names[i] if is_named else i + 1 for i in chosen)
            self.read_as, self.is_label_first = f"In the training data {outcome}.", chosen[1] < chosen[0]
        return chosen

    def _found_by_name(self, names: Sequence[str], place: str) -> list[int | None]:
        found = [None if name is None else named_column(names, name, place) for name in self.wanted(names)]
        # `source` may as well say where a text is from, so the plainest names go first.
        plainest = INPUTS[:2], ("output", "target") if self.task.name == "pairs" else _OUTPUTS[:2]
        for side, usual in enumerate((INPUTS, _OUTPUTS)):
            matches = [i for i, name in enumerate(names) if folded(name) in usual and i not in found]
            matches = [i for i in matches if folded(names[i]) in plainest[side]] or matches
            if found[side] is None and len(matches) == 1:
                found[side] = matches[0]
        return found


def may_be_an_input(names: Sequence[str], column: int, rows: Sequence[Row]) -> bool:
    """Whether most rows have a sentence in this column, and its name does not call that a remark."""
    cells = [cell_at(cells, column) for _, cells in rows[:SAMPLE_ROWS]]
    sentences = [cell for cell in cells if len(cell.split()) > 2 and not _TIME.search(cell)]
    return 2 * len(sentences) > len(cells) and len(set(sentences)) > 1 and folded(names[column]) not in REMARKS


def _spells_out(rows: Sequence[Row], column: int, label: int) -> bool:
    """Whether a column only gives each of a few labels another name."""
    pairs = {(cell_at(cells, column), cell_at(cells, label)) for _, cells in rows}
    names, labels = map(set, zip(*pairs, strict=True))
    return len(pairs) == len(names) == len(labels) <= len(rows) / 4


def input_names(cells: Sequence[str], trained_on: str | int | None) -> list[str]:
    """Finds the cells of a header that name the input, as training's header did or else in a usual way."""
    # Where training had no header, this row may be data too, and "question" one of its labels.
    wanted = INPUTS[:2] if isinstance(trained_on, int) else (folded(trained_on or "input"), *INPUTS[:-1])
    return [cell for name in wanted for cell in cells if folded(cell) == name]


def input_column(names: Sequence[str], trained_on: str | int | None, place: str) -> int:
    name = next(iter(input_names(names, trained_on)), trained_on or "text")
    return 0 if len(names) == 1 else named_column(names, name, f"{place}, which should be a header,")
