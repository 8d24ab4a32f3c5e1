"""Tagging: an output for each input token, or for those that are asked."""

from functools import partial
from typing import Any

from xorjax.core.errors import InputError
from xorjax.tasks.encoding import FIRST_TOKEN, Layout, Row
from xorjax.tasks.examples import Corpus, Input, Output
from xorjax.tasks.kinds.tokens import examples_of, question, token_kind
from xorjax.tasks.prompts import Prompter


def _fits(corpus: Corpus, task: Any, model_kind: str) -> bool:
    lengths = [(len(tokens), len(output)) for tokens, output in examples_of(corpus) if isinstance(output, tuple)]
    if len(lengths) < sum(map(len, corpus.splits.values())):
        return False
    if any(inputs != outputs or not inputs for inputs, outputs in lengths):
        raise InputError(
            "an encoder, or an output with None, gives one entry for each input token, but its inputs and outputs "
            "differ in length; use kind = 'encoder_decoder'"
        )
    return True


def _encode(layout: Layout, tokens: Input, output: Output) -> Row:
    return *layout.prompt(tokens), layout.targets(output)


def _predict(model: Prompter, X: Any) -> list[Any]:
    rows = model.rows(X)
    ids = [(logits.argmax(1) + FIRST_TOKEN).tolist() for logits in model.logits(model.prompts(rows))]
    return list(map(model.in_the_form_of, rows, ids))


TAGS = token_kind(
    name="tags",
    fits=_fits,
    form="tags",
    encode=_encode,
    predict=_predict,
    question=partial(question, "a token at each position that is asked"),
)
