"""A run's stored answers to its test, and the text that they stand for."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.metrics.metric import Metric
from xorjax.tasks.encoding import FIRST_TOKEN, PAD, Arrays, Dataset, Layout
from xorjax.tasks.tokeniser import RARE, Tokeniser

MAX_ANSWERS = 2000
"""How many test examples of a generated task keep their answers."""


def answers_shape(dataset: Dataset) -> tuple[int, int]:
    """Gives the rows and columns of the answers that a run keeps. Running text has no examples to list."""
    rows = len(dataset.origin.shown) or (0 if dataset.window else min(dataset.count("test"), MAX_ANSWERS))
    return rows, 1 if dataset.layout.form == "label" else dataset.longest


def text_scores(dataset: Dataset, task: Any, metrics: Iterable[Metric], answers: Any) -> dict[str, NDArray[np.float32]]:
    """Scores the answers of each of some runs against the user's own text. Other data get no such scores."""
    scorers = {metric.column: metric.of_text for metric in metrics if metric.of_text and metric.split == "test"}
    if not (scorers and dataset.origin.shown):
        return {}
    references = [example.output for example in dataset.origin.shown]
    each_run = [_scorable(dataset, _own_answers(dataset, ids)) for ids in answers]
    return {
        column: np.array([score(texts, references, task) for texts in each_run], np.float32)
        for column, score in scorers.items()
    }


def token_columns(dataset: Dataset, answers: NDArray[np.int32]) -> dict[str, Any]:
    """Tabulates one run's answers. Those to the user's own data also get the line of their file."""
    if shown := dataset.origin.shown:
        texts = _own_answers(dataset, answers)
        correct = [text == example.output for text, example in zip(_scorable(dataset, texts), shown, strict=True)]
        return example_columns(dataset) | {"prediction": texts, "correct": correct}
    layout, pairs = dataset.layout, list(zip(answers, _test_examples(dataset), strict=False))
    return {
        "input": [_input_text(layout, example) for _, example in pairs],
        "truth": [_text(layout, example.targets) for _, example in pairs],
        "prediction": [_text(layout, ids) for ids, _ in pairs],
        "correct": [np.array_equal(ids[ids != PAD], row.targets[row.targets != PAD]) for ids, row in pairs],
    }


def example_columns(dataset: Dataset) -> dict[str, Any]:
    """Tabulates the test examples as the user wrote them."""
    return dict(zip(("line", "input", "truth"), map(list, zip(*dataset.origin.shown, strict=True)), strict=True))


def first_example(dataset: Dataset) -> tuple[str, str]:
    """Gives the input and the output of a test example, as text."""
    if shown := dataset.origin.shown:
        return shown[0].input, shown[0].output
    example = next(_test_examples(dataset))
    return _input_text(dataset.layout, example), _text(dataset.layout, example.targets)


def _own_answers(dataset: Dataset, answers: NDArray[np.int32]) -> list[str]:
    """Turns one run's answers to the user's own data into text, in the order of the test file."""
    outputs, tokeniser = dataset.layout.outputs, dataset.origin.tokeniser or Tokeniser("words")
    rows = answers[dataset.test_order].tolist()
    tokens = ([str(outputs[i - FIRST_TOKEN]) for i in row if i >= FIRST_TOKEN] for row in rows)
    return list(map("".join if dataset.layout.form == "label" else tokeniser.join, tokens))


def _scorable(dataset: Dataset, texts: list[str]) -> list[str]:
    """Makes the unknown token one character that matches nothing. sacreBLEU would cut "<unk>" into pieces."""
    if dataset.rare_id is None:
        return texts
    return [text.replace(RARE, "\N{OBJECT REPLACEMENT CHARACTER}") for text in texts]


def _test_examples(dataset: Dataset) -> Iterator[Arrays]:
    return (Arrays(*rows) for bucket in dataset.splits["test"] for rows in zip(*bucket, strict=True))


def _input_text(layout: Layout, example: Arrays) -> str:
    if layout.kind == "encoder_decoder":
        return _text(layout, example.source)
    # A decoder's tokens go on with the answer.
    prompt_length = (example.targets != PAD).argmax() if layout.is_decoded else None
    return _text(layout, example.tokens[:prompt_length])


def _text(layout: Layout, ids: NDArray[np.int32]) -> str:
    return " ".join(layout.names(ids[ids >= FIRST_TOKEN].tolist()))
