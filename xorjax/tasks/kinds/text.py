"""Language modelling: the next token of running text, which the model reads in windows."""

from typing import Any

from xorjax.core.errors import InputError
from xorjax.core.formatting import counted
from xorjax.tasks.encoding import Dataset
from xorjax.tasks.examples import Corpus, Example, Origin, Truths
from xorjax.tasks.kinds.label import LABEL
from xorjax.tasks.kinds.tags import TAGS
from xorjax.tasks.kinds.tokens import as_test_data, token_kind
from xorjax.tasks.prompts import Prompter, warn_of_unknown
from xorjax.tasks.tokeniser import RARE


def _fits(corpus: Corpus, task: Any, model_kind: str) -> bool:
    if corpus.window and model_kind != "decoder":
        raise InputError("predicting running text needs kind = 'decoder'")
    return bool(corpus.window)


def _predict(model: Prompter, X: Any) -> list[Any]:
    """Continues each text for half a window or more."""
    rows = model.rows(X)
    prompts = model.prompts(rows, context=max(1, model.data.longest // 2))
    return list(map(model.in_the_form_of, rows, model.continuations(prompts)))


def _given_examples(model: Prompter, X: Any, y: Any) -> Dataset:
    """Cuts each text into windows, in which every token but the text's first is predicted."""
    texts, window, known = [X] if isinstance(X, str) else model.rows(X), model.data.longest, model.data.layout.ids
    if y is not None or not texts or not (tokeniser := model.data.tokeniser):
        raise InputError("a model of running text is evaluated on one text or a list of them, with no outputs")

    examples: list[Example] = []
    characters = 0
    for number, text in enumerate(texts, 1):
        tokens = tokeniser.split(text) if isinstance(text, str) else ()
        if len(tokens) < 2:
            raise InputError(f"text {number} must be text of at least two tokens")
        warn_of_unknown(tokens, known)
        inputs, targets = tuple(token if token in known else RARE for token in tokens[:-1]), tokens[1:]
        examples += [(inputs[i : i + window], targets[i : i + window]) for i in range(0, len(inputs), window)]
        characters += len(tokeniser.normalised(text)) - len(tokens[0])
    return as_test_data(
        examples, model.data, window=window, origin=Origin(tokeniser, (), {"test": Truths("", characters)})
    )


def _question(dataset: Dataset) -> str:
    return f"The model reads up to {counted(dataset.longest, 'token')} of running text, and predicts the next."


TEXT = token_kind(
    name="text",
    fits=_fits,
    form="tags",
    encode=TAGS.encode,
    predict=_predict,
    predict_proba=LABEL.predict_proba,
    given_examples=_given_examples,
    question=_question,
)
