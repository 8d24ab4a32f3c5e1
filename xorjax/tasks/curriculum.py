"""Limits each stage of a training to the examples that are short enough for it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xorjax.core.errors import InputError
from xorjax.tasks.encoding import Dataset

Stages = tuple[tuple[int, int], ...]
"""The first step and the longest length of each stage of a curriculum."""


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
