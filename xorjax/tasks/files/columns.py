"""Decides which columns of a table hold the input and the output, and whether its first row names them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from xorjax.core.errors import InputError
from xorjax.tasks.files.numbers import are_mostly_numbers, is_missing, is_number
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.files.table import (
    REMARKS,
    SAMPLE_ROWS,
    ColumnKey,
    Row,
    TextTable,
    cell_at,
    column_index,
    folded,
    usual_width,
)
from xorjax.tasks.files.text import IS_LENIENT, Source, refuse_guess

PLAIN_INPUTS = ("input", "text")
INPUTS = (*PLAIN_INPUTS, "source", "src", "sentence", "review", "message", "question", "prompt", "x")
_TEXT_OUTPUTS = ("label", "output", "target", "tgt", "class", "category", "sentiment", "answer", "completion", "y")
_PLAIN_NUMBER_OUTPUTS = ("output", "target", "label", "y")
_NUMBER_OUTPUTS = (*_PLAIN_NUMBER_OUTPUTS, "score", "rating", "value", "price")
_ROW_NUMBERS = ("", "id", "index", "idx", "#", "no.", "unnamed: 0")
COLUMN_NAME = re.compile(r"[^\W\d][\w()-]*( [\w()-]+)?")  # one or two words, with no punctuation
_TIMESTAMP = re.compile(r"^.{0,24}\d:\d\d.{0,16}$")


class Record(NamedTuple):
    """One example as the user gave it."""

    source: str
    line: int
    input: Any
    """From a file, this is text or the cells of several columns. From Python, it may be a tuple of tokens."""
    output: Any

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}" if self.source != "X" else f"X[{self.line}]"


Records = Mapping[str, list[Record]]
"""Each split has its records."""


@dataclass
class Reading:
    """What reading a task's files has found so far. The later files follow the first table."""

    task: OwnTask
    notes: list[str] = field(default_factory=list)
    columns: tuple[ColumnKey, ...] = ()
    """These are the first table's inputs and output: their names, or with no header their numbers."""
    is_label_first: bool = False

    def __post_init__(self) -> None:
        if IS_LENIENT.get():
            self.task = self.task.model_copy(update={"totals": "keep", "split_overlap": "keep"})

    @property
    def names(self) -> list[str]:
        """Gives the inputs and the output as messages call them."""
        return [key if isinstance(key, str) else f"column {key}" for key in self.columns] or ["input", "output"]

    @property
    def output_role(self) -> str:
        return "label" if self.task.name == "classification" else "output"

    def wanted(self, names: Sequence[str] = ()) -> tuple[ColumnKey | None, ...]:
        """Gives the inputs and the output to look for among these names: the first table's, or else the task's."""
        task = self.task
        are_present = (isinstance(key, str) and folded(key) in map(folded, names) for key in self.columns)
        if self.columns and (task.name == "regression" or all(are_present)):
            return self.columns
        inputs = task.input if isinstance(task.input, tuple) else [task.input]
        return *inputs, task.label if task.output is None else task.output

    def header_score(self, cells: list[str]) -> int:
        """A row scores for naming an input and for naming the output. A name that the user gave is no chance."""
        found, is_regression = {folded(cell) for cell in cells if cell}, self.task.name == "regression"
        if len(found) < 2 or self.task.header is False:
            return 0
        # In text, a single letter is likelier a value than a name, unless its partner stands beside it.
        words = found if is_regression or {"x", "y"} <= found else found - {"x", "y"}

        def has(key: ColumnKey | None, usual: Sequence[str]) -> bool:
            return folded(key) in found if isinstance(key, str) else not words.isdisjoint(usual)

        *inputs, output = self.wanted(cells)
        usual_outputs = _NUMBER_OUTPUTS if is_regression else _TEXT_OUTPUTS
        score = any(has(key, INPUTS) for key in inputs) + has(output, usual_outputs)
        return score + 1 if score and self.wants_names else score

    @property
    def wants_names(self) -> bool:
        return any(isinstance(key, str) for key in self.wanted())

    def choose(self, table: TextTable) -> list[int]:
        """Gives the indices of the inputs and the output, and remembers those of the first table."""
        names = table.names
        wanted = [None if key is None else column_index(names, key, table.place) for key in self.wanted(names)]
        chosen = (_number_columns if self.task.name == "regression" else _text_columns)(table, wanted, self)
        if twice := [names[i] for i in chosen if chosen.count(i) > 1]:
            raise InputError(f"{table.place}: the column {twice[0]!r} is named twice among the inputs and the output")
        if not self.columns:
            is_named = table.has_header and all(names[i] and names.count(names[i]) == 1 for i in chosen)
            self.columns = tuple(names[i] if is_named else i + 1 for i in chosen)
            self.is_label_first = chosen[-1] < chosen[0]
        return chosen


def data_columns(names: Sequence[str]) -> list[int]:
    """Gives the columns that do not just number the rows."""
    return [i for i, name in enumerate(names) if folded(name) not in _ROW_NUMBERS]


def _text_columns(table: TextTable, wanted: list[int | None], reading: Reading) -> list[int]:
    """Takes the wanted columns; else those with the usual names; else the only ones left."""
    names, place, role = table.names, table.place, reading.output_role
    hint = f"Name them with task.input and task.{role}"
    limit = "The input is one column, so to read several, join them into one"
    # `source` may as well say where a text is from, so the plainest names go first.
    plain_outputs = ("label", "output") if role == "label" else ("output", "target")
    found = list(wanted)
    for side, (plain, usual) in enumerate([(PLAIN_INPUTS, INPUTS), (plain_outputs, _TEXT_OUTPUTS)]):
        free = [i for i in range(len(names)) if i not in found]
        matches = _called(plain, names, free) or _called(usual, names, free)
        if found[side] is None and len(matches) == 1:
            found[side] = matches[0]
    rest = [i for i in data_columns(names) if i not in found]
    if None in found and len(rest) != found.count(None):
        raise InputError(f"{place}: cannot tell which column is which, of {', '.join(names)[:300]}. {hint}. {limit}")
    if found == [None, None] and role == "label":
        # An input has one label, so the labels are the column with fewer values.
        left, right = (len({cells[i] for _, cells in table.rows if i < len(cells)}) for i in rest)
        if left < right < 2 * left and not reading.columns:
            raise InputError(f"{place}: {names[rest[0]]!r} repeats like a label, but may be the input. {hint}")
        if left < right or (left == right and reading.is_label_first):
            rest.reverse()
    text, output = (rest.pop(0) if i is None else i for i in found)
    rivals = [i for i in rest if _holds_sentences(table, i) and not _spells_out_labels(table, i, output)]
    if rivals and wanted[0] is None:
        refuse_guess(f"{place}: the input may be {names[text]!r} or {names[rivals[0]]!r}. Set task.input. {limit}")
    if rest and None in wanted:
        outcome = f"the input is {names[text]!r} and the {role} {names[output]!r}"
        reading.notes.append(f"{place}: {outcome}; {_quoted(names, rest)} unused. {hint}")
    return [text, output]


def _number_columns(table: TextTable, wanted: list[int | None], reading: Reading) -> list[int]:
    """Takes the wanted columns of a regression, or else those that their names and their values suggest."""
    names, place, usable = table.names, table.place, data_columns(table.names)
    hint = "Name them with task.input and task.output"
    limit = "A regression reads one column of text, or else columns of numbers"
    numeric = _numeric_columns(table.rows)
    inputs, output = [i for i in wanted[:-1] if i is not None], wanted[-1]
    if output is None:
        # It is the one column with a usual name, or the only one of numbers, or the second of two.
        free = [i for i in usable if i not in inputs]
        guesses = [_called(usual, names, free) for usual in (_PLAIN_NUMBER_OUTPUTS, _NUMBER_OUTPUTS)]
        guesses += [[i for i in free if i in numeric], free[-1:] if len(usable) == 2 else []]
        output = next((guess[0] for guess in guesses if len(guess) == 1), None)
    others = [i for i in usable if i != output]
    inputs = inputs or _likely_inputs(names, others, numeric)
    texts = [i for i in inputs or others if i not in numeric and not all(map(is_missing, table.column(i, SAMPLE_ROWS)))]
    if output is not None and texts and len(inputs or others) > 1:
        remedy = "Join the inputs into one column, or name those to read with task.input"
        raise InputError(f"{place} has text in {_quoted(names, texts, ' and ')}. {limit}. {remedy}")
    if output is None or not inputs:
        listed = ", ".join(name if i in numeric else f"{name} (text)" for i, name in enumerate(names))
        raise InputError(f"{place}: cannot tell which column is which, of {listed[:300]}. {hint}")
    if wanted[0] is None and (unused := [i for i in others if i not in inputs]):
        outcome = f"the input is {_quoted(names, inputs)}, with {_quoted(names, unused)} unused"
        is_plain = folded(names[inputs[0]]) in PLAIN_INPUTS
        if any(_holds_sentences(table, i) or (i in numeric and not is_plain) for i in unused):
            refuse_guess(f"{place}: set task.input to say whether {outcome}. {limit}")
        reading.notes.append(f"{place}: {outcome}. {hint}")
    return [*inputs, output]


def _likely_inputs(names: Sequence[str], free: list[int], numeric: set[int]) -> list[int]:
    """Takes the columns but remarks, if they hold numbers or are only one. Otherwise the text with a usual name."""
    free = [i for i in free if i in numeric or folded(names[i]) not in REMARKS] or free
    if len(free) == 1 or numeric.issuperset(free):
        return free
    texts = _called(INPUTS, names, [i for i in free if i not in numeric])
    return texts if len(texts) == 1 else []


def _called(usual: Sequence[str], names: Sequence[str], columns: Sequence[int]) -> list[int]:
    return [i for i in columns if folded(names[i]) in usual]


def _quoted(names: Sequence[str], columns: Sequence[int], separator: str = ", ") -> str:
    return separator.join(repr(names[i]) for i in columns)[:200]


def _numeric_columns(rows: Sequence[Row]) -> set[int]:
    sample = [cells for _, cells in rows[:SAMPLE_ROWS]]
    width = max(map(len, sample), default=0)
    return {i for i in range(width) if are_mostly_numbers([cell_at(cells, i) for cells in sample])}


def _holds_sentences(table: TextTable, column: int) -> bool:
    """Whether most rows have a sentence in this column, and its name does not call that a remark."""
    cells = table.column(column, SAMPLE_ROWS)
    sentences = [cell for cell in cells if len(cell.split()) > 2 and not _TIMESTAMP.search(cell)]
    return 2 * len(sentences) > len(cells) and len(set(sentences)) > 1 and folded(table.names[column]) not in REMARKS


def _spells_out_labels(table: TextTable, column: int, label: int) -> bool:
    """Whether a column only gives each of a few labels another name."""
    names, labels = table.column(column), table.column(label)
    return len(set(zip(names, labels, strict=True))) == len(set(names)) == len(set(labels)) <= len(labels) / 4


def guess_header(reading: Reading, source: Source, rows: list[Row], start: int) -> tuple[int, bool]:
    """Tells a header from an example by the rows below it. It warns of the guess, and refuses one that is in doubt."""
    task = reading.task
    if usual_width(rows) < 2:
        raise InputError(
            f"{source.name} has no columns. It needs two, as in LABEL<tab>TEXT, TEXT,LABEL, TEXT;LABEL or TEXT|LABEL, "
            "or a delimiter to match. Also read: JSON Lines, 'IN: ... OUT: ...', and train_file = ['in.txt', 'out.txt']"
        )
    # A usual name in a row that is not full is no value.
    if named := [i for i in range(start) if reading.header_score(rows[i][1])]:
        return named[0], True
    first, below = rows[start][1], rows[start + 1 :]
    has_usual_name, is_known = reading.header_score(first) > 0, task.header is not None or reading.wants_names
    if task.name == "classification":
        seems_header = is_first_row_unique(rows[start:])
    elif task.name == "pairs":
        seems_header = has_usual_name or is_first_row_terse(rows[start:])
    else:
        heads = [cell_at(first, i) for i in _numeric_columns(below)]
        seems_header = not below or not (any(map(is_number, heads)) or all(map(is_missing, heads)))
        is_known |= seems_header and has_usual_name
    is_numbered = first == [str(i) for i in range(len(first))]  # as pandas names columns
    seems_header |= is_numbered and is_first_row_unique([(line, cells[:1]) for line, cells in rows[start:]])
    has_header = task.header is not False if is_known else seems_header
    if task.name == "classification" and has_header and task.skip_rows is None and _is_header_of_labels(below):
        start += 1  # the first row was a title
    if not is_known:
        place = source.at(rows[start][0])
        if not is_numbered and _contradicts_guess(rows[start:], has_header, task.name):
            refuse_guess(f"{place} may be a header or an example. Set header = true or header = false")
        read_as, other = ("the header", "false") if has_header else ("data", "true")
        source.notes.append(f"{place} is read as {read_as}. If that is wrong, set header = {other}")
    return start, has_header


def _contradicts_guess(rows: list[Row], has_header: bool, task_name: str) -> bool:
    """Whether the words of the first row speak against the guess that it is a header, or that it is none."""
    first = [cell for cell in rows[0][1] if cell]
    are_names = all(map(COLUMN_NAME.fullmatch, first))
    if task_name == "classification":
        # A header's label is in no other row, and nor is a rare one.
        label_counts = min(_value_counts(rows[1:]), key=len, default=Counter())
        return has_header and not are_names and 1 in label_counts.values()
    if task_name == "pairs":
        words = _word_counts(rows)
        is_brief = words[0] == len(first) or words[0] < median(words)
        return not are_names if has_header else are_names and is_brief and is_first_row_unique(rows)
    return False


def is_first_row_unique(rows: Sequence[Row]) -> bool:
    """Whether no value of the first row recurs in its column, but in copies of that row. An empty cell has none."""
    first = rows[0][1]
    columns = [i for i, cell in enumerate(first) if cell or IS_LENIENT.get()]
    return not any(cells[i : i + 1] == [first[i]] for _, cells in rows if cells != first for i in columns)


def is_first_row_terse(rows: list[Row]) -> bool:
    """Whether the first row has one word in each column, and every row below it more."""
    first, *below = _word_counts(rows)
    return first <= len(rows[0][1]) < min(below, default=0)


def _is_header_of_labels(rows: list[Row]) -> bool:
    """Whether the first row has single words, and the only rare value in a column of labels."""
    labels = (set(counts) for counts in _value_counts(rows[1:]) if len(counts) > 1 and min(counts.values()) >= 5)
    return any(values.isdisjoint(rows[0][1]) for values in labels) and " " not in "".join(rows[0][1])


def _value_counts(rows: list[Row]) -> list[Counter[str]]:
    return [Counter(column) for column in zip(*(cells for _, cells in rows), strict=False)]


def _word_counts(rows: list[Row]) -> list[int]:
    return [len(" ".join(cells).split()) for _, cells in rows[:SAMPLE_ROWS]]
