"""Finds what would make results mislead: totals, labels in two spellings, empty outputs, and leaks between splits."""

import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any, TypeVar

import numpy as np

from xorjax.core.errors import InputError
from xorjax.tasks.files.columns import Reading, Record, Records
from xorjax.tasks.files.numbers import are_mostly_numbers, is_missing, is_number, read_numbers
from xorjax.tasks.files.table import SAMPLE_ROWS, Row, TextTable, cell_at, drop_rows
from xorjax.tasks.files.text import refuse_guess

T = TypeVar("T")
Keys = Mapping[str, Sequence[Hashable]]
"""For each split, these tell each of its examples from the others."""

MAX_LABELS = 10_000
_FEW_CLASSES = 4  # so many whole numbers are likelier to be the codes of classes than amounts
_TOTAL = re.compile(
    r"((\w+ |sub-?)?totals?|sum|count|average|mean|summe|gesamt|totale|totaal|合計|合计|합계|итого) ?:?"
)
_FEW_ROWS = 5  # fewer rows add up to the next one by chance
_SPLIT_PAIRS = list(itertools.combinations(("train", "validation", "test"), 2))
_LONG_LINE = 40  # shorter lines often repeat by chance
_COPIED_SHARE = 0.2  # a held-out text with more copied lines than this does not repeat itself by chance
_KEEP_HINT = "split_overlap = 'keep' if the splits are meant to share them"


def without_totals(table: TextTable, output: int, choice: str | None) -> list[Row]:
    """Leaves out a row that is named as a total and is one. A row with only one of these signs needs a `choice`."""
    rows = table.rows
    if choice == "keep":
        return rows
    named = {line: cells for line, cells in rows if _total_name(cells)}
    data = [row for row in rows if row[0] not in named]
    # A name that many rows have is a value, or a subtotal's.
    certain = {line for line, cells in named.items() if len(named) < _FEW_ROWS and _is_total(cells, data)}
    likely = {*_subtotals(rows, named), *_odd_last_rows(rows, named, data)}
    if len(data) > _FEW_ROWS:
        line, last = data[-1]
        # Whole numbers must add up exactly, since a power of two is within 1 of the sum of those before it.
        if _adds_up(last, data[:-1], output, tolerance=1e-15 if cell_at(last, output).isdigit() else 1e-6):
            likely.add(line)
    if likely - certain and choice is None:
        hint = "Set totals = 'drop' to leave such rows out, or totals = 'keep' if they are data"
        refuse_guess(f"{table.source.at(min(likely - certain))} looks like a total of other rows. {hint}")
    return drop_rows(rows, certain | likely, "of totals", table.source)


def _total_name(cells: list[str]) -> str | None:
    """Gives the word, such as "Total", of a row that has nothing else but numbers."""
    names = [cell for cell in cells if _TOTAL.fullmatch(cell.lower())]
    are_numbers = (cell in names or is_number(cell) or is_missing(cell) for cell in cells)
    return names[0] if 0 < len(names) < len(cells) and all(are_numbers) else None


def _subtotals(rows: list[Row], named: Mapping[int, list[str]]) -> Iterator[int]:
    """Yields the lines of the named rows that add up the rows since the one before."""
    start = 0
    for index, (line, cells) in enumerate(rows):
        if line in named:
            if "total" in "".join(cells).lower() and _is_total(cells, rows[start:index]):
                yield line
            start = index + 1


def _odd_last_rows(rows: list[Row], named: Mapping[int, list[str]], data: list[Row]) -> Iterator[int]:
    """Yields the lines of the named rows at the end, unless they pass for data, as the review "average" may."""
    for line, cells in itertools.takewhile(lambda row: row[0] in named, reversed(rows)):
        name = _total_name(cells)
        is_a_value = sum(name in other for other in named.values()) > 1
        is_usual = (any(cell_at(row, i) == cell for _, row in data) for i, cell in enumerate(cells) if cell != name)
        if not is_a_value and not all(is_usual):
            yield line


def _is_total(cells: list[str], others: list[Row]) -> bool:
    # A spreadsheet saves its numbers as it shows them, rounded.
    return any(_adds_up(cells, others, column, tolerance=1e-3) for column in range(len(cells)))


def _adds_up(cells: list[str], others: list[Row], column: int, tolerance: float) -> bool:
    """Whether a row has the sum of the others' numbers in this column, or the count of their texts."""
    cell = cell_at(cells, column)
    if len(others) < 2 or not is_number(cell):
        return False
    above = [cell_at(row, column) for _, row in others]
    if not are_mostly_numbers(above[:SAMPLE_ROWS]):
        return cell == str(len(above))
    try:
        numbers = read_numbers({"": [*above, cell]}, str)[:, 0]
    except InputError:
        return False
    terms, total = numbers[:-1], numbers[-1]
    # Whole numbers around 0 add up to another by chance.
    stands_out = total not in terms and (total % 1 or abs(total) > np.nanmax(np.abs(terms)))
    return bool(stands_out) and math.isclose(total, np.nansum(terms), rel_tol=tolerance)


def without_empty_outputs(records: list[Record], reading: Reading) -> list[Record]:
    """Refuses the records whose output is empty text, or leaves them out."""
    task, empty = reading.task, [record for record in records if record.output == ""]
    if not empty or (task.missing == "keep" and task.name == "pairs"):
        return records
    found = f"{empty[0].place}: the {reading.output_role} is empty, as in {len(empty):,} row(s)"
    if task.missing != "drop":
        other = ", or missing = 'keep' if the right answer is nothing" if task.name == "pairs" else ""
        refuse_guess(f"{found}. Set missing = 'drop' to leave such rows out{other}")
        return records
    if len(empty) == len(records):
        raise InputError(f"{found}, which are all")
    reading.notes.append(f"{found}. Such rows are dropped")
    return [record for record in records if record.output != ""]


def with_one_spelling(records: Records, choice: str) -> Records:
    """Refuses labels that are spelt nearly alike, or by `choice` gives them their commonest spelling or keeps them."""
    counts = Counter(record.output for record in itertools.chain(*records.values()))
    commonest: dict[str, Any] = {}
    merged = {label: commonest.setdefault(_plain_label(str(label)), label) for label, _ in counts.most_common()}
    if choice == "merge":
        return {name: [r._replace(output=merged[r.output]) for r in split] for name, split in records.items()}
    if choice == "error" and (odd := [label for label in counts if merged[label] != label]):
        label, usual, first = odd[0], merged[odd[0]], _first_with_each_label(records)
        refuse_guess(
            f"the label {label!r} ({first[label].place}) is nearly {usual!r} ({first[usual].place}). "
            "Set similar_labels = 'merge' if such labels are one, or similar_labels = 'keep' if they differ"
        )
    return records


def _plain_label(label: str) -> str:
    """Strips a label of its case, its spacing, its invisible characters, and a last full stop or ".0"."""
    letters = (c for c in unicodedata.normalize("NFKC", label).casefold() if unicodedata.category(c) != "Cf")
    return re.sub(r"(?<=\w)[ _](?=\w)| |(?<=\w)\.$|(?<=\d)[.,]0+$", "", "".join(letters))


def _first_with_each_label(records: Records) -> dict[Any, Record]:
    first: dict[Any, Record] = {}
    for record in itertools.chain(*records.values()):
        first.setdefault(record.output, record)
    return first


def label_warnings(records: Records) -> Iterator[str]:
    """Refuses too few or too many labels, and warns of those that are rare or look like amounts."""
    first, trained = _first_with_each_label(records), Counter(record.output for record in records["train"])
    if len(first) < 2:
        raise InputError(f"every example has the label {next(iter(first))!r}, so there is nothing to tell apart")
    are_amounts = _look_like_amounts(list(map(str, first)))
    amounts_hint = "the labels look like numbers. To predict an amount, set task.name = 'regression'"
    if len(first) > MAX_LABELS:
        hint = amounts_hint if are_amounts else "is it a 'pairs' task?"
        raise InputError(f"{len(first):,} different labels are past the limit of {MAX_LABELS:,}; {hint}")
    if are_amounts:
        yield f"{amounts_hint}. As classes, its {len(first):,} values have no order, and a near miss is just wrong"
    elif len(trained) > max(10, trained.total() // 2):
        yield f"{trained.total():,} training examples have {len(trained):,} labels; are the columns swapped?"
    if unseen := [label for label in first if label not in trained]:
        yield f"{len(unseen):,} label(s) never occur in training, such as {unseen[0]!r} ({first[unseen[0]].place})"
    if (lone := [label for label, count in trained.items() if count == 1]) and median(trained.values()) >= 20:
        yield f"the label {lone[0]!r} is only once in training ({first[lone[0]].place})"


def _look_like_amounts(labels: Sequence[str]) -> bool:
    """Whether nearly all the different labels are numbers, and too many or too fine to be codes such as 007."""
    labels = [label for label in labels if not is_missing(label)]
    numbers = [label for label in labels if is_number(label) and not re.match(r"0\d", label)]
    has_fractions = any(re.search(r"[.,]\d*[1-9]", label) for label in numbers)
    return len(numbers) > (2 if has_fractions else _FEW_CLASSES) and len(numbers) >= 0.8 * len(labels)


def contradiction_warnings(records: Records) -> Iterator[str]:
    first: dict[Any, Record] = {}
    clashes = [r for r in itertools.chain(*records.values()) if first.setdefault(r.input, r).output != r.output]
    if clashes:
        one, other = (f"{str(r.output)[:40]!r} at {r.place}" for r in (first[clashes[0].input], clashes[0]))
        count = len({record.input for record in clashes})
        yield f"{count:,} input(s) have contradictory outputs, and all are kept; the first has {one} and {other}"


def leak_free_masks(records: Records, keys: Keys, reading: Reading) -> dict[str, list[bool]]:
    """Marks the examples that stay in each split: those that no later split has too."""
    task, masks = reading.task, {name: [True] * len(split) for name, split in records.items()}
    if task.split_overlap == "keep":
        return masks
    for name, split in records.items():
        later = [other for earlier, other in _SPLIT_PAIRS if earlier == name and other in records]
        held_out = {key: record for other in later for key, record in zip(keys[other], records[other], strict=True)}
        masks[name] = [key not in held_out for key in keys[name]]
        if not (count := masks[name].count(False)):
            continue
        first = masks[name].index(False)
        record, twin = split[first], held_out[keys[name][first]]
        found = (
            f"{count:,} of the {len(split):,} {name} examples are also in the {' or '.join(later)} data; "
            f"the first is {record.place}, also at {twin.place}"
        )
        if record.input != twin.input and task.too_long == "truncate":
            found += ", once both are cut into at most max_length tokens"
        if count == len(split):
            raise InputError(f"{found}. Give other files, or set {_KEEP_HINT}")
        if 2 * count > len(split) and task.split_overlap is None:
            refuse_guess(f"{found}. Set split_overlap = 'drop' to leave them out of {name}, or {_KEEP_HINT}")
        reading.notes.append(f"{found}. They are left out of {name}")
    return masks


def masked(splits: Mapping[str, Sequence[T]], masks: Mapping[str, Sequence[bool]]) -> dict[str, list[T]]:
    return {name: list(itertools.compress(split, masks[name])) for name, split in splits.items()}


def lookalike_warnings(records: Records, seen: Keys) -> Iterator[str]:
    """Warns of the examples that remain in two splits. `seen` holds each as the model will see it."""
    for earlier, later in _SPLIT_PAIRS:
        first = dict(zip(reversed(seen[earlier]), reversed(records[earlier]), strict=True))
        if shared := [(record, first[x]) for x, record in zip(seen[later], records[later], strict=True) if x in first]:
            yield (
                f"to the model, {len(shared):,} of the {len(records[later]):,} {later} inputs look the same as one in "
                f"{earlier}; the first is {shared[0][0].place}, like {shared[0][1].place}"
            )


def without_held_out_texts(texts: Mapping[str, str], reading: Reading) -> dict[str, str]:
    """Cuts the text of a validation or test file out of an earlier split that holds all of it."""
    apart = dict(texts)
    for earlier, later in _SPLIT_PAIRS:
        passage = texts.get(later, "").strip()
        if reading.task.split_overlap != "keep" and len(passage) > _LONG_LINE and passage in apart.get(earlier, ""):
            apart[earlier] = apart[earlier].replace(passage, "")
            if not apart[earlier].strip():
                hint = f"Give others, or set {_KEEP_HINT}"
                raise InputError(f"the {earlier} and {later} files have the same lines. {hint}")
            reading.notes.append(f"the {later} text is also in the {earlier} text, and is left out of that")
    return apart


def check_copied_lines(texts: Mapping[str, str], reading: Reading) -> None:
    """Refuses running text whose splits share passages, and warns of lines that merely recur, as a refrain does."""
    for earlier, later in _SPLIT_PAIRS:
        lines = {line for line in texts[later].split("\n") if len(line) > _LONG_LINE}
        # A few lines can be looked for anywhere, which also covers a text without line breaks.
        count = texts[earlier].count if len(lines) <= 100 else Counter(texts[earlier].split("\n")).__getitem__
        counts = [count(line) for line in lines]
        shared = len(counts) - counts.count(0)
        found = f"{shared:,} of the {len(lines):,} long lines of the {later} text are in the {earlier} text too"
        # A line that the text repeats many times is part of its nature.
        is_copied = earlier == "train" and counts.count(1) > _COPIED_SHARE * len(lines)
        if is_copied and reading.task.split_overlap != "keep":
            refuse_guess(f"{found}. Delete them from one of the two, or set {_KEEP_HINT}")
        if shared:
            reading.notes.append(found)
