"""A generated task's test examples and a run's answers to them, as text. Own data has `predictions.csv` for that."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.runs import Runs, columns_of, make_runs
from xorjax.tasks.encoding import FIRST_TOKEN, PAD, Arrays, Dataset, Layout

MAX_ANSWERS = 2000
"""How many test examples of a generated task keep their answers."""
UNRECORDED = -1
"""Stands for the answers of a run that an earlier release stored."""


def answers_shape(dataset: Dataset) -> tuple[int, int]:
    """The rows and columns of the answers that a run keeps. Running text has no examples to list."""
    rows = len(dataset.origin.shown) or (0 if dataset.window else min(dataset.count("test"), MAX_ANSWERS))
    return rows, 1 if dataset.layout.form == "label" else dataset.longest


def with_unrecorded_answers(runs: Runs, shape: tuple[int, int]) -> Runs:
    """Gives stored runs the field that new ones have, in the same place, so that the two can be joined."""
    fields = list(columns_of(runs).items())
    after_params = [name for name, _ in fields].index("params") + 1
    fields.insert(after_params, ("answers", np.full((len(runs), *shape), UNRECORDED, np.int32)))
    return make_runs(dict(fields))


def examples_as_text(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """Yields the input and the output of each test example, in the order of the buckets."""
    for example in _test_examples(dataset):
        yield _input_text(dataset.layout, example), _text(dataset.layout, example.targets)


def answer_columns(dataset: Dataset, said: NDArray[np.int32]) -> dict[str, list[Any]]:
    """Tabulates one run's answers, which `said` holds as ids."""
    layout = dataset.layout
    pairs = list(zip(said, _test_examples(dataset), strict=False))
    return {
        "input": [_input_text(layout, example) for _, example in pairs],
        "truth": [_text(layout, example.targets) for _, example in pairs],
        "prediction": [_text(layout, ids) for ids, _ in pairs],
        "correct": [np.array_equal(ids[ids != PAD], own.targets[own.targets != PAD]) for ids, own in pairs],
    }


def _test_examples(dataset: Dataset) -> Iterator[Arrays]:
    return (Arrays(*rows) for bucket in dataset.splits["test"] for rows in zip(*bucket, strict=True))


def _input_text(layout: Layout, example: Arrays) -> str:
    if layout.kind == "encoder_decoder":
        return _text(layout, example.source)
    # A decoder's tokens go on with the answer.
    prompt_length = (example.targets != PAD).argmax() if layout.form == "sequence" else None
    return _text(layout, example.tokens[:prompt_length])


def _text(layout: Layout, ids: NDArray[np.int32]) -> str:
    return " ".join(layout.names(ids[ids >= FIRST_TOKEN].tolist()))
