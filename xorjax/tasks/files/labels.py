"""Checks the labels of a classification, and merges those that are one label spelt in two ways."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from xorjax.core.errors import InputError
from xorjax.tasks.files.columns import Record, Records
from xorjax.tasks.files.doubts import doubt
from xorjax.tasks.files.numbers import is_missing, is_number

MAX_LABELS = 10_000
_FEW_CLASSES = 4
"""So many whole numbers are likelier to be the codes of classes than amounts."""
_REGRESSION_HINT = "the labels look like numbers. To predict an amount, set task.name = 'regression'"


def with_one_spelling(records: dict[str, list[Record]], choice: str) -> dict[str, list[Record]]:
    """Refuses labels that are spelt nearly alike, or by `choice` gives them their commonest spelling or keeps them."""
    everything = [record for split in records.values() for record in split]
    counts = Counter(record.output for record in everything)
    commonest: dict[str, Any] = {}
    merged = {label: commonest.setdefault(_plain(str(label)), label) for label, _ in counts.most_common()}
    if choice == "merge":
        return {name: [r._replace(output=merged[r.output]) for r in split] for name, split in records.items()}
    if choice == "error" and (odd := next((r for r in everything if merged[r.output] != r.output), None)):
        usual = next(record for record in everything if record.output == merged[odd.output])
        doubt(
            f"the label {odd.output!r} ({odd.place}) is nearly {usual.output!r} ({usual.place}). "
            "Set similar_labels = 'merge' if such labels are one, or similar_labels = 'keep' if they differ"
        )
    return records


def _plain(label: str) -> str:
    """A label without its case, its spacing, its invisible characters, and a last full stop or ".0"."""
    letters = (c for c in unicodedata.normalize("NFKC", label).casefold() if unicodedata.category(c) != "Cf")
    return re.sub(r"(?<=\w)[ _](?=\w)| |(?<=\w)\.$|(?<=\d)[.,]0+$", "", "".join(letters))


def check_labels(records: Records) -> Iterator[str]:
    first: dict[Any, Record] = {}
    for record in (record for split in records.values() for record in split):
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
        yield f"the label {lone[0]!r} is only once in training ({first[lone[0]].place})"


def _look_like_amounts(labels: Sequence[str]) -> bool:
    """Whether nearly all the different labels are numbers, and too many or too fine to be codes such as 007."""
    labels = [label for label in labels if not is_missing(label)]
    numbers = [label for label in labels if is_number(label) and not re.match(r"0\d", label)]
    has_fractions = any(re.search(r"[.,]\d*[1-9]", label) for label in numbers)
    return len(numbers) > (2 if has_fractions else _FEW_CLASSES) and len(numbers) >= 0.8 * len(labels)
