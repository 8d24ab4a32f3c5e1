"""The lengths of a study's examples: those that a curriculum allows, and those at which a user's code is checked."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError
from xorjax.tasks.encoding import Dataset

Stages = tuple[tuple[int, int], ...]
"""The first step and the longest length of each stage of a curriculum."""


def token_lengths(data: Dataset) -> tuple[int, ...]:
    """Lists the lengths, padding included, of the tokens in training, evaluation and decoding, shortest first."""
    lengths = {bucket.tokens.shape[1] for split in data.splits.values() for bucket in split}
    if data.layout.form == "sequence" and (data.origin.shown or len(data.splits["test"]) > 1):
        lengths.add(data.longest)
    # Running text is trained on in windows of one long row.
    return tuple(sorted({min(length, data.longest) for length in lengths}))


def source_lengths(data: Dataset) -> tuple[int, ...]:
    """Lists the lengths of what the encoder of an encoder-decoder reads, shortest first."""
    return tuple(sorted({bucket.source.shape[1] for split in data.splits.values() for bucket in split}))


def longest_trained(data: Dataset) -> int:
    """Gives the greatest length at which a gradient is taken."""
    return data.window or max(array.shape[1] for bucket in data.splits["train"] for array in bucket)


def fewest_tokens(data: Dataset) -> int:
    """Counts the tokens, without padding, of the shortest input."""
    buckets = (bucket for split in data.splits.values() for bucket in split)
    inputs = (ids for bucket in buckets for ids in bucket[:2] if ids.size and ids.dtype.kind == "i")
    return min(int(np.count_nonzero(ids, axis=1).min()) for ids in inputs)


def scored_spans(data: Dataset) -> tuple[tuple[int, int, int, int], ...]:
    """Describes the shortest example of each length that is scored.

    Each is that length, its number of tokens without padding, and the start and the end of what it asks for.
    """
    spans = {}
    for bucket in (bucket for name, split in data.splits.items() if name != "train" for bucket in split):
        counts = np.count_nonzero(bucket.tokens, axis=1)
        row = np.where(bucket.targets.any(1), counts, np.inf).argmin()
        if len(asked := np.flatnonzero(bucket.targets[row])):
            spans[bucket.tokens.shape[1]] = int(counts[row]), int(asked[0]), int(asked[-1]) + 1
    # The curves pad their validation examples to the length of their training examples.
    if "validation" in data.splits and not data.window:
        shortest = min(bucket.tokens.shape[1] for bucket in data.splits["validation"])
        trained = (bucket.tokens.shape[1] for bucket in data.splits["train"])
        spans = {length: spans[shortest] for length in trained if length > shortest and shortest in spans} | spans
    return tuple((length, *spans[length]) for length in sorted(spans))


def training_lengths(data: Dataset) -> tuple[int, ...]:
    """Lists the lengths of the tokens in training, shortest first."""
    return tuple(sorted({data.window or bucket.tokens.shape[1] for bucket in data.splits["train"]}))


class OpenRows(NamedTuple):
    """The examples of a bucket that may be drawn. Both arrays have the stages on their first axis, or are one's."""

    order: Any
    """All the bucket's rows, the open ones first."""
    size: Any
    """How many are open."""


def open_rows(lengths: NDArray[np.int64], stages: Stages) -> OpenRows:
    """A stage that allows every row keeps their order, and so draws the batches that no curriculum would."""
    is_closed = np.array([lengths > longest for _, longest in stages])
    return OpenRows(is_closed.argsort(1, kind="stable").astype(np.int32), (~is_closed).sum(1, np.int32))


def stage_at(stages: Stages, step: Any) -> Any:
    later_starts = np.array([min(first, np.iinfo(np.int32).max) for first, _ in stages[1:]], np.int32)
    return (step >= later_starts).sum()


def lengths_reached(stages: Stages, steps: int) -> list[int]:
    """The longest length of each stage that starts within so many steps."""
    return [longest for first, longest in stages if first < steps]


def check_curriculum(stages: Stages, dataset: Dataset) -> None:
    if stages and dataset.window:
        raise InputError("train.curriculum does not apply to running text, whose windows all have one length")
    shortest = min(lengths.min() for lengths in dataset.train_lengths)
    advice = ". Set task.min_length for shorter ones" if dataset.is_drawn_by_length else ""
    for first, longest in stages:
        if longest < shortest:
            raise InputError(
                f"train.curriculum: the stage from step {first:,} allows lengths up to {longest}, but the shortest "
                f"training example has {shortest}{advice}"
            )


def curriculum_notes(stages: Stages, dataset: Dataset, steps: int) -> Iterator[str]:
    """Warns of stages that never start, and of examples that are never trained on."""
    reached = lengths_reached(stages, steps)
    if len(reached) < len(stages):
        yield f"the curriculum's stage from step {stages[len(reached)][0]:,} never starts, since steps = {steps:,}"
    if stages and (unused := sum((lengths > max(reached)).sum() for lengths in dataset.train_lengths)):
        yield f"the curriculum stops at length {max(reached)}, so {unused:,} longer training example(s) are never used"
