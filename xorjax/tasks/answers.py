"""A run's stored answers to its test, the text that they stand for, and the scores of that text."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.metrics.metric import Metric
from xorjax.metrics.tokens import sacrebleu
from xorjax.tasks.encoding import FIRST_TOKEN, PAD, Arrays, Dataset, Layout
from xorjax.tasks.examples import Origin
from xorjax.tasks.files.settings import OwnTask
from xorjax.tasks.files.text import refuse_guess
from xorjax.tasks.settings import Scored
from xorjax.tasks.tokeniser import RARE, Tokeniser

MAX_ANSWERS = 2000
"""How many test examples of a generated task keep their answers."""
_LONGEST_N_GRAM = 4
# Runs too long for one word, in the scripts that are written without spaces.
_UNSPLIT = re.compile(
    "[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]{5,}"  # Chinese and Japanese
    "|[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]{12,}"  # Thai, Lao, Tibetan, Burmese and Khmer
)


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


def bleu_signature(task: Any) -> str | None:
    """Gives the line that lets others compute BLEU in the same way, if the task is judged by BLEU."""
    if not (isinstance(task, OwnTask) and task.metric == "bleu"):
        return None
    scorer = sacrebleu(task.bleu_tokeniser, task.lowercase)
    scorer.corpus_score([""], [[""]])
    return str(scorer.get_signature())


def check_bleu(task: Scored, origin: Origin) -> None:
    """Refuses a task that is judged by BLEU, if BLEU cannot score its test outputs."""
    if isinstance(task, OwnTask) and task.metric == "bleu":
        references = tuple(example.output for example in origin.shown)
        if reason := _why_unscorable(references, task.bleu_tokeniser):
            refuse_guess(reason)


@functools.lru_cache(maxsize=16)
def _why_unscorable(references: tuple[str, ...], tokeniser: str) -> str | None:
    """Explains why BLEU cannot tell good answers to these references from bad ones, or gives None if it can."""
    split = list(map(sacrebleu(tokeniser, False).tokenizer, references))
    unsplit = sum(len(run) for text in split for run in _UNSPLIT.findall(text))
    if unsplit > len("".join(references)) / 3:
        return (
            f"BLEU cannot score these references: they are in a script without spaces, which bleu_tokeniser = "
            f"{tokeniser!r} does not split. Set task.bleu_tokeniser to 'zh' for Chinese, or else to 'char'"
        )
    long_enough = _count_long_enough(split)
    if long_enough >= len(references) / 10:
        return None
    helps = _count_long_enough([" ".join(text) for text in references]) >= len(references) / 10
    return (
        f"BLEU cannot score these references: it counts runs of {_LONGEST_N_GRAM} tokens, and {long_enough or 'none'} "
        f"of the {len(references):,} test outputs are that long, so even right answers may get 0. "
        "Set task.metric = 'exact_match'" + (", or task.bleu_tokeniser = 'char'" if helps else "")
    )


def _count_long_enough(split: Sequence[str]) -> int:
    return sum(len(text.split()) >= _LONGEST_N_GRAM for text in split)
