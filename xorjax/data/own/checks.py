"""What in the user's examples would make the results mislead."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from xorjax.core.errors import InputError
from xorjax.data.numbers import is_missing, is_number
from xorjax.data.own.columns import Record
from xorjax.data.scaling import Table

MAX_LABELS = 10_000
_FEW_CLASSES = 4
"""So many whole numbers are likelier to be the codes of classes than amounts."""
_REGRESSION_HINT = "the labels look like numbers. To predict an amount, set task.name = 'regression'"
_FEW_ROWS = 20
_FAR = 5
"""A number is suspect if it lies this many times the range of all the others away from them."""
_LONG_LINE = 40
"""Shorter lines often repeat by chance."""
_PAIRS_OF_SPLITS = (("train", "validation"), ("train", "test"), ("validation", "test"))
Records = Mapping[str, Sequence[Record]]


def check_labels(records: Records) -> Iterator[str]:
    first: dict[Any, Record] = {}
    for record in (record for split in records.values() for record in split):
        if record.output == "":
            raise InputError(f"{record.place}: the label is empty")
        first.setdefault(record.output, record)
    trained = {record.output for record in records["train"]}
    if len(first) < 2:
        raise InputError(f"every example has the label {next(iter(first))!r}, so there is nothing to tell apart")
    are_amounts = _look_like_amounts(list(map(str, first)))
    if len(first) > MAX_LABELS:
        hint = _REGRESSION_HINT if are_amounts else "is it a 'pairs' task?"
        raise InputError(f"{len(first):,} different labels are past the limit of {MAX_LABELS:,}; {hint}")
    if are_amounts:
        yield f"{_REGRESSION_HINT}. As classes, its {len(first):,} values have no order, and a near miss is just wrong"
    elif len(trained) > max(10, len(records["train"]) // 2):
        yield f"{len(records['train']):,} training examples have {len(trained):,} labels; are the columns swapped?"
    if unseen := [record for label, record in first.items() if label not in trained]:
        yield f"{len(unseen):,} label(s) never occur in training, such as {unseen[0].output!r} ({unseen[0].place})"
    counts = Counter(record.output for record in records["train"])
    if (lone := [label for label, count in counts.items() if count == 1]) and median(counts.values()) >= 20:
        yield f"the label {lone[0]!r} is only once in training ({first[lone[0]].place}); is that row a total?"
    spellings: dict[str, Record] = {}
    for label, record in first.items():
        spelling = unicodedata.normalize("NFKC", str(label)).casefold().removesuffix(".0").rstrip(".")
        if (other := spellings.setdefault(spelling, record)) is not record:
            yield f"{other.output!r} ({other.place}) and {label!r} ({record.place}) count as different labels"
            break


def _look_like_amounts(labels: Sequence[str]) -> bool:
    """Whether nearly all the different labels are numbers, and too many or too fine to be codes such as 007."""
    labels = [label for label in labels if not is_missing(label)]
    numbers = [label for label in labels if is_number(label) and not re.match(r"0\d", label)]
    has_fractions = any(re.search(r"[.,]\d*[1-9]", label) for label in numbers)
    return len(numbers) > (2 if has_fractions else _FEW_CLASSES) and len(numbers) >= 0.8 * len(labels)


def suspect_numbers(table: Table, names: Sequence[str], records: Sequence[Record]) -> Iterator[str]:
    """Warns of a last row that adds up the others, and of values far from all others. The output's column is last."""
    if len(table) < _FEW_ROWS:
        return
    *outputs, last = table[:, -1]
    # Whole numbers around 0 add up to the last one by chance.
    is_sum = abs(last - sum(outputs)) < 1e-6 * abs(last) and (last % 1 or abs(last) > np.abs(outputs).max())
    if is_sum or str(records[-1].input).casefold().rstrip(":") in ("total", "sum"):
        yield f"{records[-1].place} looks like the total of the rows above it. It is kept; if it is one, remove it"
        return
    for name, values in zip(names, table.T, strict=True):
        row = int(np.abs(values - np.median(values)).argmax())
        others = np.delete(values, row)
        if 0 < _FAR * np.ptp(others) < np.abs(others - values[row]).min():
            yield (
                f"{records[row].place}: {name!r} is {values[row]:.12g}, and all the others lie from "
                f"{others.min():.12g} to {others.max():.12g}. It is kept; is it a slip, or a code for no value?"
            )


def contradictions(records: Records) -> Iterator[str]:
    first: dict[Any, Record] = {}
    clashes: dict[Any, Record] = {}
    for record in (record for split in records.values() for record in split):
        if first.setdefault(record.input, record).output != record.output:
            clashes.setdefault(record.input, record)
    for key, record in list(clashes.items())[:1]:
        yield (
            f"{len(clashes):,} input(s) have contradictory outputs, and all are kept; the first has "
            f"{str(first[key].output)[:40]!r} at {first[key].place} and {str(record.output)[:40]!r} at {record.place}"
        )


def overlaps(records: Records, seen: Mapping[str, Sequence[Any]]) -> Iterator[str]:
    """Warns of inputs that are in two splits. `seen` holds each record's input as the model will see it."""
    for earlier, later in _PAIRS_OF_SPLITS:
        first = dict(zip(reversed(seen[earlier]), reversed(records[earlier]), strict=True))
        shared = [(record, first[x]) for x, record in zip(seen[later], records[later], strict=True) if x in first]
        if not shared:
            continue
        merged = sum(record.input != other.input for record, other in shared)
        cause = (
            f". {merged:,} of them differ only in what max_length cuts off or the vocabulary lacks" if merged else ""
        )
        yield (
            f"the splits overlap: {len(shared):,} of the {len(records[later]):,} {later} inputs are also in "
            f"{earlier}, which flatters the {later} figures; the first is {shared[0][0].place}, "
            f"also at {shared[0][1].place}{cause}"
        )


def text_overlaps(seen: Mapping[str, str]) -> Iterator[str]:
    """Warns of long lines that are in two splits of a running text. `seen` holds each as the model will see it."""
    for earlier, later in _PAIRS_OF_SPLITS:
        lines = {line for line in seen[later].split("\n") if len(line) > _LONG_LINE}
        # A few lines can be looked for anywhere, which also covers a text without line breaks.
        others = seen[earlier] if len(lines) <= 100 else set(seen[earlier].split("\n"))
        if shared := sum(line in others for line in lines):
            yield (
                f"the splits overlap: {shared:,} of the {len(lines):,} long lines of the {later} text are in the "
                f"{earlier.replace('train', 'training')} text too"
            )
