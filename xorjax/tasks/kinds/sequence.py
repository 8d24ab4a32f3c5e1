"""Sequence to sequence: the model writes its answer a token at a time, up to an end token."""

from functools import partial
from typing import Any

from xorjax.tasks.encoding import END, PAD, Layout, Row
from xorjax.tasks.examples import Corpus, Input, Output, PerToken
from xorjax.tasks.kinds.tokens import examples_of, question, token_kind
from xorjax.tasks.prompts import Prompter
from xorjax.tasks.tokeniser import RARE


def _fits(corpus: Corpus, task: Any, model_kind: str) -> bool:
    def can_write(output: Output) -> bool:
        if not isinstance(output, tuple):
            return False
        return model_kind == "encoder_decoder" or not (None in output or isinstance(output, PerToken))

    return model_kind != "encoder" and all(can_write(output) for _, output in examples_of(corpus))


def _encode(layout: Layout, tokens: Input, output: Output) -> Row:
    """Feeds the right answer back after the prompt, and asks at each position for the token that follows."""
    source, prompt = layout.prompt(tokens)
    answer = [target for target in layout.targets(output) if target != PAD]
    fed_back = [target if target > 0 else layout.ids[RARE] for target in answer]
    return source, prompt + fed_back, [PAD] * (len(prompt) - 1) + answer + [END]


def _predict(model: Prompter, X: Any) -> list[Any]:
    rows = model.rows(X)
    return list(map(model.in_the_form_of, rows, model.continuations(model.prompts(rows))))


SEQUENCE = token_kind(
    name="sequence",
    fits=_fits,
    form="sequence",
    encode=_encode,
    predict=_predict,
    question=partial(question, "a sequence, which it writes a token at a time"),
)
