"""What in the user's examples would make the results mislead."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xorjax.errors import InputError
from xorjax.study.own_data.columns import Record

MAX_LABELS = 10_000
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
    if len(first) > MAX_LABELS:
        raise InputError(f"{len(first):,} different labels are past the limit of {MAX_LABELS:,}; is it a 'pairs' task?")
    if len(trained) > max(10, len(records["train"]) // 2):
        yield f"{len(records['train']):,} training examples have {len(trained):,} labels; are the columns swapped?"
    if unseen := [record for label, record in first.items() if label not in trained]:
        yield f"{len(unseen):,} label(s) never occur in training, such as {unseen[0].output!r} ({unseen[0].place})"
    spellings: dict[str, Record] = {}
    for label, record in first.items():
        spelling = unicodedata.normalize("NFKC", str(label)).casefold().removesuffix(".0").rstrip(".")
        if (other := spellings.setdefault(spelling, record)) is not record:
            yield f"{other.output!r} ({other.place}) and {label!r} ({record.place}) count as different labels"
            break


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


def overlaps(records: Records) -> Iterator[str]:
    for earlier, later in (("train", "validation"), ("train", "test"), ("validation", "test")):
        inputs = {record.input: record for record in reversed(records[earlier])}
        if shared := [record for record in records[later] if record.input in inputs]:
            yield (
                f"the splits overlap: {len(shared):,} of the {len(records[later]):,} {later} inputs are also in "
                f"{earlier}, which flatters the {later} figures; the first is {shared[0].place}, "
                f"also at {inputs[shared[0].input].place}"
            )
