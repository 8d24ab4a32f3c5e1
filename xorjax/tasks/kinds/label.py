"""Classification: one label for each input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xorjax.core.formatting import counted
from xorjax.tasks.encoding import PAD, Dataset, Layout, Row
from xorjax.tasks.examples import Corpus, Input, Output
from xorjax.tasks.kinds.tokens import examples_of, question, token_kind
from xorjax.tasks.prompts import Prompter


def _fits(corpus: Corpus, task: Any, model_kind: str) -> bool:
    return not any(isinstance(output, tuple) for _, output in examples_of(corpus))


def _encode(layout: Layout, tokens: Input, output: Output) -> Row:
    """Asks for the label at the mark."""
    source, prompt = layout.prompt(tokens)
    label, unasked = layout.targets(output), [PAD] * (len(prompt) - 1)
    return source, prompt, label + unasked if layout.mark_first else unasked + label


def _predict(model: Prompter, X: Any) -> Any:
    labels = [model.data.layout.outputs[best] for best in model.label_logits(model.prompts(model.rows(X))).argmax(1)]
    return np.array(labels, np.int64) if model.data.table_inputs else labels


def _predict_proba(model: Prompter, X: Any) -> NDArray[np.float64]:
    """Gives a column for each label. A truth table gets P(label 1) alone, as from the block."""
    logits = model.label_logits(model.prompts(X)).astype(np.float64)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    shares: NDArray[np.float64] = odds / odds.sum(1, keepdims=True)
    return shares[:, np.equal(model.data.layout.outputs, 1)].sum(1) if model.data.table_inputs else shares


def _question(dataset: Dataset) -> str:
    return question(f"one of {counted(len(dataset.layout.outputs), 'label')}", dataset)


LABEL = token_kind(
    name="label",
    fits=_fits,
    form="label",
    encode=_encode,
    predict=_predict,
    predict_proba=_predict_proba,
    question=_question,
)
