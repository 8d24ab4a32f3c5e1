"""Keeps what is tested on out of the training data, and out of the validation data."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

from xorjax.core.errors import InputError
from xorjax.tasks.files.columns import Records
from xorjax.tasks.files.doubts import doubt, is_strict
from xorjax.tasks.files.settings import OwnTask

T = TypeVar("T")
Keys = Mapping[str, Sequence[Hashable]]
"""For each split, what tells each of its examples from the others."""

_LATER = {"train": ("validation", "test"), "validation": ("test",), "test": ()}
_PAIRS = [(earlier, later) for earlier, names in _LATER.items() for later in names]
_LONG_LINE = 40
"""Shorter lines often repeat by chance."""
_COPIED_SHARE = 0.2
"""A held-out text with more copied lines than this does not repeat itself by chance."""
_KEEP = "split_overlap = 'keep' if the splits are meant to share them"


def unshared(records: Records, keys: Keys, task: OwnTask, notes: list[str]) -> dict[str, list[bool]]:
    """Marks the examples that stay in each split: those that no later split has too."""
    stay = {name: [True] * len(split) for name, split in records.items()}
    if task.split_overlap == "keep" or not is_strict():
        return stay
    for name, split in records.items():
        later = [other for other in _LATER[name] if other in records]
        held = {key: record for other in later for key, record in zip(keys[other], records[other], strict=True)}
        stay[name] = [key not in held for key in keys[name]]
        if not (count := stay[name].count(False)):
            continue
        first = stay[name].index(False)
        record, twin = split[first], held[keys[name][first]]
        found = (
            f"{count:,} of the {len(split):,} {name} examples are also in the {' or '.join(later)} data; "
            f"the first is {record.place}, also at {twin.place}"
        )
        found += (
            ", once both are cut into at most max_length tokens"
            if record.input != twin.input and task.too_long == "truncate"
            else ""
        )
        if count == len(split):
            raise InputError(f"{found}. Give other files, or set {_KEEP}")
        if 2 * count > len(split) and task.split_overlap is None:
            doubt(f"{found}. Set split_overlap = 'drop' to leave them out of {name}, or {_KEEP}")
        notes.append(f"{found}. They are left out of {name}")
    return stay


def check_copies(records: Records, inputs: Keys, stay: Mapping[str, Sequence[bool]], task: OwnTask) -> None:
    """Refuses to drop a row while its `inputs` stay with another output, which would teach the wrong answer."""
    for name, split in records.items() if task.split_overlap is None else ():
        staying = set(itertools.compress(inputs[name], stay[name]))
        for record, given, stays in zip(split, inputs[name], stay[name], strict=True):
            if not stays and given in staying:
                doubt(
                    f"{record.place} is in the held-out data too. Its inputs recur with other outputs, so that may be "
                    "chance. Set split_overlap = 'keep' if it is, or split_overlap = 'drop' if such rows are copies"
                )


def kept(splits: Mapping[str, Sequence[T]], stay: Mapping[str, Sequence[bool]]) -> dict[str, list[T]]:
    return {name: list(itertools.compress(split, stay[name])) for name, split in splits.items()}


def lookalikes(records: Records, seen: Keys) -> Iterator[str]:
    """Tells of the examples in two splits that remain. `seen` holds each as the model will see it."""
    for earlier, later in _PAIRS:
        first = dict(zip(reversed(seen[earlier]), reversed(records[earlier]), strict=True))
        shared = [(record, first[x]) for x, record in zip(seen[later], records[later], strict=True) if x in first]
        for record, twin in shared[:1]:
            yield (
                f"to the model, {len(shared):,} of the {len(records[later]):,} {later} inputs look the same as one in "
                f"{earlier}; the first is {record.place}, like {twin.place}"
            )


def without_held_out_texts(texts: Mapping[str, str], task: OwnTask, notes: list[str]) -> dict[str, str]:
    """Cuts the text of a validation or test file out of an earlier split that holds all of it."""
    apart = dict(texts)
    for earlier, later in _PAIRS if task.split_overlap != "keep" and is_strict() else ():
        passage = texts.get(later, "").strip()
        if len(passage) > _LONG_LINE and passage in apart.get(earlier, ""):
            apart[earlier] = apart[earlier].replace(passage, "")
            if not apart[earlier].strip():
                raise InputError(f"the {earlier} and {later} files have the same lines. Give others, or set {_KEEP}")
            notes.append(f"the {later} text is also in the {earlier} text, and is left out of that")
    return apart


def check_copied_lines(texts: Mapping[str, str], task: OwnTask, notes: list[str]) -> None:
    """Refuses running text whose splits share passages, and tells of lines that merely recur, as a refrain does."""
    for earlier, later in _PAIRS:
        lines = {line for line in texts[later].split("\n") if len(line) > _LONG_LINE}
        # A few lines can be looked for anywhere, which also covers a text without line breaks.
        count = texts[earlier].count if len(lines) <= 100 else Counter(texts[earlier].split("\n")).__getitem__
        counts = [count(line) for line in lines]
        shared = len(counts) - counts.count(0)
        found = f"{shared:,} of the {len(lines):,} long lines of the {later} text are in the {earlier} text too"
        # A line that the text repeats many times is part of its nature.
        is_copied = earlier == "train" and counts.count(1) > _COPIED_SHARE * len(lines)
        if is_copied and task.split_overlap != "keep":
            doubt(f"{found}. Delete them from one of the two, or set {_KEEP}")
        if shared:
            notes.append(found)
