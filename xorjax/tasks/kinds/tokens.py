"""What the kinds of task that are answered with tokens have in common."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from xorjax.core.config import lazy
from xorjax.metrics.tokens import ACCURACY, EXACT_MATCH, LOSS, NLL
from xorjax.tasks.answers import first_example, token_columns
from xorjax.tasks.encoding import Dataset, encode_corpus
from xorjax.tasks.examples import Corpus, Example, Origin, Shown, Truths
from xorjax.tasks.kind import DataSpec, TaskKind
from xorjax.tasks.prompts import Prompter, paired

_EXAMPLE_CHARACTERS = 100
_BUCKETS = 4


def examples_of(corpus: Corpus) -> Iterator[Example]:
    return (example for split in corpus.splits.values() for example in split)


def question(wanted: str, dataset: Dataset) -> str:
    """Says what a model must give, with an example."""
    given, answer = (
        f"{text[:_EXAMPLE_CHARACTERS]}..." if len(text) > _EXAMPLE_CHARACTERS else text
        for text in first_example(dataset)
    )
    return f'For each input the model must give {wanted}. The answer to "{given}" is "{answer}".'


def as_test_data(examples: Sequence[Example], data: DataSpec, **more: Any) -> Dataset:
    """Encodes the examples that a user gives as a model's own test data were. `more` are fields of the corpus."""
    corpus = Corpus({name: list(examples) for name in ("train", "test")}, **more)
    return encode_corpus(corpus, data.layout, data.kind.encode, _BUCKETS)


def _given_examples(model: Prompter, X: Any, y: Any) -> Dataset:
    X, outputs = paired(X, y)
    examples, tokeniser = model.examples(model.rows(X), outputs), model.data.tokeniser
    if tokeniser is None:
        return as_test_data(examples, model.data)
    texts = [tokeniser.join(output) if isinstance(output, tuple) else str(output) for _, output in examples]
    shown = [Shown(line, "", text) for line, text in enumerate(texts)]
    truths = Truths("", sum(len(text) + 1 for text in texts))
    return as_test_data(examples, model.data, origin=Origin(tokeniser, shown, {"test": truths}))


token_kind = functools.partial(
    TaskKind,
    loss=lazy("xorjax.tasks.token_scoring:cross_entropy"),
    score=lazy("xorjax.tasks.token_scoring:likeliest_tokens"),
    curves=(LOSS, *(metric.on("validation") for metric in (NLL, ACCURACY, EXACT_MATCH)), ACCURACY.on("train")),
    given_examples=_given_examples,
    tabulate=token_columns,
)
"""Makes a kind of task that trains on the cross-entropy, and answers with the likeliest token."""
